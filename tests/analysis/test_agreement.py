"""Awkward runs give the same figures in every output."""

import contextlib
import json
import re
from dataclasses import asdict

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from stepstats import (
    StepStatsCollector,
    clock,
    compare,
    export,
    open_tables,
    predict_files,
    summarize_files,
    write_report,
)
from stepstats.analysis.figures import Unit, measured_figures
from stepstats.formats.tensorflow.event_files import events_in
from stepstats.live.jobs import Job
from stepstats.live.status import status
from stepstats.trace.model import UNKNOWN
from stepstats.ui.summary import print_summary
from stepstats.ui.summary_facts import labelled_split
from stepstats.ui.top import screen
from tests.support.drawn_traces import ORIGIN
from tests.support.helpers import MS
from tests.support.live_helpers import caught_up, daemon, get, until

WARM_UP_MS = 2000  # The history and the exports show such a first step, but it is in no mean.
STEPS = 30


@contextlib.contextmanager
def still_clock(start_ms=0):
    """Gives a function that moves the clock by some milliseconds. Nothing else moves it."""
    now = [ORIGIN + start_ms * MS]

    def wait(milliseconds):
        now[0] += milliseconds * MS

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "now", lambda: now[0])
        patch.setattr("stepstats.record.node.monotonic_ns", lambda: now[0] - clock.EPOCH_OFFSET_NS)
        yield wait


def train(folder, *, rank=0, start_ms=0, steps=STEPS, batch=lambda _: 3, work=20, sync=0, after=lambda _: 2, fails=()):
    """Times are milliseconds. `batch` and `after` give them by the number of the step."""
    with still_clock(start_ms) as wait, StepStatsCollector(folder, rank=rank, level="steps", frameworks=False) as stats:
        for number, _ in enumerate(stats.iterate(wait(batch(number)) for number in range(steps))):
            with contextlib.suppress(FloatingPointError), stats.step():
                if number in fails:
                    raise FloatingPointError
                with stats.node("work"):
                    wait(work)
                with stats.node("all_reduce"):
                    wait(sync)
            wait(after(number))
    return stats.log_path


def slow_first_step(folder):
    return [train(folder, batch=lambda number: 3 if number else WARM_UP_MS)]


def failed_steps(folder):
    return [train(folder, after=lambda _: 27, fails=range(4, STEPS, 5))]


def late_rank(folder):
    return [train(folder, rank=rank, work=work, sync=61 - work) for rank, work in enumerate((20, 60, 20))]


def restart(folder):
    train(folder, batch=lambda _: 25)
    return [train(folder, start_ms=60_000, batch=lambda _: 25)]


# Each job, with its bound, its median period in milliseconds, and how many steps of its last launch are timed.
CASES = {
    slow_first_step: ("unknown", 25, STEPS - 2),
    failed_steps: ("host", 50, STEPS - 6),
    late_rank: ("communication", 66, 3 * (STEPS - 1)),
    restart: ("input", 47, STEPS - 1),
}


@pytest.fixture(scope="module", params=CASES, ids=lambda job: job.__name__)
def run(request, tmp_path_factory):
    """The folder, its summary, and the summary of its last launch, which is what the live views show."""
    folder = tmp_path_factory.mktemp("run")
    last_launch = summarize_files(*request.param(folder))
    period = last_launch.step_period
    assert (last_launch.bound, period.p50_ns / MS, period.samples) == CASES[request.param]
    return folder, summarize_files(folder), last_launch


def declared_lines(summary):
    lines = {figure.label: figure.show(value) for figure, value in measured_figures(summary) if value}
    assert {"Step time", "Input wait", "Peak host memory"} <= lines.keys()
    return lines


def printed(show):
    console = Console(width=160, color_system=None)
    with console.capture() as captured:
        show(console)
    return captured.get()


def test_the_period_its_split_and_the_input_wait_rest_on_the_same_steps(run):
    _, summary, last_launch = run
    assert (summary.verdict, summary.split) == (last_launch.verdict, last_launch.split)
    assert sum(summary.split.values()) == summary.step_period.mean_ns
    assert (summary.input_wait.mean_ns, summary.input_wait.samples) == (
        summary.split["input"],
        summary.step_period.samples,
    )


def test_top_shows_what_the_summary_prints(run):
    folder, summary, _ = run
    shares = [
        f"{part} {time / summary.step_period.mean_ns:.0%}" for part, time in labelled_split(summary.split).items()
    ]
    for output in (
        printed(lambda console: print_summary(summary, console, node_rows=10)),
        printed(lambda console: console.print(screen(status(caught_up(folder)), 160, 40))),
    ):
        assert [
            each for each in (summary.verdict, Unit.SPREAD.show(summary.step_period), *shares) if each not in output
        ] == []


def test_the_report_diff_and_predict_have_the_summarys_figures(run, tmp_path):
    folder, summary, _ = run
    write_report(folder, output=tmp_path / "report.html")
    report = json.loads(re.search(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text(), re.DOTALL)[1])
    assert (report["verdict"], dict(report["split"])) == (summary.verdict, labelled_split(summary.split))
    assert dict(report["step_facts"] + report["run_facts"]).items() >= declared_lines(summary).items()
    assert (
        max(each for each in report["history"]["most"] if each and each < WARM_UP_MS * MS) == summary.step_period.max_ns
    )
    assert min(filter(None, report["history"]["least"])) == summary.step_period.p50_ns
    assert compare(folder, folder).step.before_ns == summary.step_period.p50_ns
    assert predict_files(folder).measured_ns == pytest.approx(summary.step_period.p50_ns, rel=0.001)


def test_tensorboards_scalars_have_the_summarys_periods(run, tmp_path):
    folder, summary, _ = run
    export(folder, "tensorboard", tmp_path / "out")
    events = [event for file in (tmp_path / "out").rglob("events.*") for event in events_in(file.read_bytes(), file)]
    periods = [value.simple_value for each in events for value in each.summary.value if value.tag == "step/period_ms"]
    periods = periods[1:] if periods[0] >= WARM_UP_MS else periods
    assert (len(periods), np.mean(periods) * MS) == pytest.approx(
        (summary.step_period.samples, summary.step_period.mean_ns)
    )


def test_parquets_table_of_steps_has_the_summarys_periods(run, tmp_path):
    pytest.importorskip("duckdb")
    folder, summary, _ = run
    export(folder, "parquet", tmp_path / "out")
    with open_tables(tmp_path / "out") as tables:
        query = "SELECT count(step_period_ns), avg(step_period_ns) FROM steps WHERE error IS NULL"
        query += f" AND step_period_ns < {WARM_UP_MS * MS}"
        assert tables.sql(query).fetchall()[0] == pytest.approx(
            (summary.step_period.samples, summary.step_period.mean_ns)
        )


@pytest.mark.slow
def test_the_page_and_the_metrics_have_the_summarys_figures(run):
    folder, _, summary = run
    with daemon(folder) as watcher:
        until(lambda: [rank["state"] for rank in watcher.status()["ranks"]] == ["finished"] * len(summary.processes))
        page, families = watcher.status(), text_string_to_metric_families(get(watcher.url + "metrics"))
    assert (page["verdict"], page["split"]) == (summary.verdict, labelled_split(summary.split))
    assert set(page["trend"]["time_ns"][-3:]) == {summary.step_period.p50_ns}
    assert page["advice"] == list(map(asdict, summary.advice))
    assert page["figures"]["step_period"] == asdict(summary.step_period)
    assert dict(page["facts"]) == declared_lines(summary)

    metrics = {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}
    assert metrics["stepstats_recent_step_period_seconds", "mean"] == pytest.approx(summary.step_period.mean_ns / 1e9)
    assert metrics["stepstats_median_step_seconds", "0"] == pytest.approx(summary.step_period.p50_ns / 1e9)
    assert metrics["stepstats_steps_total", "0"] == STEPS
    for part, time in labelled_split(summary.split).items():
        assert metrics["stepstats_phase_seconds", "0", part] == pytest.approx(time / 1e9)


def test_the_ranks_that_a_restart_left_behind_do_not_count_for_the_running_job(tmp_path):
    train(tmp_path, rank=1, batch=lambda _: 500)
    with still_clock(60_000) as wait, StepStatsCollector(tmp_path, level="steps", frameworks=False) as stats:
        for _ in range(5):
            with stats.step():
                wait(20)
        shown = until(lambda: (now := status(caught_up(tmp_path))).ranks[0].steps == 5 and now)
    assert (shown.split, [rank.state for rank in shown.ranks]) == ({"other": 20 * MS}, ["running", "finished"])


def follow(log):
    """Reads one frame at a time, as the daemon does beside a slow job. Gives the job after each, with its news."""
    job = Job(log)
    while job.state == "running":
        yield job, *job.poll(1)


def test_a_followed_step_shows_at_once_and_gets_its_period_from_the_next(tmp_path):
    seen = []
    for job, steps, _ in follow(train(tmp_path, after=lambda number: number)):
        seen += [(step.number, job.step_count, step.time_ns, step.period_ns) for step in steps]
    assert seen == [(number, number + 1, 23 * MS, UNKNOWN) for number in range(STEPS)]
    periods = [(23 + number) * MS for number in range(STEPS - 1)] + [23 * MS]
    assert [step.period_ns for step in job.steps] == job.recent.table["period_ns"].tolist() == periods
    assert job.total_ns == sum(periods)


def test_a_slowdown_between_steps_raises_an_alert_and_a_checkpoint_there_does_not(tmp_path):
    log = train(tmp_path, steps=200, after=lambda number: 9000 if number == 70 else 2 if number < 120 else 60)
    alerts = [alert for *_, new in follow(log) for alert in new]
    assert [(alert.kind, alert.subject, alert.step) for alert in alerts] == [("regression", "between steps", 120)]
