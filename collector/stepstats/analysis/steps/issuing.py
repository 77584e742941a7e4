"""When each rank issued its collectives, from the Flight Recorder. It shows a rank that is late inside backward."""

import functools
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from stepstats.analysis.steps.lateness import LateRank, steadily_late
from stepstats.analysis.steps.selection import Chosen
from stepstats.trace.cause_notes import IssuedNote
from stepstats.trace.model import UNKNOWN
from stepstats.trace.table import Array, Groups, Table, position_of


def issued_collectives(groups: Iterable[IssuedNote], steps: Table, chosen: Chosen) -> Table:
    """One row for each collective of the chosen steps, in order of time. Its `key` is the same on every rank."""
    rows = [
        (time, zlib.crc32(each["group"].encode(errors="replace")) >> 1 << 32 | number & 0xFFFFFFFF)
        for each in groups
        for number, time in each["times"]
    ]
    times, keys = np.array(sorted(rows), np.int64).reshape(-1, 2).T
    at = np.searchsorted(steps["start"], times, "right") - 1
    is_kept = at >= 0
    own = steps.take(at[is_kept])
    issued = Table({name: own[name] for name in ("number", "end", "forward_ns", "backward_ns", "backward_end")})
    issued["time"], issued["key"] = times[is_kept], keys[is_kept]
    return issued.take(chosen.includes(own["number"]) & (issued["time"] <= np.maximum(own["end"], own["turn_end"])))


def work_before_waiting(issued: Table) -> Table:
    """Each step's `forward` and `backward`, without the wait that follows the last collective of its backward."""
    issued = issued.take((issued["forward_ns"] != UNKNOWN) & (issued["backward_ns"] != UNKNOWN))
    waits = issued["backward_end"] - issued["time"]
    waits = np.where((waits >= 0) & (waits <= issued["backward_ns"]), waits, issued["backward_ns"] + 1)
    steps = Groups(issued["number"])
    backward, shortest_wait = steps.first(issued["backward_ns"]), -steps.max(-waits)
    return Table(
        {
            "number": steps.first(issued["number"]),
            "forward": steps.first(issued["forward_ns"]),
            "backward": np.where(shortest_wait <= backward, backward - shortest_wait, backward),
        }
    )


def last_to_issue(issued: Mapping[int, Table], machines: Mapping[int, str]) -> LateRank | None:
    """In each step, a rank is as late as it was for the collective in which it differed most from the others."""
    if len(issued) < 2 or not len(keys := functools.reduce(np.intersect1d, (each["key"] for each in issued.values()))):
        return None
    shared = {rank: each.take(position_of(keys, each["key"])) for rank, each in issued.items()}
    first_rank, first = next(iter(shared.items()))

    def relative_times(rank: int) -> Array:
        """Machines' clocks differ. But ranks end a step together, since that follows their last collective."""
        own = shared[rank]
        offset = 0 if machines[rank] == machines[first_rank] else round(float(np.median(own["end"] - first["end"])))
        result: Array = own["time"] - first["time"] - offset
        return result

    times = np.array(list(map(relative_times, shared)))
    late = int(times.sum(axis=1).argmax())
    lags, steps = times[late] - np.median(np.delete(times, late, axis=0), axis=0), Groups(first["number"])
    latest, earliest = steps.max(lags), -steps.max(-lags)
    return steadily_late(list(shared)[late], np.where(latest >= -earliest, latest, earliest))
