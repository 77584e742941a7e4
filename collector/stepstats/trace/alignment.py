"""Lines up two sequences that differ, and says where more than one way of doing so is as good."""

from typing import NamedTuple

import numpy as np

from stepstats.trace.table import Array

_SUBSTITUTION, _GAP_OPENING, _GAP_STEP = 3, 3, 1
_IMPOSSIBLE = 1 << 28
_BAND, _MIN_BAND = 64, 16  # How far an alignment may stray, beyond the difference in length.
_MAX_CELLS = 1 << 24

_MIN_EQUAL_SHARE = 0.5
_MIN_EQUAL_IN_RUN = 2
_MAX_SKIPPED_IN_RUN = 2  # A matrix product may come with a memset and a reduction.
_MAX_SUBSTITUTIONS_IN_A_ROW = 4


class Tokens(NamedTuple):
    values: Array
    classes: Array  # One token can stand in for another only within its class.


def align(sequence: Tokens, known: Tokens) -> tuple[Array, Array]:
    """For each token of `sequence`, the first and the last position in `known` that a best alignment gives it.

    Both are -1 if any best alignment leaves it out, or if too little around it is equal.
    """
    length, surplus = len(sequence.values), len(known.values) - len(sequence.values)
    margin = min(_BAND + length // 50, (_MAX_CELLS // length - abs(surplus) - 1) // 2)
    lowest, width = min(surplus, 0) - margin, abs(surplus) + 2 * margin + 1
    if margin < _MIN_BAND:
        return np.full(length, -1), np.full(length, -1)

    # Row i and column k stand for sequence[i] and known[i + k + lowest]. Reversing both mirrors this band.
    positions = np.arange(length)[:, None] + np.arange(lowest, lowest + width)
    is_inside = (positions >= 0) & (positions < len(known.values))
    clipped = positions.clip(0, len(known.values) - 1)
    pairing = np.where(known.values[clipped] == sequence.values[:, None], 0, _SUBSTITUTION).astype(np.int32)
    pairing[~is_inside | (known.classes[clipped] != sequence.classes[:, None])] = _IMPOSSIBLE

    paired, left_out, best = _costs(pairing, -lowest, surplus - lowest)
    paired_after, left_out_after, _ = (np.flip(each) for each in _costs(np.flip(pairing), -lowest, surplus - lowest))
    is_best = paired + paired_after - pairing == best
    can_be_left_out = (left_out[:, :-1] + left_out_after[:, 1:] - _GAP_OPENING - _GAP_STEP == best).any(axis=1)

    rows = np.arange(length)
    ends = []
    for columns in (is_best.argmax(axis=1), width - 1 - is_best[:, ::-1].argmax(axis=1)):
        found = np.where(is_best.any(axis=1), positions[rows, columns], -1)
        ends.append(np.where(_is_anchored(found, pairing[rows, columns] == 0), found, -1))
    is_sure = ~can_be_left_out & (ends[0] >= 0) & (ends[1] >= 0)
    return np.where(is_sure, ends[0], -1), np.where(is_sure, ends[1], -1)


def _costs(pairing: Array, first_column: int, last_column: int) -> tuple[Array, Array, Array]:
    """The least cost of each pair of prefixes if its last token is paired, or is left out, and that of the whole."""
    steps = np.arange(pairing.shape[1], dtype=np.int32) * _GAP_STEP
    paired, left_out = np.empty_like(pairing), np.full_like(pairing, _IMPOSSIBLE)
    least = np.full_like(steps, _IMPOSSIBLE)
    least[first_column:] = steps[: len(steps) - first_column] + _GAP_OPENING
    least[first_column] = 0
    for row in range(len(pairing)):
        np.minimum(least + pairing[row], _IMPOSSIBLE, out=paired[row])
        left_out[row, :-1] = np.minimum(least[1:] + _GAP_OPENING, left_out[row - 1, 1:]) + _GAP_STEP
        least = np.minimum(paired[row], left_out[row])
        np.minimum(least, np.minimum.accumulate(least - steps) + steps + _GAP_OPENING, out=least)
    return paired, left_out, least[last_column]


def _is_anchored(positions: Array, is_equal: Array) -> Array:
    """A lone equal token can be chance, and so can a long stretch of unequal ones that has the right length."""
    is_paired = positions >= 0
    is_equal = is_equal & is_paired
    if is_equal.mean() < _MIN_EQUAL_SHARE:
        return np.zeros_like(is_paired)
    run = np.cumsum(~is_paired | (np.diff(positions, prepend=-1) > _MAX_SKIPPED_IN_RUN + 1))
    is_in_sound_run = np.bincount(run, is_equal)[run] >= _MIN_EQUAL_IN_RUN

    rows = np.arange(len(positions))
    before = np.maximum.accumulate(np.where(is_equal, rows, 0))
    after = np.minimum.accumulate(np.where(is_equal, rows, len(rows) - 1)[::-1])[::-1]
    is_between_equals = is_equal[before] & is_equal[after] & (run[before] == run[after])
    result: Array = (
        is_paired & is_in_sound_run & is_between_equals & (after - before <= _MAX_SUBSTITUTIONS_IN_A_ROW + 1)
    )
    return result
