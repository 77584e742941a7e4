"""Which processes ran together. A job that restarts makes a new attempt, whose steps count from 0 again."""

from dataclasses import dataclass, field

import numpy as np

from stepstats.trace.model import IMPORTED, Trace
from stepstats.trace.table import Array

_STEP_BITS = 44


@dataclass
class Attempt:
    start: int  # Of its first step.
    end: int  # Of its last step.
    restarts: tuple[int, int]  # As its launcher counts them.
    is_imported: bool  # A profiler on a schedule writes several files with no restart between them.
    processes: dict[int, int] = field(default_factory=dict)  # By rank.


class Attempts:
    def __init__(self) -> None:
        self.all: list[Attempt] = []
        self._of_process: dict[int, int] = {}

    def add(self, process: int, trace: Trace) -> int:
        """Returns the index of its attempt: the nearest in time that lacks its rank. The trace must have a step."""
        start, end = int(trace.steps["start"][0]), int(trace.steps["end"].max())
        if process not in self._of_process:
            rank, restarts = trace.process.rank, (trace.process.requeue, trace.process.restart)
            fits = [at for at, each in enumerate(self.all) if rank not in each.processes and each.restarts == restarts]
            if not fits:
                fits = [len(self.all)]
                self.all.append(Attempt(start, end, restarts, trace.process.level == IMPORTED))
            self._of_process[process] = min(fits, key=lambda at: abs(self.all[at].start - start))
            self.all[self._of_process[process]].processes[rank] = process
        attempt = self.all[self._of_process[process]]
        attempt.end = max(attempt.end, end)
        return self._of_process[process]

    def in_order(self) -> list[Attempt]:
        return sorted(self.all, key=lambda attempt: attempt.start)

    def places(self, attempts: Array, steps: Array) -> Array:
        """One number for each pair of an attempt and a step. They sort in the order in which the steps ran."""
        order = np.argsort(np.argsort([attempt.start for attempt in self.all], kind="stable"))
        places: Array = (order[attempts] << _STEP_BITS) + steps
        return places
