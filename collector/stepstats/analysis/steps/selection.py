"""Which steps a figure is taken from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stepstats.trace.model import MOST_WARM_UP_STEPS, UNKNOWN, WARM_UP_STEPS, DeviceKind, GpuSource, Level, Phase, Trace
from stepstats.trace.table import Array, Table

_Criterion = Callable[[Table], Array]


class Chosen(NamedTuple):
    numbers: list[Array]  # For each trace.
    grade: int = 0  # Of two parts of a run, the one with the higher has the steps that the whole would choose.

    @property
    def total(self) -> int:
        return sum(map(len, self.numbers))


class MeasuredSteps(NamedTuple):
    host: Chosen  # For the host times of the program's own nodes, and of phases.
    ops: Chosen  # For those of ops, which only `ops` steps have.
    gpu: Chosen
    timeline: Chosen  # For what the GPU was waiting for, which needs every kernel and a host that we did not slow.

    def of_trace(self, index: int) -> "MeasuredSteps":
        return MeasuredSteps._make(Chosen([each.numbers[index]], each.grade) for each in self)


def measured_steps(traces: Sequence[Trace]) -> MeasuredSteps:
    every = [trace.steps for trace in traces]
    with_ops = [
        trace.steps.take(
            np.isin(trace.steps["number"], trace.spans["step"][trace.names.of_nodes("is_op")[trace.spans["node"]]])
        )
        for trace in traces
    ]
    traced = [steps.take(steps["gpu_source"] != GpuSource.NONE) for steps in every]
    # A framework's first steps compile and allocate, and can take longer than all the rest.
    first_after_captures = max(map(_first_step_after_early_captures, traces), default=0)
    first = max(WARM_UP_STEPS if any(map(_has_framework, traces)) else 0, first_after_captures)
    with_kernels = [
        trace.steps.take(np.isin(trace.steps["number"], events["step"][events["kind"] != DeviceKind.INTERVAL]))
        for trace, events in ((trace, trace.device_events) for trace in traces)
    ]

    def is_warm(steps: Table) -> Array:
        result: Array = steps["number"] >= first
        return result

    def is_settled(steps: Table) -> Array:
        """A step that captures a graph runs only part of its kernels, and those before it run others."""
        result: Array = ~steps["captured_graph"] & (steps["number"] >= first_after_captures)
        return result

    return MeasuredSteps(
        _best(every, _is_whole, _is_plain, is_warm),
        _best(with_ops, _is_whole),
        _best(traced, _is_complete, lambda steps: steps["gpu_source"] != GpuSource.CUDA_EVENTS, _is_whole, is_settled),
        _best(with_kernels, _is_plain, _is_complete, _is_whole, is_warm, is_settled, _has_whole_turn),
    )


def whole_turns(trace: Trace, host: Chosen) -> Chosen:
    """Those of `host` for the period and its split. The last step's turn has no known end, so it is left out."""
    chosen = _best([trace.steps.take(np.isin(trace.steps["number"], host.numbers[0]))], _has_whole_turn)
    return Chosen(chosen.numbers, 4 * host.grade + chosen.grade)


def _has_framework(trace: Trace) -> bool:
    has_forward = (trace.phases["phase"] == Phase.FORWARD).any()
    return bool(has_forward or trace.bodies("compiling") or trace.names.of_nodes("is_op").any())


def _first_step_after_early_captures(trace: Trace) -> int:
    numbers = trace.steps["number"]
    return int(numbers[trace.steps["captured_graph"] & (numbers < MOST_WARM_UP_STEPS)].max(initial=-1)) + 1


def _has_whole_turn(steps: Table) -> Array:
    result: Array = steps["turn_end"] > 0
    return result


def _is_whole(steps: Table) -> Array:
    result: Array = steps["error"] == 0
    return result


def is_inflated(steps: Table) -> Array:
    """By our own watching of ops. What another profiler did to its steps is not known."""
    result: Array = (steps["level"] == Level.OPS) & (steps["overhead_ns"] != UNKNOWN)
    return result


def _is_plain(steps: Table) -> Array:
    return ~is_inflated(steps)


def _is_complete(steps: Table) -> Array:
    return ~steps["incomplete"]


def _best(chosen: list[Table], *preferences: _Criterion) -> Chosen:
    """Applies each preference in turn, unless that would leave no step at all."""
    grade = 1
    for preference in preferences:
        narrowed = [steps.take(preference(steps)) for steps in chosen]
        is_met = any(map(len, narrowed))
        chosen, grade = narrowed if is_met else chosen, 2 * grade + is_met
    return Chosen([steps["number"] for steps in chosen], grade if any(map(len, chosen)) else 0)
