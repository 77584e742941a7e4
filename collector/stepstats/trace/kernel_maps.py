"""Matches what a stream ran against the kernel maps of `ops` steps."""

import functools
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from stepstats.trace.alignment import Tokens, align
from stepstats.trace.model import LATEST_TIME, KernelMap, Phase
from stepstats.trace.table import Table

_PHASE_BITS = 3
_MAX_COMPARED_MAPS = 3

_Sequence = tuple[int, ...]


class ObservedOps(NamedTuple):
    """What the host did in an `ops` step. With the step's device events, it makes the kernel maps."""

    ops: Table  # start, end, ident, node
    phases: Table
    marks: Table | None = None  # They have the same columns as in the log.
    until: int = LATEST_TIME  # When the observer stopped, if the step had too many ops.


@functools.lru_cache(maxsize=256)
def match_kernel_maps(
    activities: _Sequence,
    phases: _Sequence,
    kernel_maps: tuple[KernelMap, ...],
    families: tuple[tuple[int, str], ...],
    may_align: bool,
) -> list[tuple[int, ...]]:
    """For each event, the nodes that it may belong to. `phases` is empty if the launches do not tell them.

    Kernel maps that fit and disagree show that the sequence does not settle its owners, so several are compared.
    """
    alike: defaultdict[_Sequence, list[KernelMap]] = defaultdict(list)
    for kernel_map in kernel_maps:
        alike[_tokens(kernel_map.activities, kernel_map.phases if phases else ())].append(kernel_map)
    own = _tokens(activities, phases)
    counts = Counter(own)
    closest_first = sorted(
        alike, key=lambda known: (known == own, 4 * (counts & Counter(known)).total() - len(known)), reverse=True
    )
    # Only the longest is sure to show what the others have skipped.
    compared = dict.fromkeys([*closest_first[: _MAX_COMPARED_MAPS - 1], *sorted(alike, key=len)[-1:]])

    family_of, numbers = dict(families), defaultdict[object, int](itertools.count().__next__)

    def with_classes(values: _Sequence) -> Tokens:
        pairs = (divmod(value, 1 << _PHASE_BITS) for value in values)
        return Tokens(np.array(values), np.array([numbers[family_of.get(each, each), phase] for each, phase in pairs]))

    owners: list[set[int]] = [set() for _ in own]
    for rank, known in enumerate(compared):
        if known == own:
            firsts = lasts = np.arange(len(own))
        elif may_align:
            firsts, lasts = align(with_classes(own), with_classes(known))
        else:
            continue
        known_nodes = list(zip(*(kernel_map.nodes for kernel_map in alike[known]), strict=True))
        for found, first, last in zip(owners, firsts.tolist(), lasts.tolist(), strict=True):
            if first >= 0 and (found or not rank):  # The others can only cast doubt.
                found.update(known_nodes[first], known_nodes[last])
    return [tuple(sorted(found)) for found in owners]


def _tokens(activities: _Sequence, phases: _Sequence) -> _Sequence:
    """Forward is not timed until the model has been found, so it cannot tell events apart."""
    pairs = zip(activities, phases or itertools.repeat(0), strict=False)
    return tuple(activity << _PHASE_BITS | (0 if phase == Phase.FORWARD else phase) for activity, phase in pairs)
