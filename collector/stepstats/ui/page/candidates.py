"""Chooses the few steps that the page draws in full."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stepstats.errors import InputError
from stepstats.trace.model import Trace
from stepstats.trace.steps import is_inflated
from stepstats.trace.table import Array, Groups, Table
from stepstats.ui.page.attempts import Attempts

# Is given a process and step numbers, and returns those that the process has, each alone.
StepReader = Callable[[int, Sequence[int]], Mapping[int, Trace]]

_DEFAULT_RANKS = 3
_SAMPLED_STEPS = 64  # Of each rank.
_SORTS = "has_kernels", "has_ops", "is_whole", "is_complete", "has_owners"


class ChosenStep(NamedTuple):
    label: str
    traces: list[Trace]  # That step alone, on each rank that is drawn.


class Candidates:
    """For each rank, a sample of its steps, and the slowest and the latest of each sort."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._of_rank: dict[int, Table] = {}

    def add(self, attempt: int, trace: Trace, steps: Table) -> None:
        rows = Table({name: steps[name] for name in ("number", "start", "period_ns", "has_kernels")})
        rows["attempt"], rows["has_ops"] = np.full(len(steps), attempt), is_inflated(steps)
        rows["is_whole"], rows["is_complete"] = steps["error"] == 0, ~steps["incomplete"]
        rows["has_owners"] = np.isin(steps["number"], [note.step for note in trace.notes if note.kind == "peaks"])
        if (earlier := self._of_rank.get(trace.process.rank)) is not None:
            rows = earlier.followed_by(rows)
        groups = Groups(*(rows[name] for name in _SORTS))
        # The sample goes by a hash of the number, so it does not depend on how the log was cut into batches.
        sample = np.argsort(rows["number"] * 2654435761 % (1 << 32), kind="stable")[:_SAMPLED_STEPS]
        kept = sample, groups.argmax(rows["period_ns"]), groups.argmax(rows["start"])
        self._of_rank[trace.process.rank] = rows.take(np.unique(np.concatenate(kept)))

    def drawn_ranks(self, asked: Sequence[int], late_rank: int | None) -> list[int]:
        """The first of them leads: the steps are chosen by how they went on that rank."""
        if missing := [rank for rank in asked if rank not in self._of_rank]:
            raise InputError(f"the input has no rank {missing[0]} with a step")
        ranks = sorted(dict.fromkeys(asked) or sorted(self._of_rank), key=lambda rank: rank != late_rank)
        return ranks if asked else ranks[:_DEFAULT_RANKS]

    def telling_steps(self, ranks: Sequence[int], read: StepReader) -> list[ChosenStep]:
        if not ranks:
            return []
        steps = self._of_rank[ranks[0]]
        steps = steps.take(np.argsort(steps["start"], kind="stable"))
        reasons = {(int(steps["attempt"][row]), int(steps["number"][row])): why for row, why in _reasons(steps).items()}
        return self._read(reasons, ranks, read)

    def numbered_steps(self, numbers: Sequence[int], ranks: Sequence[int], read: StepReader) -> list[ChosenStep]:
        """Each number, in every attempt that has it."""
        wanted = {(attempt, number): "" for number in numbers for attempt in range(len(self._attempts.all))}
        chosen = self._read(wanted, ranks, read)
        found = {int(step.traces[0].steps["number"][0]) for step in chosen}
        if missing := [number for number in numbers if number not in found]:
            raise InputError(f"the ranks to be drawn have no step {missing[0]}")
        return chosen

    def _read(self, reasons: dict[tuple[int, int], str], ranks: Sequence[int], read: StepReader) -> list[ChosenStep]:
        """`reasons` is by attempt and step number. Each process is read once."""
        traces: dict[tuple[int, int], list[Trace]] = {key: [] for key in reasons}
        for index, attempt in enumerate(self._attempts.all):
            numbers = [number for own, number in reasons if own == index]
            for rank in sorted(attempt.processes.keys() & ranks) if numbers else ():
                for number, trace in read(attempt.processes[rank], numbers).items():
                    traces[index, number].append(trace)
        restarted = [attempt for attempt in self._attempts.in_order() if not attempt.is_imported]
        chosen = []
        for (index, number), reason in reasons.items():
            label = f"step {number}"
            if len(restarted) > 1 and self._attempts.all[index] in restarted:
                label += f" of attempt {restarted.index(self._attempts.all[index]) + 1}"
            if traces[index, number]:
                chosen.append(ChosenStep(f"{label} ({reason})" if reason else label, traces[index, number]))
        return chosen


def _reasons(steps: Table) -> dict[int, str]:
    """Why each row is worth drawing. Those with the most detail come first."""
    times, has_kernels, has_ops, is_whole = (
        steps[name] for name in ("period_ns", "has_kernels", "has_ops", "is_whole")
    )

    def preferring(*masks: Array) -> Array:
        """The rows that fit as many of the masks as they can, quickest first."""
        kept = np.ones(len(steps), bool)
        for mask in masks:
            if (kept & mask).any():
                kept = kept & mask
        return np.flatnonzero(kept)[np.argsort(times[kept], kind="stable")]

    typical = preferring(is_whole, has_kernels, ~has_ops, steps["is_complete"])
    reasons = {int(typical[(len(typical) - 1) // 2]): "typical" if len(steps) > 1 else ""}
    if has_ops.any():
        reasons.setdefault(int(preferring(has_ops, is_whole).max()), "with ops, inflated")
    reasons.setdefault(int(preferring(is_whole, ~has_ops)[-1]), "slowest")
    latest_of = {
        "the latest with kernels": has_kernels,
        "with the owners of memory": steps["has_owners"],
        "failed": ~is_whole,
    }
    for reason, mask in latest_of.items():
        if mask.any():
            reasons.setdefault(int(np.flatnonzero(mask)[-1]), reason)
    return dict(sorted(reasons.items(), key=lambda item: not (has_kernels[item[0]] or has_ops[item[0]])))
