"""Which steps a figure is taken from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from collector.trace.model import WARM_UP_STEPS, GpuSource, Level, Phase, Trace
from collector.trace.table import Array, Table

_Criterion = Callable[[Table], Array]


class Chosen(NamedTuple):
    numbers: list[Array]  # For each trace.

    @property
    def total(self) -> int:
        return sum(map(len, self.numbers))


class MeasuredSteps(NamedTuple):
    host: Chosen  # For the host times of the program's own nodes, and of phases.
    ops: Chosen  # For those of ops, which only `ops` steps have.
    gpu: Chosen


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
    first = (
        WARM_UP_STEPS
        if any(
            trace.names.of_nodes("is_op").any() or (trace.phases["phase"] == Phase.FORWARD).any() for trace in traces
        )
        else 0
    )
    return MeasuredSteps(
        _best(every, _is_whole, lambda steps: steps["level"] != Level.OPS, lambda steps: steps["number"] >= first),
        _best(with_ops, _is_whole),
        _best(
            traced,
            lambda steps: ~steps["incomplete"],
            lambda steps: steps["gpu_source"] != GpuSource.CUDA_EVENTS,
            _is_whole,
        ),
    )


def _is_whole(steps: Table) -> Array:
    result: Array = steps["error"] == 0
    return result


def _best(chosen: list[Table], *preferences: _Criterion) -> Chosen:
    """Applies each preference in turn, unless that would leave no step at all."""
    for preference in preferences:
        narrowed = [steps.take(preference(steps)) for steps in chosen]
        chosen = narrowed if any(map(len, narrowed)) else chosen
    return Chosen([steps["number"] for steps in chosen])
