"""Percentiles of a figure over steps."""

from dataclasses import dataclass

import numpy as np

from stepstats.analysis.totals.distributions import Distributions
from stepstats.trace.model import UNKNOWN
from stepstats.trace.table import Array

MOST_EXACT_SAMPLES = 1 << 21


@dataclass
class Spread:
    samples: int
    mean_ns: int
    p50_ns: int
    p90_ns: int
    p99_ns: int
    max_ns: int


class Series:
    """Beyond MOST_EXACT_SAMPLES, it stops growing, and its percentiles are within 1%."""

    def __init__(self, values: Array | None = None) -> None:
        self._exact = [] if values is None else [values[values != UNKNOWN]]
        self._rough = Distributions()
        self._count = sum(map(len, self._exact))

    def merge(self, other: "Series") -> None:
        self._exact += other._exact
        self._count += other._count
        if self._count > MOST_EXACT_SAMPLES:
            self._rough.merge(other._rough, np.zeros(1, np.int64))
            while self._exact:
                values = self._exact.pop()
                self._rough.add(np.zeros(len(values), np.int64), values)

    def spread(self) -> Spread | None:
        if rough := self._rough.timings().get(0):
            return Spread(rough.samples, round(rough.mean_ns), rough.p50_ns, rough.p90_ns, rough.p99_ns, rough.max_ns)
        if not self._count:
            return None
        values = np.concatenate(self._exact)
        percentiles = np.percentile(values, (50, 90, 99, 100), method="inverted_cdf").tolist()
        return Spread(len(values), round(float(values.mean())), *percentiles)
