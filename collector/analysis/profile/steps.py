"""Which steps each kind of figure is averaged over. Our own steps do not all hold the same kinds of record."""

from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

import numpy as np

from collector.analysis.measured_steps import measured_steps
from collector.formats.run_metadata import select_step
from collector.trace.model import IMPORTED, NO_STEP, GpuSource, Level, Trace
from collector.trace.table import Array

OUTSIDE: Final = "outside"  # In place of a number: everything that is in no step, as if it were one.
Step = int | Literal["outside"] | None


class Steps(NamedTuple):
    """Numbers of one trace's steps."""

    every: Array  # For a node that ran in none of those below.
    host: Array  # For the host times of the program's nodes.
    ops: Array  # For those of ops.
    gpu: Array
    memory: Array


def is_tensorflows(trace: Trace) -> bool:
    return trace.process.level == IMPORTED and bool(trace.saved)


def chosen_steps(traces: Sequence[Trace], step: Step) -> list[tuple[Trace, Steps]]:
    """Raises IndexError for a step that is not there. If no step has a node or a kernel, those outside form one."""
    if step == OUTSIDE:
        return _outside(traces)
    if isinstance(step, str):
        raise IndexError(f"there is no step {step!r}")
    if step is not None and any(len(trace.steps) for trace in traces):
        # TensorFlow's is kept whole, because tfprof tells a node that skipped this step from one that never ran.
        whole = {id(trace.names): trace for trace in traces if is_tensorflows(trace)}
        return [
            (whole.get(id(part.names), part), _alike(part.steps["number"], _has_gpu(part)))
            for part in select_step(traces, step)
        ]
    if not any((table["step"] != NO_STEP).any() for trace in traces for table in (trace.spans, trace.device_events)):
        select_step(traces, step)
        if not any(len(trace.steps) for trace in traces) or any(
            len(each.spans) + len(each.device_events) for each in traces
        ):
            return _outside(traces)

    measured, chosen = measured_steps(traces), []
    tracked = [
        trace.steps["number"][(trace.steps["level"] == Level.OPS) & (trace.steps["error"] == 0)] for trace in traces
    ]
    memory = tracked if any(map(len, tracked)) else measured.host.numbers
    for trace, *numbers in zip(
        traces, measured.host.numbers, measured.ops.numbers, measured.gpu.numbers, memory, strict=True
    ):
        every = trace.steps["number"]
        chosen.append((trace, _alike(every, _has_gpu(trace)) if is_tensorflows(trace) else Steps(every, *numbers)))
    return chosen


def _outside(traces: Sequence[Trace]) -> list[tuple[Trace, Steps]]:
    return [(trace, _alike(np.array([NO_STEP]), NO_STEP in trace.device_events["step"])) for trace in traces]


def _has_gpu(trace: Trace) -> bool:
    return bool((trace.steps["gpu_source"] != GpuSource.NONE).any())


def _alike(numbers: Array, has_gpu: bool) -> Steps:
    return Steps(numbers, numbers, numbers, numbers if has_gpu else numbers[:0], numbers)
