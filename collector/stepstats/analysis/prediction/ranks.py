"""Which processes of a run are replayed."""

from collections.abc import Iterable, Iterator

import numpy as np

from stepstats.analysis.steps.table import step_table
from stepstats.errors import InputError
from stepstats.trace.labels import is_collective
from stepstats.trace.model import Trace

_MAX_RANKS = 8
_MAX_HELD = 2 * _MAX_RANKS  # Some may yet give way to a later process of their rank.


class Ranks:
    """Holds those that waited least. Of a rank that was restarted, the process with the most steps stands for it."""

    def __init__(self, traces: Iterable[Trace], step: int | None) -> None:
        self._step, self._has_records, self._processes = step, False, 0
        self._lengths: dict[int, int] = {}
        self._held: dict[int, tuple[tuple[float, ...], Trace]] = {}
        for trace in traces:
            if any(map(len, (trace.steps, trace.spans, trace.device_events))):
                self._has_records = True
                if step is None or step in trace.steps["number"]:
                    self._add(trace)

    def chosen(self) -> list[Trace]:
        if not self._held:
            raise InputError(
                f"there is no step {self._step}" if self._has_records else "no step, node or kernel was recorded"
            )
        return [self._held[rank][1] for rank in sorted(self._by_waiting()[:_MAX_RANKS])]

    def remarks(self) -> Iterator[str]:
        if len(self._lengths) < self._processes:
            yield "a rank has several processes: the one with the most steps was replayed"
        if len(self._lengths) > _MAX_RANKS:
            yield f"replayed the {_MAX_RANKS} of {len(self._lengths):,} ranks that waited least for the others"

    def _add(self, trace: Trace) -> None:
        rank, numbers = trace.process.rank, trace.steps["number"]
        length = int(numbers[-1] - numbers[0]) + 1 if len(numbers) else 0  # An excerpt has fewer rows than that.
        self._processes += 1
        if length >= self._lengths.get(rank, 0):
            self._lengths[rank], self._held[rank] = length, ((*_time_in_collectives(trace), rank), trace)
            for other in self._by_waiting()[_MAX_HELD:]:
                del self._held[other]

    def _by_waiting(self) -> list[int]:
        return sorted(self._held, key=lambda rank: self._held[rank][0])


def _time_in_collectives(trace: Trace) -> tuple[float, float, float]:
    """The rank that the others wait for spends the least. Without kernels, it is the last to come."""
    events, steps = trace.device_events.take(is_collective(trace)), trace.steps
    waited = float((events["end"] - events["start"]).mean()) if len(events) else np.inf
    if not len(steps):
        return waited, 0, 0
    return waited, -float(np.median(step_table(trace)["lead_ns"])), -float(np.median(steps["end"] - steps["start"]))
