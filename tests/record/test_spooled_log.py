"""The job never waits for its run folder, and a passing fault of that folder loses nothing."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from stepstats import StepStatsCollector, load, summarize_files
from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.log_writer import LogWriter
from stepstats.record import spooled_log
from tests.support.helpers import ROOT, environment, span_counts
from tests.support.live_helpers import caught_up, job, until

# It takes as many steps as each line of its input says, and closes at the end of that.
JOB = """
    import sys
    from stepstats import StepStatsCollector
    from stepstats.record import core, spooled_log
    spooled_log._CLOSE_SECONDS, core._CHECK_PERIOD_NS, core._HOUSEKEEPING_PERIOD_NS = float(sys.argv[2]), 0, 0
    if sys.argv[3:]:
        spooled_log._MAX_SPOOL_BYTES = spooled_log._MAX_BACKLOG_BYTES = spooled_log._CHUNK_BYTES = int(sys.argv[3])
    with StepStatsCollector(sys.argv[1], level="steps", window=8) as stats:
        for batch, line in enumerate(sys.stdin):
            for _ in range(int(line)):
                with stats.step("steps"), stats.node(f"n{batch}"):
                    pass
            print(stats._recorder.store.log.counters[spooled_log.spool.WRITER_PID], flush=True)
"""


@pytest.fixture(scope="module")
def faulty_files(tmp_path_factory):
    library = tmp_path_factory.mktemp("files") / "files.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/standins/files.c", "-ldl"], check=True)
    return library


@contextlib.contextmanager
def training(folder, close_seconds=30, *limit, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with job(JOB, folder, close_seconds, *limit, env=environment(**variables), **pipes) as process:

        def take_steps(count):
            """Returns the log writer's process id."""
            print(count, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        process.take_steps = take_steps
        yield process


def spool_of(folder):
    [log] = folder.glob("*.steplog")
    return next((path for path in spool.all_spools() if path.endswith(log.name)), None)


def saved_steps(folder, tmp_path):
    """Those in the file itself, as another machine would see it."""
    shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
    return summarize_files(shutil.copytree(folder, copy)).steps


@pytest.mark.parametrize("kind", ["hang", "full"])
@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.slow
def test_steps_go_on_during_a_fault_and_all_reach_the_log_afterwards(tmp_path, faulty_files, kind, from_the_start):
    folder, fault = tmp_path / "faulty", tmp_path / kind
    if from_the_start:
        fault.touch()
    with training(folder, LD_PRELOAD=str(faulty_files), FAULT=str(fault)) as process:
        process.take_steps(10)
        fault.touch()
        process.take_steps(3000)
        if not from_the_start:
            assert [each.state for each in caught_up(folder).jobs.values()] == ["running"]
        fault.unlink()
        process.take_steps(10)
        assert "lost" not in process.communicate()[1]
    summary = summarize_files(folder)
    assert (summary.steps, summary.damaged_bytes, spool_of(folder)) == (3020, 0, None)


@pytest.mark.parametrize(("kind", "cause"), [("hang", "does not answer"), ("full", "No space left")])
@pytest.mark.slow
def test_exit_says_what_is_unsaved_and_it_is_saved_later(tmp_path, faulty_files, kind, cause):
    folder, fault = tmp_path / "faulty", tmp_path / kind
    with training(folder, 0.5, LD_PRELOAD=str(faulty_files), FAULT=str(fault)) as process:
        process.take_steps(1)
        fault.touch()
        process.take_steps(50)
        said = process.communicate(timeout=30)[1]
    fault.unlink()
    assert "are not saved yet" in said and cause in said and process.returncode == 0
    until(lambda: spool_of(folder) is None)
    assert summarize_files(folder).steps == 51


def test_a_log_whose_descriptor_has_gone_stale_is_opened_again(tmp_path, monkeypatch):
    log = tmp_path / f"{os.urandom(8).hex()}.steplog"
    with contextlib.closing(spool.Spool.create(str(log))) as source, contextlib.closing(LogWriter(source)) as writer:
        coordination.try_lock(source.descriptor)
        os.pwrite(source.descriptor, b"before and after", spool.PAGE)
        source.counters[spool.WRITTEN] = len(b"before")
        assert writer.save()
        stale, writev = source.counters[spool.LOG_DESCRIPTOR], os.writev
        os.truncate(log, 0)  # The server never got those bytes.

        def write(descriptor, pieces):
            if descriptor == stale:
                raise OSError(errno.ESTALE, "Stale file handle")
            return writev(descriptor, pieces)

        monkeypatch.setattr(os, "writev", write)
        source.counters[spool.WRITTEN] = len(b"before and after")
        assert [writer.finish(), writer.finish()] == [False, True]
    assert log.read_bytes() == b"before and after"


def test_a_backlog_is_bounded_and_its_gap_is_recorded(tmp_path, faulty_files):
    folder, fault = tmp_path / "faulty", tmp_path / "full"
    with training(folder, 30, 16384, LD_PRELOAD=str(faulty_files), FAULT=str(fault)) as process:
        process.take_steps(1)
        fault.touch()
        process.take_steps(2000)
        process.take_steps(5)  # Their node's name is defined in the gap.
        fault.unlink()
        taken = 2006
        while not any("lacks" in message for message in summarize_files(folder).messages):
            process.take_steps(1)
            taken += 1
        process.communicate()
    [trace], summary = load(folder), summarize_files(folder)
    assert 100 < summary.steps < 1500 and trace.steps["number"][-1] == taken - 1 and not summary.damaged_bytes
    assert f"the log lacks {taken - summary.steps:,} steps, because it could not be written" in summary.messages
    assert "n2" in [node.name for node in trace.names.nodes]


def test_killing_the_job_and_its_log_writer_loses_no_step(tmp_path):
    folder = tmp_path / "run"
    with training(folder) as process:
        writer = process.take_steps(1)
        os.kill(writer, signal.SIGSTOP)
        process.take_steps(20)
        process.kill()
        os.kill(writer, signal.SIGKILL)
    assert summarize_files(folder).steps == 21
    assert [each.state for each in caught_up(folder).jobs.values()] == ["dead"]

    StepStatsCollector(tmp_path / "next").close()  # Its log writer saves what it finds abandoned.
    until(lambda: spool_of(folder) is None)
    assert saved_steps(folder, tmp_path) == 21


def test_a_log_writer_that_is_killed_is_replaced(tmp_path):
    folder = tmp_path / "run"
    with training(folder) as process:
        first = process.take_steps(5)
        os.kill(first, signal.SIGKILL)
        process.take_steps(5)
        assert process.communicate()[1] == ""
    assert saved_steps(folder, tmp_path) == 10 and spool_of(folder) is None


def test_a_job_that_cannot_start_a_process_saves_its_log_itself(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sys.executable", "")
    with StepStatsCollector(tmp_path / "run") as stats, stats.step():
        pass
    assert saved_steps(tmp_path / "run", tmp_path) == 1 and "saves its log itself" in caplog.text


def test_full_shared_memory_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with StepStatsCollector(tmp_path, level="steps", window=8) as stats:
        monkeypatch.setattr(os, "posix_fallocate", full)
        for _ in range(3000):
            with stats.step(), stats.node("n"):
                pass
        assert stats._recorder.store.log.has_backlog and len(stats.trace().steps) == 3000
    assert span_counts(load(tmp_path)[0]) == {"n": 3000}


def test_shared_memory_is_given_back_as_the_log_is_saved(tmp_path):
    log = spooled_log.SpooledLog(tmp_path, "rank0", print)
    for _ in range(8):
        log.append(bytes(1 << 20))
    until(lambda: log.check() or (not log.unsaved_bytes and Path(spool_of(tmp_path)).stat().st_blocks * 512 < 2 << 20))
    log.finish()
    log.abandon()
    assert log.path.stat().st_size == log.size > 8 << 20


def test_fifos_in_the_folder_hold_nothing_up(tmp_path):
    os.mkfifo(coordination.daemon_file(tmp_path))
    with StepStatsCollector(tmp_path) as stats:
        os.mkfifo(tmp_path / coordination.TRACE_REQUEST)
        until(lambda: stats._recorder.store.log.counters[spool.REQUEST_COUNT])
        with stats.step():
            pass
    assert spool_of(tmp_path) is None and summarize_files(stats.log_path).steps == 1
