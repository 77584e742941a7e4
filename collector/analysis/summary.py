"""Where the time and the memory went. docs/commands.md defines each figure."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collector.analysis.machine import GpuSummary, summarize_gpus
from collector.analysis.measured_steps import measured_steps
from collector.analysis.node_summary import (
    NodeSummary,
    TimeInNoNode,
    nodes_in_steps,
    nodes_outside_steps,
    with_descendants,
)
from collector.analysis.op_summary import OpSummary, PhaseSummary, summarize_ops, summarize_phases
from collector.trace.devices import device_name, task_name
from collector.trace.intervals import union_length
from collector.trace.model import NO_NODE, UNKNOWN, DeviceKind, GpuSource, Level, Trace
from collector.trace.steps import step_times
from collector.trace.table import Array, Groups, Table

_COMMUNICATION_KERNEL = re.compile(r"(?<![a-z])[nr]ccl", re.IGNORECASE)
_TOP_KERNELS = 20


@dataclass
class Spread:
    samples: int
    mean_ns: int
    p50_ns: int
    p90_ns: int
    p99_ns: int
    max_ns: int


@dataclass
class DeviceFigures:
    device_events: int
    span_ns: int
    busy_ns: int
    communication_ns: int
    exposed_communication_ns: int
    unattributed_ns: int
    inferred_ns: int
    learned_ns: int
    untimed_events: int
    early_events: int


@dataclass
class DeviceSummary(DeviceFigures):
    device: str


@dataclass
class KernelSummary:
    name: str
    count: int
    total_ns: int


@dataclass
class ProcessSummary:
    rank: int
    pid: int
    steps: int
    model: str | None
    world_size: int | None


@dataclass
class Summary(DeviceFigures):
    """`dataclasses.asdict` of this is the JSON of `stepstats summary`. None means "not measured"."""

    steps: int
    dropped_records: int
    damaged_bytes: int
    incomplete_steps: int
    steps_by_level: dict[str, int]
    steps_by_gpu_source: dict[str, int]
    steps_by_error: dict[str, int]
    step_time: Spread | None
    step_time_is_upper_bound: bool
    step_time_is_inflated: bool
    steps_outlasted_by_jax: int
    gpu_step_time: Spread | None
    input_wait: Spread | None
    overhead: Spread | None
    host_peak_bytes: int | None
    device_peak_bytes: int | None
    processes: list[ProcessSummary]
    devices: list[DeviceSummary]
    nodes: list[NodeSummary]
    time_in_no_node: TimeInNoNode | None
    nodes_outside_steps: list[NodeSummary]
    phases: list[PhaseSummary]
    ops: list[OpSummary]
    flops: int | None
    ops_without_flops: list[str]
    trainable_parameters: dict[str, int]
    memory_at_peak: list[dict[str, Any]]
    collectives: list[dict[str, Any]]
    gpus: list[GpuSummary]
    alerts: list[dict[str, Any]]
    kernels: list[KernelSummary]
    messages: list[str]
    memory_reports: list[dict[str, Any]]


def summarize(traces: Trace | Sequence[Trace]) -> Summary:
    traces = [traces] if isinstance(traces, Trace) else traces
    steps = Table({name: np.concatenate([trace.steps[name] for trace in traces]) for name in Trace().steps.columns})
    steps["time"], steps["longest_time"] = map(np.concatenate, zip(*map(step_times, traces), strict=True))
    devices = [device for trace in traces for device in _devices(trace)]

    steps_of_rank: Counter[int] = Counter()
    for trace in traces:
        steps_of_rank[trace.process.rank] += len(trace.steps)
    # A step that failed is cut short, and tracking slows an `ops` step down.
    is_whole = steps["error"] == 0
    is_plain = is_whole & (steps["level"] != Level.OPS)
    timed = steps.take(is_plain if is_plain.any() else is_whole)

    step_time = _spread(timed["time"])
    daemons = {id(samples): samples for trace in traces for samples in trace.samples}
    measured = measured_steps(traces)
    nodes, time_in_no_node = nodes_in_steps(traces, measured)
    ops = summarize_ops(traces, measured)
    flops = [node.flops for node in nodes if not node.depth and node.flops is not None]
    return Summary(
        steps=max(steps_of_rank.values(), default=0),
        **{name: sum(getattr(device, name) for device in devices) for name in DeviceFigures.__annotations__},
        dropped_records=sum(trace.dropped_records for trace in traces),
        damaged_bytes=sum(trace.damaged_bytes for trace in traces),
        incomplete_steps=int(steps["incomplete"].sum()),
        steps_by_level=_count_by(steps["level"][steps["overhead_ns"] != UNKNOWN], Level),
        steps_by_gpu_source=_count_by(steps["gpu_source"], list(GpuSource)[1:]),
        steps_by_error=dict(
            Counter(trace.names.strings[error] for trace in traces for error in trace.steps["error"].tolist() if error)
        ),
        step_time=step_time or _spread(timed["longest_time"]),
        step_time_is_upper_bound=step_time is None and bool(len(timed)),
        step_time_is_inflated=bool(len(timed) and not is_plain.any()),
        steps_outlasted_by_jax=int(steps["ended_behind"].sum()),
        gpu_step_time=_spread(timed["gpu_ns"]),
        input_wait=_spread(timed["input_wait_ns"]),
        overhead=_spread(timed["overhead_ns"]),
        host_peak_bytes=_largest(steps["host_peak_bytes"]),
        device_peak_bytes=_largest(steps["device_peak_bytes"]),
        processes=[
            ProcessSummary(
                trace.process.rank,
                trace.process.pid,
                len(trace.steps),
                _last(trace, "model"),
                _last(trace, "world_size"),
            )
            for trace in traces
        ],
        devices=devices,
        nodes=nodes,
        time_in_no_node=time_in_no_node,
        nodes_outside_steps=nodes_outside_steps(traces),
        phases=summarize_phases(traces, measured),
        ops=ops,
        flops=sum(flops) if flops else None,
        ops_without_flops=[each.op for each in ops if each.flops is None],
        trainable_parameters=_parameters(traces),
        memory_at_peak=_of_last_ops_step(traces, "peaks"),
        collectives=_of_last_ops_step(traces, "collectives"),
        gpus=summarize_gpus(traces),
        alerts=[note.body for samples in daemons.values() for note in samples.notes if note.kind == "alert"],
        kernels=_kernels(traces),
        messages=list(dict.fromkeys(message for trace in traces for message in trace.bodies("message"))),
        memory_reports=[
            {"rank": trace.process.rank, "step": note.step, **note.body}
            for trace in traces
            for note in trace.notes
            if note.kind == "memory_report"
        ],
    )


def _last(trace: Trace, kind: str) -> Any:
    return next(reversed(trace.bodies(kind)), None)


def _parameters(traces: Sequence[Trace]) -> dict[str, int]:
    """Each module's, with those inside it, over the modules of all ranks. The total is under ""."""
    own = {path: count for trace in traces for path, count in (_last(trace, "parameters") or {}).items()}
    totals = {path: round(count) for path, count in with_descendants(own).items()}
    return totals | {"": sum(own.values())} if own else {}


def _of_last_ops_step(traces: Sequence[Trace], kind: str) -> list[dict[str, Any]]:
    latest = {trace.process.rank: note for trace in traces for note in trace.notes if note.kind == kind}
    return [{"rank": rank, "step": note.step, **entry} for rank, note in latest.items() for entry in note.body]


def _count_by(values: Array, choices: Iterable[Level | GpuSource]) -> dict[str, int]:
    return {choice.name.lower(): count for choice in choices if (count := int((values == choice).sum()))}


def _largest(values: Array) -> int | None:
    return largest if (largest := int(values.max(initial=UNKNOWN))) != UNKNOWN else None


def _spread(values: Array) -> Spread | None:
    values = values[values != UNKNOWN]
    if not len(values):
        return None
    percentiles = np.percentile(values, (50, 90, 99, 100), method="inverted_cdf").tolist()
    return Spread(len(values), round(float(values.mean())), *percentiles)


def _activities(trace: Trace) -> Table:
    """Kernels, copies and memsets. An interval between CUDA events does not say when the GPU was busy."""
    return trace.device_events.take(trace.device_events["kind"] != DeviceKind.INTERVAL)


def _devices(trace: Trace) -> Iterable[DeviceSummary]:
    events = _activities(trace)
    names = np.unique(events["name"]).tolist()
    collectives = [name for name in names if _COMMUNICATION_KERNEL.search(trace.names.strings[name])]
    groups = Groups(events["host"], events["device"])
    for start, size in zip(groups.starts, groups.sizes, strict=True):
        own = events.take(groups.order[start : start + size])
        task = trace.names.strings[own["host"][0]] or task_name(trace.process.rank)
        yield _device(device_name(task, int(own["device"][0])), own, collectives)


def _device(name: str, events: Table, collectives: list[int]) -> DeviceSummary:
    timed = events.take(events["start"] > 0)
    starts, ends = timed["start"], timed["end"]

    def covered(mask: Array) -> int:
        return union_length(starts[mask], ends[mask])

    is_collective = np.isin(timed["name"], collectives)
    is_compute = (timed["kind"] == DeviceKind.KERNEL) & ~is_collective
    return DeviceSummary(
        device=name,
        device_events=len(events),
        span_ns=int(ends.max() - starts.min()) if len(timed) else 0,
        busy_ns=union_length(starts, ends),
        communication_ns=covered(is_collective),
        exposed_communication_ns=covered(is_collective | is_compute) - covered(is_compute),
        unattributed_ns=covered(timed["node"] == NO_NODE),
        inferred_ns=covered(timed["inferred"]),
        learned_ns=covered(timed["learned"]),
        untimed_events=len(events) - len(timed),
        early_events=int((starts < timed["launch"]).sum()),
    )


def _kernels(traces: Sequence[Trace]) -> list[KernelSummary]:
    totals: defaultdict[str, KernelSummary] = defaultdict(lambda: KernelSummary("", 0, 0))
    for trace in traces:
        kernels = trace.device_events.take(trace.device_events["kind"] == DeviceKind.KERNEL)
        groups = Groups(kernels["name"])
        durations = groups.sum(kernels["end"] - kernels["start"])
        for name_id, count, duration in zip(groups.first(kernels["name"]), groups.sizes, durations, strict=True):
            total = totals[trace.names.strings[name_id]]
            total.count += int(count)
            total.total_ns += int(duration)
    heaviest = sorted(totals.items(), key=lambda item: -item[1].total_ns)[:_TOP_KERNELS]
    return [KernelSummary(_demangled(name), total.count, total.total_ns) for name, total in heaviest]


def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    import pycxxfilt

    try:
        return str(pycxxfilt.demangle(name) or name)
    except ValueError:
        return name
