"""One trace's records, by the nodes of a profile."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from stepstats.analysis.profile.nodes import NONE, Nodes
from stepstats.formats.tensorflow.step_stats_activities import Activities, Activity, is_transfer
from stepstats.formats.tensorflow.step_stats_records import HARDWARE_AND_OTHER, batches, decode
from stepstats.trace.devices import Row, device_name, parse_device, task_name
from stepstats.trace.labels import device_event_labels
from stepstats.trace.model import NO_NODE, DeviceKind, Phase, Trace
from stepstats.trace.naming import phases_at
from stepstats.trace.table import Array, Groups, Table, stacked

_NEARLY_ALL = 0.9


class Records:
    """The host's records stay in the trace. The others are in two tables, whose `node` is the profile's number.

    `listed` has them as tfprof sees them, in microseconds. Only those of `stream:all` are `timed`, and the rest just
    widen their node's extent. `work` has each kernel and transfer once, in nanoseconds, wherever it is listed.
    """

    def __init__(self, trace: Trace, nodes: Nodes, steps: Array | None) -> None:
        """Adds to `nodes` those that have records in these steps, or in any."""
        self.trace, self._nodes = trace, nodes
        self.devices: dict[str, int] = {}
        spans, events = trace.spans, trace.device_events
        events = events.take(~events["saved"] & (steps is None or np.isin(events["step"], steps)))
        self._event_phases = events["phase"]

        is_used = np.zeros(len(trace.names.nodes), bool)
        is_used[spans["node"] if steps is None else spans["node"][np.isin(spans["step"], steps)]] = True
        is_used[trace.marks["node"] if steps is None else trace.marks["node"][np.isin(trace.marks["step"], steps)]] = (
            True
        )
        is_used[events["node"]], is_used[NO_NODE] = True, False
        self.number_of = np.full(len(is_used), NONE)  # The index is the trace's own node id.
        used = np.flatnonzero(is_used).tolist()
        self.number_of[used] = [nodes.add_recorded(trace, node) for node in used]
        self.device_of = self._devices_of_nodes()
        self.is_op = trace.names.of_nodes("is_op")

        parts = [self._of_events(events), *self._of_saved()]
        self.listed, self.work = (stacked([part[side] for part in parts]) for side in (0, 1))
        self._own_nodes = events["node"]
        nodes.finish_batch(trace, self.number_of)

    def has_run(self) -> Array:
        """Whether each span has a start. tfprof takes neither time nor memory from a record that has no start."""
        result: Array = self.trace.spans["start"] > 0
        return result

    @functools.cached_property
    def span_phases(self) -> Array:
        """An op has its own. One of the program's nodes has the phase that took nearly all of its time, if any did."""
        spans = self.trace.spans
        phases = self._node_phases[spans["node"]]
        stretches = self.trace.phases.take(self.trace.phases["phase"] < Phase.GARBAGE_COLLECTION)
        if len(stretches):
            rows = np.flatnonzero(~self.is_op[spans["node"]] & ~spans["saved"])
            starts, ends = spans["start"][rows], spans["end"][rows]
            margins = ((ends - starts) * (1 - _NEARLY_ALL)).astype(np.int64)
            first, middle, last = (
                phases_at(at, stretches) for at in (starts + margins, starts + (ends - starts) // 2, ends - margins)
            )
            phases[rows] = np.where((first == middle) & (middle == last), middle, Phase.OTHER)
        return phases

    def device_phases(self, table: Table) -> Array:
        """Return the phase of each row of `listed` or `work`. Both begin with the trace's own events."""
        phases = np.zeros(len(table), np.uint8)
        if len(table) > len(self._own_nodes):
            phases[:] = np.append(self._nodes.phases, np.uint8(Phase.OTHER))[table["node"]]
        of_ops = self._node_phases[self._own_nodes]
        phases[: len(of_ops)] = np.where(of_ops != Phase.OTHER, of_ops, self._event_phases)
        return phases

    @functools.cached_property
    def _node_phases(self) -> Array:
        own = self.trace.names.of_nodes("phase").astype(np.uint8)
        is_foreign = np.array([bool(info.device) for info in self.trace.names.nodes])
        if not is_foreign.any():
            return own
        return np.where(is_foreign, np.append(self._nodes.phases, np.uint8(Phase.OTHER))[self.number_of], own)

    def _device(self, name: str) -> int:
        return self.devices.setdefault(name.lower(), len(self.devices))

    def _devices_of_nodes(self) -> Array:
        """One of ours belongs on the GPU that it used most, or else on the CPU."""
        events, task = self.trace.device_events, task_name(self.trace.process.rank)
        groups = Groups(events["node"], events["device"])
        nodes, gpus = groups.first(events["node"]), groups.first(events["device"])
        busiest = Groups(nodes).argmax(groups.sum(events["end"] - events["start"]))
        gpu_of = dict(zip(nodes[busiest].tolist(), gpus[busiest].tolist(), strict=True))
        device = functools.cache(lambda given, gpu: self._device(given or device_name(task, gpu)))
        return np.array([device(info.device, gpu_of.get(at, -1)) for at, info in enumerate(self.trace.names.nodes)])

    def _of_events(self, events: Table) -> tuple[Table, Table]:
        owners = {"node": self.number_of[events["node"]], "step": events["step"]}
        if len(unowned := np.flatnonzero(events["node"] == NO_NODE)):
            labels, of_event = device_event_labels(dataclasses.replace(self.trace, device_events=events.take(unowned)))
            owners["node"][unowned] = np.array(list(map(self._nodes.add_unowned, labels)))[of_event]
        durations, is_compute = events["end"] - events["start"], events["on_stream_all"]
        rows = Groups(events["device"], is_compute)
        devices = [
            self._device(f"{device_name('', gpu)}/{'stream:all' if computes else 'memcpy'}")
            for gpu, computes in zip(
                rows.first(events["device"]).tolist(), rows.first(is_compute).tolist(), strict=True
            )
        ]
        listed = {
            "device": rows.spread(np.array(devices, np.int64)),
            "start": events["start"] // 1000,
            "micros": (durations + 500) // 1000,
            "timed": is_compute,
        }
        return Table(owners | listed), Table(owners | {"ns": durations, "is_transfer": ~is_compute})

    def _of_saved(self) -> Iterator[tuple[Table, Table]]:
        activities, owners, transfers = Activities(), list[int](), list[bool]()
        named = functools.cache(lambda name: self._nodes.owner(name.decode()))
        for batch in batches(self.trace.saved, *HARDWARE_AND_OTHER):
            if not len(records := batch.records):
                continue
            decode(records)
            events = activities.among(records, batch.devices)
            if added := activities.kinds[len(owners) :]:
                transfers += map(_is_transfer, added)
                owners += map(self._owner, added, transfers[len(owners) :])
            work = {
                "node": np.array(owners, np.int64)[events["activity"]],
                "step": events["step"],
                "ns": events["duration"],
                "is_transfer": np.array(transfers, bool)[events["activity"]],
            }
            is_timed = np.array([parse_device(name).row is Row.ALL_STREAMS for name in batch.devices], bool)
            listed = {
                "node": np.fromiter(map(named, records["name"].tolist()), np.int64, len(records)),
                "step": records["step"],
                "device": np.array(list(map(self._device, batch.devices)), np.int64)[records["device"]],
                "start": records["start"] // 1000,
                "micros": records["micros"],
                "timed": is_timed[records["device"]],
            }
            yield Table(listed).take(listed["node"] != NONE), Table(work)

    def _owner(self, activity: Activity, transfers: bool) -> int:
        if not transfers:
            return self._nodes.add_kernel_owner(activity.record_name)
        number = self._nodes.owner(activity.record_name)
        return self._nodes.owner(activity.label) if number == NONE else number  # Where TensorFlow 1.x names it.


def _is_transfer(activity: Activity) -> bool:
    """The tracer of TensorFlow 2.0 lists them in `stream:all`."""
    return activity.kind in (DeviceKind.COPY, DeviceKind.MEMSET) or is_transfer(activity.record_name)
