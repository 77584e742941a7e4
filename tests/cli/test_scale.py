"""A run that is added up in pieces gives what it gives whole."""

import dataclasses
import json

import numpy as np
import pytest

from stepstats import StepStatsCollector, load, summarize, summarize_files
from stepstats.analysis.steps.selection import Chosen
from stepstats.analysis.summary.build import summary_of
from stepstats.analysis.totals import spreads
from stepstats.analysis.totals.run import Totals
from stepstats.formats import reading
from stepstats.trace.table import Table
from tests.standins.gpu import COPY
from tests.support.helpers import run_code


def record(folder, ranks, gpu=None):
    for rank in range(ranks):
        with StepStatsCollector(folder, rank=rank, level="steps") as stats:
            for number in stats.iterate(range(30)):
                with stats.step(level="ops" if number < 2 else "kernels" if number % 7 == 0 else None):
                    with stats.node("net"), stats.node(f"layer{number // 10}", flops=10):
                        if gpu:
                            gpu.kernel("gemm", 5000)
                            gpu.transfer(COPY, 64)
                            gpu.synchronize()


def figures(summary):
    """Without what depends on the step before a batch's first."""
    result = dataclasses.asdict(summary)
    return {name: value for name, value in result.items() if name not in ("split", "advice", "verdict", "bound")}


def test_batches_and_ranks_merge_in_any_grouping(gpu, tmp_path, monkeypatch):
    record(tmp_path, 2, gpu)

    def pieces():
        with monkeypatch.context() as patch:
            patch.setattr(reading, "BATCH_BYTES", 700)
            return [Totals.of(batch, process) for process, batch in reading.Reading([tmp_path])]

    def folded(parts, arity):
        while len(parts) > 1:
            groups = [parts[start : start + arity] for start in range(0, len(parts), arity)]
            for first, *rest in groups:
                list(map(first.merge, rest))
            parts = [group[0] for group in groups]
        return summary_of(parts[0])

    whole = summarize(load(tmp_path))
    assert len(pieces()) > 10 and whole.device_events > 20
    assert folded(pieces(), 2) == folded(pieces(), 1000)
    assert figures(folded(pieces(), 3)) == figures(whole)
    seen = []
    assert summarize_files(tmp_path, progress=seen.append) == whole and seen[-1] == 1


def series_of(values):
    numbers = np.arange(len(values))
    return spreads.Series.of(Table({"number": numbers, "time": values}), "time", Chosen(numbers))


def test_percentiles_of_very_many_steps_stay_within_one_percent(monkeypatch):
    monkeypatch.setattr(spreads, "MOST_EXACT_SAMPLES", 1000)
    values, series = np.random.default_rng(0).integers(10**6, 10**8, 9000), spreads.Series()
    for part in np.split(values, 30):
        series.merge(series_of(part))
    exact = dataclasses.astuple(series_of(values).spread())
    assert dataclasses.astuple(series.spread()) == pytest.approx(exact, rel=0.01) and not series._exact


@pytest.mark.extras
def test_a_dask_cluster_gives_the_same_summary(tmp_path):
    record(tmp_path / "run", 5)
    (tmp_path / "bad.json").write_text('{"traceEvents": [')
    code = """
        import os, sys
        from distributed import LocalCluster
        from tests.support.helpers import stepstats
        with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
            os.chdir(sys.argv[1])
            print(stepstats("summary", "run", "--json", "--scheduler", cluster.scheduler_address).stdout)
            bad = stepstats("summary", "bad.json", "--scheduler", cluster.scheduler_address, check=False)
            assert bad.returncode == 2 and bad.stderr.count("\\n") == 1 and "bad.json" in bad.stderr, bad.stderr
            assert cluster.scheduler.n_tasks >= 6
    """
    assert json.loads(run_code(code, tmp_path).stdout) == dataclasses.asdict(summarize(load(tmp_path / "run")))
