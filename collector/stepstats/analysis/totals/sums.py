"""The one way to add things up over steps.

A run is read in parts: batches of a log, and ranks. Each part gives a record of totals, and the records are merged.
Merging is associative, so the parts can be grouped in any way, also on a cluster.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from stepstats.analysis.steps.selection import Chosen
from stepstats.trace.table import Array

_Value = TypeVar("_Value")


class ByName(dict[str, float]):
    """A total for each name. A name that is not there reads as 0."""

    @classmethod
    def of(cls, names: Mapping[int, str] | Sequence[str], ids: Array, values: Array | None = None) -> Self:
        """Adds up the values, or else counts the rows, that have each id. A name with any row gets an entry."""
        totals, sums = cls(), np.bincount(ids, values).tolist()
        for each in np.flatnonzero(np.bincount(ids)).tolist():
            totals[names[each]] = totals.get(names[each], 0) + sums[each]
        return totals

    def __missing__(self, name: str) -> float:
        return 0

    def merge(self, other: Mapping[str, float]) -> None:
        for name, total in other.items():
            self[name] = self.get(name, 0) + total

    def per(self, steps: float) -> "ByName":
        return ByName({name: total / steps for name, total in self.items()})


class Latest(dict[str, _Value]):
    """A value for each name, which a later one replaces."""

    def merge(self, later: Mapping[str, _Value]) -> None:
        self.update(later)


@dataclass
class Additive:
    """A record that merges field by field: numbers add, lists join, and dicts and other records merge in turn."""

    def merge(self, later: Self) -> None:
        """This uses `later` up: parts of it may become parts of this record."""
        _merge_entries(vars(self), vars(later))


@dataclass
class OverSteps(Additive):
    """Totals over the best steps of a run. The totals of better steps replace those of worse ones."""

    grade: int = 0
    steps: int = 0

    @classmethod
    def over(cls, chosen: Chosen) -> Self:
        return cls(chosen.grade, len(chosen.numbers))

    def admits(self, grade: int) -> bool:
        """Whether steps of this grade count. If they are better than those so far, the totals start again."""
        if grade > self.grade:
            vars(self).update(vars(type(self)(grade)))
        return grade == self.grade

    def merge(self, later: Self) -> None:
        if self.admits(later.grade):
            super().merge(later)
            self.grade = later.grade

    def mean(self) -> Self:
        """The same record for one mean step. `steps` still says how many there were."""
        mean, steps = copy.copy(self), self.steps or 1
        for name, total in vars(self).items():
            if isinstance(total, ByName):
                setattr(mean, name, total.per(steps))
            elif isinstance(total, int | float) and name not in ("grade", "steps"):
                setattr(mean, name, total / steps)
        return mean


def _merge_entries(ours: dict[Any, Any], theirs: Mapping[Any, Any]) -> None:
    for key, value in theirs.items():
        if key not in ours:
            ours[key] = value
        elif hasattr(value, "merge"):
            ours[key].merge(value)
        elif isinstance(value, dict):
            _merge_entries(ours[key], value)
        else:
            ours[key] += value
