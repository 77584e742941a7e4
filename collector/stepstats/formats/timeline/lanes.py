"""Viewers drop or stretch a slice that crosses another on its track, so such slices get lanes of their own."""

import heapq

import numpy as np

from stepstats.trace.table import Array

# Trying every lane would take quadratic time where thousands of tasks overlap.
_NESTING_LANES = 8


def assign_lanes(starts: Array, ends: Array, *, may_nest: bool) -> Array:
    """A lane from 0 up for each interval. Those of one lane do not overlap, unless one may hold the other."""
    order = np.lexsort((-ends, starts))
    starts, ends, lanes = starts[order], ends[order], np.zeros(len(order), np.int64)
    if (starts[1:] < ends[:-1]).any():
        lanes[order] = _first_fit(starts.tolist(), ends.tolist(), _NESTING_LANES if may_nest else 0)
    return lanes


def _first_fit(starts: list[int], ends: list[int], nesting_lanes: int) -> list[int]:
    stacks: list[list[int]] = [[] for _ in range(nesting_lanes)]  # The ends of the open intervals.
    busy: list[tuple[int, int]] = []  # Heaps for the other lanes: until when and which, and the idle ones.
    idle: list[int] = []
    lanes = []
    for start, end in zip(starts, ends, strict=True):
        for lane, stack in enumerate(stacks):  # noqa: B007
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or end <= stack[-1]:
                stack.append(end)
                break
        else:
            while busy and busy[0][0] <= start:
                heapq.heappush(idle, heapq.heappop(busy)[1])
            lane = heapq.heappop(idle) if idle else nesting_lanes + len(busy)
            heapq.heappush(busy, (end, lane))
        lanes.append(lane)
    return lanes
