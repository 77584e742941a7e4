"""What stepstats' own calls cost; scripts/overhead.py has whole training runs. No network, no install.

Each benchmark runs in a fresh process; name some to run only those. Work that we put off until
the collector closes is counted. Rows that need a GPU or PyTorch say so where there is none.
"""

import contextlib
import importlib.util
import mmap
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from scripts.contenders import CuptiFloor
from scripts.native_build import ROOT, ensure_built
from stepstats import StepStatsCollector

BENCHMARKS: dict[str, Callable[[], None]] = {}
ROUNDS = 7
LAUNCHES = 750


def benchmark(function: Callable[[], None]) -> Callable[[], None]:
    BENCHMARKS[function.__name__] = function
    return function


def row(what: str, figure: str, target: str = "", is_met: bool | None = None) -> None:
    verdict = "" if is_met is None else "met" if is_met else "MISSED"
    print(f"{what:<62}{figure:>14}   {target:<18}{verdict}", flush=True)


def alternate(**contenders: Callable[[], float]) -> dict[str, float]:
    """The median of each, taken in turns so that a change in the machine's speed falls on all alike."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def microseconds_each(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter_ns()
    work()
    return (time.perf_counter_ns() - start) / count / 1000


def run_steps(count: int, body: Callable[[StepStatsCollector], object], *, log: bool = True, **options: Any) -> float:
    """Microseconds a step, closing the collector included."""
    with tempfile.TemporaryDirectory() as folder:
        stats = StepStatsCollector(folder if log else None, **options)

        def work() -> None:
            with stats:
                for _ in range(count):
                    with stats.step():
                        body(stats)

        return microseconds_each(count, work)


def real_cupy() -> Any:
    try:
        import cupy

        cupy.cuda.runtime.deviceSynchronize()
    except (ImportError, RuntimeError):
        return None
    return cupy


def simulated_gpu() -> Any:
    """The tests' stand-in for the driver and CUPTI. Our own code runs unchanged on it."""
    sys.modules["cupy"] = None  # type: ignore[assignment]
    return importlib.import_module("tests.standins.gpu").Gpu()


@benchmark
def node() -> None:
    def nodes(stats: StepStatsCollector) -> None:
        for _ in range(500):
            with stats.node("outer"):
                with stats.node("inner"):
                    pass

    def record_function() -> float:
        def work() -> None:
            for _ in range(10_000):
                with torch.profiler.record_function("outer"):
                    with torch.profiler.record_function("inner"):
                        pass

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            recording = microseconds_each(20_000, work)
            stopping_at = time.perf_counter_ns()
        stop_times.append((time.perf_counter_ns() - stopping_at) / 20_000 / 1000)
        return recording

    stop_times: list[float] = []
    contenders = {
        "with a log": lambda: run_steps(500, nodes, level="steps") / 1000,
        # Long enough that most of the nodes leave the window and are added to the totals.
        "memory only": lambda: run_steps(500, nodes, log=False, level="steps", window=1) / 1000,
    }
    if importlib.util.find_spec("torch"):
        import torch

        contenders["peer"] = record_function
    times = alternate(**contenders)
    peer = times.pop("peer", None)
    row("record_function under torch.profiler", f"{peer:.2f} us" if peer else "no PyTorch")
    if peer:
        row("  and when the profiler stops, left out of the ratios", f"{statistics.median(stop_times):.2f} us")
    for name, ours in times.items():
        row(f"stats.node(), {name}", f"{ours:.2f} us")
        if peer:
            row("  times cheaper than record_function", f"{peer / ours:.1f}x", "at least 4x", peer / ours >= 4)


@benchmark
def step() -> None:
    def measure(where: str, target: int) -> None:
        times = alternate(
            logged=lambda: run_steps(20_000, id, level="steps"),
            auto=lambda: run_steps(20_000, id),
            in_memory=lambda: run_steps(20_000, id, log=False, level="steps"),
        )
        for name, label in (
            ("logged", "at steps, with a log"),
            ("auto", "at auto, with a log"),
            ("in_memory", "at steps, memory only"),
        ):
            row(f"stats.step() {label}, {where}", f"{times[name]:.1f} us", f"under {target} us", times[name] < target)

    measure("no GPU", 20)
    if real_cupy():
        measure("on a GPU", 60)
    else:
        row("stats.step() on a GPU", "no GPU")


@benchmark
def training_loop() -> None:
    """The demo's network. Between real steps our code runs on cold caches, which the loops above hide."""
    from stepstats.cli.demo_network import Network

    class Unprofiled(contextlib.nullcontext[Any]):
        def __init__(self) -> None:
            super().__init__(self)

        def node(self, *_: object, **__: object) -> Any:
            return self

        step = node

        def output(self, value: Any) -> Any:
            return value

        iterate = output

    network, steps = Network(np), 20
    with tempfile.TemporaryDirectory() as folder, StepStatsCollector(folder) as stats:
        network.train(stats, 300)
        ratios = [
            microseconds_each(steps, lambda: network.train(stats, steps))
            / (plain := microseconds_each(steps, lambda: network.train(cast(Any, Unprofiled()), steps)))
            for _ in range(60)
        ]
    added = statistics.median(ratios) - 1
    row(f"demo network on NumPy at auto: {plain / 1000:.1f} ms steps, 13 nodes", f"{added:+.1%}")


@benchmark
def kernels_step() -> None:
    """The step's boundaries and our launch callback. The stand-in's launches, without a collector, are taken off."""
    gpu = simulated_gpu()
    launch, steps = gpu.burst(LAUNCHES // 10), 3000

    def body(stats: StepStatsCollector) -> None:
        for name in "abcdefghij":
            with stats.node(name):
                launch()

    def floor() -> float:
        with CuptiFloor(gpu.cupti) as flush:
            return microseconds_each(steps, lambda: [([launch() for _ in range(10)], flush()) for _ in range(steps)])

    times = alternate(
        floor=floor,
        logged=lambda: run_steps(steps, body, level="kernels"),
        in_memory=lambda: run_steps(steps, body, log=False, level="kernels", window=1),
    )
    for name, label in (("logged", "with a log"), ("in_memory", "memory only")):
        own = (times[name] - times["floor"]) / 1000
        row(f"own work for {LAUNCHES} launches, stand-in CUPTI, {label}", f"{own:.3f} ms", "under 0.15 ms", own < 0.15)


@benchmark
def named_step() -> None:
    """A `kernels` step whose every launch has an op of its own, learned from real PyTorch on the stand-in GPU."""
    if importlib.util.find_spec("torch") is None:
        row("a named step", "no PyTorch")
        return
    import torch

    gpu, tensor = simulated_gpu(), torch.ones(1)
    launch_one, launch_all = gpu.burst(1, names=1), gpu.burst(LAUNCHES, names=1)
    library = torch.library.Library("benchmark", "DEF")
    library.define("launch(Tensor x) -> Tensor")
    library.impl("launch", lambda x: (launch_one(), x.clone())[1], "CPU")

    exits, tables = [], []
    with tempfile.TemporaryDirectory() as folder, StepStatsCollector(folder, level="kernels") as stats:
        with stats.step("ops"):
            for _ in range(LAUNCHES):
                torch.ops.benchmark.launch(tensor)
        for _ in range(200):
            with stats.step():
                launch_all()
                ended_at = time.perf_counter()
            exits.append(time.perf_counter() - ended_at)
            assert stats.op_table()[0].gpu_ns == LAUNCHES * 1000
            tables.append(time.perf_counter() - ended_at)
    row(f"leaving a named step of {LAUNCHES} launches, stand-in CUPTI", f"{statistics.median(exits) * 1000:.2f} ms")
    row("  and its op_table()", f"{statistics.median(tables) * 1000:.1f} ms")


@benchmark
def memory() -> None:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    for label, log in (("memory only", False), ("with a log", True)):
        with tempfile.TemporaryDirectory() as folder, StepStatsCollector(folder if log else None) as stats:
            sizes = []
            for count in (10_000, 990_000):
                for _ in range(count):
                    with stats.step(), stats.node("forward"), stats.node("layer"):
                        pass
                sizes.append(resident())
        growth = (sizes[1] - sizes[0]) / 1e6
        row(f"memory from step 10,000 to 1,000,000, {label}", f"{growth:+.2f} MB", "under 5 MB", growth < 5)


@benchmark
def import_time() -> None:
    code = (
        "import numpy, time; start = time.perf_counter(); from stepstats import StepStatsCollector; "
        "print(time.perf_counter() - start)"
    )
    seconds = alternate(ours=lambda: float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)))["ours"]
    row(
        "from stepstats import StepStatsCollector, NumPy loaded",
        f"{seconds * 1000:.0f} ms",
        "under 100 ms",
        seconds < 0.1,
    )


def main() -> None:
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"no benchmark is called {', '.join(unknown)}; there are {', '.join(BENCHMARKS)}")
    ensure_built()
    if len(names) == 1:
        BENCHMARKS[names[0]]()
        return
    runs = [subprocess.run([sys.executable, "-m", "scripts.benchmark", name], cwd=ROOT, check=False) for name in names]
    sys.exit(max(abs(run.returncode) for run in runs))


if __name__ == "__main__":
    main()
