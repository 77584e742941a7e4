"""What stepstats adds to training, beside torch.profiler, Proton and CUPTI's two floors. No network, no install.

Each contender has a process of its own, since a profiler leaves costs behind. They take turns at short blocks of
steps with a process to which nothing was ever attached, and a second such process shows the noise.
"""

import argparse
import importlib.util
import math
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from scripts.benchmark import row
from scripts.contenders import contender, seconds
from scripts.native_build import ensure_built
from scripts.racers import Racers
from stepstats import StepStatsCollector

# The most important come first.
ON_GPU = "gpt_tiny", "gpt_124m", "gpt_tiny_graph", "resnet50", "cupy_jacobi", "recurrent", "convnet"
ON_CPU = "gpt_tiny", "recurrent", "convnet"
LAUNCH_BOUND = "gpt_tiny", "resnet50", "cupy_jacobi", "recurrent", "convnet"
BASELINE, CONTROL = "never attached", "never attached, again"
WARM_UP_STEPS = 6  # They include the first detailed steps, whose cost is reported apart.
BLOCK_SECONDS = 0.1
WITHOUT_TABLES = "cupy_jacobi", "gpt_tiny_graph"  # Their steps call no op of PyTorch's.
START_PATIENCE_SECONDS, BLOCK_PATIENCE_SECONDS = 90, 20  # A contender that takes longer has hung.
CLOSING_SECONDS, SHORTEST_RACE_SECONDS = 10, 30


def builder(workload: str) -> Callable[[], Any]:
    import torch

    from scripts import workloads

    if workloads.DEVICE == "cpu":  # One core for all, so that none is favoured and no idle thread spins.
        torch.set_num_threads(1)
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.manual_seed(0)
    build: Callable[[], Any] = getattr(workloads, workload)
    return build


def serve(pipe: Connection, name: str, workload: str) -> None:
    with contender(name, builder(workload)) as block:
        while count := pipe.recv():
            pipe.send(seconds(lambda count=count: block(count)))  # type: ignore[misc]
        closing_at = time.perf_counter()
    pipe.send(time.perf_counter() - closing_at)


class Race(NamedTuple):
    step_seconds: float  # Of the plain step.
    measured_seconds: float  # Of plain steps in all.
    added: dict[str, float]  # The percentage that each contender adds to the whole run.
    lost: dict[str, str]  # What became of those that have no figure.


def race(workload: str, names: list[str], duration: float, deadline: float) -> Race:
    """Near the deadline it stops early, and gives what it has measured by then."""

    def patience(most: float) -> float:
        return min(most, deadline - time.monotonic())

    def in_turns(order: list[str], count: int) -> dict[str, float]:
        answers: dict[str, float] = {}
        for name in order:
            answers |= racers.ask([name], count, patience(BLOCK_PATIENCE_SECONDS))
        return answers

    with Racers(serve, (BASELINE, *names), workload) as racers:
        racers.ask(racers.names, 2, patience(START_PATIENCE_SECONDS))
        warm_up = in_turns(racers.names, WARM_UP_STEPS - 2)
        if {"auto", BASELINE} <= warm_up.keys():
            row(f"{workload}: the first detailed steps of auto, once", f"{warm_up['auto'] - warm_up[BASELINE]:.2f} s")
        count = max(round(BLOCK_SECONDS / in_turns([BASELINE], 1).get(BASELINE, 1)), 1)
        rounds, totals = 0, dict.fromkeys((BASELINE, *names), 0.0)
        while BASELINE in racers.names and totals[BASELINE] < duration:
            order = racers.names
            for name, taken in in_turns(order[rounds % len(order) :] + order[: rounds % len(order)], count).items():
                totals[name] += taken
            rounds += 1
            if time.monotonic() > deadline - CLOSING_SECONDS:
                break
        if BASELINE not in racers.names:
            return Race(0, 0, {}, racers.lost)
        closing = in_turns([name for name in racers.names if name != BASELINE], 0)
    added = {name: 100 * ((totals[name] + closing[name]) / totals[BASELINE] - 1) for name in closing}
    return Race(totals[BASELINE] / rounds / count, totals[BASELINE], added, racers.lost)


def targets(name: str, workload: str, has_gpu: bool, result: Race) -> list[tuple[str, float]]:
    """Each with its limit, which is NaN if it depends on a contender that has no figure."""

    def added(other: str) -> float:
        return result.added.get(other, math.nan)

    is_launch_bound, found = has_gpu and workload in LAUNCH_BOUND, []
    if name == "steps" and result.step_seconds >= 0.025 and workload != "cupy_jacobi":
        found.append(("at most 0.5%", 0.5))
    if name == ("auto, detach" if is_launch_bound else "auto"):
        found.append(("at most 1%", 1))
    if name == "auto" and is_launch_bound:
        found.append(("idle floor + 1", added("idle floor") + 1))
        if workload in ("gpt_tiny", "resnet50"):
            found.append(("half of Proton", added("Proton") / 2))
    if name == "kernels":
        found.append(("floor + 3", added("floor") + 3))
        if workload == "gpt_tiny":
            found.append(("torch.profiler / 4", added("torch.profiler") / 4))
    return found


def overheads(workload: str, names: list[str], has_gpu: bool, duration: float, deadline: float) -> bool:
    """Returns whether every contender has a figure."""
    result = race(workload, names, duration, deadline)
    if BASELINE in result.lost:
        cause = "at the deadline" if time.monotonic() >= deadline else "so nothing could be compared"
        row(f"{workload}: {BASELINE}", result.lost[BASELINE], cause)
        return False
    row(f"{workload}: {BASELINE}", f"{result.step_seconds * 1000:.1f} ms", f"over {result.measured_seconds:.1f} s")
    for name in names:
        if name in result.lost:
            row(f"  {name}", result.lost[name])
            continue
        percent, limits = result.added[name], targets(name, workload, has_gpu, result)
        for target, limit in limits or [("", math.nan)]:
            row(f"  {name}", f"{percent:+.2f}%", target, None if math.isnan(limit) else percent <= limit)
    return not result.lost


def serve_tables(pipe: Connection, workload: str, has_gpu: bool) -> None:
    pipe.recv()
    tables(workload, has_gpu)
    pipe.send(0)


def tables_apart(workload: str, has_gpu: bool, deadline: float) -> bool:
    with Racers(serve_tables, [workload], has_gpu) as racers:
        racers.ask([workload], 1, min(START_PATIENCE_SECONDS, deadline - time.monotonic()))
    if racers.lost:
        row(f"{workload}: tables by op", racers.lost[workload])
    return not racers.lost


def tables(workload: str, has_gpu: bool) -> None:
    """How soon each has a table by op, and whether the two tables agree."""
    import torch

    _, step, sync = builder(workload)()
    waits, exits, ours = [], [], []
    with StepStatsCollector(level="kernels" if has_gpu else "ops") as stats:
        for _ in range(12):
            with stats.step():
                step()
                sync()
                ended_at = time.perf_counter()
            exits.append(time.perf_counter() - ended_at)
            ours.append({op.op: op.gpu_ns or 0 for op in stats.op_table()})
            waits.append(time.perf_counter() - ended_at)

    their_waits, theirs = [], []
    for _ in range(5):
        with torch.profiler.profile() as profile:
            step()
            sync()
            ended_at = time.perf_counter()
        profile.key_averages()
        their_waits.append(time.perf_counter() - ended_at)
        theirs.append(_device_time_by_op(profile, set(ours[-1])))

    wait, leaving, their_wait = (statistics.median(each[-5:]) for each in (waits, exits, their_waits))
    row(f"{workload}: torch.profiler's stop and key_averages()", f"{their_wait * 1000:.0f} ms")
    for what, time_taken in (("leaving the step and op_table()", wait), ("op_table() alone", wait - leaving)):
        ratio = their_wait / time_taken
        row(f"  {what}: {time_taken * 1000:.1f} ms", f"{ratio:.0f}x", "at least 50x", ratio >= 50)
    if has_gpu:
        medians = {op: statistics.median(each[op] for each in theirs) for op in theirs[-1]}
        heavy = {op: time_ns for op, time_ns in medians.items() if time_ns > sum(medians.values()) / 100}
        errors = {op: abs(statistics.median(each.get(op, 0) for each in ours[-5:]) / heavy[op] - 1) for op in heavy}
        worst = max(errors, key=errors.__getitem__)
        row(f"  the furthest of {len(heavy)} ops: {worst}", f"{errors[worst]:.1%}", "within 3%", errors[worst] <= 0.03)


def _device_time_by_op(profile: Any, our_ops: set[str]) -> Counter[str]:
    """torch.profiler also lists the ops inside an op. A kernel goes to the outermost of those that we list."""
    totals: Counter[str] = Counter()
    for event in profile.events():
        owner, caller = event.name, event
        while caller is not None:
            if (name := caller.name.replace("::", ".")) in our_ops:
                owner = name
            caller = caller.cpu_parent
        if event.kernels:
            totals[owner] += round(sum(kernel.duration for kernel in event.kernels) * 1000)
    return totals


def plan(workloads: list[str], has_gpu: bool) -> list[tuple[str, list[str]]]:
    """Each workload with its contenders, the most important first. With no contenders, its tables are compared."""
    names = [CONTROL, "auto", "steps", "torch.profiler"]
    if has_gpu:
        names += ["kernels", "floor", "auto, detach", "idle floor"]
        if importlib.util.find_spec("triton"):
            names.append("Proton")
    first, later = [], []
    for workload in workloads:
        together = 2 if workload == "gpt_124m" else len(names)  # It takes a quarter of a GPU's memory.
        first.append((workload, names[:together]))
        later += [(workload, names[start : start + together]) for start in range(together, len(names), together)]
    by_op: list[tuple[str, list[str]]] = [(each, []) for each in workloads if each not in WITHOUT_TABLES]
    return first[:3] + by_op[:1] + first[3:] + later + by_op[1:]


def main() -> None:
    started_at = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(ON_GPU)}; by default, all")
    parser.add_argument("--seconds", type=float, default=10, help="of steps for each contender")
    parser.add_argument("--deadline", type=float, default=math.inf, help="in seconds; what is left then is not run")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(ON_GPU):
        parser.error(f"no workload is called {', '.join(unknown)}")
    ensure_built()
    # Otherwise some processes happen to give their tensors' memory back in every step, and run a tenth slower.
    os.environ |= {
        "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
        "PYTHONHASHSEED": "0",
        "PYTHONFAULTHANDLER": "1",  # A contender that crashes then says where.
    }
    import torch

    has_gpu, deadline, outcomes = bool(torch.cuda.device_count()), started_at + options.deadline, []
    if not has_gpu:
        row("Rows for the GPU, Proton and the floors", "no GPU")
    for workload, names in plan(options.workloads or list(ON_GPU if has_gpu else ON_CPU), has_gpu):
        if deadline - time.monotonic() < SHORTEST_RACE_SECONDS:
            row(f"{workload}: {'overheads' if names else 'tables by op'}", "not run", "the deadline was near")
            outcomes.append(False)
        elif names:
            outcomes.append(overheads(workload, names, has_gpu, options.seconds, deadline))
        else:
            outcomes.append(tables_apart(workload, has_gpu, deadline))
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
