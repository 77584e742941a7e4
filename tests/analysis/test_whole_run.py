"""Wall time, kinds of step and what uses them, on logs whose every time is known."""

import io
import itertools

import pytest
from rich.console import Console

from stepstats import compare, summarize_files
from stepstats.analysis.kind_alerts import KindAlerts
from stepstats.analysis.summary.build import summary_of
from stepstats.analysis.totals.run import Totals
from stepstats.formats.runlog.follower import read_log_in_batches
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.log_file import LogFile
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.record.activity_log import label_row
from stepstats.trace.activities import Role
from stepstats.trace.model import CodeLine, Process
from stepstats.trace.own_code import StackFrame
from stepstats.ui.comparison import print_comparison
from stepstats.ui.summary import print_summary
from tests.formats.test_saved_runs import RUN
from tests.support.helpers import MS

EPOCH = 1_700_000_000_000 * MS
PIDS = itertools.count(100)


class Job:
    """Writes one process's log. Times are in milliseconds, and each call goes on where the last one ended."""

    def __init__(self, folder, began=0):
        folder.mkdir(exist_ok=True)
        self.log, self.journal = LogFile(folder, "rank0"), Journal()
        self.now, self.steps = EPOCH + began * MS, 0
        process = Process(0, next(PIDS), "steps", "machine", started=self.now, launcher="one")
        self.journal.add(Section.NAMES, encode_line(**process._asdict()))
        self.journal.note("began", -1, {"time": self.now, "sees_frameworks": True})

    def wait(self, time):
        start, self.now = self.now, self.now + time * MS
        return start, self.now

    def step(self, time, wait=0, kind="", samples=0, tokens=0):
        self.wait(wait)
        self.journal.add(
            Section.STEPS, PACKERS[Section.STEPS](*self.wait(time), wait * MS, -1, -1, self.steps, *[0] * 6)
        )
        self.journal.add(Section.ACTIVITIES, label_row(self.steps, self.journal.string_id(kind), samples, tokens))
        self.steps += 1
        self.log.append(self.journal.take())

    def do(self, name, time, passes=0, line=1):
        ids = self.journal.string_id(name), 0, self.journal.stack_id((CodeLine("/a/train.py", line, "main", 1),))
        role = Role.PASSES if passes else Role.STRETCH
        row = PACKERS[Section.ACTIVITIES](*self.wait(time), passes, passes, passes, self.steps - 1, *ids, role)
        self.journal.add(Section.ACTIVITIES, row)

    def end(self, *, is_killed=False):
        if not is_killed:
            self.journal.note("ended", -1, self.now)
        self.log.append(self.journal.take())
        self.log.close()


def train(folder, steps=40, time=10, save_every=0, tokens=0):
    job = Job(folder)
    for number in range(steps):
        job.step(time, tokens=tokens)
        if save_every and number % save_every == 3:
            job.do("checkpoint", 100, line=7)
    job.end()
    return folder


def in_ms(summary):
    assert sum(filter(None, summary.wall.values())) == summary.wall_ns
    return {part: time / MS for part, time in summary.wall.items() if time}


def printed(show, result, **options):
    show(result, console := Console(file=io.StringIO(), width=200), **options)
    return console.file.getvalue()


@pytest.mark.parametrize("batch_bytes", [1, 700, 1 << 20])
def test_every_moment_has_one_part_however_the_log_is_cut(tmp_path, batch_bytes):
    job = Job(tmp_path)
    job.wait(1000), job.do("evaluation", 70), job.do("compile", 300), job.wait(500)
    for number in range(20):
        job.step(10, wait=2), job.wait(1)
        if number % 10 == 4:
            job.do("eval", 30, passes=3), job.do("decode", 8, passes=4), job.do("checkpoint", 50)
    job.do("checkpoint", 25), job.wait(199), job.end()
    totals = Totals()
    for batch in read_log_in_batches(next(tmp_path.iterdir()), batch_bytes):
        totals.merge(Totals.of(batch, 0))
    summary = summary_of(totals)
    assert in_ms(summary) == {
        "startup": 1500,
        "compile": 300,
        "input": 40,
        "steps": 200,
        "evaluation": 130,
        "generation": 16,
        "checkpoint": 125,
        "shutdown": 200,
        "other": 19,
    }
    assert summary.useful_share == pytest.approx(216 / 2530)
    assert {name: kind.steps for name, kind in summary.step_kinds.items()} == {"train": 20, "decode": 8, "eval": 6}
    assert (summary.steps, summary.time_per_token.p50_ns) == (20, 2 * MS)
    assert printed(print_summary, summary, node_rows=1).split()[:4] == ["Wall", "time", "2.53", "s,"]


def test_a_restart_adds_the_time_down_and_the_work_since_the_last_checkpoint(tmp_path):
    for began, is_killed in ((0, True), (5000, False)):
        job = Job(tmp_path, began)
        job.wait(1000)
        for number in range(10):
            job.step(100)
            if number == 6:
                job.do("checkpoint", 50)
        job.end(is_killed=is_killed)
    summary = summarize_files(tmp_path)
    assert in_ms(summary) == {"startup": 2000, "steps": 1700, "checkpoint": 100, "downtime": 2950, "redone": 300}


def test_an_old_run_says_which_parts_are_unknown():
    summary = summarize_files(RUN)
    assert in_ms(summary)["steps"] and summary.useful_share is None
    unknown = {part for part, time in summary.wall.items() if time is None}
    assert unknown >= {"startup", "shutdown", "evaluation", "generation", "checkpoint"}
    assert "Unknown: start-up, evaluation" in printed(print_summary, summary, node_rows=1)


def test_saving_less_often_saves_what_the_advice_says(tmp_path):
    before = summarize_files(train(tmp_path / "before", 400, save_every=10))
    [advice] = before.advice
    assert (before.bound, advice.stack) == ("checkpoint", [StackFrame("/a/train.py", 7, "main")])
    assert "every 100 steps" in advice.remedy
    after = summarize_files(train(tmp_path / "after", 400, save_every=100))
    assert before.step_period.mean_ns - after.step_period.mean_ns == pytest.approx(advice.saving_ns, rel=0.02)
    assert not after.advice


def test_diff_counts_checkpoints_that_most_stretches_lack(tmp_path):
    plain, saving = train(tmp_path / "plain"), train(tmp_path / "saving", save_every=20)
    comparison = compare(plain, saving)
    assert comparison.is_slower_by(0.4) and comparison.host_phases[0].name == "checkpoint"
    assert [(each.name, each.change_ns) for each in comparison.wall] == [
        ("wall time", 200 * MS),
        ("checkpoint", 200 * MS),
    ]
    assert "checkpoints" in printed(print_comparison, comparison, rows=5)
    assert not compare(saving, saving).is_significant


def test_diff_compares_by_token_when_the_batch_has_changed(tmp_path):
    comparison = compare(train(tmp_path / "a", tokens=100), train(tmp_path / "b", time=30, tokens=400))
    assert (comparison.scaled_by, comparison.change) == ("token", pytest.approx(-0.25))
    assert "by token" in printed(print_comparison, comparison, rows=5)


def test_the_headline_figures_stay_those_of_training(tmp_path):
    job = Job(tmp_path)
    for _ in range(5):
        job.step(100, samples=4, tokens=50)
        for _ in range(10):
            job.step(2, kind="eval", samples=1)
    job.end()
    summary = summarize_files(tmp_path)
    assert (summary.steps, summary.step_period.mean_ns) == (5, 100 * MS)
    assert (summary.samples_per_second, summary.tokens_per_second) == (40, 500)
    evaluation = summary.step_kinds["eval"]
    assert (evaluation.steps, evaluation.step_period.mean_ns, evaluation.samples_per_second) == (50, 2 * MS, 500)
    assert in_ms(summary) == {"steps": 500, "evaluation": 100}


def test_each_kind_has_its_own_baseline(tmp_path):
    job = Job(tmp_path)
    for number in range(1500):
        job.do("prefill", 900, passes=1), job.do("decode", 20 if number < 500 else 200, passes=1)
    job.end()
    [batch] = read_log_in_batches(next(tmp_path.iterdir()))
    [alert] = KindAlerts().add([], batch)
    assert alert.kind == "regression" and alert.message.startswith("decode: ")
