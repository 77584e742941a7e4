"""Which rank the others wait for. All ranks' steps are equally long, so step times cannot tell."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from stepstats.trace.model import UNKNOWN
from stepstats.trace.table import Array, Table, position_of

_LEAST_DELAY_NS = 2_000_000
_LEAST_STEPS, _STANDARD_ERRORS = 3, 3
_KEPT_SIGNS = 256


@dataclass
class LateRank:
    rank: int
    delay_ns: int  # In a step.
    # The part of the step in which it loses the time, or "machine", "more_work" or "stage". None if unknown.
    cause: str | None = None


def lateness_signs(steps: Table) -> Table:
    """From the table of steps: each step's `number`, and the times in which a late rank differs from the others."""
    forward, backward = steps["forward_ns"], steps["backward_ns"]
    has_passes = (forward != UNKNOWN) | (backward != UNKNOWN)
    return Table(
        {
            "number": steps["number"],
            "lead": steps["lead_ns"],
            "input": steps["input_wait_ns"],
            "collectives": steps["host_collectives_ns"],
            "forward": forward,
            "backward": backward,
            "passes": np.where(has_passes, np.maximum(forward, 0) + np.maximum(backward, 0), UNKNOWN),
        }
    )


def gpu_work(steps: Table) -> Table:
    """The `number` of each traced step, and the time of the kernels that compute its `forward` and `backward`."""
    work = Table({"number": steps["number"], "forward": steps["gpu_forward_ns"], "backward": steps["gpu_backward_ns"]})
    return work.take((work["forward"] != UNKNOWN) & (work["backward"] != UNKNOWN))


def sampled_signs(signs: Table) -> Table:
    """The sample goes by a hash of the step's number, so all ranks keep the same steps, however they were read."""
    hashes: Array = signs["number"] * 2654435761 % (1 << 32)
    return signs.take(np.argsort(hashes, kind="stable")[:_KEPT_SIGNS])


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
    return steadily_late(list(times)[late], table[late] - np.median(np.delete(table, late, axis=0), axis=0))


def steadily_late(rank: int, delays: Array) -> LateRank | None:
    """From its delay in each step, unless their mean is within the noise."""
    if len(delays) < _LEAST_STEPS:
        return None
    delay, error = round(float(delays.mean())), float(delays.std(ddof=1)) / math.sqrt(len(delays))
    return LateRank(rank, delay) if delay >= max(_LEAST_DELAY_NS, _STANDARD_ERRORS * error) else None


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
