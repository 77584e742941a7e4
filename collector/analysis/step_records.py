"""Each step as one record with its parts, for following a run."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from collector.trace.model import SOURCE_OPS, UNKNOWN, Level, Phase, Trace
from collector.trace.table import Groups

INPUT_WAIT = "input wait"
NODE_PREFIX = "node "

_COLLECTIVE = re.compile(r"all_?reduce|all_?gather|reduce_?scatter|barrier|broadcast|sync|comm", re.IGNORECASE)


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
    meeting: dict[int, int] = {}
    evaluating: set[int] = set()
    for step, phase, start, own_ns in trace.phases.rows("step", "phase", "start", "own_ns"):
        if phase == Phase.BACKWARD:  # It waits for the others in any earlier backward too.
            meeting[step] = start - parts[step].get("backward", 0)
            evaluating.discard(step)
        elif phase == Phase.FORWARD and step in meeting:
            evaluating.add(step)
        if phase != Phase.CATCHING_UP:
            name = _PHASE_NAMES[phase]
            parts[step][name] = parts[step].get(name, 0) + own_ns

    nodes, spans = trace.names.nodes, trace.spans
    if len(spans):
        groups = Groups(spans["step"], spans["node"])
        columns = *(groups.first(spans[name]) for name in ("step", "node", "start")), groups.sum(spans["self_ns"])
        for step, node, start, own_ns in zip(*(column.tolist() for column in columns), strict=True):
            if not (info := nodes[node]).is_op:
                parts[step][NODE_PREFIX + info.name] = own_ns
                if _COLLECTIVE.search(info.name):
                    meeting.setdefault(step, start)

    records = []
    names = "number", "start", "end", "level", "input_wait_ns", "host_peak_bytes", "device_peak_bytes", "error"
    for number, start, end, level, wait, host, device, error, behind, overhead in trace.steps.rows(
        *names, "began_behind", "overhead_ns"
    ):
        own = parts[number]
        time = end - start + max(wait - own.pop("input", 0), 0)
        if behind and previous_end:  # JAX sets the pace, and the host may wait for it between steps.
            time = max(time, end - previous_end)
        if wait != UNKNOWN:
            own[INPUT_WAIT] = wait
        lead = meeting[number] - previous_end if number in meeting and previous_end else UNKNOWN
        modules = _module_times(trace, number) if level == Level.OPS else None
        level_name, rank, previous_end = Level(level).name.lower(), trace.process.rank, end
        figures = time, own, lead, host, device, overhead, error > 0, modules, number in evaluating
        records.append(StepRecord(rank, number, start, end, level_name, *figures))
    return records


def _module_times(trace: Trace, step: int) -> dict[str, int]:
    """The Python that runs before an op counts too, so that a module which waits or computes there shows."""
    spans, nodes = trace.spans.take(trace.spans["step"] == step), trace.names.nodes
    totals: Counter[str] = Counter()
    last_end, last_phase = 0, None
    for node, start, end in spans.take(np.argsort(spans["start"])).rows("node", "start", "end"):
        if (info := nodes[node]).is_op and info.op not in SOURCE_OPS:
            if info.modules:
                totals[info.modules[0]] += end - (last_end if last_phase in (info.phase, Phase.OTHER) else start)
            last_end, last_phase = end, info.phase
    events = trace.device_events.take(trace.device_events["step"] == step)
    for node, start, end in events.rows("node", "start", "end"):
        if nodes[node].modules:
            totals[nodes[node].modules[0]] += end - start
    return dict(totals)


_PHASE_NAMES = [phase.name.lower().replace("_", " ") for phase in Phase]
