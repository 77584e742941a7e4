"""Protobuf's wire format, read for many small messages at once.

A large file has millions of events, each with several messages inside it. Protobuf would make a Python object of each
of those, which takes most of the time of reading. Here each round of NumPy calls reads one field of every message.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from stepstats.trace.table import Array

MAX_FIELDS = 4096  # In one message, which is also the most rounds.
VARINT, FIXED_64, BYTES, FIXED_32 = 0, 1, 2, 5

_LONGEST_VARINT = 10


class Field(NamedTuple):
    """Every occurrence of one field. Those of one message are in order."""

    rows: Array  # The row of the message that each value is in.
    values: Array  # A number, or the length of the bytes.
    starts: Array  # The offset at which each value's bytes start.

    def last(self, count: int) -> Array:
        """Return each message's last value of the field, or 0."""
        column = np.zeros(count, np.int64)
        column[self.rows] = self.values
        return column


class Messages:
    """Serialized messages, laid end to end."""

    def __init__(self, serialized: Sequence[bytes]) -> None:
        lengths = np.fromiter(map(len, serialized), np.int64, len(serialized))
        self.ends = np.cumsum(lengths)
        self.starts = self.ends - lengths
        # A key and a value that begin at the last byte can be read without a check.
        self._contents = b"".join([*serialized, bytes(2 * _LONGEST_VARINT)])
        self._bytes = np.frombuffer(self._contents, np.uint8)

    def leading_numbers(self, number: int) -> Array:
        """The value of this field in the messages that begin with it, and otherwise -1. It reads nothing else."""
        is_first = (self._bytes[self.starts] == number << 3) & (self.ends > self.starts)
        return np.where(is_first, self._varints(np.where(is_first, self.starts + 1, self.starts))[0], -1)

    def fields(self, starts: Array, ends: Array, *wanted: tuple[int, int]) -> list[Field]:
        """Of the messages between these offsets, the fields that are given as a number and a wire type."""
        nothing = np.zeros(0, np.int64)
        found: dict[int, list[tuple[Array, ...]]] = {number << 3 | kind: [(nothing,) * 3] for number, kind in wanted}
        rows = np.flatnonzero(starts < ends)
        at, ends = starts[rows], ends[rows]
        for _ in range(MAX_FIELDS):
            if not len(rows):
                return [Field(*map(np.concatenate, zip(*parts, strict=True))) for parts in found.values()]
            keys, after_keys = self._varints(at)
            kinds = keys & 7
            others = np.flatnonzero(kinds & ~BYTES)
            value_starts = after_keys.copy()
            value_starts[others] = len(self._bytes) - 1  # Their bytes are no varints, so a 0 is read in their place.
            values, after_values = self._varints(value_starts)
            lengths = np.where(kinds == BYTES, values, 0)
            at = after_values + lengths
            if len(others):
                if not np.isin(kinds[others], (FIXED_64, FIXED_32)).all():
                    raise DecodeError("a field has an unknown wire type")
                at[others] = after_keys[others] + np.where(kinds[others] == FIXED_64, 8, 4)
            if (at > ends).any() or lengths.view(np.uint64).max() > len(self._bytes):
                raise DecodeError("a field does not end within its message")
            for key, parts in found.items():
                if len(which := np.flatnonzero(keys == key)):
                    parts.append((rows[which], values[which], after_values[which]))
            if len(unfinished := np.flatnonzero(at < ends)) < len(rows):
                rows, at, ends = rows[unfinished], at[unfinished], ends[unfinished]
        raise ValueError(f"an event has {MAX_FIELDS:,} fields or more")

    def texts(self, starts: Array, lengths: Array) -> list[bytes]:
        contents = self._contents
        return [contents[start:end] for start, end in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)]

    def _varints(self, at: Array) -> tuple[Array, Array]:
        """The number at each offset, and the offset after it. Each byte has 7 bits, and one that says more follow."""
        values, after = self._bytes[at].astype(np.int64), at + 1
        longer = np.flatnonzero(values >= 0x80)
        number, at = values[longer] & 0x7F, after[longer]
        for shift in range(7, 7 * _LONGEST_VARINT, 7):
            if not len(longer):
                break
            following = self._bytes[at]
            number |= (following & 0x7F).astype(np.int64) << shift
            at += 1
            if len(unfinished := np.flatnonzero(following >= 0x80)) < len(longer):
                values[longer], after[longer] = number, at
                longer, number, at = longer[unfinished], number[unfinished], at[unfinished]
        if len(longer):
            raise DecodeError("a number does not end")
        return values, after
