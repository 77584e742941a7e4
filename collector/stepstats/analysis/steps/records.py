"""Each step as one record with its parts, for following a run."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from stepstats.analysis.steps.lateness import lead_times
from stepstats.trace.model import SOURCE_OPS, UNKNOWN, Level, Phase, Trace
from stepstats.trace.steps import waits_before_steps
from stepstats.trace.table import Groups, Table

INPUT_WAIT = "input wait"
NODE_PREFIX = "node "


@dataclass(slots=True)
class StepRecord:
    rank: int
    number: int
    start: int
    end: int
    level: str
    time_ns: int  # With the wait for its input.
    parts: dict[str, int]  # The input wait, each phase, and the own time of each of the program's nodes.
    lead_ns: int  # From the end of the step before to backward, or to a node that communicates. Or UNKNOWN.
    host_peak_bytes: int
    device_peak_bytes: int
    overhead_ns: int
    has_failed: bool
    modules: dict[str, int] | None = None  # Each one's own time, in an `ops` step.
    evaluates: bool = False  # It runs the model again after its last backward.

    @property
    def kind(self) -> frozenset[str]:
        """Evaluation, and steps that only accumulate gradients or that also save, have other parts."""
        usual = frozenset(part for part in self.parts if part not in (INPUT_WAIT, "garbage collection"))
        return usual | {"evaluation"} if self.evaluates else usual


def step_records(trace: Trace, previous_end: int) -> list[StepRecord]:
    parts: defaultdict[int, dict[str, int]] = defaultdict(dict)
    evaluating: set[int] = set()
    for step, phase, own_ns in trace.phases.rows("step", "phase", "own_ns"):
        if phase == Phase.BACKWARD:
            evaluating.discard(step)
        elif phase == Phase.FORWARD and "backward" in parts[step]:
            evaluating.add(step)
        if phase != Phase.CATCHING_UP:
            name = _PHASE_NAMES[phase]
            parts[step][name] = parts[step].get(name, 0) + own_ns

    nodes, spans = trace.names.nodes, trace.spans
    if len(spans):
        groups = Groups(spans["step"], spans["node"])
        columns = *(groups.first(spans[name]) for name in ("step", "node")), groups.sum(spans["self_ns"])
        for step, node, own_ns in zip(*(column.tolist() for column in columns), strict=True):
            if not (info := nodes[node]).is_op:
                parts[step][NODE_PREFIX + info.name] = own_ns

    records = []
    steps = Table(trace.steps.columns | {"lead": lead_times(trace, previous_end), "outside": waits_before_steps(trace)})
    names = "number", "start", "end", "level", "input_wait_ns", "host_peak_bytes", "device_peak_bytes", "error"
    for number, start, end, level, wait, host, device, error, behind, overhead, lead, outside in steps.rows(
        *names, "began_behind", "overhead_ns", "lead", "outside"
    ):
        own = parts[number]
        own.pop("input", None)
        time = end - start + outside
        if behind and previous_end:  # JAX sets the pace, and the host may wait for it between steps.
            time = max(time, end - previous_end)
        if wait != UNKNOWN:
            own[INPUT_WAIT] = wait
        modules = _module_times(trace, number) if level == Level.OPS else None
        level_name, rank, previous_end = Level(level).name.lower(), trace.process.rank, end
        figures = time, own, lead, host, device, overhead, error > 0, modules, number in evaluating
        records.append(StepRecord(rank, number, start, end, level_name, *figures))
    return records


def _module_times(trace: Trace, step: int) -> dict[str, int]:
    totals, nodes = module_host_times(trace, step), trace.names.nodes
    events = trace.device_events.take(trace.device_events["step"] == step)
    for node, start, end in events.rows("node", "start", "end"):
        if nodes[node].modules:
            totals[nodes[node].modules[0]] += end - start
    return dict(totals)


def module_host_times(trace: Trace, step: int) -> Counter[str]:
    """The Python that runs before an op counts too, so that a module which waits or computes there shows."""
    spans, nodes = trace.spans.take(trace.spans["step"] == step), trace.names.nodes
    totals: Counter[str] = Counter()
    last_end, last_phase = 0, None
    for node, start, end in spans.take(np.argsort(spans["start"])).rows("node", "start", "end"):
        if (info := nodes[node]).is_op and info.op not in SOURCE_OPS:
            if info.modules:
                begun = last_end if last_phase in (info.phase, Phase.OTHER) else max(start, last_end)
                totals[info.modules[0]] += max(end - begun, 0)
            last_end, last_phase = max(end, last_end), info.phase
    return totals


_PHASE_NAMES = [phase.name.lower().replace("_", " ") for phase in Phase]
