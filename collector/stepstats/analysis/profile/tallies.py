"""Sums by node that grow a batch at a time."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from stepstats.analysis.totals.distributions import grown
from stepstats.analysis.totals.sums import OverSteps
from stepstats.trace.table import Array


@dataclass
class Tally(OverSteps):
    """Its sums are integers by node number, because tfprof's figures come from integer division."""

    counts: Counter[str] = field(default_factory=Counter)  # These count steps, not nodes.
    _sums: dict[str, Array] = field(default_factory=dict)  # Row 0 is for NONE, so that more nodes only add rows.

    def add(self, name: str, nodes: Array, mask: Array, values: Array | int) -> None:
        if (amounts := np.multiply(mask, values, dtype=np.int64)).any():
            np.add.at(self._column(name, int(nodes.max()) + 2), nodes + 1, amounts)

    def set(self, name: str, column: Array) -> None:
        self._sums[name] = np.roll(column, 1)

    def get(self, name: str, node_count: int) -> Array:
        """Return the sum called `name` for each node. The last entry is for NONE."""
        if name not in self._sums:
            return np.zeros(node_count + 1, np.int64)
        return np.roll(self._column(name, node_count + 1)[: node_count + 1], -1)

    def merge(self, other: "Tally") -> None:
        if self.admits(other.grade):
            self.counts.update(other.counts)
            for name, column in other._sums.items():
                if name in self._sums:
                    self._column(name, len(column))[: len(column)] += column
                else:
                    self._sums[name] = column

    def _column(self, name: str, length: int) -> Array:
        self._sums[name] = grown(self._sums.get(name, np.empty(0, np.int64)), length)
        return self._sums[name]
