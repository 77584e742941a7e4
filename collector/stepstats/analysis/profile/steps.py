"""Which steps each kind of figure is averaged over. Our own steps do not all hold the same kinds of record."""

from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

import numpy as np

from stepstats.analysis.steps.selection import Chosen, measured_steps
from stepstats.formats.inputs import Source
from stepstats.formats.reading import Reading
from stepstats.formats.tensorflow.format import TENSORFLOW
from stepstats.trace.model import IMPORTED, NO_STEP, GpuSource, Level, Trace
from stepstats.trace.table import Array

OUTSIDE: Final = "outside"  # As a step's number, this selects everything that ran in no step.
Step = int | Literal["outside"] | None

_TRACKED = 1 << 40  # Above the grade of steps of any kind that did not track memory.


class Steps(NamedTuple):
    """The steps of one batch that each kind of figure comes from."""

    every: Chosen  # For a node that ran in none of those below.
    host: Chosen  # For the host times of the program's nodes.
    ops: Chosen  # For those of ops.
    gpu: Chosen
    memory: Chosen


def is_tensorflows(trace: Trace) -> bool:
    return trace.process.level == IMPORTED and bool(trace.saved)


def chosen_steps(reading: Reading, step: Step) -> Iterator[tuple[int, Trace, Steps]]:
    """Each batch with its process. Raises IndexError for a step that is not there."""
    if isinstance(step, str) and step != OUTSIDE:
        raise IndexError(f"there is no step {step!r}")
    if isinstance(step, int):
        found, _ = reading.step(step)
        if not found and step not in (0, -1):
            raise IndexError(f"there is no step {step}: no step has finished")
        for process in _graph_first(reading):
            if one := found.get(process):
                # TensorFlow's is kept whole: tfprof tells a node that skipped this step from one that never ran.
                trace = next(reading.batches(process)) if is_tensorflows(one) else one
                yield process, trace, _alike(one.steps["number"], _has_gpu(one))
        if found:
            return
    for process in _graph_first(reading):
        for trace in reading.batches(process):
            if step is None:
                yield process, trace, _measured(trace)
            else:
                yield process, trace, _alike(np.array([NO_STEP]), NO_STEP in trace.device_events["step"])
    reading.require_records()


def _graph_first(reading: Reading) -> list[int]:
    """The nodes of a graph are numbered before all others."""

    def may_have_graph(process: int) -> bool:
        source = reading.sources[process]
        return source.format == TENSORFLOW.name if isinstance(source, Source) else bool(source.source_graph)

    return sorted(range(len(reading.sources)), key=may_have_graph, reverse=True)


def _measured(trace: Trace) -> Steps:
    steps = trace.steps
    measured = measured_steps(trace)
    host, ops, gpu = measured.host, measured.ops, measured.gpu
    if is_tensorflows(trace):
        host = host._replace(numbers=steps["number"])
        gpu = gpu._replace(numbers=steps["number"]) if _has_gpu(trace) else gpu
    tracked = steps["number"][(steps["level"] == Level.OPS) & (steps["error"] == 0)]
    return Steps(Chosen(steps["number"]), host, ops, gpu, Chosen(tracked, _TRACKED) if len(tracked) else host)


def _has_gpu(trace: Trace) -> bool:
    return bool((trace.steps["gpu_source"] != GpuSource.NONE).any())


def _alike(numbers: Array, has_gpu: bool) -> Steps:
    every = Chosen(numbers)
    return Steps(every, every, every, every if has_gpu else Chosen(numbers[:0]), every)
