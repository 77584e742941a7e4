"""tfprof's saved profile, from traces."""

from collections.abc import Sequence

import numpy as np

from stepstats.analysis.profile.figures import COLUMN
from stepstats.analysis.profile.model import Node
from stepstats.analysis.profile.nodes import NONE
from stepstats.analysis.profile.profile import Profile
from stepstats.analysis.profile.runs import Runs
from stepstats.protos import ProfileNode, ProfileProto
from stepstats.trace.model import NO_STEP, Trace


def to_profile_proto(traces: Trace | Sequence[Trace], step: int | None = None) -> ProfileProto:
    """One step, or else all those of the highest level: tfprof averages as if every step held the same records.

    If several processes have a step of one number, the steps are numbered anew, one process after another.
    Raises IndexError for a step that is not there.
    """
    traces = [traces] if isinstance(traces, Trace) else traces
    profile = Profile(_most_detailed(traces) if step is None else traces, step=step)
    nodes, message = profile.nodes, ProfileProto(id_to_string=profile.nodes.log.id_to_string)
    string_ids = {text: number for number, text in message.id_to_string.items()}
    for node in profile:
        _describe(message.nodes[nodes.numbers[node.name]], node, profile, string_ids)
    message.id_to_string.update({number: text for text, number in string_ids.items()})
    message.has_trace = any(node.trace.traces for node in message.nodes.values())

    steps = [(part, number) for part, _, own in profile.parts() for number in own.every.numbers.tolist()]
    numbers = [number for _, number in steps]
    if len(set(numbers)) < len(numbers) or NO_STEP in numbers:
        numbers = list(range(len(numbers)))
    number_of, on_gpu, with_kernels = dict(zip(steps, numbers, strict=True)), set(), set()
    for part, node_number, runs in profile.runs(np.ones(len(nodes), bool)):
        _add_runs(message.nodes[node_number], number := number_of[part, runs.step], runs)
        if any("gpu" in device for device in runs.cpu_execs):
            on_gpu.add(number)
        if any(device.endswith(("stream:all", "memcpy")) for device in runs.devices):
            with_kernels.add(number)
    message.steps.extend(sorted(numbers))
    message.miss_accelerator_stream = bool(on_gpu - with_kernels)
    return message


def _most_detailed(traces: Sequence[Trace]) -> Sequence[Trace]:
    grades = []
    for trace in traces:
        steps, recorded = trace.steps, np.concatenate((trace.spans["step"], trace.device_events["step"]))
        is_sound = (steps["error"] == 0) & ~steps["incomplete"]
        grades.append(np.isin(steps["number"], recorded) * (1 + 8 * is_sound.astype(np.int64) + steps["level"]))
    best = max((int(each.max(initial=0)) for each in grades), default=0)
    if not best:
        return traces
    return [
        trace if (own == best).all() else trace.select_steps(trace.steps["number"][own == best])
        for trace, own in zip(traces, grades, strict=True)
    ]


def _describe(message: ProfileNode, node: Node, profile: Profile, string_ids: dict[str, int]) -> None:
    nodes = profile.nodes
    message.id = number = nodes.numbers[node.name]
    message.name, message.op, message.host_device = node.name, node.op, node.host_device
    message.canonical_device = "".join(node.devices[:1])
    message.op_types.extend(node.op_types)
    message.shape.extend(node.shape)
    flops, runs = (int(profile.figures[number, COLUMN[name]]) for name in ("float_ops", "run_count"))
    message.float_ops = int(nodes.logged_flops[number]) or flops // max(runs, 1)
    for slot, (producer, port) in enumerate(nodes.inputs(number)):
        if producer != NONE:
            message.inputs[slot], message.src_output_index[producer] = producer, port
    for slot, shape in node.output_shapes.items():
        message.output_shapes[slot].int64_values.extend(shape)
    if not node.inputs:  # Otherwise tfprof finds them at the producers.
        for slot, shape in node.input_shapes.items():
            message.input_shapes[slot].int64_values.extend(shape)
    for key, value in node.attrs.items():
        message.attrs[key].CopyFrom(value)

    if (logged := nodes.logged_stack(number)) is not None:
        message.trace.CopyFrom(logged)
        return
    first_free = max(nodes.log.id_to_string, default=0) + 1 if node.call_stack else 0
    for line in node.call_stack:
        file, function, no_text = (
            string_ids.setdefault(text, first_free + len(string_ids)) for text in (line.file, line.function, "")
        )
        message.trace.traces.add(
            lineno=line.line, func_start_line=line.function_line, file_id=file, function_id=function, line_id=no_text
        )


def _add_runs(node: ProfileNode, step: int, runs: Runs) -> None:
    """As tfprof does, it keeps the history and the bytes in use only of allocators with "GPU" in their names."""
    message = node.execs[step]
    message.run_count, message.all_start_micros = runs.run_count, runs.all_start_micros
    message.latest_end_micros = min(runs.latest_end_micros, 2**63 - 1)
    message.devices.extend(sorted(runs.devices))
    for times, by_device in ((message.cpu_execs, runs.cpu_execs), (message.accelerator_execs, runs.accelerator_execs)):
        for device, executions in by_device.items():
            for execution in executions:
                times[device].times.add(int64_values=execution)
    for _, executions_memory in sorted(runs.memory_execs.items()):
        for memory in executions_memory:
            sizes = dict(zip(memory._fields, memory[:-2], strict=False))
            in_use = max((size for allocator, size in memory.bytes_in_use.items() if "GPU" in allocator), default=0)
            added = message.memory_execs.add(allocator_bytes_in_use=in_use, **sizes)
            for slot, output in memory.outputs.items():
                added.output_memory[slot].bytes, added.output_memory[slot].ptr = output
    for allocation in runs.allocations:
        if "GPU" in allocation.allocator:
            message.allocations.add(alloc_micros=allocation.micros, alloc_bytes=allocation.bytes)
