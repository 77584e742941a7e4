"""The vectorised building blocks, each against the obvious loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepstats.analysis.totals.distributions import Distributions
from stepstats.trace.intervals import innermost, union_length

seeded = settings(derandomize=True, database=None, deadline=None)
intervals = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(0, 25)), max_size=25)


def columns(rows, width):
    return np.array(rows, np.int64).reshape(-1, width).T


@seeded
@given(intervals)
def test_union_length(rows):
    _, starts, lengths = columns(rows, 3)
    assert union_length(starts, starts + lengths) == len({t for _, start, n in rows for t in range(start, start + n)})


@seeded
@given(intervals)
def test_innermost(rows):
    lanes, starts, lengths = columns(rows, 3)
    queries = [(lane, time) for lane in range(-1, 4) for time in range(-1, 67)]
    found = innermost(lanes, starts, starts + lengths, *columns(queries, 2))
    for (lane, time), index in zip(queries, found, strict=True):
        holding = [row for row in rows if row[0] == lane and row[1] <= time <= row[1] + row[2]]
        assert (rows[index] if index >= 0 else None) == max(holding, key=lambda row: (row[1], -row[2]), default=None)


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 10**13)), max_size=60), st.integers(0, 60))
def test_distributions_are_accurate_and_merge_exactly(rows, cut):
    series, values = columns(rows, 2)
    whole, first, second = Distributions(), Distributions(), Distributions()
    whole.add(series, values)
    first.add(series[:cut], values[:cut])
    second.add(3 - series[cut:], values[cut:])
    first.merge(second, np.array([3, 2, 1, 0]))

    assert first.timings() == whole.timings()
    assert set(whole.timings()) == set(series.tolist())
    for number, timing in whole.timings().items():
        own = values[series == number]
        assert (timing.samples, timing.total_ns, timing.min_ns, timing.max_ns) == (
            len(own),
            own.sum(),
            own.min(),
            own.max(),
        )
        exact = np.percentile(own, (50, 90, 99), method="inverted_cdf")
        assert (timing.p50_ns, timing.p90_ns, timing.p99_ns) == pytest.approx(exact, rel=0.0101, abs=1)
