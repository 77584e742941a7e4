"""Each step as one record with its parts, for following a run."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from stepstats.trace.activities import TRAIN
from stepstats.trace.model import SOURCE_OPS, UNKNOWN, Level, NodeInfo, Phase, Trace
from stepstats.trace.table import Groups, Table

INPUT_WAIT = "input wait"
BETWEEN_STEPS = "between steps"
NODE_PREFIX = "node "

_IN_ANY_KIND = frozenset({INPUT_WAIT, BETWEEN_STEPS, "garbage collection"})


@dataclass(slots=True)
class StepRecord:
    """One finished step of one rank, as `finished_steps()` yields it. Times are in nanoseconds."""

    rank: int
    number: int
    start: int
    end: int
    level: str
    time_ns: int  # The step and the wait for its input.
    parts: dict[str, int]  # The input wait, each phase, and the own time of each of the program's nodes.
    lead_ns: int  # From the end of the step before to backward, or to a node that communicates. Or UNKNOWN.
    host_peak_bytes: int
    device_peak_bytes: int
    overhead_ns: int
    has_failed: bool
    modules: dict[str, int] | None = None  # Each one's own time, in a step that has marks or ops.
    evaluates: bool = False  # It runs the model again after its last backward.
    period_ns: int = UNKNOWN  # Its whole turn of the loop. That is known only when the next step has ended.
    stated_kind: str = TRAIN
    is_sampled: bool = False

    def end_turn(self, period_ns: int, between_steps_ns: int) -> None:
        self.period_ns, self.parts[BETWEEN_STEPS] = period_ns, between_steps_ns

    @property
    def kind(self) -> frozenset[str]:
        """Evaluation, and steps that only accumulate gradients or that also save, have other parts."""
        usual = frozenset(self.parts) - _IN_ANY_KIND
        return usual | {"evaluation"} if self.evaluates else usual


def step_records(trace: Trace, steps: Table) -> list[StepRecord]:
    """`steps` are the rows of the table of steps that `trace` has the records of."""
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

    records, marked = [], set(np.unique(trace.marks["step"]).tolist())
    names = "number", "start", "end", "level", "input_wait_ns", "lead_ns", "host_peak_bytes", "device_peak_bytes"
    for number, start, end, level, wait, lead, host, device, overhead, error, period, between in steps.rows(
        *names, "overhead_ns", "error", "period_ns", "between_steps_ns"
    ):
        own = parts[number]
        own.pop("input", None)
        if wait != UNKNOWN:
            own[INPUT_WAIT] = wait
        modules = _module_times(trace, number) if level == Level.OPS or number in marked else None
        figures = period - between, own, lead, host, device, overhead, error > 0, modules, number in evaluating
        records.append(StepRecord(trace.process.rank, number, start, end, _LEVEL_NAMES[level], *figures))
    for record, (kind, is_sampled) in zip(records, steps.rows("kind", "is_sampled"), strict=True):
        record.stated_kind, record.is_sampled = trace.names.strings[kind] or TRAIN, is_sampled
    return records


def _module_times(trace: Trace, step: int) -> dict[str, int]:
    totals, nodes = module_host_times(trace, step), trace.names.nodes
    events = trace.device_events.take(trace.device_events["step"] == step)
    totals.update(_by_module(events, nodes))
    return dict(totals)


def _by_module(intervals: Table, nodes: list[NodeInfo]) -> Counter[str]:
    times, totals = np.bincount(intervals["node"], intervals["end"] - intervals["start"]), Counter[str]()
    for node in np.flatnonzero(times).tolist():
        if nodes[node].modules:
            totals[nodes[node].modules[0]] += int(times[node])
    return totals


def module_host_times(trace: Trace, step: int) -> Counter[str]:
    """From the step's marks. In a step without any, a module has its ops and the Python that runs before each."""
    if len(marks := trace.marks.take(trace.marks["step"] == step)):
        return _by_module(marks, trace.names.nodes)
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


_LEVEL_NAMES = [level.name.lower() for level in Level]
_PHASE_NAMES = [phase.name.lower().replace("_", " ") for phase in Phase]
