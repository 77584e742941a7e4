"""Whether a job ended with an error."""

from collections.abc import Sequence
from typing import NamedTuple

from stepstats.trace.model import Trace

# Programs leave a loop with these on purpose.
_NO_FAILURES = "SystemExit", "GeneratorExit", "StopIteration"


class Failure(NamedTuple):
    rank: int
    error: str  # The type of the exception.
    step: int | None  # None if it was raised outside any step.


class Ending:
    """Follows one process, a batch at a time."""

    def __init__(self) -> None:
        self.failure: Failure | None = None  # If its records end here.
        self._of_last_step: Failure | None = None

    def add(self, batch: Trace) -> None:
        if len(batch.steps):
            error, self._of_last_step = batch.names.strings[batch.steps["error"][-1]], None
            if error and error not in _NO_FAILURES:
                self._of_last_step = Failure(batch.process.rank, error, int(batch.steps["number"][-1]))
            if not batch.process.started:  # Older logs do not say whether the program caught the error.
                self.failure = self._of_last_step
        for error in batch.bodies("failed"):
            self.failure = self._of_last_step or Failure(batch.process.rank, error, None)


def failure_sentence(failures: Sequence[Failure]) -> str | None:
    if not failures:
        return None
    first = min(failures, key=lambda failure: failure.rank)
    where = "outside its steps" if first.step is None else f"in step {first.step}"
    sentence = f"rank {first.rank} failed with {first.error} {where}"
    if len(failures) > 1:
        errors = ", ".join(sorted({failure.error for failure in failures}))
        sentence += f"; {len(failures):,} ranks failed in all ({errors})"
    return sentence
