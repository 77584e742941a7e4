"""A daemon that starts beside long logs counts their older steps without reading them."""

import dataclasses
import errno
import zlib

import pytest

from stepstats import StepStatsCollector
from stepstats.formats.runlog import follower
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.log_file import LogFile
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import PACKERS, WITHDRAWN, Section
from stepstats.live import run as live_run
from stepstats.live.run import Run
from stepstats.live.status import status
from stepstats.trace.model import NO_STEP, Level, Phase, Process
from tests.support.helpers import DATA, MS


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(live_run, "_REPLAYED_STEPS", 333)
    monkeypatch.setattr(follower, "_STRETCH_BYTES", 1 << 17)


def read(folder, **options):
    run = Run(folder, **options)
    while run.poll() or run.is_behind:
        pass
    return run


def figures(run):
    return [
        (
            job.step_count,
            job.total_ns,
            job.longest_gap_ns,
            job.dropped_records,
            job.notes,
            job.state,
            [*job.steps][-50:],
        )
        for job in run.ranks()
    ]


def write_log(folder, count, duration=lambda number: (10 + number % 3) * MS, memory=lambda _: 1 << 30):
    journal, log, time = Journal(), LogFile(folder, "rank0"), 10**18
    journal.add(Section.NAMES, encode_line(**Process(0, 1, "steps")._asdict()))
    for number in range(count):
        start = time + (7000 if number == 90 else 2) * MS
        time = start + duration(number)
        flags = WITHDRAWN if number == 77 else 0
        row = PACKERS[Section.STEPS](start, time, MS, memory(number), -1, number, 0, 0, 0, 0, 0, flags)
        journal.add(Section.STEPS, row)
        journal.add(Section.PHASES, PACKERS[Section.PHASES](start, start + MS, MS // 2, number, Phase.INPUT))
        if number == 500:
            journal.add(Section.GPU_STEPS, PACKERS[Section.GPU_STEPS](MS, number, 17, 0, 0))
            journal.note("model", NO_STEP, "Net")
        log.append(journal.take())
    journal.note("closed", NO_STEP, None)
    log.append(journal.take())
    log.close()
    return log.path


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("longest_stretch", [1 << 17, 1 << 26])
def test_the_figures_are_those_of_reading_every_step(tmp_path, monkeypatch, is_damaged, longest_stretch):
    monkeypatch.setattr(follower, "_LONGEST_STRETCH_BYTES", longest_stretch)
    log = write_log(tmp_path, 4000)
    if is_damaged:
        contents = log.read_bytes()
        log.write_bytes(contents[:20_000] + bytes(300) + contents[20_100:])
    quick, whole = read(tmp_path), read(tmp_path, reads_every_step=True)
    assert figures(quick) == figures(whole)
    [job] = quick.ranks()
    assert job.skipped_since and job.dropped_records == 17 and (job.step_count == 3999) != is_damaged


def test_logs_of_the_last_release_are_counted_alike(monkeypatch):
    monkeypatch.setattr(live_run, "_REPLAYED_STEPS", 0)
    monkeypatch.setattr(follower, "_FEWEST_KEPT_STEPS", 1)
    quick, whole = (read(DATA / "format1", reads_every_step=each).ranks() for each in (False, True))
    assert [(job.step_count, job.total_ns) for job in quick] == [(job.step_count, job.total_ns) for job in whole]
    assert any(job.skipped_since for job in quick)


def test_an_old_detailed_step_and_old_names_are_still_shown(tmp_path):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for number in range(2000):
            with stats.step(level="ops" if number == 100 else None), stats.node("rare" if number == 100 else "usual"):
                pass
    run = read(tmp_path)
    [job] = run.ranks()
    detailed = [trace for trace in job.traces(50) if Level.OPS in trace.steps["level"]]
    assert [trace.names.nodes[node].name for trace in detailed for node in trace.spans["node"]] == ["rare"]
    assert job.skipped_since and "usual" in [node.name for node in status(run).nodes]


@pytest.mark.parametrize(
    "fault",
    [{"memory": lambda number: (1 << 34) + (number << 20)}, {"duration": lambda n: (1000 if n < 1900 else 2000) * MS}],
    ids=["leak", "regression"],
)
def test_an_alert_is_raised_once_whether_or_not_an_earlier_daemon_saw_it(tmp_path, fault):
    write_log(tmp_path, 2000, **fault)
    [alert] = read(tmp_path, reads_every_step=True).alerts
    assert [each.kind for each in read(tmp_path).unlogged_alerts] == [alert.kind]

    journal, log = Journal(), LogFile(tmp_path, "machine", ".samples")
    journal.note("alert", NO_STEP, dataclasses.asdict(alert))
    log.append(journal.take())
    log.close()
    restarted = read(tmp_path)
    assert list(restarted.alerts) == [alert] and not restarted.unlogged_alerts


def test_a_passing_fault_in_reading_loses_no_step_and_is_no_death(tmp_path, monkeypatch):
    def failing_once(payload, real=zlib.crc32):
        if len(calls) == 20:
            calls.append(None)
            raise OSError(errno.EIO, "Input/output error")
        calls.append(None)
        return real(payload)

    write_log(tmp_path, 50)
    calls, run = [], Run(tmp_path, reads_every_step=True)
    monkeypatch.setattr(zlib, "crc32", failing_once)
    run.poll()
    assert [job.state for job in run.jobs.values()] == ["running"] and not run.is_behind
    run.poll()
    assert [(job.state, job.step_count) for job in run.ranks()] == [("finished", 50)] and not run.alerts
