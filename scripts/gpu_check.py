"""Checks stepstats against a real GPU. Needs CuPy; uses PyTorch and JAX too if they are there. No network, no install.

Each check runs in a fresh process, because CUPTI's state outlives a collector.
"""

import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from scripts import gpu_check_naming
from scripts.native_build import ROOT, ensure_built
from stepstats import StepStatsCollector, summarize
from stepstats.trace.model import GpuSource, Trace

SPIN_SOURCE = r"""
extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}
"""
SPIN_LENGTHS_NS = (2_000, 10_000, 100_000, 1_000_000, 20_000_000)
MIB = 1 << 20

CHECKS: dict[str, Callable[[], None]] = {each.__name__: each for each in gpu_check_naming.CHECKS}


def check(function: Callable[[], None]) -> Callable[[], None]:
    CHECKS[function.__name__] = function
    return function


def start_cupy() -> tuple[Any, Callable[[int], None]]:
    """CuPy with a context, and a function that spins the GPU on the current stream."""
    import cupy

    kernel = cupy.RawKernel(SPIN_SOURCE, "spin")

    def spin(nanoseconds: int) -> None:
        kernel((1,), (1,), (np.uint64(nanoseconds),))

    spin(1000)
    cupy.cuda.runtime.deviceSynchronize()
    return cupy, spin


def events_of(trace: Trace, name: str) -> Any:
    ids = [i for i, node in enumerate(trace.names.nodes) if node.name == name]
    return trace.device_events.take(np.isin(trace.device_events["node"], ids))


def expect_length(measured: float, true_ns: int, what: str) -> None:
    print(f"    {what}: {measured / 1000:.2f} us for {true_ns / 1000:g} us")
    assert abs(measured - true_ns) <= max(2000, true_ns / 100), f"{what} is off by more than 2 us and 1%"


@check
def spin_kernels_on_two_threads_and_streams() -> None:
    cupy, spin = start_cupy()
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def lane(index: int) -> None:
        with streams[index], stats.node(f"lane{index}"):
            for length in SPIN_LENGTHS_NS:
                with stats.node(str(length)):
                    spin(length)

    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):  # The longest kernels outlive their step.
            with stats.step():
                threads = [threading.Thread(target=lane, args=(index,)) for index in range(2)]
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()

    trace = stats.trace()
    assert (trace.steps["gpu_source"] == GpuSource.CUPTI).all() and not trace.steps["incomplete"].any()
    lanes_and_streams = set()
    for index in range(2):
        for length in SPIN_LENGTHS_NS:
            events = events_of(trace, name := f"lane{index}/{length}")
            assert sorted(events["step"]) == list(range(5)), f"{name} lacks one kernel in each step"
            expect_length(float(np.median(events["end"] - events["start"])), length, name)
            lanes_and_streams |= {(index, stream) for stream in events["stream"].tolist()}
    assert len(lanes_and_streams) == len({stream for _, stream in lanes_and_streams}) == 2, lanes_and_streams


@check
def auto_never_waits_for_the_gpu() -> None:
    _, spin = start_cupy()
    with StepStatsCollector(budget=0) as stats:
        for _ in range(8):
            with stats.step(), stats.node("long"):
                spin(300_000_000)

    steps = stats.trace().steps
    assert (steps["end"][-1] - steps["start"][3]) < 300_000_000, "five steps took as long as one kernel"
    assert not steps["incomplete"].any()
    assert stats.build_cost_model()["long"].time.samples == 3
    expect_length(stats.build_cost_model()["long"].time.mean_ns, 300_000_000, "kernel")
    expect_length(float(np.median(steps["gpu_ns"])), 300_000_000, "step, by CUDA events")


@check
def events_take_over_without_cupti() -> None:
    os.environ["STEPSTATS_CUPTI"] = "libcupti-is-missing.so"
    _, spin = start_cupy()
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):
            with stats.step(), stats.node("long"):
                spin(20_000_000)

    cost = stats.build_cost_model()["long"]
    assert cost.source == "cuda_events"
    expect_length(cost.time.min_ns, 20_000_000, "node")


@check
def transfers_and_memory() -> None:
    cupy, _ = start_cupy()
    host = np.ones(4 * MIB, np.uint8)
    with StepStatsCollector(level="ops") as stats, stats.step():
        with stats.node("upload"):
            device = cupy.asarray(host)
        with stats.node("zeros"):
            cupy.zeros(8 * MIB, np.uint8)
        with stats.node("pinned"):
            cupy.cuda.alloc_pinned_memory(2 * MIB)
        with stats.node("download"):
            device.get()

    trace, model = stats.trace(), stats.build_cost_model()
    for name, size in (("upload", 4 * MIB), ("zeros", 8 * MIB), ("download", 4 * MIB)):
        assert events_of(trace, name)["bytes"].sum() == size, name
    assert model["upload"].memory["GPU_0_cupy"].live_bytes == 4 * MIB
    assert model["zeros"].memory["GPU_0_cupy"][:3] == (8 * MIB, 8 * MIB, 0)
    assert model["pinned"].memory["cupy_pinned"][:3] == (2 * MIB, 2 * MIB, 0)


@check
def graphs_survive_capture_and_the_collector() -> None:
    cupy, spin = start_cupy()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with StepStatsCollector(level="kernels") as stats:
            with stats.step():
                spin(50_000_000)
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            with stats.step(), stats.node("capture"):
                spin(100_000)
                spin(200_000)
            graph = stream.end_capture()
            for _ in range(3):
                with stats.step(), stats.node("replay"):
                    graph.launch(stream)
        graph.launch(stream)
        stream.synchronize()

    assert len(events_of(stats.trace(), "replay")) == 6
    expect_length(stats.build_cost_model()["replay"].time.mean_ns / 2, 150_000, "mean replayed kernel")


@check
def full_buffers_lose_a_known_count() -> None:
    _, spin = start_cupy()
    with StepStatsCollector(level="kernels", gpu_buffer_bytes=1) as stats, stats.step():
        for _ in range(5000):
            spin(0)

    summary = summarize(stats.trace())
    assert summary.dropped_records > 0 and summary.incomplete_steps == 1
    assert summary.device_events + summary.dropped_records == 5000, (summary.device_events, summary.dropped_records)


@check
def torch_backward_and_torch_profiler() -> None:
    import torch

    _, spin = start_cupy()
    layer, batch = torch.nn.Linear(512, 512).cuda(), torch.ones(512, 512, device="cuda")

    def step() -> None:
        with stats.step():
            with stats.node("spin"):
                spin(1_000_000)
            with stats.node("forward"):
                loss = layer(batch).sum()
            with stats.node("backward"):
                loss.backward()

    with StepStatsCollector(level="kernels", frameworks=False) as stats:
        step()
        with torch.profiler.profile() as profile:
            step()
        step()

    trace = stats.trace()
    assert trace.steps["gpu_source"].tolist() == [GpuSource.CUPTI, GpuSource.CUDA_EVENTS, GpuSource.CUPTI]
    assert sum(event.name == "spin" for event in profile.events()) == 1, "torch.profiler lost its kernel"
    assert set(events_of(trace, "backward")["step"].tolist()) == {0, 1, 2}
    assert summarize(trace).unattributed_ns == 0
    expect_length(stats.build_cost_model()["spin"].time.max_ns, 1_000_000, "before and after torch.profiler")


def main() -> None:
    if len(sys.argv) > 1:
        CHECKS[sys.argv[1]]()
        return
    ensure_built()
    probe = [sys.executable, "-c", "import cupy; cupy.cuda.runtime.deviceSynchronize()"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        sys.exit("CuPy is missing, or cannot reach a GPU: nothing was checked")
    failed = []
    for name in CHECKS:
        if (package := name.partition("_")[0]) in ("torch", "jax") and importlib.util.find_spec(package) is None:
            print(f"{name}: skipped, {package} is not installed")
            continue
        print(name, flush=True)
        if subprocess.run([sys.executable, "-m", "scripts.gpu_check", name], cwd=ROOT, check=False).returncode:
            failed.append(name)
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
