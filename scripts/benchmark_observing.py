"""What marks and `ops` steps cost, beside torch.profiler. Each figure is a ratio of times taken in this one run."""

import argparse
import contextlib
import gc
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

from stepstats import StepStatsCollector

Work = Callable[[], object]


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(rounds: int, *works: Work) -> list[float]:
    """They take turns, so that a change in the machine's load falls on all alike. The first round is a warm-up."""
    times = [[timed(work) for work in works] for _ in range(rounds + 1)][1:]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def in_step(stats: StepStatsCollector, level: str, work: Work) -> Work:
    def run() -> None:
        with stats.step(level):  # type: ignore[arg-type]
            work()

    return run


def transformer_step() -> Work:
    model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(12)))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(2, 8, 32)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def ops_step(stats: StepStatsCollector, rounds: int) -> str:
    def profiled() -> None:
        with torch.profiler.profile(record_shapes=True):
            step()

    step = transformer_step()
    plain, ours, theirs = medians(rounds, in_step(stats, "steps", step), in_step(stats, "ops", step), profiled)
    added = f"adds {(ours - plain) * 1e3:.0f} ms to a step of {plain * 1e3:.0f} ms"
    return f"{(ours - plain) / (theirs - plain):.2f} of what torch.profiler adds (target 0.5); it {added}"


def marks(stats: StepStatsCollector, rounds: int) -> str:
    """Each module runs one small op, which has one autograd node."""
    count = 2000
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(count))), torch.ones(1, requires_grad=True)

    def step() -> None:
        model(x).backward()

    def ranges() -> None:
        for _ in range(count):
            with torch.profiler.record_function("range"):
                pass

    plain, marked, of_ranges = medians(
        5 * rounds, in_step(stats, "steps", step), in_step(stats, "kernels", step), ranges
    )
    each = (marked - plain) / count
    return f"{each * 1e6:.1f} us a module, or {(marked - plain) / of_ranges:.2f} of a record_function (target 0.5)"


def resident_mebibytes() -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmRSS")) / 1024


def many_ops(stats: StepStatsCollector, rounds: int) -> str:
    cell, x = nn.RNNCell(8, 8), torch.randn(1, 8)

    def step() -> None:
        hidden = cell(x)
        for _ in range(8800):
            hidden = cell(x, hidden)
        hidden.sum().backward()

    in_step(stats, "steps", step)()
    before = resident_mebibytes()
    first = timed(in_step(stats, "ops", step))  # It also writes the names.
    plain, ours = medians(max(rounds // 5, 1), in_step(stats, "steps", step), in_step(stats, "ops", step))
    gc.collect()
    kept = resident_mebibytes() - before
    return (
        f"{first / plain:.1f} times a plain one at first, then {ours / plain:.1f} (target 4); {kept:.0f} MiB are kept"
    )


def time_to_table(_: StepStatsCollector, rounds: int) -> str:
    step, ours, theirs = transformer_step(), [], []
    for _round in range(max(rounds // 2, 1)):
        with StepStatsCollector() as stats:
            in_step(stats, "steps", step)()
            with stats.step("ops"):
                step()
                start = time.perf_counter()
            stats.op_table()
            ours.append(time.perf_counter() - start)
        with torch.profiler.profile(record_shapes=True) as profiler:
            step()
            start = time.perf_counter()
        profiler.key_averages()
        theirs.append(time.perf_counter() - start)
    return f"{statistics.median(theirs) / statistics.median(ours):.0f} times as fast as torch.profiler (target 50)"


ROWS = {"ops step": ops_step, "marks": marks, "200,000 ops": many_ops, "table by op": time_to_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", choices=ROWS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name, measure in ROWS.items():
        if arguments.only in (None, name):
            with contextlib.ExitStack() as stack:
                stats = stack.enter_context(StepStatsCollector(stack.enter_context(tempfile.TemporaryDirectory())))
                print(f"{name}: {measure(stats, arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
