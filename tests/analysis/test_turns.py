"""A step's period is one whole turn of the loop, with whatever lies between two steps."""

import time

import numpy as np
import pytest

from stepstats import StepStatsCollector, clock, compare, load, summarize, summarize_files
from stepstats.formats.runlog.follower import read_log_in_batches
from stepstats.trace.model import Level, Note
from stepstats.trace.steps import step_periods
from tests.support.drawn_traces import ORIGIN, Drawing
from tests.support.helpers import MS

US = 1000


@pytest.fixture
def wait(monkeypatch):
    """Moves a clock that otherwise stands still."""
    now = [ORIGIN]
    monkeypatch.setattr(clock, "now", lambda: now[0])

    def advance(milliseconds):
        now[0] += milliseconds * MS

    return advance


def record(folder, wait, *, batch, step, after, steps=20):
    with StepStatsCollector(folder, level="steps", frameworks=False) as stats:
        for _ in stats.iterate(wait(batch) for _ in range(steps)):
            with stats.step():
                wait(step)
            wait(after)
        wait(5000)  # What follows the loop is no part of a turn.
    return folder


def test_the_period_the_verdict_and_the_advice_cover_the_time_between_steps(tmp_path, wait):
    summary = summarize_files(record(tmp_path, wait, batch=3, step=20, after=100))
    assert summary.step_time.mean_ns == 20 * MS
    assert (summary.step_period.samples, summary.step_period.mean_ns, summary.step_period.max_ns) == (
        19,
        *[123 * MS] * 2,
    )
    assert {part: ns // MS for part, ns in summary.split.items() if ns} == {
        "input": 3,
        "other": 20,
        "between_steps": 100,
    }
    assert summary.verdict == "host-bound: 81% of the loop's time is spent between steps"
    assert (summary.advice[0].kind, summary.advice[0].saving_ns) == ("between_steps", 100 * MS)


def test_a_slow_first_batch_is_warm_up_without_a_framework_too(wait):
    with StepStatsCollector(level="steps", frameworks=False) as stats:
        for _ in stats.iterate(wait(3 if number else 2000) for number in range(30)):
            with stats.step():
                wait(31)
    summary = summarize(stats.trace())
    assert (summary.step_period.max_ns, summary.split["input"]) == (34 * MS, 3 * MS)


def test_the_gate_sees_a_slowdown_between_steps(tmp_path, wait):
    before, after = (record(tmp_path / str(gap), wait, batch=0, step=20, after=gap) for gap in (2, 103))
    comparison = compare(before, after)
    assert (comparison.step.before_ns, comparison.step.after_ns) == (22 * MS, 123 * MS) and comparison.is_slower_by(
        0.05
    )
    assert [each.name for each in comparison.host_phases] == ["between steps"]


def test_a_log_that_is_read_in_batches_has_the_same_turns(tmp_path, wait):
    [log] = record(tmp_path, wait, batch=3, step=20, after=100).glob("*.steplog")
    periods = np.concatenate([step_periods(batch) for batch in read_log_in_batches(log, 1)])
    assert periods.tolist() == step_periods(load(tmp_path)[0]).tolist() == [123 * MS] * 19 + [23 * MS]


def test_our_preparation_for_a_step_is_no_part_of_the_turn_before_it(wait, monkeypatch):
    with StepStatsCollector(level="steps", frameworks=False) as stats:
        monkeypatch.setattr(stats._recorder._watchers, "begin_step", lambda step: wait(30 * (step.number == 2)))
        for _ in range(4):
            with stats.step():
                wait(2)
    assert step_periods(stats.trace()).tolist() == [2 * MS] * 4 and not len(stats.trace().phases)


def test_time_off_the_cpu_is_not_our_overhead(monkeypatch):
    with StepStatsCollector(level="steps", frameworks=False) as stats:
        for boundary in ("begin_step", "end_step"):
            monkeypatch.setattr(stats._recorder._watchers, boundary, lambda *_, **__: time.sleep(0.02))
        for _ in range(5):
            with stats.step():
                pass
    assert summarize(stats.trace()).overhead.p50_ns < 10 * MS


def test_our_share_is_of_the_mean_turn_where_the_host_runs_ahead_and_then_waits():
    drawing, start = Drawing(), 0
    for period in [100, 100, 100, 39_700] * 10:
        drawing.step(start, start + 50, turn_end=ORIGIN + (start + period) * US, overhead_ns=20 * US)
        start += period
    assert summarize(drawing.trace).overhead_share == pytest.approx(20 / 10_000, rel=0.1)


def gpu_job(periods, *, traced, captured=(), kernel="gemm", **columns):
    """Each step launches one kernel of 2 ms at its end. All times are in microseconds."""
    drawing, start = Drawing(), 0
    for number, period in enumerate(periods):
        end = start + period
        level = Level.KERNELS if number in traced else Level.STEPS
        drawing.step(start, end, level=level, turn_end=ORIGIN + end * US, captured_graph=number in captured)
        if number in traced:
            drawing.kernel(kernel, end - 2000, end, launch=end - 2030, **columns)
        start = end
    return summarize(drawing.trace)


@pytest.mark.parametrize(("gpu_ms", "bound"), [(None, "unknown"), (58, "unknown"), (10, "host")])
def test_a_host_that_waits_for_the_gpu_between_untraced_steps_is_not_blamed(gpu_ms, bound):
    drawing = Drawing()
    drawing.trace.notes.append(Note("gpu_name", -1, "GPU"))
    for start in range(0, 600_000, 60_000):
        times = {"turn_end": ORIGIN + (start + 60_000) * US, "gpu_ns": -1 if gpu_ms is None else gpu_ms * MS}
        drawing.step(start, start + 1000, **times)
    summary = summarize(drawing.trace)
    assert summary.bound == bound and [each.saving_ns for each in summary.advice if each.saving_ns > 2 * MS] == (
        [50 * MS] if bound == "host" else []
    )


def test_steps_until_the_last_early_graph_capture_are_warm_up():
    summary = gpu_job([9000] * 6 + [2100] * 20, traced={3, 4, 5, 6, 7}, captured={5})
    assert (summary.step_period.samples, summary.step_period.max_ns) == (20, 2100 * US)
    assert (sum(summary.split.values()), summary.bound) == (2100 * US, "compute")


def test_what_tracing_adds_to_a_step_is_not_blamed_on_the_job():
    summary = gpu_job([2100] * 3 + [4800] * 2 + [2100] * 195, traced={3, 4})
    assert sum(summary.split.values()) == pytest.approx(summary.step_period.mean_ns, abs=3)
    assert (summary.split["compute"], summary.bound) == (2000 * US, "compute")


@pytest.mark.parametrize(
    ("job", "suggested", "not_suggested"),
    [
        ({}, "CUDA graphs", "replayed"),
        ({"kernel": "triton_poi_fused_add_0"}, "reduce-overhead", "torch.compile"),
        ({"graph_node": 1}, None, "reduce-overhead"),
    ],
)
def test_launch_advice_never_suggests_what_the_job_already_does(job, suggested, not_suggested):
    remedies = " ".join(each.remedy for each in gpu_job([3500] * 6, traced=range(6), **job).advice)
    assert not_suggested not in remedies and (suggested is None or suggested in remedies)


def test_a_host_that_never_waits_for_the_gpu_has_the_gpus_period():
    drawing = Drawing()
    for start in range(0, 400, 40):
        drawing.step(start, start + 30, turn_end=ORIGIN + (start + 40) * US, gpu_ns=4200 * US)
    assert summarize(drawing.trace).step_period.mean_ns == 4200 * US
