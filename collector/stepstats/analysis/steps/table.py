"""The table of steps: one row for each step, and one column for each thing that is known about it.

It has the columns of `Trace.steps`, those of `selection.steps_with_contents`, and the ones that are added here.
A time that is not known is UNKNOWN. docs/analysis.md defines the period and its parts.
"""

import dataclasses
import re

import numpy as np

from stepstats.analysis.steps.selection import spans_of, steps_with_contents
from stepstats.trace.labels import COMMUNICATING_NODE, is_collective
from stepstats.trace.model import UNKNOWN, DeviceKind, NodeInfo, Phase, Trace
from stepstats.trace.steps import step_periods, step_times, times_between_steps
from stepstats.trace.table import Array, Groups, Table, lookup, position_of

# The parts of a period on the host, each with its column. What they leave is called "other".
HOST_PARTS = {
    "input": "input_wait_ns",
    "forward": "forward_ns",
    "backward": "backward_ns",
    "optimizer": "optimizer_ns",
    "between_steps": "between_steps_ns",
}

# Collectives that last on the host until all ranks have joined: those in PyTorch's traces, and the program's nodes.
_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):")
_COLLECTIVE_NODE = re.compile(r"(all_?reduce|all_?gather|reduce_?scatter|barrier)[^/]*$", re.IGNORECASE)


def step_table(trace: Trace) -> Table:
    return with_turns(dataclasses.replace(trace, steps=steps_alone(trace)))


def steps_alone(trace: Trace) -> Table:
    """The columns that follow from each step's own records."""
    steps, phases, events = steps_with_contents(trace), trace.phases, trace.device_events
    rows = position_of(phases["step"], steps["number"])
    for phase in (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER):
        is_counted = phases["phase"] == phase
        steps[f"{phase.name.lower()}_ns"] = _sums(rows[is_counted], phases["own_ns"][is_counted], len(steps))

    def time_in(step_numbers: Array, durations: Array) -> Array:
        return _sums(position_of(step_numbers, steps["number"]), durations, len(steps))

    calls = spans_of(trace, _is_host_collective)
    steps["host_collectives_ns"] = time_in(calls["step"], calls["end"] - calls["start"])
    is_counted = is_collective(trace) & (events["kind"] != DeviceKind.INTERVAL)
    steps["gpu_collectives_ns"] = time_in(events["step"][is_counted], (events["end"] - events["start"])[is_counted])
    is_computing = ~is_counted & (events["kind"] == DeviceKind.KERNEL)
    for name, kinds in (("forward", [Phase.FORWARD]), ("backward", [Phase.BACKWARD, Phase.RECOMPUTE])):
        is_own = is_computing & (events["phase"] >= kinds[0]) & (events["phase"] <= kinds[-1])
        steps[f"gpu_{name}_ns"] = time_in(events["step"][is_own], (events["end"] - events["start"])[is_own])
    steps["backward_end"] = np.full(len(steps), UNKNOWN)
    is_backward = (phases["phase"] == Phase.BACKWARD) & (rows >= 0)
    np.maximum.at(steps["backward_end"], rows[is_backward], phases["end"][is_backward])
    steps["arrival"] = _arrivals(trace)
    return steps


def with_turns(trace: Trace) -> Table:
    """`trace.steps` is from `steps_alone`. This adds the columns that also depend on the steps before and after."""
    steps = Table(trace.steps.columns)
    steps["time_ns"], steps["longest_time_ns"] = step_times(trace)
    steps["period_ns"], steps["between_steps_ns"] = step_periods(trace), times_between_steps(trace)
    previous_ends = np.append(0, steps["end"][:-1])[: len(steps)]
    # From the end of the step before until this rank needs the others. It is longest on a rank that is late.
    is_known = (steps["arrival"] != UNKNOWN) & (previous_ends > 0)
    steps["lead_ns"] = np.where(is_known, steps["arrival"] - previous_ends, UNKNOWN)
    return steps


def _sums(rows: Array, durations: Array, step_count: int) -> Array:
    """For each step, the sum of the durations that have its row, or UNKNOWN if none has. Row -1 is in no step."""
    if not len(rows):
        return np.full(step_count, UNKNOWN)
    sums, counts = (np.bincount(rows + 1, weights, step_count + 1)[1:] for weights in (durations, None))
    return np.where(counts > 0, sums.astype(np.int64), UNKNOWN)


def _is_host_collective(node: NodeInfo) -> bool:
    return bool(_HOST_COLLECTIVE.match(node.op) if node.is_op else _COLLECTIVE_NODE.search(node.name))


def _arrivals(trace: Trace) -> Array:
    """When each step reached its last backward pass, or else its first node that communicates."""
    numbers, phases = trace.steps["number"], trace.phases
    arrivals = np.full(len(numbers), UNKNOWN)
    if len(spans := spans_of(trace, lambda node: not node.is_op and COMMUNICATING_NODE.search(node.name))):
        spans = spans.take(np.argsort(spans["start"], kind="stable"))
        arrivals = lookup(spans["start"], position_of(numbers, spans["step"]), UNKNOWN)
    if len(backward := phases.take(phases["phase"] == Phase.BACKWARD)):
        groups = Groups(backward["step"])
        # A rank waits for the others in its earlier backward passes too, so their time is taken off.
        times = groups.last(backward["start"] + backward["own_ns"]) - groups.sum(backward["own_ns"])
        rows = position_of(numbers, groups.first(backward["step"]))
        arrivals[rows >= 0] = times[rows[rows >= 0]]
    return arrivals
