"""Predictions against changes really made. Each job runs as it was and as changed, in turns. Needs a quiet machine."""

import importlib
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

from scripts.benchmark import row
from stepstats.analysis.prediction import predict
from stepstats.trace.model import Trace

ROUNDS, STEPS = 5, 24
LIMIT = 0.05

jobs: Any = importlib.import_module("tests.support.prediction_jobs")


def check(label: str, job: Any, what_if: dict[str, Any], change: dict[str, Any]) -> None:
    compare(label, what_if, lambda: jobs.run(job, STEPS, change))


def compare(label: str, what_if: dict[str, Any], measure: Callable[[], tuple[Trace, float]]) -> None:
    """`measure` gives the job's trace, and its step time with the change."""
    rounds = []
    for _ in range(ROUNDS):
        trace, real = measure()
        result = predict(trace, **what_if)
        rounds.append((result.predicted_ns / real - 1, result.measured_ns / 1e6, result.predicted_ns / 1e6, real / 1e6))
    error, before, predicted, real = sorted(rounds)[ROUNDS // 2]
    figures = f"{before:.1f} ms to {predicted:.1f}, really {real:.1f}"
    row(f"{label}: {figures}", f"{error:+.1%}", f"within {LIMIT:.0%}", abs(error) <= LIMIT)


def cuda_graph() -> None:
    trace, on_gpu, until_synchronised = jobs.gpt_graph()
    predicted = predict(trace, no_launch_cost=True).predicted_ns
    for label, times in (("on the GPU", on_gpu), ("with its launch", until_synchronised)):
        real = statistics.median(times)
        row(f"gpt_graph {label}: {predicted / 1e3:.0f} us, really {real / 1e3:.0f}", f"{predicted / real - 1:+.1%}")


if __name__ == "__main__":
    check("a node 2x", jobs.chain, {"faster": {"encoder": 2}}, {"encoder": 0.02})
    check("no input wait", jobs.chain, {"no_input_wait": True}, {"load": 0})
    check("one of two threads 4x", jobs.branches, {"faster": {"left": 4}}, {"left": 0.015})
    if importlib.util.find_spec("torch"):
        check("PyTorch, a module 2x", jobs.pytorch, {"faster": {"heavy": 2}}, {"repeats": 4})
        check("PyTorch, no input wait", jobs.pytorch, {"no_input_wait": True}, {"load": 0})
        compare(
            "a node 2x behind slow workers",
            {"faster": {"net": 2}},
            lambda: (jobs.with_workers(0.02)[0], jobs.with_workers(0.01)[1]),
        )
    cuda_graph()
