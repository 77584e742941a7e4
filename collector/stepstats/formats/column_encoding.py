"""Protobuf's encoding of many messages of one shape, from columns, without a Python object for each."""

from typing import Any, NamedTuple

import numpy as np

from stepstats.trace.table import Array

_VARINT, _FIXED64, _DELIMITED = 0, 1, 2


class Encoded(NamedTuple):
    """A row of bytes for each message, and which of them count."""

    data: Array
    is_used: Array

    def where(self, is_present: Array) -> "Encoded":
        """Left out of the other messages."""
        return Encoded(self.data, self.is_used & is_present[:, None])

    def to_bytes(self) -> bytes:
        return self.data[self.is_used].tobytes()


def integers(message_class: Any, field: str, values: Array) -> Encoded:
    """A field of any integer type that is a plain varint, or a fixed64."""
    descriptor = message_class.DESCRIPTOR.fields_by_name[field]
    if descriptor.type != descriptor.TYPE_FIXED64:
        return _joined(_tags(descriptor.number, _VARINT, len(values)), _varints(values))
    data = values.astype("<u8").view(np.uint8).reshape(-1, 8)
    return _joined(_tags(descriptor.number, _FIXED64, len(values)), Encoded(data, np.ones(data.shape, bool)))


def messages(message_class: Any, field: str, *fields: Encoded) -> Encoded:
    """A field that holds a message with these fields."""
    number, body = message_class.DESCRIPTOR.fields_by_name[field].number, _joined(*fields)
    lengths = np.count_nonzero(body.is_used, axis=1)
    return _joined(_tags(number, _DELIMITED, len(lengths)), _varints(lengths), body)


def _tags(number: int, wire_type: int, count: int) -> Encoded:
    tag = _varints(np.array([number << 3 | wire_type]))
    return Encoded(*(np.broadcast_to(part, (count, part.shape[1])) for part in tag))


def _varints(values: Array) -> Encoded:
    rest = values.astype(np.int64).view(np.uint64)
    width = max(-(-int(rest.max(initial=0)).bit_length() // 7), 1)
    data, is_used = np.empty((width, len(rest)), np.uint8), np.ones((width + 1, len(rest)), bool)
    for index in range(width):
        low, rest = rest.astype(np.uint8) & 0x7F, rest >> np.uint64(7)
        is_used[index + 1] = rest > 0
        data[index] = low | is_used[index + 1].view(np.uint8) << 7
    return Encoded(data.T, is_used[:width].T)


def _joined(*parts: Encoded) -> Encoded:
    return Encoded(*(np.concatenate(columns, axis=1) for columns in zip(*parts, strict=True)))
