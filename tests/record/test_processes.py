"""The collector beside forks, signals, full disks, and thousands of restarts."""

import signal
import subprocess
import sys
import textwrap

import pytest

from stepstats import StepStatsCollector, load, summarize
from tests.support.helpers import MIB, environment, run_code, run_python, span_counts


@pytest.mark.slow
def test_ten_thousand_cycles_leak_nothing_without_the_garbage_collector(tmp_path):
    code = """
        import contextvars, gc, os, sys, threading, tracemalloc
        from stepstats import StepStatsCollector
        from tests.standins.cupy import make_cupy
        from tests.standins.gpu import Gpu
        gpu = Gpu()
        sys.modules["cupy"] = cupy = make_cupy(gpu)

        def cycle(number):
            folder = sys.argv[1] if number % 10 == 0 else None
            with StepStatsCollector(folder, level=("auto", "steps", "kernels", "ops")[number % 4]) as stats:
                with stats.step(), stats.node("a"), stats.node("b"):
                    gpu.kernel(times=(1, 2))
            if number % 50 == 0:
                stats.finalize(), stats.build_cost_model()

        def state():
            resident = int(open("/proc/self/statm").read().split()[1]) * 4096
            counts = len(os.listdir("/proc/self/fd")), threading.active_count(), len(contextvars.copy_context())
            return resident, len(gc.get_objects()), counts

        gc.disable()
        for number in range(400):
            cycle(number)
        before = state()
        for number in range(10_000):
            cycle(number)
        after = state()
        assert before[2] == after[2], (before, after)
        assert not (cupy.standin.thread.hooks or tracemalloc.is_tracing() or gpu.cupti.standin_has_subscriber())
        print(after[0] - before[0], after[1] - before[1])
    """
    resident, objects = map(int, run_code(code, tmp_path).stdout.split())
    # Older tracemallocs keep up to 3 kB at each stop, and a quarter of the cycles are at `ops`.
    assert resident < 2 * MIB + (2500 * 3000 if sys.version_info < (3, 13) else 0)
    assert objects < 100


@pytest.mark.slow
def test_memory_is_flat_over_a_long_run():
    code = """
        import sys
        from stepstats import StepStatsCollector
        stats = StepStatsCollector(level="steps", window=100)
        for count in (5000, 40_000):
            for _ in range(count):
                with stats.step(), stats.node("a"):
                    pass
            stats.run_metadata()
            print(int(open("/proc/self/statm").read().split()[1]) * 4096)
    """
    early, late = map(int, run_code(code).stdout.split())
    assert late - early < MIB


def test_kill_9_loses_no_finished_step(tmp_path):
    code = """
        import itertools, sys
        from stepstats import StepStatsCollector
        stats = StepStatsCollector(sys.argv[1])
        for number in itertools.count():
            with stats.step(), stats.node("a"), stats.node("b"):
                pass
            print(number, flush=True)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        for _ in range(500):
            process.stdout.readline()
        process.send_signal(signal.SIGKILL)
        finished = 500 + len(process.stdout.readlines())

    [trace] = load(tmp_path)
    assert len(trace.steps) in (finished, finished + 1)
    assert span_counts(trace) == {"a": len(trace.steps), "a/b": len(trace.steps)}


def test_a_collector_that_is_never_closed_is_complete_at_exit(tmp_path):
    code = """
        import sys
        from stepstats import StepStatsCollector
        stats = StepStatsCollector(sys.argv[1])
        with stats.node("outside_steps"):
            pass
    """
    assert run_code(code, tmp_path).stderr == ""
    assert span_counts(load(tmp_path)[0]) == {"outside_steps": 1}


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.slow
def test_workers_record_nothing(tmp_path, method):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import multiprocessing, sys, threading, tracemalloc
        from stepstats import StepStatsCollector

        stats = StepStatsCollector(sys.argv[1], level="ops")

        def worker(passed):
            assert not tracemalloc.is_tracing()
            for each in (stats, passed):
                with each.step(), each.node("in_worker"):
                    pass
                assert each.late_records == 0
                each.finalize()

        def busy():
            while sys.argv[2] == "fork" and not done.is_set():
                with stats.node("busy"):
                    pass

        if __name__ == "__main__":
            done = threading.Event()
            thread = threading.Thread(target=busy)  # So that our locks are often held at the fork.
            thread.start()
            for epoch in range(10 if sys.argv[2] == "fork" else 1):
                with stats.step(), stats.node("epoch"):
                    context = multiprocessing.get_context(sys.argv[2])
                    process = context.Process(target=worker, args=(stats,), daemon=True)
                    process.start()
                    process.join(60)
                    print(process.exitcode)
            done.set()
            thread.join()
        """)
    )
    result = run_python("-Wignore::DeprecationWarning", script, tmp_path / "run", method)

    [trace] = load(tmp_path / "run")
    assert len(list((tmp_path / "run").iterdir())) == 1
    assert result.stdout.split() == ["0"] * len(trace.steps)
    assert set(span_counts(trace)) - {"busy"} == {"epoch"}
    assert (span_counts(trace)["epoch"], trace.damaged_bytes, result.stderr) == (len(trace.steps), 0, "")


def test_a_disk_that_fills_up_costs_one_message_and_no_totals(tmp_path):
    code = """
        import resource, sys
        from stepstats import StepStatsCollector
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with StepStatsCollector(sys.argv[1], level="steps", window=20) as stats:
            for _ in range(3000):
                with stats.step(), stats.node("n"):
                    pass
        print(stats.build_cost_model()["n"].count, stats.trace().steps["number"][-1])
    """
    result = run_code(code, tmp_path, PYTHONDONTWRITEBYTECODE="1")
    [message] = result.stderr.splitlines()
    assert "cannot write to" in message
    assert result.stdout.split() == ["3000", "2999"]
    assert 300 < summarize(load(tmp_path)).steps < 500


@pytest.mark.parametrize("folder", ["/proc/stepstats", "{tmp}/file", "{tmp}/file/run"])
def test_a_folder_that_cannot_be_written(tmp_path, caplog, folder):
    (tmp_path / "file").touch()
    with StepStatsCollector(folder.format(tmp=tmp_path)) as stats, stats.step(), stats.node("n"):
        pass
    assert ["cannot write to" in message for message in caplog.messages] == [True]
    assert (span_counts(stats.trace()), stats.log_path) == ({"n": 1}, None)


def test_recording_starts_no_thread_and_loads_nothing_heavy(tmp_path):
    code = """
        import sys, threading
        from stepstats import StepStatsCollector
        with StepStatsCollector(sys.argv[1]) as stats:
            for _ in range(5):
                with stats.step(), stats.node("n"):
                    assert threading.active_count() == 1
        print(*{"click", "rich", "google.protobuf", "stepstats.ui"} & set(sys.modules))
    """
    assert run_code(code, tmp_path, "--token=hunter2", API_TOKEN="hunter2").stdout.split() == []
    assert b"hunter2" not in next(tmp_path.iterdir()).read_bytes()
