"""Where the time and the memory went. docs/commands.md defines each figure."""

import copy
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepstats.analysis.advice.findings import Advice, Findings
from stepstats.analysis.steps.lateness import LateRank, least_waiting, suspects
from stepstats.analysis.summary.peak_flops import peak_flops
from stepstats.analysis.totals.devices import DeviceFigures, DeviceSummary
from stepstats.analysis.totals.gpus import GpuSummary, GpuUse
from stepstats.analysis.totals.nodes import NodeSummary, TimeInNoNode, with_descendants
from stepstats.analysis.totals.ops import OpSummary, PhaseSummary, op_summaries, phase_summaries
from stepstats.analysis.totals.run import ProcessTotals, Totals
from stepstats.analysis.totals.spreads import Series, Spread
from stepstats.trace.labels import demangled
from stepstats.trace.model import IMPORTED, GpuSource, Level, Trace, if_known

_TOP_KERNELS = 20
_LATE_SHARE = 0.1
_MATRIX_OP = re.compile(r"(mm(?![a-z])|matmul)|(conv(?!ert))|(attention)|(rnn|lstm)")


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
    gpu_name: str | None
    step_ns: int | None  # Its mean step, with the wait for input.
    input_wait_ns: int | None
    communication_ns: int | None  # In collectives' kernels, in a mean step.
    device_peak_bytes: int | None


@dataclass
class Summary(DeviceFigures):
    """`dataclasses.asdict` of this is the JSON of `stepstats summary`. None means "not measured"."""

    bound: str
    verdict: str
    split: dict[str, int] | None
    split_of: str | None
    advice: list[Advice]
    mfu: float | None
    late_rank: LateRank | None
    steps: int
    dropped_records: int
    damaged_bytes: int
    incomplete_steps: int
    steps_by_level: dict[str, int]
    steps_by_gpu_source: dict[str, int]
    steps_by_error: dict[str, int]
    step_period: Spread | None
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
    totals = Totals()
    for source, trace in enumerate([traces] if isinstance(traces, Trace) else traces):
        totals.merge(Totals.of(trace, source))
    return summary_of(totals)


def summary_of(totals: Totals) -> Summary:
    processes = _in_order(totals)
    devices = [device for process in processes for device in process.devices.values()]
    steps_of_rank: Counter[int] = Counter()
    for each in processes:
        steps_of_rank[each.process.rank] += each.steps
    is_inflated = ("time", False) not in totals.series and ("time", True) in totals.series

    def spread(figure: str) -> Spread | None:
        return totals.series.get((figure, is_inflated), Series()).spread()

    def counts(table: str, names: Sequence[str]) -> dict[str, int]:
        return {name: count for name in names if (count := int(totals.whole_run[table].get(name, 0)))}

    step_time, run = spread("time"), totals.whole_run["counts"]
    nodes, time_in_no_node = totals.nodes.means()
    ops, gpus, late_rank = op_summaries(totals.sums), _gpus(processes), _late_rank(processes)
    flops = [node.flops for node in nodes if not node.depth and node.flops is not None]
    findings = Findings(totals, processes, gpus, late_rank)
    bound, verdict = findings.verdict()
    return Summary(
        **{name: sum(getattr(device, name) for device in devices) for name in DeviceFigures.__annotations__},
        bound=bound,
        verdict=verdict,
        split=findings.split,
        split_of=findings.split_of,
        advice=findings.advice(),
        mfu=None if is_inflated else _mfu(totals, sum(flops), ops, sum((findings.split or {}).values())),
        late_rank=late_rank,
        steps=max(steps_of_rank.values(), default=0),
        dropped_records=int(run["dropped_records"]),
        damaged_bytes=int(run["damaged_bytes"]),
        incomplete_steps=int(run["incomplete_steps"]),
        steps_by_level=counts("levels", [level.name.lower() for level in Level]),
        steps_by_gpu_source=counts("sources", [source.name.lower() for source in GpuSource][1:]),
        steps_by_error=counts("errors", list(totals.whole_run["errors"])),
        step_period=totals.periods[1].spread(),
        step_time=step_time or spread("longest_time"),
        step_time_is_upper_bound=step_time is None and bool(totals.series),
        step_time_is_inflated=is_inflated,
        steps_outlasted_by_jax=int(run["steps_outlasted_by_jax"]),
        gpu_step_time=spread("gpu_ns"),
        input_wait=spread("input_wait_ns"),
        overhead=spread("overhead_ns"),
        host_peak_bytes=if_known(totals.peaks["host_peak_bytes"]),
        device_peak_bytes=if_known(totals.peaks["device_peak_bytes"]),
        processes=list(map(_process, processes)),
        devices=devices,
        nodes=nodes,
        time_in_no_node=time_in_no_node,
        nodes_outside_steps=totals.outside.totals(),
        phases=phase_summaries(totals.sums),
        ops=ops,
        flops=sum(flops) if flops else None,
        ops_without_flops=[each.op for each in ops if each.flops is None],
        trainable_parameters=_parameters(totals.parameters),
        memory_at_peak=_of_last_ops_step(processes, "peaks"),
        collectives=_of_last_ops_step(processes, "collectives"),
        gpus=gpus,
        alerts=[alert for alerts in totals.alerts.values() for alert in alerts],
        kernels=_kernels(totals),
        messages=list(totals.messages),
        memory_reports=totals.memory_reports,
    )


def _in_order(totals: Totals) -> list[ProcessTotals]:
    """A profiler on a schedule writes a file for each cycle of one process."""
    processes: list[ProcessTotals] = []
    for each in sorted(totals.processes.values(), key=lambda each: (each.process.rank, each.start)):
        last = processes[-1] if processes else None
        if (
            last
            and each.process == last.process
            and each.process.level == IMPORTED
            and each.numbers.start >= last.numbers.stop > 0
        ):
            processes[-1] = copy.deepcopy(last)
            processes[-1].merge(copy.deepcopy(each))
        else:
            processes.append(each)
    return processes


def _process(totals: ProcessTotals) -> ProcessSummary:
    step, communication = totals.means.means("step"), totals.communication.means("step")
    figures = (
        step.get("period"),
        step.get("input") or None,
        communication.get("time"),
        if_known(totals.device_peak_bytes),
    )
    return ProcessSummary(
        totals.process.rank,
        totals.process.pid,
        totals.steps,
        totals.note("model"),
        totals.note("world_size"),
        totals.note("gpu_name"),
        *(None if figure is None else round(figure) for figure in figures),
    )


def _parameters(own: dict[str, int]) -> dict[str, int]:
    """Each module's, with those inside it, over the modules of all ranks. The total is under ""."""
    totals = {path: round(count) for path, count in with_descendants(dict(own)).items()}
    return totals | {"": sum(own.values())} if own else {}


def _of_last_ops_step(processes: Sequence[ProcessTotals], kind: str) -> list[dict[str, Any]]:
    latest = {each.process.rank: each.notes[kind] for each in processes if kind in each.notes}
    return [{"rank": rank, "step": note.step, **entry} for rank, note in latest.items() for entry in note.body]


def _gpus(processes: Sequence[ProcessTotals]) -> list[GpuSummary]:
    """Ranks that share a GPU see the same samples, so its figures are those of the lowest, over all its restarts."""
    uses: defaultdict[str, dict[int, GpuUse]] = defaultdict(dict)
    for each in processes:
        for uuid, use in each.gpus.items():
            uses[uuid].setdefault(each.process.rank, GpuUse()).merge(use)
    return [by_rank[min(by_rank)].summary(uuid, list(by_rank)) for uuid, by_rank in uses.items()]


def _late_rank(processes: Sequence[ProcessTotals]) -> LateRank | None:
    """In the last launch that had several ranks."""
    launches: defaultdict[int, dict[int, ProcessTotals]] = defaultdict(dict)
    seen: Counter[int] = Counter()
    for each in processes:
        if each.means.steps:
            launches[seen[each.process.rank]][each.process.rank] = each
            seen[each.process.rank] += 1
    ranks = next((launch for launch in reversed(launches.values()) if len(launch) > 1), {})
    waiting = {rank: time for rank, each in ranks.items() if (time := each.communication.means("step").get("time"))}
    is_ddp_on_cpu = all(
        not each.note("gpu_name")
        and any(call["node"].startswith("communication/") for call in each.note("collectives") or ())
        for each in ranks.values()
    )
    signs = {rank: each.signs for rank, each in ranks.items()}
    found = [late] if (late := least_waiting(waiting)) else suspects(signs, is_ddp_on_cpu)
    return next(
        (late for late in found if late.delay_ns >= _LATE_SHARE * ranks[late.rank].means.means("step")["period"]), None
    )


def _mfu(totals: Totals, flops: int, ops: list[OpSummary], step_ns: int) -> float | None:
    """Recomputing is no work of the model's. Without a figure for each matrix op, it would be too low."""
    peaks = {peak_flops(name) for each in totals.processes.values() if (name := each.note("gpu_name"))}
    gpus = max((len(each.devices) for each in totals.processes.values()), default=0) or 1
    # In PyTorch's traces an op can have the figure, and an op of its kind inside it the kernels.
    kinds = [(each, (kind.lastindex, "backward" in each.op)) for each in ops if (kind := _MATRIX_OP.search(each.op))]
    is_lacking = {kind for each, kind in kinds if each.gpu_ns} - {
        kind for each, kind in kinds if each.flops is not None
    }
    if len(peaks) != 1 or (peak := peaks.pop()) is None or not flops or not step_ns or is_lacking:
        return None
    return (flops - totals.sums.ops.means("step").get("recomputed flops", 0)) / (step_ns / 1e9 * peak * gpus)


def _kernels(totals: Totals) -> list[KernelSummary]:
    calls, times = totals.whole_run["kernel calls"], totals.whole_run["kernel times"]
    heaviest = heapq.nlargest(_TOP_KERNELS, times, key=times.__getitem__)
    return [KernelSummary(demangled(name), int(calls[name]), int(times[name])) for name in heaviest]
