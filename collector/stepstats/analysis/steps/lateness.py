"""Which rank the others wait for. All ranks' steps are equally long, so step times cannot tell."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stepstats.trace.labels import COMMUNICATING_NODE
from stepstats.trace.model import UNKNOWN, Phase, Trace
from stepstats.trace.table import Array, Groups, Table, lookup, position_of

_LEAST_DELAY_NS = 2_000_000
_LEAST_STEPS, _STANDARD_ERRORS = 3, 3
# Collectives that last on the host until all have joined: those in PyTorch's traces, and the program's own nodes.
_HOST_COLLECTIVE = re.compile(r"(gloo|mpi|ucc):")
_COLLECTIVE_NODE = re.compile(r"(all_?reduce|all_?gather|reduce_?scatter|barrier)[^/]*$", re.IGNORECASE)


@dataclass
class LateRank:
    rank: int
    delay_ns: int  # In a step.


def lead_times(trace: Trace, previous_end: int = 0) -> Array:
    """For each step, from the end of the one before to its last backward, or else to a node that communicates."""
    steps, spans = trace.steps, trace.spans
    backward = trace.phases.take(trace.phases["phase"] == Phase.BACKWARD)
    groups = Groups(backward["step"])
    # It waits for the others in any earlier backward too.
    arrivals = groups.last(backward["start"] + backward["own_ns"]) - groups.sum(backward["own_ns"])
    arrival = lookup(arrivals, position_of(steps["number"], groups.first(backward["step"])), UNKNOWN)

    nodes = [
        id_ for id_, node in enumerate(trace.names.nodes) if not node.is_op and COMMUNICATING_NODE.search(node.name)
    ]
    rows = np.flatnonzero(np.isin(spans["node"], nodes))
    rows = rows[np.argsort(spans["start"][rows], kind="stable")]
    at_node = lookup(spans["start"][rows], position_of(steps["number"], spans["step"][rows]), UNKNOWN)
    arrival = np.where(arrival == UNKNOWN, at_node, arrival)
    previous_ends = np.append(previous_end, steps["end"][:-1])[: len(steps)]
    return np.where((arrival == UNKNOWN) | (previous_ends == 0), UNKNOWN, arrival - previous_ends)


def lateness_signs(trace: Trace) -> Table:
    """For each step, its `number` and times in which a late rank differs from the others. Each may be UNKNOWN."""
    steps, spans, phases = trace.steps, trace.spans, trace.phases

    def in_steps(rows: Table, times: Array) -> Array:
        groups = Groups(rows["step"])
        return lookup(groups.sum(times), position_of(steps["number"], groups.first(rows["step"])), UNKNOWN)

    is_collective = [
        bool(_HOST_COLLECTIVE.match(node.op) if node.is_op else _COLLECTIVE_NODE.search(node.name))
        for node in trace.names.nodes
    ]
    calls = spans.take(np.array(is_collective)[spans["node"]])
    passes = phases.take((phases["phase"] == Phase.FORWARD) | (phases["phase"] == Phase.BACKWARD))
    return Table(
        {
            "number": steps["number"],
            "lead": lead_times(trace),
            "input": steps["input_wait_ns"],
            "collectives": in_steps(calls, calls["end"] - calls["start"]),
            "passes": in_steps(passes, passes["own_ns"]),
        }
    )


def suspects(signs: Mapping[int, Table], waits_in_passes: bool) -> Iterator[LateRank]:
    """Surest first. DDP on the CPU waits within forward and backward, so the late rank's are the shortest."""
    directions = {"lead": 1, "input": 1, "collectives": -1} | ({"passes": -1} if waits_in_passes else {})
    for sign, direction in directions.items():
        known = {rank: own for rank, each in signs.items() if len(own := each.take(each[sign] != UNKNOWN))}
        times = {rank: direction * own[sign] for rank, own in known.items()}
        numbers = {rank: own["number"] for rank, own in known.items()}
        if late := last_to_arrive(times, _LEAST_STEPS) or _often_last(times, numbers):
            yield late


def _often_last(times: Mapping[int, Array], numbers: Mapping[int, Array]) -> LateRank | None:
    """Step by step, which also finds a rank that is late in only some."""
    if len(times) < 2 or len(shared := functools.reduce(np.intersect1d, numbers.values())) < _LEAST_STEPS:
        return None
    table = np.array([times[rank][position_of(shared, numbers[rank])] for rank in times])
    late = int(table.sum(axis=1).argmax())
    delays = table[late] - np.median(np.delete(table, late, axis=0), axis=0)
    delay, error = round(float(delays.mean())), float(delays.std(ddof=1)) / math.sqrt(len(delays))
    return LateRank(list(times)[late], delay) if delay >= max(_LEAST_DELAY_NS, _STANDARD_ERRORS * error) else None


def last_to_arrive(leads: Mapping[int, Array], least_steps: int) -> LateRank | None:
    """The delay is from the others' slow steps to its quick ones, so that noise names no one."""
    known = {rank: np.sort(own) for rank, each in leads.items() if len(own := each[each != UNKNOWN]) >= least_steps}
    if len(known) < 2:
        return None
    late = max(known, key=lambda rank: int(known[rank][len(known[rank]) // 2]))
    others = np.median([own[len(own) * 3 // 4] for rank, own in known.items() if rank != late])
    delay = round(float(known[late][len(known[late]) // 4] - others))
    return LateRank(late, delay) if delay >= _LEAST_DELAY_NS else None


def least_waiting(communication_ns: Mapping[int, float]) -> LateRank | None:
    """A collective's kernel lasts until the last rank has joined it, so that rank's is the shortest."""
    if len(communication_ns) < 2:
        return None
    late = min(communication_ns, key=communication_ns.__getitem__)
    others = float(np.median([time for rank, time in communication_ns.items() if rank != late]))
    return LateRank(late, round(others - communication_ns[late]))
