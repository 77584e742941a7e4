"""Running totals for each node, from which a cost model is read. They grow with nodes, not with steps."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from stepstats.analysis.costs.node_cost import AllocatorUse, NodeCost, OutputCost, TimeSource
from stepstats.analysis.totals.distributions import Distributions, Timing, grown
from stepstats.trace.devices import device_name, task_name
from stepstats.trace.model import NO_NODE, NO_STEP, UNKNOWN, DeviceKind, GpuSource, Level, NodeInfo, Trace
from stepstats.trace.table import Array, Groups, Table, lookup

_SOURCES = list(TimeSource)
_HARDWARE, _CUDA_EVENTS, _PARTIAL_HARDWARE, _HOST, _INFLATED_HOST = range(len(_SOURCES))

# Columns of CostTotals._sums and CostTotals._maxima.
_COUNT, _TRACED_COUNT, _TRANSFER_NS = range(3)
_MICROS, _INFLATED_MICROS, _FLOPS, _TEMPORARY, _PERSISTENT = range(5)


class NodeKey(NamedTuple):
    name: str
    device: str  # Another executor's, as it gave it. For our own nodes it is empty, and the rank stands in.
    rank: int


class CostTotals:
    def __init__(self) -> None:
        self.rows: dict[NodeKey, int] = {}
        self._infos: list[NodeInfo] = []
        self._rows_of_rank: defaultdict[int, list[int]] = defaultdict(list)
        self._times = Distributions()  # The series is row * len(_SOURCES) + source.
        self._sums: Array = np.empty((0, 3), np.int64)
        self._maxima: Array = np.empty((0, 5), np.int64)
        self._saw_gpu = False
        self._gpu_events: defaultdict[int, Counter[int]] = defaultdict(Counter)
        self._memory: defaultdict[int, dict[str, AllocatorUse]] = defaultdict(dict)
        self._outputs: defaultdict[int, dict[int, OutputCost]] = defaultdict(dict)

    def add(self, trace: Trace) -> None:
        """Each step must come whole, in one call."""
        events = trace.device_events
        is_owned = events["node"] != NO_NODE
        used = np.flatnonzero(np.bincount(np.concatenate((trace.spans["node"], events["node"][is_owned]))))
        row_of_node = np.full(len(trace.names.nodes), -1)
        for node in used.tolist():
            info = trace.names.nodes[node]
            row_of_node[node] = self._row(NodeKey(info.name, info.device, trace.process.rank), info)

        span_rows = row_of_node[trace.spans["node"]]
        self._add_spans(trace, span_rows)
        if is_owned.any():
            self._add_device_events(trace, row_of_node[events["node"]], is_owned)
            self._add_ops_events(trace, row_of_node, used)
        if len(trace.memory):
            self._add_memory(trace, span_rows[trace.memory["span"]])
        if len(trace.outputs):
            self._add_outputs(trace, span_rows)

    def merge(self, other: "CostTotals", keys: list[NodeKey] | None = None) -> None:
        """Add the totals of `other`, or of just these nodes, as steps that came after ours."""
        keys = list(other.rows) if keys is None else keys
        theirs = np.array([other.rows[key] for key in keys], np.int64)
        ours = np.array([self._row(key, other._infos[other.rows[key]]) for key in keys], np.int64)
        self._saw_gpu |= other._saw_gpu
        self._sums[ours] += other._sums[theirs]
        self._maxima[ours] = np.maximum(self._maxima[ours], other._maxima[theirs])

        new_series = np.full((len(other.rows), len(_SOURCES)), -1)
        new_series[theirs] = ours[:, None] * len(_SOURCES) + np.arange(len(_SOURCES))
        self._times.merge(other._times, new_series.ravel())

        for their_row, row in zip(theirs.tolist(), ours.tolist(), strict=True):
            if their_row in other._gpu_events:
                self._gpu_events[row] += other._gpu_events[their_row]
            for allocator, use in other._memory.get(their_row, {}).items():
                self._keep_largest_use(row, allocator, use)
            for slot, output in other._outputs.get(their_row, {}).items():
                self._keep_largest_output(row, slot, output)

    def gpus(self, rank: int) -> dict[str, int]:
        """For our own nodes that used a GPU, the one that they used most."""
        return {self._infos[row].name: gpu for row in self._rows_of_rank[rank] if (gpu := self._gpu(row)) >= 0}

    def node_costs(self) -> dict[NodeKey, NodeCost]:
        """Return each node's cost, in order of first appearance.

        Aliases are left to the caller, who knows the edges.
        """
        times: defaultdict[int, dict[TimeSource, Timing]] = defaultdict(dict)
        for series, timing in self._times.timings().items():
            row, source_index = divmod(series, len(_SOURCES))
            times[row][_SOURCES[source_index]] = timing

        costs = {}
        sums, maxima = self._sums.tolist(), self._maxima.tolist()
        for key, row in self.rows.items():
            if row not in times:
                continue
            source, timing = next(iter(times[row].items()))
            slowest = {TimeSource.HOST: maxima[row][_MICROS], TimeSource.INFLATED_HOST: maxima[row][_INFLATED_MICROS]}
            costs[key] = NodeCost(
                name=key.name,
                device=key.device or device_name(task_name(key.rank), self._gpu(row)),
                op=self._infos[row].op,
                inputs=self._infos[row].inputs,
                count=sums[row][_COUNT],
                times=times[row],
                compute_cost_micros=slowest.get(source, (timing.max_ns + 500) // 1000),
                may_lack_gpu_time=self._saw_gpu and not sums[row][_TRACED_COUNT],
                transfer_ns=sums[row][_TRANSFER_NS],
                flops=None if maxima[row][_FLOPS] == UNKNOWN else maxima[row][_FLOPS],
                temporary_bytes=max(maxima[row][_TEMPORARY], 0),
                persistent_bytes=max(maxima[row][_PERSISTENT], 0),
                memory=dict(self._memory.get(row, {})),
                outputs=dict(sorted(self._outputs.get(row, {}).items())),
            )
        return costs

    def _gpu(self, row: int) -> int:
        return self._gpu_events[row].most_common(1)[0][0] if row in self._gpu_events else -1

    def _row(self, key: NodeKey, info: NodeInfo) -> int:
        row = self.rows.setdefault(key, len(self.rows))
        if row == len(self._infos):
            self._infos.append(info)
            self._rows_of_rank[key.rank].append(row)
            self._sums, self._maxima = grown(self._sums, row + 1), grown(self._maxima, row + 1, UNKNOWN)
        elif info != (known := self._infos[row]):
            self._infos[row] = known._replace(op=info.op or known.op, inputs=info.inputs or known.inputs)
        return row

    def _add_spans(self, trace: Trace, rows: Array) -> None:
        spans = trace.spans
        is_inflated = (trace.of_steps("level", spans["step"], Level.STEPS) == Level.OPS) & ~spans["saved"]
        sources = np.where(is_inflated, _INFLATED_HOST, _HOST)
        self._add_times(rows, sources, spans["step"], np.arange(len(spans)), spans["self_ns"])
        np.add.at(self._sums[:, _COUNT], rows, 1)
        self._saw_gpu |= bool(trace.steps["gpu_source"].any() or (trace.steps["gpu_ns"] != UNKNOWN).any())
        is_traced = spans["saved"] | (
            trace.of_steps("gpu_source", spans["step"], trace.process.traces_between_steps) > 0
        )
        np.add.at(self._sums[:, _TRACED_COUNT], rows[is_traced], 1)
        for column, values in (
            (_MICROS, np.where(is_inflated, UNKNOWN, spans["self_micros"])),
            (_INFLATED_MICROS, spans["self_micros"]),
            (_FLOPS, spans["flops"]),
            (_TEMPORARY, spans["temporary_bytes"]),
            (_PERSISTENT, spans["persistent_bytes"]),
        ):
            np.maximum.at(self._maxima[:, column], rows, values)

    def _add_device_events(self, trace: Trace, rows: Array, is_owned: Array) -> None:
        events = trace.device_events
        durations = events["end"] - events["start"]
        is_transfer = is_owned & np.isin(events["kind"], (DeviceKind.COPY, DeviceKind.MEMSET))
        np.add.at(self._sums[:, _TRANSFER_NS], rows[is_transfer], durations[is_transfer])

        pairs, counts = np.unique(rows[is_owned] << 16 | events["device"][is_owned], return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            self._gpu_events[pair >> 16][pair & 0xFFFF] += count

        compute = np.flatnonzero(is_owned & events["on_stream_all"] & ((events["end"] > 0) | events["saved"]))
        steps = events["step"][compute]
        sources = np.where(events["kind"][compute] == DeviceKind.INTERVAL, _CUDA_EVENTS, _HARDWARE)
        sources[_may_be_partial(trace, steps, events["span"][compute])] = _PARTIAL_HARDWARE
        self._add_times(rows[compute], sources, steps, events["span"][compute], durations[compute])

    def _add_ops_events(self, trace: Trace, row_of_node: Array, used: Array) -> None:
        """A node of the program's keeps the kernels that ran in it, as it keeps its ops' time on the host."""
        events, enclosing_rows = trace.device_events, np.full(len(row_of_node), -1)
        for node in used.tolist():
            if within := trace.names.nodes[node].within:
                key = NodeKey(within, "", trace.process.rank)
                enclosing_rows[node] = self.rows[key] if key in self.rows else self._row(key, NodeInfo(within))
        if ((rows := enclosing_rows[events["node"]]) >= 0).any():
            self._add_device_events(trace, rows, rows >= 0)

        learned = events.take(events["learned"])  # They have no spans to count.
        executions = row_of_node[Groups(learned["node"], learned["step"]).first(learned["node"])]
        for column in (_COUNT, _TRACED_COUNT):
            np.add.at(self._sums[:, column], executions, 1)

    def _add_times(self, rows: Array, sources: Array, steps: Array, spans: Array, durations: Array) -> None:
        series = rows * len(_SOURCES) + sources
        samples = Groups(series, np.where(steps >= 0, steps, -2 - spans))
        self._times.add(samples.first(series), samples.sum(durations))

    def _add_memory(self, trace: Trace, rows: Array) -> None:
        groups = Groups(rows, trace.memory["allocator"])
        largest = Table({figure: groups.max(trace.memory[figure]) for figure in AllocatorUse._fields})
        largest["row"], largest["allocator"] = groups.first(rows), groups.first(trace.memory["allocator"])
        for row, allocator, *figures in largest.rows("row", "allocator", *AllocatorUse._fields):
            self._keep_largest_use(row, trace.names.strings[allocator], AllocatorUse(*figures))

    def _keep_largest_use(self, row: int, allocator: str, use: AllocatorUse) -> None:
        self._memory[row][allocator] = AllocatorUse(*map(max, use, self._memory[row].get(allocator, use)))

    def _add_outputs(self, trace: Trace, span_rows: Array) -> None:
        outputs = trace.outputs
        rows = span_rows[outputs["span"]]
        groups = Groups(rows, outputs["slot"])
        largest = outputs.take(groups.argmax(outputs["bytes"]))
        largest["row"] = groups.first(rows)
        largest["allocation_id"] = groups.last(outputs["allocation_id"])
        largest["persistent"] = groups.last(outputs["persistent"])
        columns = "row", "slot", "bytes", "dtype", "rank", "dims", "persistent", "allocation_id"
        for row, slot, size, dtype, rank, dims, persistent, allocation_id in largest.rows(*columns):
            shape = None if rank == UNKNOWN else tuple(dims[:rank])
            self._keep_largest_output(row, slot, OutputCost(size, dtype, shape, persistent, allocation_id))

    def _keep_largest_output(self, row: int, slot: int, latest: OutputCost) -> None:
        earlier = self._outputs[row].get(slot, latest)
        largest = latest if latest.bytes > earlier.bytes else earlier
        self._outputs[row][slot] = largest._replace(persistent=latest.persistent, allocation_id=latest.allocation_id)


def _may_be_partial(trace: Trace, steps: Array, spans: Array) -> Array:
    """Return, for device events of these steps and spans, whether others of the same sample may be missing."""
    # A step that was not traced has records only for as long as another, which was, overlapped it.
    is_untraced = trace.of_steps("gpu_source", steps, GpuSource.CUPTI) == GpuSource.NONE
    is_incomplete = trace.of_steps("incomplete", steps, False) > 0
    # A node that no step here contains was traced only in part, or may have had kernels in an earlier batch.
    is_uncontained = (spans >= 0) & (trace.of_steps("number", steps, NO_STEP) == NO_STEP)
    began_earlier = lookup(trace.spans["start"], spans, 0) <= trace.orphans_until
    is_traced_in_part = (steps == NO_STEP) & (not trace.process.traces_between_steps)
    result: Array = is_untraced | is_incomplete | (is_uncontained & (began_earlier | is_traced_in_part))
    return result
