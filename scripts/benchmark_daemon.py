"""What the daemon costs, and how soon it shows a step. Without a GPU, pynvml's functions are the tests' stand-ins."""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator

import psutil

from scripts.benchmark import ROUNDS, row
from scripts.native_build import ROOT
from stepstats import StepStatsCollector

SECONDS = 20


@contextlib.contextmanager
def daemon(folder: str) -> Iterator[tuple[psutil.Process, Callable[[str], bytes]]]:
    """Its process, and a function that gets a path from it."""
    stand_in = "" if shutil.which("nvidia-smi") else "from tests.standins import nvml; nvml.install(); "
    command = [sys.executable, "-c", f"{stand_in}from stepstats.cli import main; main()", "daemon", folder, "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        address = process.stderr.readline().split()[-1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(path: str) -> bytes:
            with opener.open(address + path) as response:
                return bytes(response.read())

        try:
            yield psutil.Process(process.pid), get
        finally:
            process.terminate()


def steps_seen(get: Callable[[str], bytes]) -> int:
    return sum(rank["steps"] for rank in json.loads(get("status.json"))["ranks"])


def step(stats: StepStatsCollector) -> None:
    with stats.step():
        for name in ("forward", "backward", "optimizer"):
            with stats.node(name):
                pass


def run_for(seconds: float, ranks: list[StepStatsCollector], rate: int) -> int:
    start, count = time.monotonic(), int(seconds * rate)
    for number in range(count):
        time.sleep(max(start + number / rate - time.monotonic(), 0))
        for stats in ranks:
            step(stats)
    return count * len(ranks)


def load(rank_count: int, rate: int, core_limit: float) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        process, get = stack.enter_context(daemon(folder))
        ranks = [
            stack.enter_context(StepStatsCollector(folder, level="steps", rank=rank)) for rank in range(rank_count)
        ]
        written = run_for(3, ranks, rate)
        before = sum(process.cpu_times()[:2])
        written += run_for(SECONDS, ranks, rate)
        share, size = (sum(process.cpu_times()[:2]) - before) / SECONDS, process.memory_info().rss / 1e6
        label = f"{rank_count} ranks at {rate} steps a second"
        row(f"{label}: share of a core", f"{share:.2%}", f"under {core_limit:.0%}", share < core_limit)
        row("  memory", f"{size:.0f} MB", *(("under 100 MB", size < 100) if rank_count == 1 else ("", None)))

        delays = []
        for _ in range(12):
            ended_at = time.monotonic()
            while steps_seen(get) < written:
                time.sleep(0.02)
            delays.append(time.monotonic() - ended_at)
            written += run_for(0.35, ranks, rate)
        row("  the longest until a step shows", f"{max(delays):.2f} s", "within 1 s", max(delays) < 1)

        for path in ("", "status.json", "metrics"):
            times = []
            for _ in range(ROUNDS):
                run_for(0.5, ranks, rate)  # Past the lifetime of the daemon's last answer.
                started = time.monotonic()
                get(path)
                times.append(time.monotonic() - started)
            row(f"  GET /{path}", f"{statistics.median(times) * 1000:.0f} ms")


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder, daemon(folder) as (process, get):
        sizes, started = [], time.monotonic()
        with StepStatsCollector(folder, level="steps") as stats:
            for total in (100_000, 1_000_000):
                while stats._recorder.step_count < total:
                    step(stats)
                while steps_seen(get) < total:
                    time.sleep(1)
                sizes.append(process.memory_info().rss / 1e6)
        row("memory from step 100,000 to 1,000,000", f"{sizes[1] - sizes[0]:+.1f} MB", "flat", sizes[1] - sizes[0] < 5)
        row("  steps followed a second, flat out", f"{1e6 / (time.monotonic() - started):,.0f}")


if __name__ == "__main__":
    load(1, 40, 0.01)
    load(64, 20, 0.5)
    memory()
