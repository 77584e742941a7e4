"""Totals over steps that can be merged, so that a run is added up a batch and a rank at a time."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from stepstats.analysis.steps.selection import Chosen, MeasuredSteps
from stepstats.trace.table import Array


class Sums:
    """Tables of totals by name. Merging is associative: the better grade of step wins, and equal grades add up."""

    def __init__(self, chosen: Chosen | None = None) -> None:
        self.grade, self.steps = (chosen.grade, chosen.total) if chosen else (0, 0)
        self.tables: defaultdict[str, defaultdict[str, float]] = defaultdict(functools.partial(defaultdict, float))

    def __getitem__(self, table: str) -> defaultdict[str, float]:
        return self.tables[table]

    def add_up(self, table: str, names: Mapping[int, str] | Sequence[str], ids: Array, values: Array) -> None:
        """A name gets an entry if it has any value, even 0."""
        totals, sums = self.tables[table], np.bincount(ids, values).tolist()
        for each in np.flatnonzero(np.bincount(ids)).tolist():
            totals[names[each]] += sums[each]

    def means(self, table: str) -> dict[str, float]:
        return {name: total / self.steps for name, total in self.tables[table].items()} if self.steps else {}

    def merge(self, other: "Sums") -> None:
        if other.grade > self.grade:
            self.grade, self.steps = other.grade, 0
            self.tables.clear()
        if other.grade == self.grade:
            self.steps += other.steps
            for table, theirs in other.tables.items():
                totals = self.tables[table]
                for name, total in theirs.items():
                    totals[name] += total


class StepSums(NamedTuple):
    """One for each choice of MeasuredSteps."""

    host: Sums
    ops: Sums
    gpu: Sums
    timeline: Sums

    @classmethod
    def over(cls, measured: MeasuredSteps | None = None) -> Self:
        return cls._make(map(Sums, measured or [None] * len(cls._fields)))

    def merge(self, other: Self) -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.merge(theirs)
