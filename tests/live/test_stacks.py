"""Stacks in a hang: read from outside, with a right that only our daemon gets."""

import os
import subprocess

import anyio
import pytest

from stepstats import StepStatsCollector
from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.daemon_lock import daemon_lock
from stepstats.formats.runlog.log_writer import LogWriter
from stepstats.live import stacks
from stepstats.live.hangs import Hangs
from stepstats.record import ptracer
from tests.support.live_helpers import caught_up, daemon, job, python, until

WAITING_IN_C = """
    import ctypes, select, sys, time
    from stepstats import StepStatsCollector
    def wait_for_input(password):
        poller, event = select.epoll(), ctypes.create_string_buffer(64)
        poller.register(0, select.EPOLLIN)
        return ctypes.CDLL(None).epoll_wait(poller.fileno(), event, 1, -1)  # A signal or a stop makes this fail.
    with StepStatsCollector(sys.argv[1], level="steps") as stats:
        while stats._recorder.step_count < 200 or not stats._recorder.watched.heartbeat:  # The later ones are light.
            with stats.step():
                pass
        with stats.step(), stats.node("load"):
            print(stats._recorder.step_count - 1, flush=True)
            print(wait_for_input("hunter2"))
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.mark.slow
def test_reading_the_stacks_interrupts_no_call_and_shows_no_argument(tmp_path):
    code = WAITING_IN_C.replace("                pass", "                time.sleep(0.001)")
    with daemon(tmp_path, "--hang-seconds", 1) as watcher, job(code, tmp_path, **PIPES) as trainer:
        step = trainer.stdout.readline().strip()
        [alert] = until(lambda: [each for each in watcher.status()["alerts"] if each["kind"] == "hang"])
        assert os.listdir(f"/proc/{watcher.pid}/task") == [str(watcher.pid)]
        assert trainer.communicate("batch")[0] == "1\n"
    assert alert["message"].endswith(f"in step {step}, in node load")
    assert "line 7 in wait_for_input" in alert["details"] and "hunter2" not in alert["details"]


def test_without_the_right_the_alert_says_why_and_has_the_step_and_node(tmp_path, monkeypatch):
    def refusing(path, *arguments, real=os.open):
        if str(path).endswith("/mem"):
            raise PermissionError
        return real(path, *arguments)

    def check():
        run.poll()
        anyio.run(hangs.check)
        return [alert for alert in run.alerts if alert.kind == "hang"]

    with daemon_lock(tmp_path), job(WAITING_IN_C, tmp_path, **PIPES) as trainer:
        step = trainer.stdout.readline().strip()
        hangs = Hangs(run := caught_up(tmp_path), 0.05)
        monkeypatch.setattr(stacks.os, "open", refusing)
        monkeypatch.setattr(coordination, "yama_scope", lambda: 2)
        [alert] = until(check)
    assert alert.message.endswith(f"in step {step}, in node load")
    assert "ptrace_scope is 2" in alert.details and "CAP_SYS_PTRACE" in alert.details


@pytest.fixture
def named(monkeypatch):
    """The processes that the job names, on a kernel with Yama's usual setting."""
    pids = []
    monkeypatch.setattr(coordination, "yama_scope", lambda: 1)
    monkeypatch.setattr(ptracer, "_set_ptracer", pids.append)
    monkeypatch.setattr(ptracer, "_is_readable_by_all", lambda: False)
    monkeypatch.setattr(ptracer, "_named", [])
    monkeypatch.setattr(ptracer.os, "register_at_fork", lambda **_: None)
    return pids


def look_and_step(folder):
    """The log writer is run here, since the real one does not see the stand-in for Yama."""
    with StepStatsCollector(folder, level="steps") as stats:
        recorder = stats._recorder
        LogWriter(recorder.store.log._spool).look_around()
        recorder.watched.check(), recorder.watched.check()
        return recorder.store.log.counters[spool.DAEMON_PID]


def test_the_job_names_its_daemon_once_unless_the_slot_is_in_use(tmp_path, monkeypatch, named):
    with python("-m", "stepstats", "daemon", tmp_path, "--port", 0, stderr=subprocess.PIPE) as watcher:
        watcher.stderr.readline()
        look_and_step(tmp_path)
        assert named == [watcher.pid]
        with monkeypatch.context() as patch:
            patch.setenv(ptracer.SWITCH_VARIABLE, "0")
            look_and_step(tmp_path)
        monkeypatch.setattr(ptracer, "_is_readable_by_all", lambda: True)
        look_and_step(tmp_path)
    assert named == [watcher.pid]


def test_a_forked_worker_names_the_daemon_of_the_run_and_no_other_process(tmp_path):
    code = """if True:
        import os, sys
        from stepstats.record import ptracer
        ptracer.coordination.yama_scope, ptracer._is_readable_by_all = lambda: 1, lambda: False
        ptracer._set_ptracer = lambda pid: print(pid, flush=True)
        for pid in (os.getppid(), sys.argv[1]):
            os.environ[ptracer.DAEMON_VARIABLE] = str(pid)
            ptracer.allow_daemon_of_run()
            os.wait() if os.fork() else os._exit(0)
    """
    with python("-m", "stepstats", "daemon", tmp_path, "--port", 0, stderr=subprocess.PIPE) as watcher:
        watcher.stderr.readline()
        with python("-c", code, watcher.pid, stdout=subprocess.PIPE) as trainer:
            assert trainer.stdout.read().split() == [str(watcher.pid)] * 2


def test_another_program_that_holds_the_lock_is_not_named(tmp_path, named):
    code = """
        import pathlib, sys
        from stepstats.formats.runlog.daemon_lock import daemon_lock
        with daemon_lock(pathlib.Path(sys.argv[1])):
            print(flush=True), input()
    """
    with job(code, tmp_path, "stepstats", "daemon", **PIPES) as other:
        other.stdout.readline()
        assert look_and_step(tmp_path) == other.pid
    assert named == []
