"""Converts a Trace to StepStats, laid out as TensorFlow's tools expect."""

from collections.abc import Mapping

import numpy as np

from stepstats.formats.tensorflow.step_stats_activities import CUDA_EVENTS_LABEL
from stepstats.protos import DeviceStepStats, NodeExecStats, StepStats
from stepstats.trace.devices import device_name, task_name
from stepstats.trace.model import COPY_KINDS, NO_NODE, DeviceKind, NodeInfo, Trace
from stepstats.trace.table import Groups

DEFAULT_OP = "Node"


class StepStatsWriter:
    def __init__(self) -> None:
        self.message = StepStats()
        self._entries: dict[str, DeviceStepStats] = {}

    def add(self, trace: Trace, gpus: Mapping[str, int], *, qualify_hardware: bool = False) -> None:
        """`gpus` says on which GPU each node belongs; the others go on the CPU.

        tfprof drops the records of a node that changes device, so the caller decides that once for the
        whole run. With `qualify_hardware`, streams carry their task's name, which tells ranks apart.
        """
        task = task_name(trace.process.rank)
        records = self._add_spans(trace, task, gpus)
        _add_memory(trace, records)
        _add_outputs(trace, records)
        self._add_learned_nodes(trace, task, gpus)
        self._add_device_events(trace, task if qualify_hardware else "")
        for saved in trace.saved:
            for entry in StepStats.FromString(saved.step_stats).dev_stats:
                self._entry(entry.device).MergeFrom(entry)

    def _entry(self, device: str) -> DeviceStepStats:
        if device not in self._entries:
            self._entries[device] = self.message.dev_stats.add(device=device)
        return self._entries[device]

    def _add_spans(self, trace: Trace, task: str, gpus: Mapping[str, int]) -> dict[int, NodeExecStats]:
        """Returns the records of the spans that have memory or outputs, by row."""
        order = np.argsort(trace.spans["start"], kind="stable")
        order = order[~trace.spans["saved"][order]]
        spans = trace.spans.take(order)
        spans["row"] = order
        detailed = {*trace.memory["span"].tolist(), *trace.outputs["span"].tolist()}

        templates: dict[tuple[int, int], tuple[DeviceStepStats, NodeExecStats]] = {}
        for node_id, thread_id in dict.fromkeys(spans.rows("node", "thread")):
            node, thread = trace.names.nodes[node_id], trace.names.threads[thread_id]
            entry = self._entry(device_name(task, gpus.get(node.name, -1)))
            short_id = thread.native_id & 0xFFFFFFFF  # PyTorch's traces can have a pthread's address.
            entry.thread_names[short_id] = thread.name
            template = NodeExecStats(node_name=node.name, timeline_label=_label(node), thread_id=short_id)
            templates[node_id, thread_id] = entry, template

        records = {}
        columns = "row", "node", "thread", "start", "end", "self_ns", "self_micros"
        for row, node_id, thread_id, start, end, self_ns, self_micros in spans.rows(*columns):
            entry, template = templates[node_id, thread_id]
            record = entry.node_stats.add()
            record.CopyFrom(template)
            # tfprof adds a scope's children to its own time, so op_end leaves them out. Timelines draw all_end.
            _set_times(record, start, end, self_ns, self_micros)
            if row in detailed:
                records[row] = record
        return records

    def _add_learned_nodes(self, trace: Trace, task: str, gpus: Mapping[str, int]) -> None:
        """TensorFlow's tools ignore the kernels of a node that has no record of its own, so each gets an empty one."""
        events = trace.device_events.take(trace.device_events["learned"])
        groups = Groups(events["step"], events["node"])
        firsts = events.take(groups.first(np.arange(len(events))))
        for node_id, launch, start, gpu in firsts.rows("node", "launch", "start", "device"):
            node = trace.names.nodes[node_id]
            entry = self._entry(device_name(task, gpus.get(node.name, gpu)))
            record = entry.node_stats.add(node_name=node.name, timeline_label=_label(node))
            _set_times(record, launch or start, launch or start, 0, 0)

    def _add_device_events(self, trace: Trace, task: str) -> None:
        events = trace.device_events
        events = events.take(~events["saved"] & (events["end"] > 0))
        events = events.take(np.argsort(events["start"], kind="stable"))
        columns = [
            "start",
            "end",
            "kind",
            "copy_kind",
            "name",
            "device",
            "stream",
            "bytes",
            "grid",
            "block",
            "node",
            "on_stream_all",
        ]
        for start, end, kind, copy, name, gpu, stream, size, grid, block, node_id, is_compute in events.rows(*columns):
            node = trace.names.nodes[node_id]
            activity, op = trace.names.strings[name], _op(node)
            if kind == DeviceKind.KERNEL:
                label = "{} grid:{},{},{} block:{},{},{}".format(activity, *grid, *block)
            elif kind == DeviceKind.INTERVAL:
                label = activity = CUDA_EVENTS_LABEL
            else:
                direction = COPY_KINDS[copy] if copy < len(COPY_KINDS) else ""
                activity = op = "MEMSET" if kind == DeviceKind.MEMSET else f"MEMCPY{direction}"
                label = f"{activity} {size} bytes"

            gpu_name = device_name(task, gpu)
            record = self._entry(f"{gpu_name}/stream:{stream}").node_stats.add(
                node_name=activity if node_id == NO_NODE else f"{node.name}:{op}", timeline_label=label
            )
            _set_times(record, start, end, end - start, (end - start + 500) // 1000)
            self._entry(f"{gpu_name}/stream:all" if is_compute else f"{gpu_name}/memcpy").node_stats.append(record)


def _label(node: NodeInfo) -> str:
    return f"{node.name} = {_op(node)}({', '.join(node.inputs)})"


def _op(node: NodeInfo) -> str:
    return node.op or DEFAULT_OP


def _set_times(record: NodeExecStats, start: int, end: int, own_ns: int, own_micros: int) -> None:
    record.all_start_nanos = start
    record.all_end_rel_nanos = end - start
    record.op_end_rel_nanos = own_ns
    record.all_start_micros = start // 1000
    # A difference of truncated stamps keeps a child inside its parent on the timeline.
    record.all_end_rel_micros = max(end // 1000 - start // 1000, own_micros)
    record.op_end_rel_micros = own_micros


def _add_memory(trace: Trace, records: Mapping[int, NodeExecStats]) -> None:
    uses = {}
    columns = "span", "allocator", "total_bytes", "peak_bytes", "live_bytes", "in_use_bytes"
    for span, allocator, total, peak, live, in_use in trace.memory.rows(*columns):
        if span in records:
            uses[span, allocator] = records[span].memory.add(
                allocator_name=trace.names.strings[allocator],
                total_bytes=total,
                peak_bytes=peak,
                live_bytes=live,
                allocator_bytes_in_use=in_use,
            )
            records[span].memory_stats.temp_memory_size = int(trace.spans["temporary_bytes"][span])
            records[span].memory_stats.persistent_memory_size = int(trace.spans["persistent_bytes"][span])
    for span, allocator, time, size in trace.allocations.rows("span", "allocator", "time", "bytes"):
        if (span, allocator) in uses:
            uses[span, allocator].allocation_records.add(alloc_micros=time // 1000, alloc_bytes=size)


def _add_outputs(trace: Trace, records: Mapping[int, NodeExecStats]) -> None:
    columns = "span", "slot", "dtype", "rank", "dims", "bytes", "allocation_id", "allocator"
    for span, slot, dtype, rank, dims, size, allocation_id, allocator in trace.outputs.rows(*columns):
        if span not in records:
            continue
        tensor = records[span].output.add(slot=slot).tensor_description
        tensor.dtype = dtype
        tensor.shape.unknown_rank = rank < 0
        for dim in dims[: max(rank, 0)]:
            tensor.shape.dim.add(size=dim)
        allocation = tensor.allocation_description
        allocation.requested_bytes = allocation.allocated_bytes = size
        allocation.allocation_id = allocation_id
        allocation.allocator_name = trace.names.strings[allocator]
