"""Matches the records of a CUDA graph's replay against the launches of its capture.

Each captured kernel leaves exactly one record. Copies and memsets are less regular: an empty one leaves no record, the
driver may run one as kernels of its own, and one that another thread made during the capture is not in the graph.
So the kernels are paired first, and then the copies and memsets that lie between the same two kernels.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from stepstats.trace.model import Capture, DeviceKind

# The names of the driver's own kernels, such as memcpy32_post, memcpy128 and memset32.
_DRIVER_KERNEL = re.compile(r"mem(?:(?P<copy>cpy)|set)\d*(?:_(?:pre|post))?")


def kind_of_kernel(name: str) -> DeviceKind:
    """What the program asked for, when a graph ran the kernel of this name."""
    found = _DRIVER_KERNEL.fullmatch(name)
    if found is None:
        return DeviceKind.KERNEL
    return DeviceKind.COPY if found["copy"] else DeviceKind.MEMSET


def match_capture(capture: Capture, kinds: Sequence[int], *, is_in_order: bool) -> list[tuple[int, ...]] | None:
    """For each record, the nodes that it may belong to. None if these are not the kernels that were captured.

    `is_in_order` says whether the copies and memsets are in their places among the kernels.
    """
    if kinds.count(DeviceKind.KERNEL) != capture.kinds.count(DeviceKind.KERNEL):
        # A kernel of the driver's whose name we do not know still stands in the place of its copy.
        pairs = zip(kinds, capture.kinds, strict=False)
        is_one_to_one = len(kinds) == len(capture.kinds) and all(own in (was, DeviceKind.KERNEL) for own, was in pairs)
        return [(node,) for node in capture.nodes] if is_in_order and is_one_to_one else None

    owners: list[tuple[int, ...]] = [()] * len(kinds)
    captured = _positions_by_group(capture.kinds, is_in_order)
    for group, positions in _positions_by_group(kinds, is_in_order).items():
        nodes = [capture.nodes[position] for position in captured[group]]
        # Where the counts differ, it is not known which launches left no record, or more than one.
        missing, extra = max(len(nodes) - len(positions), 0), max(len(positions) - len(nodes), 0)
        for rank, position in enumerate(positions):
            owners[position] = tuple(sorted(set(nodes[max(rank - extra, 0) : rank + missing + 1])))
    return owners


def _positions_by_group(kinds: Sequence[int], is_in_order: bool) -> defaultdict[tuple[int, int], list[int]]:
    """A group is a kind, and the number of kernels that came before."""
    groups: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    kernels_before = 0
    for position, kind in enumerate(kinds):
        groups[kind, kernels_before].append(position)
        if is_in_order and kind == DeviceKind.KERNEL:
            kernels_before += 1
    return groups
