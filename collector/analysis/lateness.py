"""Which rank the others wait for. All ranks' steps are equally long, so step times cannot tell."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from collector.trace.labels import COMMUNICATING_NODE
from collector.trace.model import UNKNOWN, Phase, Trace
from collector.trace.table import Array, Groups, lookup, position_of

_LEAST_DELAY_NS = 2_000_000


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
