"""What stepstats adds to training, beside torch.profiler, Proton and CUPTI's two floors. No network, no install.

Each contender has a process of its own, since a profiler leaves costs behind. They take turns at short blocks of
steps with a process to which nothing was ever attached, and a second such process shows the noise.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from scripts.benchmark import row
from scripts.contenders import contender, seconds
from scripts.native_build import ensure_built
from stepstats import StepStatsCollector

ON_GPU = "gpt_tiny", "resnet50", "cupy_jacobi", "gpt_tiny_graph", "gpt_124m", "recurrent", "convnet"
ON_CPU = "gpt_tiny", "recurrent", "convnet"
LAUNCH_BOUND = "gpt_tiny", "resnet50", "cupy_jacobi", "recurrent", "convnet"
BASELINE, CONTROL = "never attached", "never attached, again"
WARM_UP_STEPS = 6  # They include the first raised steps, whose cost is reported apart.
BLOCK_SECONDS = 0.1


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


def race(workload: str, names: list[str], duration: float) -> tuple[float, dict[str, float]]:
    """The plain step's seconds, and the percentage that each contender adds to the whole run."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in (BASELINE, *names):
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, workload), daemon=True).start()
        theirs.close()

    def ask(name: str, count: int) -> float:
        pipes[name].send(count)
        answer: float = pipes[name].recv()
        return answer

    for name in pipes:
        ask(name, 2)
    warm_up = {name: ask(name, WARM_UP_STEPS - 2) for name in pipes}
    if "auto" in names:
        row(f"{workload}: the first raised steps of auto, once", f"{warm_up['auto'] - warm_up[BASELINE]:.2f} s")
    count, rounds, totals = max(round(BLOCK_SECONDS / ask(BASELINE, 1)), 1), 0, dict.fromkeys(pipes, 0.0)
    while totals[BASELINE] < duration:
        order = list(pipes)
        for name in order[rounds % len(order) :] + order[: rounds % len(order)]:
            totals[name] += ask(name, count)
        rounds += 1
    closing = {name: ask(name, 0) for name in pipes}
    added = {name: 100 * ((totals[name] + closing[name]) / totals[BASELINE] - 1) for name in names}
    return totals[BASELINE] / rounds / count, added


def overheads(workload: str, has_gpu: bool, duration: float) -> None:
    names = [CONTROL, "steps", "auto", "torch.profiler"]
    if has_gpu:
        names += [
            "auto, detach",
            "kernels",
            "floor",
            "idle floor",
            *["Proton"] * bool(importlib.util.find_spec("triton")),
        ]
    added: dict[str, float] = {}
    together = 2 if workload == "gpt_124m" else len(names)  # It takes a quarter of a GPU's memory.
    for first in range(0, len(names), together):
        step, more = race(workload, names[first : first + together], duration)
        added |= more

    limits: dict[str, list[tuple[str, float]]] = {name: [] for name in names}
    if step >= 0.025 and workload != "cupy_jacobi":
        limits["steps"].append(("at most 0.5%", 0.5))
    if has_gpu and workload in LAUNCH_BOUND:
        limits["auto"].append(("idle floor + 1", added["idle floor"] + 1))
        limits["auto, detach"].append(("at most 1%", 1))
        if workload in ("gpt_tiny", "resnet50") and "Proton" in added:
            limits["auto"].append(("half of Proton", added["Proton"] / 2))
    else:
        limits["auto"].append(("at most 1%", 1))
    if has_gpu:
        limits["kernels"].append(("floor + 3", added["floor"] + 3))
        if workload == "gpt_tiny":
            limits["kernels"].append(("torch.profiler / 4", added["torch.profiler"] / 4))

    row(f"{workload}: {BASELINE}", f"{step * 1000:.1f} ms")
    for name, percent in added.items():
        for target, limit in limits[name]:
            row(f"  {name}", f"{percent:+.2f}%", target, percent <= limit)
        if not limits[name]:
            row(f"  {name}", f"{percent:+.2f}%")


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


def main() -> None:
    import torch

    has_gpu = bool(torch.cuda.device_count())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(ON_GPU)}; by default, all")
    parser.add_argument("--seconds", type=float, default=10, help="of steps for each contender")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(ON_GPU):
        parser.error(f"no workload is called {', '.join(unknown)}")
    ensure_built()
    # Otherwise some processes happen to give their tensors' memory back in every step, and run a tenth slower.
    os.environ |= {
        "MALLOC_MMAP_THRESHOLD_": str(1 << 30),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 32),
        "PYTHONHASHSEED": "0",
    }
    if not has_gpu:
        row("Rows for the GPU, Proton and the floors", "no GPU")
    for workload in options.workloads or (ON_GPU if has_gpu else ON_CPU):
        overheads(workload, has_gpu, options.seconds)
        if workload not in ("cupy_jacobi", "gpt_tiny_graph"):
            process = multiprocessing.get_context("spawn").Process(target=tables, args=(workload, has_gpu))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
