"""Launches that wait for their device records."""

import numpy as np

from stepstats.cuda.native import LAUNCH
from stepstats.trace.table import Array, position_of

# Another thread can be between its launch callback and its record while we look.
_GRACE_NS = 100_000_000
_NO_CORRELATION = 0xFFFFFFFF
_NONE, _NO_FLAGS = np.empty(0, LAUNCH), np.empty(0, bool)


class PendingLaunches:
    def __init__(self) -> None:
        self._launches: Array = _NONE
        self._is_matched: Array = _NO_FLAGS

    def add(self, launches: Array) -> None:
        if len(self._launches):
            launches = joined([self._launches, launches])
        is_matched = np.zeros(len(launches), bool)
        is_matched[: len(self._is_matched)] = self._is_matched
        self._launches, self._is_matched = launches, is_matched

    def link(self, events: Array) -> None:
        """Fill in each event's launch time, thread and task. All the kernels of a graph share one launch."""
        correlations = events["correlation"]
        found: slice | Array = slice(None)
        rows: slice | Array = slice(len(events))
        # With one thread and no graph, the records are simply those of the oldest launches.
        if correlations.tobytes() != self._launches["correlation"][rows].tobytes():
            rows = position_of(correlations, self._launches["correlation"])
            found = np.flatnonzero(rows >= 0)
            rows = rows[found]
        self._is_matched[rows] = True
        for event_field, launch_field in (("launch", "time"), ("thread", "thread"), ("task", "task")):
            events[event_field][found] = self._launches[launch_field][rows]

    def void_correlations(self) -> None:
        """Once CUPTI has been unloaded, it may count from the start again."""
        self._launches["correlation"] = _NO_CORRELATION

    def since(self, time: int) -> Array:
        return self._launches[self._launches["time"] >= time]

    def any_unmatched(self, start: int, end: int, callback_ids: list[int]) -> bool:
        if self._is_matched.all():
            return False
        times = self._launches["time"]
        ids = self._launches["callback_id"][~self._is_matched & (times >= start) & (times <= end)]
        return bool(len(ids) and np.isin(ids, callback_ids).any())

    def forget(self, *, matched_before: int, unmatched_before: int) -> None:
        times = self._launches["time"]
        if not len(times) or (times[-1] < matched_before and self._is_matched.all()):
            self._launches, self._is_matched = _NONE, _NO_FLAGS
            return
        kept = np.where(self._is_matched, times >= matched_before, times >= unmatched_before - _GRACE_NS).nonzero()[0]
        self._launches, self._is_matched = self._launches.take(kept), self._is_matched[kept]


def joined(arrays: list[Array]) -> Array:
    """np.concatenate, which is slow for structured arrays because it goes field by field."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)
