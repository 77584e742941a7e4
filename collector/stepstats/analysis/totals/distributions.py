"""Count, mean, percentiles and maximum of many series at once, in memory that does not grow with the samples."""

import math
from typing import NamedTuple

import numpy as np

from stepstats.trace.table import Array

_BUCKET_RATIO = 1.015  # The middle of a bucket is within 1% of everything in it.
_BUCKETS = 1 << 12  # For each series: enough for any 64-bit value.
_LARGEST = np.iinfo(np.int64).max


class Timing(NamedTuple):
    """Percentiles are within 1% of a sample at that rank; the rest is exact."""

    samples: int
    total_ns: int
    mean_ns: float
    min_ns: int
    p50_ns: int
    p90_ns: int
    p99_ns: int
    max_ns: int


def grown(array: Array, length: int, fill: int = 0) -> Array:
    """`array` with at least `length` rows."""
    if length <= len(array):
        return array
    extra = max(length, 2 * len(array)) - len(array)
    return np.concatenate((array, np.full((extra, *array.shape[1:]), fill, array.dtype)))


class Distributions:
    """Series are numbered by the caller. Merging is exact: it equals adding the same samples."""

    def __init__(self) -> None:
        self._counts = self._totals = self._minima = self._maxima = np.empty(0, np.int64)
        self._buckets: Array = np.empty(0, np.int64)  # Sorted: series * _BUCKETS + bucket, if it is in use.
        self._bucket_counts: Array = np.empty(0, np.int64)

    def add(self, series: Array, values: Array) -> None:
        if len(series):
            self._add_moments(series, np.ones_like(values), values, values, values)
            bucket = (np.log1p(np.maximum(values, 0)) / math.log(_BUCKET_RATIO)).astype(np.int64)
            self._add_buckets(*np.unique(series * _BUCKETS + bucket, return_counts=True))

    def merge(self, other: "Distributions", new_series: Array) -> None:
        """`new_series` gives our number for each series of `other`, or -1 to leave it out."""
        theirs = np.flatnonzero(other._counts)
        theirs = theirs[new_series[theirs] >= 0]
        if not len(theirs):
            return
        moments = other._counts, other._totals, other._minima, other._maxima
        self._add_moments(new_series[theirs], *(moment[theirs] for moment in moments))
        series, bucket = np.divmod(other._buckets, _BUCKETS)
        kept = np.flatnonzero(new_series[series] >= 0)
        buckets = new_series[series[kept]] * _BUCKETS + bucket[kept]
        order = np.argsort(buckets)
        self._add_buckets(buckets[order], other._bucket_counts[kept[order]])

    def timings(self) -> dict[int, Timing]:
        """By series, for those that have samples."""
        series = np.flatnonzero(self._counts)
        counts, totals = self._counts[series], self._totals[series]
        minima, maxima = self._minima[series], self._maxima[series]
        seen, before = np.cumsum(self._bucket_counts), np.cumsum(counts) - counts

        def percentile(percent: int) -> Array:
            bucket = self._buckets[np.searchsorted(seen, before - (-counts * percent // 100))] % _BUCKETS
            middle = np.minimum(_BUCKET_RATIO ** (bucket + 0.5) - 1, 9e18)
            result: Array = np.clip(np.rint(middle).astype(np.int64), minima, maxima)
            return result

        columns = counts, totals, totals / counts, minima, *map(percentile, (50, 90, 99)), maxima
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return dict(zip(series.tolist(), map(Timing._make, rows), strict=True))

    def _add_moments(self, series: Array, counts: Array, totals: Array, minima: Array, maxima: Array) -> None:
        length = int(series.max()) + 1
        self._counts, self._totals = grown(self._counts, length), grown(self._totals, length)
        self._minima, self._maxima = grown(self._minima, length, _LARGEST), grown(self._maxima, length)
        np.add.at(self._counts, series, counts)
        np.add.at(self._totals, series, totals)
        np.minimum.at(self._minima, series, minima)
        np.maximum.at(self._maxima, series, maxima)

    def _add_buckets(self, buckets: Array, counts: Array) -> None:
        """`buckets` is sorted and has no repeats."""
        positions = np.searchsorted(self._buckets, buckets)
        known = positions < len(self._buckets)
        known[known] = self._buckets[positions[known]] == buckets[known]
        self._bucket_counts[positions[known]] += counts[known]
        if not known.all():
            self._buckets = np.insert(self._buckets, positions[~known], buckets[~known])
            self._bucket_counts = np.insert(self._bucket_counts, positions[~known], counts[~known])
