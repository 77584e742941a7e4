"""Builds the graph of one step of a Trace."""

import numpy as np

from stepstats.analysis.prediction.host_edges import add_host_edges
from stepstats.analysis.prediction.step_graph import StepGraph
from stepstats.analysis.prediction.streams import Streams, timed_events
from stepstats.analysis.prediction.stretches import Stretches
from stepstats.trace.model import PHASE, Phase, Trace
from stepstats.trace.table import Array, Table, position_of


def input_waits(trace: Trace) -> tuple[Array, Array]:
    """Of each step's wait for input, the part before the step, and the part within it that is in no input phase."""
    steps, phases = trace.steps, trace.phases.take(trace.phases["phase"] == Phase.INPUT)
    in_phases = np.bincount(position_of(phases["step"], steps["number"]) + 1, phases["own_ns"], len(steps) + 1)[1:]
    rest = np.maximum(steps["input_wait_ns"] - in_phases.astype(np.int64), 0)
    # next() can be called on either side of a step's start. A wait that does not fit before it came after.
    is_within = np.zeros(len(steps), bool)
    is_within[1:] = (steps["start"][1:] - steps["end"][:-1] < rest[1:]) & (np.diff(steps["number"]) == 1)
    is_within[:1] = is_within[1:2].any()
    is_within &= rest <= steps["end"] - steps["start"]
    return np.where(is_within, 0, rest), np.where(is_within, rest, 0)


def build_graph(trace: Trace, number: int, input_before: int, input_within: int) -> StepGraph:
    step = trace.select_steps(np.array([number]))
    if input_within:
        _add_input_phase(step, input_within)
    graph = StepGraph(step, int(step.steps["start"][0]) - input_before)
    others = timed_events(trace)
    streams = Streams(graph, others.take((others["step"] != number) & (others["end"] > graph.origin)))
    stretches = Stretches(graph, streams.events)
    streams.add_edges(stretches.launched)
    add_host_edges(graph, stretches, streams)
    graph.settle()
    return graph


def _add_input_phase(step: Trace, ns: int) -> None:
    """Only its length is known. It goes in the shortest time between two records that can hold it, or else first."""
    tables = step.steps, step.phases, step.spans
    cuts = np.concatenate([table[end] for table in tables for end in ("start", "end")])
    cuts = np.unique(np.clip(cuts, step.steps["start"][0], step.steps["end"][0]))
    start = int(cuts[np.where(np.diff(cuts) >= ns, np.diff(cuts), np.inf).argmin()])
    step.phases = step.phases.followed_by(Table.from_tuples(PHASE, [(start, start + ns, ns, 0, Phase.INPUT)]))
