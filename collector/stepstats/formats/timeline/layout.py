"""Lays a process's records out on tracks. docs/exports.md says what goes where."""

from collections.abc import Callable, Iterator

import numpy as np

from stepstats.formats.timeline.counters import add_counters
from stepstats.formats.timeline.lanes import assign_lanes
from stepstats.formats.timeline.model import Slices, Timeline
from stepstats.trace.labels import PHASE_LABELS, device_event_labels
from stepstats.trace.model import IMPORTED, UNKNOWN, DeviceKind, Level, Phase, Trace
from stepstats.trace.table import Array, Groups, Table, lookup

_Place = tuple[int, str]  # A group, and the name of a track in it.


def add_trace(timeline: Timeline, trace: Trace) -> None:
    layout = _Layout(timeline, trace)
    layout.add_steps()
    layout.add_phases()
    layout.add_device_events(span_tracks=layout.add_spans())
    layout.add_waits()
    add_counters(timeline, trace, layout.group)


def slice_counts(trace: Trace) -> Array:
    """About how many slices and counter values each of its steps gives."""
    counts = np.ones(len(trace.steps), np.int64)
    for table, weight in ((trace.phases, 1), (trace.spans, 1), (trace.device_events, 2), (trace.allocations, 1)):
        steps = np.sort(table["step"])
        first, last = (np.searchsorted(steps, trace.steps["number"], side) for side in ("left", "right"))
        counts += weight * (last - first)
    return counts


class _Layout:
    def __init__(self, timeline: Timeline, trace: Trace) -> None:
        self._timeline, self._trace = timeline, trace
        self._process = f"rank {trace.process.rank}" + (f" (pid {trace.process.pid})" if trace.process.pid else "")
        self._groups: dict[str, int] = {}
        self._node_names = timeline.string_ids([node.name for node in trace.names.nodes])
        self._phase_names = timeline.string_ids(PHASE_LABELS)

    def group(self, device: str = "") -> int:
        if device not in self._groups:
            self._groups[device] = self._timeline.add_group(f"{self._process} {device}".rstrip())
        return self._groups[device]

    def add_steps(self) -> None:
        steps, ids = self._trace.steps, self._timeline.string_ids
        levels = ids([level.name.lower() for level in Level])
        if self._trace.process.level == IMPORTED:
            levels = np.zeros_like(levels)
        self._add(
            "step",
            steps,
            self._tracks(steps, lambda _: (self.group(), "steps"), may_nest=False),
            ids([f"step {number}" for number in steps["number"].tolist()]),
            {"level": levels[steps["level"]], "error": self._strings(steps["error"])},
            {
                "input_wait_ns": steps["input_wait_ns"],
                "gpu_ns": steps["gpu_ns"],
                "dropped_records": _if_any(steps["dropped"]),
                "incomplete": _if_any(steps["incomplete"]),
            },
        )

    def add_phases(self) -> None:
        """A step's garbage collections are one row, from the first to the last, which would cross the others."""
        phases = self._trace.phases
        is_apart = phases["phase"] == Phase.GARBAGE_COLLECTION
        tracks = self._tracks(
            phases, lambda row: (self.group(), "garbage collection" if is_apart[row] else "phases"), is_apart
        )
        numbers = {"step": phases["step"], "own_ns": phases["own_ns"]}
        self._add("phase", phases, tracks, self._phase_names[phases["phase"]], {}, numbers)

    def add_spans(self) -> Array:
        spans, names, ids = self._trace.spans, self._trace.names, self._timeline.string_ids
        devices = ids([node.device for node in names.nodes])[spans["node"]]

        def place(row: int) -> _Place:
            return self.group(names.nodes[spans["node"][row]].device), self._thread_name(spans["thread"][row])

        tracks = self._tracks(spans, place, devices, spans["thread"])
        texts = {
            "op": ids([node.op for node in names.nodes])[spans["node"]],
            "phase": self._phase_names[names.of_nodes("phase")[spans["node"]]],
        }
        memory = self._trace.memory
        allocated = np.bincount(memory["span"], memory["total_bytes"], len(spans)).clip(-9e18, 9e18).astype(np.int64)
        numbers = {"step": spans["step"], "flops": spans["flops"], "allocated_bytes": _if_any(allocated)}
        self._add("node", spans, tracks, self._node_names[spans["node"]], texts, numbers)
        return tracks

    def add_waits(self) -> None:
        waits = self._trace.waits
        tracks = self._tracks(
            waits, lambda row: (self.group(), f"waits of {self._thread_name(waits['thread'][row])}"), waits["thread"]
        )
        self._add("wait", waits, tracks, self._strings(waits["name"]), {}, {"step": waits["step"]})

    def add_device_events(self, span_tracks: Array) -> None:
        trace, timeline = self._trace, self._timeline
        if not len(trace.device_events):
            return
        events = Table(trace.device_events.columns)
        labels, label_of = device_event_labels(trace)
        events["label"] = timeline.string_ids(labels)[label_of]

        # One that the hardware gave no time is a mark at its launch, or failing that where its step began.
        is_untimed, launch = events["end"] == 0, events["launch"]
        stand_in = np.where(launch > 0, launch, trace.of_steps("start", events["step"], self._earliest()))
        events["start"], events["end"] = (np.where(is_untimed, stand_in, events[each]) for each in ("start", "end"))
        events["flow"] = np.where(launch > 0, timeline.flows + np.cumsum(launch > 0), 0)
        timeline.flows += int((launch > 0).sum())
        self._add_launches(events.take(launch > 0), span_tracks)

        is_interval = events["kind"] == DeviceKind.INTERVAL

        def place(row: int) -> _Place:
            host = trace.names.strings[events["host"][row]]
            stream = "unknown stream" if events["stream"][row] < 0 else f"stream {events['stream'][row]}"
            remark = ", untimed" if is_untimed[row] else ", CUDA events" if is_interval[row] else ""
            return self.group(f"{host} GPU {events['device'][row]}".lstrip()), stream + remark

        keys = events["host"], events["device"], events["stream"], is_interval, is_untimed
        tracks = self._tracks(events, place, *keys, may_nest=False)
        is_guessed = events["inferred"] | events["learned"]
        texts = {
            "node": self._node_names[events["node"]],
            "node_is": np.where(
                is_guessed, timeline.string_ids(["inferred", "learned"])[events["learned"].astype(int)], 0
            ),
            "phase": self._phase_names[events["phase"]],
            "kind": timeline.string_ids([kind.name.lower() for kind in DeviceKind])[events["kind"]],
            "grid": self._dimensions(events["grid"]),
            "block": self._dimensions(events["block"]),
        }
        numbers = {
            "step": events["step"],
            "bytes": _if_any(events["bytes"]),
            "correlation": _if_any(events["correlation"]),
            "before_launch_ns": _if_any(launch - events["start"]),
        }
        self._add("gpu", events, tracks, events["label"], texts, numbers, flow=events["flow"], ends_flows=True)

    def _add_launches(self, events: Table, span_tracks: Array) -> None:
        # An arrow cannot point back in time, so for a kernel stamped before its launch it is the mark that moves.
        times = np.minimum(events["launch"], events["start"])
        tracks = lookup(span_tracks, events["span"], -1)
        if (tracks < 0).any():
            tracks[tracks < 0] = self._timeline.add_track(self.group(), "launches")
        names = np.repeat(self._timeline.string_ids(["launch"]), len(times))
        self._add("launch", Table({"start": times, "end": times}), tracks, names, {}, {}, flow=events["flow"])

    def _add(
        self,
        category: str,
        table: Table,
        tracks: Array,
        names: Array,
        texts: dict[str, Array],
        numbers: dict[str, Array],
        *,
        flow: Array | None = None,
        ends_flows: bool = False,
    ) -> None:
        if len(table):
            texts = {key: column for key, column in texts.items() if column.any()}
            numbers = {key: column for key, column in numbers.items() if (column != UNKNOWN).any()}
            ends = np.maximum(table["end"], table["start"])
            self._timeline.slices.append(
                Slices(category, tracks, table["start"], ends, names, texts, numbers, flow, ends_flows)
            )

    def _tracks(self, table: Table, place: Callable[[int], _Place], *keys: Array, may_nest: bool = True) -> Array:
        """Rows with equal keys share a track, as far as they fit on one. `place` is asked about one of them."""
        tracks = np.zeros(len(table), np.int64)
        for rows in _rows_by(*keys or [tracks]):
            group, name = place(int(rows[0]))
            lanes = assign_lanes(table["start"][rows], table["end"][rows], may_nest=may_nest)
            tracks[rows] = len(self._timeline.tracks) + lanes
            for lane in range(lanes.max() + 1):
                self._timeline.add_track(group, f"{name} (overlap {lane})" if lane else name)
        return tracks

    def _strings(self, column: Array) -> Array:
        """Convert the trace's string ids to the timeline's."""
        used, index = np.unique(column, return_inverse=True)
        ids: Array = self._timeline.string_ids([self._trace.names.strings[each] for each in used.tolist()])[index]
        return ids

    def _dimensions(self, column: Array) -> Array:
        groups = Groups(*column.T)
        texts = [", ".join(map(str, sizes)) if any(sizes) else "" for sizes in groups.first(column).tolist()]
        return groups.spread(self._timeline.string_ids(texts))

    def _thread_name(self, thread: int) -> str:
        info = self._trace.names.threads[thread]
        return info.name or f"thread {info.native_id}"

    def _earliest(self) -> int:
        trace = self._trace
        starts = np.concatenate([table["start"] for table in (trace.steps, trace.spans, trace.device_events)])
        return int(starts[starts > 0].min()) if starts.any() else 0


def _rows_by(*keys: Array) -> Iterator[Array]:
    groups = Groups(*keys)
    for start, size in zip(groups.starts.tolist(), groups.sizes.tolist(), strict=True):
        yield groups.order[start : start + size]


def _if_any(column: Array) -> Array:
    return np.where(column > 0, column.astype(np.int64), UNKNOWN)
