"""The GPU's part of a step's graph: each event follows its launch, its stream, and what it waited for on others."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepstats.analysis.prediction.step_graph import Kind, StepGraph, Turn
from stepstats.trace.intervals import innermost
from stepstats.trace.labels import device_event_labels, is_collective
from stepstats.trace.model import COPY_KINDS, DeviceKind, Phase, Trace
from stepstats.trace.table import Array, Groups, Table, lookup

# For steps that have too few examples of their own.
_USUAL_LATENCY_NS, _USUAL_GAP_NS = 5_000, 1_000
# An event that starts this soon after one on another stream ends, and no sooner, was waiting for it.
_HAND_OVER_NS = 20_000
_BACKLOG_NS = 1_000_000
_OVER_LINKS = [COPY_KINDS.index(kind) for kind in ("HtoD", "DtoH", "PtoP")]


class Stream(NamedTuple):
    """One stream's events in order, as the host sees them. The first stands for what earlier steps left."""

    launches: Array  # Times, which never fall.
    ends: Array  # Times.
    moments: Array  # The moment at which each event ends.
    is_host_copy: Array


def timed_events(trace: Trace) -> Table:
    events = trace.device_events
    return events.take((events["end"] > 0) & (events["kind"] != DeviceKind.INTERVAL))


class Streams:
    def __init__(self, graph: StepGraph, earlier: Table) -> None:
        """`earlier` has the device events of other steps that ended after this one's origin."""
        self._graph, trace = graph, graph.trace
        graph.labels, labels = device_event_labels(trace)
        every = trace.device_events
        events = Table(every.columns | {"label": labels + 1, "is_collective": is_collective(trace)})
        events = events.take((every["end"] > 0) & (every["kind"] != DeviceKind.INTERVAL))
        events = self.events = events.take(np.lexsort([events[key] for key in ("start", "stream", "device", "host")]))
        events["is_fetch"] = (events["launch"] == 0) & (events["copy_kind"] == COPY_KINDS.index("DtoH"))
        _add_missing_launches(events, trace)
        groups = Groups(events["host"], events["device"], events["stream"])
        self._rows = [slice(start, start + size) for start, size in zip(groups.starts, groups.sizes, strict=True)]

        events["before"] = np.full(len(events), -1)  # The moment at which the stream was last free.
        for name in ("start", "end"):
            events[name] = np.maximum(events[name] - graph.origin, 0)
        leftovers = [self._leftover(rows, earlier) for rows in self._rows]
        for rows, leftover in zip(self._rows, leftovers, strict=True):
            self._straighten(rows, leftover)
        self._add_moments(leftovers)

    def __iter__(self) -> Iterator[Stream]:
        events = self.events
        is_host_copy = np.isin(events["copy_kind"], _OVER_LINKS[:2]) & (events["kind"] == DeviceKind.COPY)
        for rows, leftover in zip(self._rows, self._graph.leftovers, strict=True):
            columns = np.maximum.accumulate(events["launch"][rows]), events["end"][rows], events["ended"][rows]
            first = -1, self._graph.times[leftover], leftover, False
            yield Stream(*map(np.append, first, (*columns, is_host_copy[rows])))

    def add_edges(self, launched: Array) -> None:
        """`launched` has the moment of each event's launch."""
        graph, events = self._graph, self.events
        starts, free = events["start"], graph.times[events["before"]]
        latency = _typical((starts - events["launch"])[free <= events["launch"]], _USUAL_LATENCY_NS)
        is_queued = events["launch"] + latency < free
        gap = _typical((starts - free)[is_queued], _USUAL_GAP_NS)
        within = lookup(graph.trace.spans["node"], events["span"], 0)
        owner = {"node": events["node"], "within": within, "phase": events["phase"], "label": events["label"]}

        is_copy = events["kind"] == DeviceKind.COPY
        kinds = np.select([events["is_collective"], is_copy], [Kind.COLLECTIVE, Kind.COPY], Kind.KERNEL)
        uses_link = events["is_collective"] | (is_copy & np.isin(events["copy_kind"], _OVER_LINKS))
        graph.add_edges(events["started"], events["ended"], kind=kinds, uses_link=uses_link, **owner)
        graph.add_edges(launched, events["started"], ns=latency, kind=Kind.LAUNCH, **owner)
        for awaited in (events["before"], *self._on_other_streams(np.maximum(events["launch"] + latency, free + gap))):
            graph.add_edges(awaited, events["started"], ns=gap, kind=Kind.QUEUE, **owner)

    def _leftover(self, rows: slice, earlier: Table) -> int:
        """When the work that earlier steps left on this stream ended, or 0."""
        events, first = self.events, rows.start
        is_same = np.logical_and.reduce([earlier[key] == events[key][first] for key in ("host", "device", "stream")])
        starts, ends = (earlier[name][is_same] - self._graph.origin for name in ("start", "end"))
        start = int(events["start"][first])
        if (starts < start).any():
            return min(int(ends[starts < start].max()), start)
        # The step before was not traced, so all that shows is that the very first event had to wait.
        waited = start - (events["launch"][first] - self._graph.origin)
        return start if start == events["start"].min() and events["launch"][first] and waited > _BACKLOG_NS else 0

    def _straighten(self, rows: slice, leftover: int) -> None:
        """Where events overlap, each counts from the end of those before it. None starts before its launch."""
        events = self.events
        ends = events["end"][rows] = np.maximum.accumulate(events["end"][rows])
        free = np.append(leftover, ends[:-1])
        starts = events["start"][rows] = np.maximum(events["start"][rows], free)
        # With no launch on record, one that followed at once was queued, and any other had just been launched.
        # What it followed may be on any stream. A fetch was waiting for its value, however long that took.
        every_end = np.sort(np.append(events["end"], leftover))
        latest = lookup(every_end, np.searchsorted(every_end, starts, "right") - 1, 0)
        was_queued = (starts - latest <= _HAND_OVER_NS) | (events["is_fetch"][rows] & (latest > 0))
        guesses = np.where(was_queued, 0, starts - _USUAL_LATENCY_NS)
        launches = np.where(events["launch"][rows] > 0, events["launch"][rows] - self._graph.origin, guesses)
        events["launch"][rows] = np.clip(launches, 0, starts)

    def _add_moments(self, leftovers: list[int]) -> None:
        graph, events = self._graph, self.events
        end_turns = np.where(events["end"] > events["start"], Turn.END, Turn.DEVICE_START)
        times = np.column_stack((events["start"], events["end"]))
        turns = np.column_stack((np.full(len(events), Turn.DEVICE_START), end_turns))
        events["started"], events["ended"] = graph.add_moments(times.ravel(), turns.ravel()).reshape(-1, 2).T
        events["before"][1:] = events["ended"][:-1]
        graph.leftovers = graph.add_moments(np.array(leftovers, np.int64), Turn.END)
        events["before"][[rows.start for rows in self._rows]] = graph.leftovers
        graph.device_ends = events["ended"][[rows.stop - 1 for rows in self._rows]]

    def _on_other_streams(self, ready: Array) -> list[Array]:
        """Moments that each event waited for, or -1. No trace that we read says, so this goes by timing and habit."""
        events, found = self.events, []
        if len(self._rows) < 2:
            return []
        by_end = np.argsort(events["end"], kind="stable")
        place = np.searchsorted(events["end"][by_end], events["start"], "right") - 1
        latest = by_end[place]
        is_soon = events["start"] - events["end"][latest] <= _HAND_OVER_NS
        is_prompt = (events["end"][latest] > ready) & (is_soon | events["is_fetch"])
        found.append(np.where((place >= 0) & is_prompt, events["ended"][latest], -1))

        # These two also hold where they cost nothing. A collective sends what was computed before its launch,
        # and the optimizer needs the results.
        busiest = max(self._rows, key=lambda rows: (~events["is_collective"][rows]).sum())
        is_updating = (events["phase"] == Phase.OPTIMIZER) & ~events["is_collective"]
        for rows, stream in zip(self._rows, self, strict=True):
            if rows == busiest or events["is_collective"][rows].any():
                before = lookup(stream.moments, np.searchsorted(stream.launches, events["launch"]) - 1, -1)
                found.append(np.where(events["is_collective"] if rows == busiest else is_updating, before, -1))
        return found


def _add_missing_launches(events: Table, trace: Trace) -> None:
    """TensorFlow gives a kernel only its node, which launched it at some time after it began."""
    spans, rows = trace.spans, np.flatnonzero((events["launch"] == 0) & (events["node"] > 0))
    forever = np.full(len(spans), np.iinfo(np.int64).max)
    found = innermost(spans["node"], spans["start"], forever, events["node"][rows], events["start"][rows])
    events["span"][rows], events["launch"][rows] = found, lookup(spans["end"], found, 0)


def _typical(values: Array, usual: int) -> int:
    """Below the median, since some of these events were held up by something else as well."""
    return int(np.percentile(values, 25)) if len(values) >= 4 else int(values.min(initial=usual))
