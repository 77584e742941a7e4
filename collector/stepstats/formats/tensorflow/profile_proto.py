"""Takes tfprof's saved profile apart, into what it was made from: a graph, an op log and each step's records."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from stepstats.protos import (
    DeviceStepStats,
    GraphDef,
    NodeExecStats,
    OpLogProto,
    ProfileNode,
    ProfileProto,
    StepStats,
    TensorShapeProto,
)
from stepstats.trace.devices import Row, parse_device

if TYPE_CHECKING:
    from stepstats.protos.profile_pb2 import ExecMemory, ExecProfile

_UNTIMED_ROW = "/host:CPU"


def shape_as_list(shape: TensorShapeProto) -> tuple[int, ...]:
    """As tfprof has shapes: (1,) for a scalar, and empty if the rank is unknown."""
    return tuple([dim.size for dim in shape.dim]) or (() if shape.unknown_rank else (1,))


def shape_as_message(sizes: Sequence[int]) -> TensorShapeProto:
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in sizes], unknown_rank=not sizes)


def graph_of(profile: ProfileProto) -> GraphDef:
    """The nodes that tfprof made up from the names of records are left out, for the records to bring back."""
    graph = GraphDef()
    consumed = {producer for node in profile.nodes.values() for producer in node.inputs.values()}
    for number, node in sorted(profile.nodes.items()):
        if node.op == node.name and node.execs and not (node.inputs or node.attrs or number in consumed):
            continue
        definition = graph.node.add(name=node.name, op=node.op)
        for _, producer in sorted(node.inputs.items()):
            if producer in profile.nodes:
                port = node.src_output_index.get(producer, 0)
                definition.input.append(profile.nodes[producer].name + (f":{port}" if port > 0 else ""))
        for key, value in node.attrs.items():
            definition.attr[key].CopyFrom(value)
        if node.shape and "shape" not in node.attrs:
            definition.attr["shape"].shape.CopyFrom(shape_as_message(node.shape))
        if node.output_shapes and "_output_shapes" not in node.attrs:
            shapes = (shape_as_message(sizes.int64_values) for _, sizes in sorted(node.output_shapes.items()))
            definition.attr["_output_shapes"].list.shape.extend(shapes)
    return graph


def op_log_of(profile: ProfileProto) -> OpLogProto:
    log = OpLogProto(id_to_string=profile.id_to_string)
    for _, node in sorted(profile.nodes.items()):
        types = [each for each in node.op_types if each not in (node.op, node.canonical_device)]
        if types or node.float_ops or node.trace.traces:
            log.log_entries.add(name=node.name, float_ops=node.float_ops, types=types, code_def=node.trace)
    return log


def steps_of(profile: ProfileProto) -> Iterator[tuple[int, StepStats]]:
    """Yield each step's number and records, in order. Raises ValueError for a malformed profile."""
    steps: defaultdict[int, _Step] = defaultdict(_Step)
    for _, node in sorted(profile.nodes.items()):
        label = f"{node.name} = {node.op}({', '.join(_input_names(profile, node))})"
        for number, runs in node.execs.items():
            steps[number].add(node.name, label, runs)
    return ((number, steps[number].message) for number in sorted(steps))


def _input_names(profile: ProfileProto, node: ProfileNode) -> list[str]:
    return [profile.nodes[producer].name for _, producer in sorted(node.inputs.items()) if producer in profile.nodes]


class _Step:
    def __init__(self) -> None:
        self.message = StepStats()
        self._entries: dict[str, DeviceStepStats] = {}

    def add(self, name: str, label: str, runs: "ExecProfile") -> None:
        on_host, on_gpu = (
            [
                self._record(device, name, own_label, *time.int64_values)
                for device, times in sorted(by_device.items())
                for time in times.times
            ]
            for by_device, own_label in ((runs.cpu_execs, label), (runs.accelerator_execs, ""))
        )
        is_on_gpu = any(parse_device(device).gpu >= 0 for device in runs.cpu_execs)
        for record, memory in zip(on_host, runs.memory_execs, strict=False):
            _add_memory(record, memory, is_on_gpu or bool(runs.allocations))
        if on_host and runs.allocations:
            use = on_host[0].memory[0] if on_host[0].memory else on_host[0].memory.add(allocator_name="GPU")
            use.allocation_records.extend(runs.allocations)

        # Of records that added no time, the profile keeps only their devices and how far they reached.
        rows = {device: parse_device(device).row for device in runs.devices}
        for device, row in rows.items():
            if row is Row.NODES and device not in runs.cpu_execs:
                self._record(device, name, label, 0, 0)
        records = on_host + on_gpu
        timed = [(each.all_start_micros, each.all_start_micros + max(each.op_end_rel_micros, 1)) for each in records]
        first, last = min((start for start, _ in timed), default=0), max((end for _, end in timed), default=0)
        if (first, last) != (runs.all_start_micros, runs.latest_end_micros):
            device = next((device for device, row in rows.items() if row is Row.OTHER), _UNTIMED_ROW)
            self._record(device, name, "", runs.all_start_micros, runs.latest_end_micros - runs.all_start_micros)

    def _record(self, device: str, name: str, label: str, *time: int) -> NodeExecStats:
        if len(time) != 2:
            raise ValueError(f"a time of {name!r} is not a start and a duration")
        if device not in self._entries:
            self._entries[device] = self.message.dev_stats.add(device=device)
        return self._entries[device].node_stats.add(
            node_name=name,
            timeline_label=label,
            all_start_micros=time[0],
            op_end_rel_micros=time[1],
            all_end_rel_micros=time[1],
        )


def _add_memory(record: NodeExecStats, memory: "ExecMemory", is_on_gpu: bool) -> None:
    temporary = memory.host_temp_bytes + memory.accelerator_temp_bytes
    persistent = memory.host_persistent_bytes + memory.accelerator_persistent_bytes
    record.memory_stats.temp_memory_size, record.memory_stats.persistent_memory_size = temporary, persistent
    figures = {
        "total_bytes": memory.requested_bytes - temporary - persistent,
        "peak_bytes": memory.peak_bytes - temporary - persistent,
        "live_bytes": memory.residual_bytes - persistent,
        "allocator_bytes_in_use": memory.allocator_bytes_in_use,
    }
    if any(figures.values()):
        # The profile has lost the allocators' names. tfprof heeds the history only of one with "GPU" in its name.
        record.memory.add(allocator_name="GPU" if is_on_gpu or memory.allocator_bytes_in_use else "cpu", **figures)
    for slot, output in sorted(memory.output_memory.items()):
        tensor = record.output.add(slot=slot).tensor_description
        tensor.shape.unknown_rank = True
        block = tensor.allocation_description
        block.requested_bytes, block.allocated_bytes, block.ptr = output.bytes, output.bytes, output.ptr
    if memory.memory_micros == record.all_start_micros and record.op_end_rel_micros == 1:
        record.op_end_rel_micros = record.all_end_rel_micros = 0  # tfprof had counted 0 as 1.
