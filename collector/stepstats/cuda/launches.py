"""Launches that wait for their device records."""

from collections import deque

import numpy as np

from stepstats import clock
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
        # Nothing says how many records a launch has, and a graph's can be spread over buffers that come back at
        # different times. So a matched launch stays here until every buffer that was out when it retired is back.
        self._retired: deque[tuple[int, Array]] = deque()
        self._first_correlation: int | None = None  # It is the first since tracing last began.

    def begin_session(self) -> None:
        self._first_correlation = None

    def add(self, launches: Array) -> None:
        if self._first_correlation is None:
            self._first_correlation = int(launches["correlation"][0])
        if len(self._launches):
            launches = joined([self._launches, launches])
        is_matched = np.zeros(len(launches), bool)
        is_matched[: len(self._is_matched)] = self._is_matched
        self._launches, self._is_matched = launches, is_matched

    def link(self, events: Array) -> bool:
        """Fill in each event's launch time, thread and task. Returns whether every event has a launch."""
        correlations = events["correlation"]
        # With one thread and no graph, the records are simply those of the oldest launches.
        oldest = slice(len(events))
        if correlations.tobytes() == self._launches["correlation"][oldest].tobytes():
            self._is_matched[oldest] = True
            _fill_in(events, slice(None), self._launches, oldest)
            return True

        rows = position_of(correlations, self._launches["correlation"])
        found, missing = np.flatnonzero(rows >= 0), np.flatnonzero(rows < 0)
        self._is_matched[rows[found]] = True
        _fill_in(events, found, self._launches, rows[found])
        for _, launches in reversed(self._retired):
            if not len(missing):
                break
            rows = position_of(correlations[missing], launches["correlation"])
            _fill_in(events, missing[rows >= 0], launches, rows[rows >= 0])
            missing = missing[rows < 0]
        return not len(missing)

    def times_of_lost_launches(self, events: Array, *, are_launches_late: bool) -> Array:
        """Roughly when these events, which have no launch, were launched.

        It leaves out those whose launch we could not have seen: before tracing began, or, if a launch is reported
        only when its call returns, after the latest one that we know.
        """
        if self._first_correlation is None:
            return events["start"]
        first = np.uint32(self._first_correlation)
        # Correlation ids count calls, and wrap.
        places, known = ((each["correlation"] - first).view(np.int32) for each in (events, self._launches))
        order = np.argsort(known)
        earlier_count = np.searchsorted(known[order], places)
        previous_times = np.append(0, self._launches["time"][order])[earlier_count]
        is_lost = places >= 0
        if are_launches_late:
            is_lost &= earlier_count < len(known)
        times: Array = np.where(earlier_count > 0, previous_times, events["start"])[is_lost]
        return times

    def void_correlations(self) -> None:
        """Once CUPTI has been unloaded, it may count from the start again."""
        self._launches["correlation"] = _NO_CORRELATION
        self._retired.clear()

    def since(self, time: int) -> Array:
        return self._launches[self._launches["time"] >= time]

    def unmatched(self, start: int, end: int) -> Array:
        if self._is_matched.all():
            return _NONE
        times = self._launches["time"]
        return self._launches.compress(~self._is_matched & (times >= start) & (times <= end))

    def forget(self, *, matched_before: int, unmatched_before: int) -> None:
        while self._retired and self._retired[0][0] < matched_before - _GRACE_NS:
            self._retired.popleft()
        launches, times = self._launches, self._launches["time"]
        if not len(times):
            return
        if times[-1] < matched_before and self._is_matched.all():
            self._retired.append((clock.now(), launches))
            self._launches, self._is_matched = _NONE, _NO_FLAGS
            return
        is_kept = np.where(self._is_matched, times >= matched_before, times >= unmatched_before - _GRACE_NS)
        if len(retiring := launches.compress(self._is_matched & ~is_kept)):
            self._retired.append((clock.now(), retiring))
        self._launches, self._is_matched = launches.compress(is_kept), self._is_matched[is_kept]


def _fill_in(events: Array, event_rows: slice | Array, launches: Array, launch_rows: slice | Array) -> None:
    for event_field, launch_field in (("launch", "time"), ("thread", "thread"), ("task", "task")):
        events[event_field][event_rows] = launches[launch_field][launch_rows]


def joined(arrays: list[Array]) -> Array:
    """np.concatenate, which is slow for structured arrays because it goes field by field."""
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate([array.view(np.uint8) for array in arrays]).view(arrays[0].dtype)
