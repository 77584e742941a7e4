"""The daemon and its views, beside real jobs."""

import json
import os
import shutil
import signal
import subprocess
import time
import urllib.error

import anyio
import psutil
import pynvml
import pytest
from rich.console import Console

from stepstats import InputError, StepStatsCollector, live, load, summarize, summarize_files
from stepstats.formats.runlog import coordination
from stepstats.live import viewer
from stepstats.live.status import status
from stepstats.ui.top import screen
from tests.standins import nvml
from tests.support.helpers import DATA, MS, spin, stepstats
from tests.support.live_helpers import alerts_of, caught_up, daemon, get, job, until

ENDLESS = """
    import sys, time
    from stepstats import StepStatsCollector
    with StepStatsCollector(sys.argv[1], daemon=len(sys.argv) > 2) as stats:
        while True:
            with stats.step(), stats.node("work"):
                time.sleep(0.005)
"""


def steps_seen(watcher):
    return sum(rank["steps"] for rank in watcher.status()["ranks"])


@pytest.mark.slow
def test_one_thread_samples_follows_and_serves(tmp_path):
    with daemon(tmp_path) as watcher, job(ENDLESS, tmp_path) as trainer:
        until(lambda: steps_seen(watcher) > 50 and watcher.status()["ranks"][0]["host"].get("cpu_percent") is not None)
        current, metrics = watcher.status(), get(watcher.url + "metrics")
        assert "<title>stepstats" in get(watcher.url)
        assert psutil.Process(watcher.pid).num_threads() == 1
        assert stepstats("daemon", tmp_path, check=False).returncode == 2
        watcher.terminate()
        assert watcher.wait(20) == 0 and "Traceback" not in watcher.stderr.read()

    [rank] = current["ranks"]
    assert (rank["pid"], rank["state"], current["nodes"][0]["name"]) == (trainer.pid, "running", "work")
    assert rank["step_ns"] >= 5 * MS and rank["host"]["resident_bytes"] > 1 << 20 and rank["host"]["gpu_bytes"] is None
    assert [(gpu["utilization"], gpu["ecc_errors"]) for gpu in current["gpus"]] == [(5, None), (93, None)]
    assert f'stepstats_gpu_power_watts{{uuid="{nvml.CUDA_UUID}"}} 300.0' in metrics
    assert "stepstats_gpu_uncorrected_ecc_errors_total{" not in metrics and "work" not in metrics.split('"')


@pytest.mark.slow
def test_foreign_hosts_files_and_missing_tokens_are_refused(tmp_path):
    def code(url, **headers):
        with pytest.raises(urllib.error.HTTPError) as caught:
            get(url, **headers)
        caught.value.close()
        return caught.value.code

    with daemon(tmp_path / "open") as watcher:
        assert code(watcher.url + "status.json", Host="example.test") == 421
        assert {code(watcher.url + path) for path in ("top.py", "../pyproject.toml", "%2e%2e/errors.py")} == {404}
        assert get(watcher.url + "metrics", Host="localhost:1")
    with daemon(tmp_path / "shut", STEPSTATS_TOKEN="s3cret") as watcher:
        assert code(watcher.url + "metrics") == code(watcher.url + "status.json", Authorization="Bearer é") == 401
        assert "s3cret" not in get(watcher.url + "status.json", Authorization="Bearer s3cret")
    assert not any(b"s3cret" in file.read_bytes() for file in (tmp_path / "shut").iterdir())
    refused = stepstats("daemon", tmp_path, "--host", "0.0.0.0", check=False)
    assert refused.returncode == 2 and "needs a token" in refused.stderr


@pytest.mark.slow
def test_killing_the_daemon_and_then_the_job_loses_nothing_and_repeats_no_alert(tmp_path):
    with job(ENDLESS, tmp_path, stderr=subprocess.PIPE) as trainer:
        with daemon(tmp_path) as first:
            until(lambda: any(each.position() for each in caught_up(tmp_path).ranks()))
            until(lambda: any(rank["host"] for rank in first.status()["ranks"]))
            before = steps_seen(first)
        assert "the daemon has stopped" in trainer.stderr.readline()
        with daemon(tmp_path) as second:
            seen = until(lambda: (count := steps_seen(second)) > before + 20 and count)
            trainer.kill()
            until(lambda: alerts_of(tmp_path) and summarize(load(tmp_path)).alerts)
    with daemon(tmp_path) as third:
        until(lambda: steps_seen(third) >= seen)
        until(lambda: third.status()["ranks"][0]["state"] == "dead")
        third.terminate(), third.wait(20)

    [trace] = load(tmp_path)
    assert trace.steps["number"].tolist() == list(range(len(trace.steps))) and len(trace.steps) >= seen
    assert [len(samples.gpus) > 0 for samples in trace.samples] == [True] * 3
    assert [alert["kind"] for alert in summarize(trace).alerts] == ["dead process"]


@pytest.mark.slow
def test_a_deadlock_is_reported_with_its_step_node_and_stacks(tmp_path):
    code = """
        import ctypes, sys, time
        from stepstats import StepStatsCollector
        def wait_for_ever():
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):  # In C, and holding the GIL.
                ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        with StepStatsCollector(sys.argv[1]) as stats:
            for number in range(9):
                with stats.step(), stats.node("sync"), stats.node("barrier" if number == 7 else "other"):
                    wait_for_ever() if number == 7 else time.sleep(0.01)
    """
    with daemon(tmp_path, "--hang-seconds", 1) as watcher, job(code, tmp_path) as trainer:
        [alert] = until(lambda: watcher.status()["alerts"])
        assert trainer.poll() is None
    assert alert["kind"] == "hang" and alert["message"].endswith("rank 0 is in step 7, in node sync/barrier")
    assert "in wait_for_ever" in alert["details"]


@pytest.mark.slow
def test_busy_python_has_its_stacks_read_and_is_no_hang_between_steps(tmp_path):
    code = """
        import sys, threading, time
        from stepstats import StepStatsCollector
        def churn(depth):
            return churn(depth - 1) if depth else 0
        def work(seconds):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                churn(200)
        with StepStatsCollector(sys.argv[1]) as stats:
            for number in range(8):
                with stats.step():
                    time.sleep(0.01)
            with StepStatsCollector(sys.argv[1]) as evaluation, evaluation.step():
                pass
            threading.Thread(target=work, args=[60], daemon=True).start()
            time.sleep(1), work(3)
            with stats.step(), stats.node("loop"):
                work(60)
    """
    with daemon(tmp_path, "--hang-seconds", 1.2) as watcher, job(code, tmp_path) as trainer:
        [alert] = until(lambda: watcher.status()["alerts"])
        assert trainer.poll() is None and watcher.status()["ranks"][0]["state"] == "running"
    assert alert["message"].endswith("in step 8, in node loop") and alert["details"].count("(most recent") == 2


@pytest.mark.slow
def test_a_daemon_stops_when_its_folder_goes_and_does_not_wait_for_an_empty_log(tmp_path):
    with daemon(tmp_path / "run") as watcher:
        until(lambda: any((tmp_path / "run").glob("*.samples")))
        shutil.rmtree(tmp_path / "run")
        assert watcher.wait(20) == 2 and "has been removed" in watcher.stderr.read()
    (empty := tmp_path / "rank0.steplog").touch()
    assert coordination.is_locked(empty)
    os.utime(empty, (0, 0))
    assert not coordination.is_locked(empty)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_jobs_share_one_daemon_that_goes_when_they_have(tmp_path, ending):
    def daemons():
        return [
            each
            for each in psutil.process_iter(["cmdline"])
            if {"daemon", str(tmp_path)} <= {*(each.info["cmdline"] or ())}
        ]

    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\nif True:" + ENDLESS
    with (
        job(code, tmp_path, "watched", stderr=subprocess.DEVNULL) as first,
        job(ENDLESS, tmp_path, "watched") as second,
    ):
        until(lambda: caught_up(tmp_path).hosts)
        until(lambda: len(daemons()) == 1 and len(caught_up(tmp_path).jobs) == 2)
        assert not psutil.Process(first.pid).children()
        second.kill()
        until(lambda: ("dead process", f"process {second.pid}") in alerts_of(tmp_path))
        assert json.loads(get(status(caught_up(tmp_path)).daemon + "status.json"))["ranks"]
        first.send_signal(ending)
        until(lambda: not daemons())
    assert len(summarize_files(tmp_path, launch="all").alerts) == (2 if ending == signal.SIGKILL else 1)


def test_under_nohup_a_daemon_outlives_its_terminal(tmp_path):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with daemon(tmp_path) as watcher:
            watcher.status()
            watcher.send_signal(signal.SIGHUP)
            with pytest.raises(subprocess.TimeoutExpired):
                watcher.wait(0.5)
            assert watcher.status()["ranks"] == []
    finally:
        signal.signal(signal.SIGHUP, earlier)


def test_trace_records_the_next_steps_of_a_running_job_in_detail(tmp_path):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        stepstats("trace", tmp_path, "--steps", 2)
        for _ in range(5):
            with stats.step():
                pass
    assert stats.trace().steps["level"].tolist() == [2, 2, 0, 0, 0]
    with StepStatsCollector(tmp_path, level="steps") as later, later.step() as step:
        assert step.level == "steps"
    assert "no job is running" in stepstats("trace", tmp_path, check=False).stderr


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("mig", [False, True])
@pytest.mark.slow
def test_a_program_samples_its_own_gpu_and_iterates_over_its_steps(gpu, tmp_path, monkeypatch, backend, mig):
    state, seen = nvml.install(monkeypatch.setattr, mig=mig), []
    state.pids = {os.getpid() + 1 if mig else os.getpid(): 5 << 30}  # As in a container, or not.

    with StepStatsCollector(tmp_path, level="steps", rank=1) as earlier:
        earlier.finalize()

    async def train():
        with StepStatsCollector(tmp_path, level="steps") as stats:
            for number in range(30):
                state.throttle = 0x20 if number >= 15 else 0
                with stats.step():
                    await anyio.sleep(0.05)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(train)
            tasks.start_soon(lambda: live.sample(tmp_path, hertz=100))
            seen.extend([step.number async for step in live.finished_steps(tmp_path)])
            with pytest.raises(InputError, match="already has a daemon"):
                await live.sample(tmp_path)
            tasks.cancel_scope.cancel()

    started = time.monotonic()
    anyio.run(main, backend=backend)
    assert seen == list(range(30)) and state.energy_calls <= time.monotonic() - started + 1

    trace, _ = load(tmp_path)
    [own] = summarize(trace).gpus
    assert (own.uuid, own.ranks, own.utilization) == (nvml.CUDA_UUID, [0], None if mig else 93)
    seconds = (trace.steps["end"][-1] - trace.steps["start"][0]) / 30e9
    assert own.joules_per_step == pytest.approx(nvml.WATTS * seconds, rel=0.02)
    assert 15 <= own.throttled_steps[0] <= 17 and len(own.throttled_steps) > 8
    assert alerts_of(tmp_path) == [("throttling", nvml.CUDA_UUID)]
    assert set(trace.samples[0].hosts["gpu_bytes"].tolist()) == {-1 if mig else 5 << 30}


def sample_briefly(folder, action=lambda: None):
    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(live.sample, folder)
            await anyio.sleep(0.15)
            action()
            await anyio.sleep(0.3)
            tasks.cancel_scope.cancel()

    anyio.run(main)
    return caught_up(folder)


def test_without_nvml_it_says_so_and_a_lost_gpu_is_unknown(tmp_path, monkeypatch):
    state = nvml.install(monkeypatch.setattr)
    run = sample_briefly(tmp_path / "lost", lambda: setattr(state, "lost", True))
    assert run.gpus[nvml.CUDA_UUID]["utilization"] is None and any("GPU is lost" in each for each in run.messages)

    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    [message] = sample_briefly(tmp_path / "none").messages
    assert "only the host is sampled" in message


def test_a_driver_and_a_pynvml_of_other_ages_lose_only_what_they_lack(tmp_path, monkeypatch):
    def raising(error):
        def function(*_):
            raise error

        return function

    nvml.install(monkeypatch.setattr)
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons")
    for name, function in {
        "CurrentClocksEventReasons": lambda _: 0x40,
        "Temperature": raising(pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)),
        "TemperatureV": lambda *_: 70,
        "ComputeRunningProcesses": raising(RuntimeError("the versions do not match")),
        "Name": lambda _: b"\xf8".decode(),
        "TotalEccErrors": lambda *_: 1 << 40,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function, raising=False)
    sampled = sample_briefly(tmp_path).gpus[nvml.CUDA_UUID]
    assert [sampled[key] for key in ("name", "throttle", "celsius", "ecc_errors")] == ["GPU", 0x40, 70, 2**31 - 1]


def test_a_full_disk_does_not_stop_the_sampler(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    nvml.install(monkeypatch.setattr)
    sample_briefly(tmp_path, lambda: monkeypatch.setattr(os, "writev", full))
    assert caplog.text.count("samples wait in memory") == 1


@pytest.mark.slow
def test_top_fits_its_screen_keeps_names_as_text_and_prints_lines_when_piped(tmp_path):
    for rank in range(9):
        with StepStatsCollector(tmp_path, rank=rank, level="steps") as stats:
            for _ in stats.iterate(spin(MS) for _ in range(10)):
                with stats.step(), stats.node("[red]\x1b[2J" + "x" * 200):
                    pass
    (tmp_path / "broken.steplog").write_bytes(b"STEPSTAT\x09\0\0\0")
    console = Console(width=80, height=24, force_terminal=True, color_system=None)
    with console.capture() as captured:
        console.print(screen(status(caught_up(tmp_path)), 80, 24))
    lines = captured.get().splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert all(part in captured.get() for part in ("input-bound", "[red]\\x1b[2J", "more ranks", "Note"))
    assert stepstats("top", tmp_path).stdout.startswith("steps 10, median ")
    assert "finished" in stepstats("top", DATA / "format1", "--once").stdout
    assert not coordination.daemon_file(tmp_path).exists()


@pytest.mark.slow
def test_a_large_run_is_shown_from_its_daemon_or_else_while_it_is_read(tmp_path, monkeypatch):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for _ in range(20_000):
            with stats.step():
                pass
    monkeypatch.setattr(viewer, "_LARGE_RUN_BYTES", 0)
    with daemon(tmp_path) as watcher:
        until(lambda: steps_seen(watcher) == 20_000 and not watcher.status()["is_behind"])
        watching = viewer.Viewer(tmp_path)
        assert watching.status(within_seconds=0).ranks[0].steps == 20_000
    partial = watching.status(within_seconds=0)
    assert partial.is_behind and 0 < partial.ranks[0].steps < 20_000 and not watching.has_ended(partial)
    whole = watching.status()
    assert whole.ranks[0].steps == 20_000 and watching.has_ended(whole)
