"""Ranks for the processes of other tools' files that do not state one."""

from typing import NamedTuple

from stepstats.formats.building import ASSUMED_START_NS
from stepstats.trace.model import Process, Trace


class _Turn(NamedTuple):
    process: Process  # As its reader gave it.
    rank: int
    start: int
    end: int


class GuessedRanks:
    """Processes that ran at the same time are different ranks. One that ran later is later steps of a rank."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def take(self, trace: Trace) -> int:
        """Ask once for each process, in the order of the inputs."""
        process, steps = trace.process, trace.steps
        if not len(steps) or trace.bodies("world_size"):
            return process.rank
        start, end = int(steps["start"].min()), int(steps["end"].max())
        if ASSUMED_START_NS <= start < 2 * ASSUMED_START_NS:  # The file does not say when it ran.
            return process.rank
        # The very same steps are a copy of a file, and no other worker.
        others = (each for each in self._turns if (each.process, each.start, each.end) != (process, start, end))
        taken = {each.rank for each in others if each.start < end and start < each.end}
        earlier = [each.rank for each in self._turns if each.process == process]
        rank = next(each for each in (*earlier, process.rank, *range(len(taken) + 1)) if each not in taken)
        self._turns.append(_Turn(process, rank, start, end))
        return rank
