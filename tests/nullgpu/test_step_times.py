"""GPU step times, peaks and the checks of traced steps, under the CUDA build of PyTorch."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests import nullgpu

MS = 1_000_000
KERNEL_NS = 2 * MS

PRELUDE = """
import json, os, sys, torch
from stepstats import StepStatsCollector, summarize

def work(x, kernels=10):
    for _ in range(kernels):
        x.add_(1)

def record(step, level="steps", count=6):
    with StepStatsCollector(level=level, budget=0) as stats:
        for _ in range(count):
            with stats.step():
                step(stats)
            for device in devices:
                torch.cuda.synchronize(device)
    steps = stats.trace().steps
    columns = {name: steps[name].tolist() for name in ("gpu_ns", "device_peak_bytes", "incomplete")}
    nodes = {node.name: node.gpu_ns for node in summarize(stats.trace()).nodes}
    return columns | {"messages": stats.trace().bodies("message"), "nodes": nodes}

devices, results = [0], {}
"""


def run(code, **options):
    """The job puts what it finds in `results`."""
    program = PRELUDE + textwrap.dedent(code) + "\nprint(json.dumps(results))"
    environment = nullgpu.environment(kernel_ns=KERNEL_NS, **options)
    job = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout) | {"stderr": job.stderr}


def assert_covers_ten_kernels(result):
    # A busy machine can only make a step longer.
    assert min(result["gpu_ns"]) >= 10 * KERNEL_NS
    assert min(result["gpu_ns"]) < 15 * KERNEL_NS
    assert not any(result["incomplete"])


@pytest.fixture(scope="module")
def streams():
    return run("""
        x, side, original = torch.ones(8, device="cuda"), torch.cuda.Stream(), torch._C._cuda_setStream

        def on_side(stats, kernels=10):
            with torch.cuda.stream(side):
                work(x, kernels)

        def joined(stats):
            on_side(stats)
            torch.cuda.current_stream().wait_stream(side)

        def unseen(stats):
            torch.accelerator.set_stream(side)
            work(x, 200)
            torch.accelerator.set_stream(torch.cuda.default_stream())

        def capturing(stats):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                work(x)

        results["default"] = record(lambda _: work(x), "auto")
        with torch.cuda.stream(side):
            results["around"] = record(lambda _: work(x), "auto")
        results["joined"] = record(joined, "auto")
        results["inside"] = record(lambda stats: on_side(stats, 200), count=3)
        results["unseen"] = record(unseen, "auto")
        results["capturing"] = record(capturing, "kernels")
        results["imported_cupy"], results["is_restored"] = "cupy" in sys.modules, torch._C._cuda_setStream is original
    """)


@pytest.mark.parametrize("case", ["default", "around", "joined"])
def test_a_step_is_timed_on_pytorchs_current_stream(streams, case):
    assert_covers_ten_kernels(streams[case])
    assert streams[case]["messages"] == []


@pytest.mark.parametrize("case", ["inside", "unseen"])
def test_work_that_the_events_do_not_cover_gives_no_figure(streams, case):
    # On a busy machine, a step can last so long on the host that its events do span the work.
    assert all(time == -1 or time > 150 * KERNEL_NS for time in streams[case]["gpu_ns"])
    assert streams[case]["messages"] == []


def test_steps_that_capture_graphs_do_not_fail_the_checks(streams):
    assert streams["capturing"]["messages"] == []


def test_pytorch_needs_no_cupy_and_is_left_as_it_was(streams):
    assert (streams["imported_cupy"], streams["is_restored"]) == (False, True)


def test_a_model_on_another_device_has_its_time_and_peak_and_one_on_two_has_the_higher_peak():
    results = run(
        """
        devices = [1]
        x = torch.empty(1 << 20, device="cuda:1")
        results["second"] = record(lambda _: work(x), "auto")
        results["touched_first"] = torch._C._cuda_hasPrimaryContext(0)
        devices = [0, 1]
        y = torch.empty(1 << 19, device="cuda:0")
        results["both"] = record(lambda _: (work(y), work(x)))
        """,
        devices=2,
    )
    assert_covers_ten_kernels(results["second"])
    assert results["second"]["messages"] == [] and not results["touched_first"]
    assert set(results["second"]["device_peak_bytes"]) == set(results["both"]["device_peak_bytes"]) == {4 << 20}
    assert set(results["both"]["gpu_ns"]) == {-1}


def test_without_nvidias_driver_pytorch_gives_times_and_peaks_and_one_message_says_what_is_off():
    result = run("""
        import stepstats.record.gpu
        x = torch.empty(1 << 20, device="cuda")
        # ROCm's PyTorch differs from this one, as far as we can see, only in these two ways.
        torch.version.hip, stepstats.record.gpu.initialized_driver = "7.0", lambda: None

        def step(stats):
            with stats.node("work"):
                work(x)

        results = record(step, "kernels")
    """)
    assert_covers_ten_kernels(result)
    assert set(result["device_peak_bytes"]) == {4 << 20}
    assert result["nodes"]["work"] >= 10 * KERNEL_NS
    assert ["no kernels" in message for message in result["messages"]] == [True]


def test_a_forked_worker_leaves_our_events_alone():
    results = run("""
        import gc
        x = torch.ones(8, device="cuda")
        stats = StepStatsCollector(level="steps")
        for _ in range(3):
            with stats.step():
                work(x)
        if (child := os.fork()) == 0:
            del stats
            gc.collect()
            os._exit(0)
        results["status"] = os.waitpid(child, 0)[1]
    """)
    assert results["status"] == 0
    assert "in a forked child" not in results["stderr"]


def test_compiled_code_that_switches_streams_compiles_as_it_does_unwatched():
    results = run("""
        x, side, graphs = torch.ones(8, device="cuda"), torch.cuda.Stream(), []

        def function(x):
            with torch.cuda.stream(side):
                x = x + 1
            torch._dynamo.graph_break()
            x = x * 2
            torch.cuda.set_stream(torch.cuda.default_stream())
            return x - 1

        def count_graphs(run):
            torch._dynamo.reset()
            graphs.clear()
            compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
            run(lambda _=None: compiled(x))
            return len(graphs)

        results["alone"] = count_graphs(lambda step: [step() for _ in range(3)])
        results["watched"] = count_graphs(record)
    """)
    assert results["watched"] == results["alone"] > 0
