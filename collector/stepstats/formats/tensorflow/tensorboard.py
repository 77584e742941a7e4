"""One process as a TensorBoard run: scalars for each step, the graph, and run metadata."""

from collections.abc import Iterator, Mapping

import numpy as np

from stepstats.formats.tensorflow.event_files import framed
from stepstats.protos import Event, GraphDef, RunMetadata
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import UNKNOWN, DeviceKind, Trace
from stepstats.trace.steps import is_inflated, step_periods, step_times
from stepstats.trace.table import Array, position_of

_MS, _MIB = 1e6, 1 << 20
_CHUNK_ROWS = 1 << 14


def opening_event(first: Trace) -> bytes:
    """The first record of an event file, from the process's first batch."""
    return framed(Event(wall_time=_began(first), file_version="brain.Event:2"))


def graph_events(first: Trace, graph: GraphDef | None, metadata: Mapping[int, RunMetadata]) -> Iterator[bytes]:
    """`metadata` is by step number."""
    began = _began(first)
    if graph is not None:
        yield framed(Event(wall_time=began, graph_def=graph.SerializeToString()))
    for number, message in metadata.items():
        tagged = Event.TaggedRunMetadata(tag=f"step {number}", run_metadata=message.SerializeToString())
        yield framed(Event(wall_time=began, step=number, tagged_run_metadata=tagged))


def scalar_events(trace: Trace) -> Iterator[bytes]:
    scalars = {tag: column for tag, column in _scalars(trace).items() if not np.isnan(column).all()}
    for first in range(0, len(trace.steps) if scalars else 0, _CHUNK_ROWS):
        columns = trace.steps["number"], trace.steps["end"] / 1e9, *scalars.values()
        for number, time, *values in zip(
            *(each[first : first + _CHUNK_ROWS].tolist() for each in columns), strict=True
        ):
            event = Event(wall_time=time, step=number)
            for tag, value in zip(scalars, values, strict=True):
                if value == value:
                    event.summary.value.add(tag=tag, simple_value=value)
            yield framed(event)


def _began(trace: Trace) -> float:
    return int(trace.steps["start"][:1].sum()) / 1e9


def _scalars(trace: Trace) -> dict[str, Array]:
    """Return each tag's value in each step. It is NaN where it was not measured."""
    steps = trace.steps
    inflated = is_inflated(steps)

    def known(column: Array, unit: float) -> Array:
        return np.where(column == UNKNOWN, np.nan, column / unit)

    def totals(step_numbers: Array, durations: Array) -> Array:
        rows = position_of(step_numbers, steps["number"])
        sums, counts = (np.bincount(rows + 1, each, len(steps) + 1)[1:] for each in (durations, None))
        return np.where(counts > 0, sums / _MS, np.nan)

    times = known(step_times(trace).known, _MS)
    kernels = trace.device_events.take(trace.device_events["kind"] == DeviceKind.KERNEL)
    scalars = {
        "step/period_ms": np.where(
            inflated | (steps["turn_end"] == 0) | (steps["error"] > 0), np.nan, step_periods(trace) / _MS
        ),
        "step/time_ms": np.where(inflated, np.nan, times),
        "step/time_at_level_ops_ms": np.where(inflated, times, np.nan),
        "step/input_wait_ms": known(steps["input_wait_ns"], _MS),
        "step/gpu_time_ms": np.where(inflated, np.nan, known(steps["gpu_ns"], _MS)),
        "step/kernel_time_ms": totals(kernels["step"], kernels["end"] - kernels["start"]),
        "memory/host_peak_mib": known(steps["host_peak_bytes"], _MIB),
        "memory/device_peak_mib": known(steps["device_peak_bytes"], _MIB),
    }
    for phase in np.unique(trace.phases["phase"]).tolist():
        own = trace.phases.take(trace.phases["phase"] == phase)
        scalars[f"phase/{PHASE_LABELS[phase]}_ms"] = np.where(inflated, np.nan, totals(own["step"], own["own_ns"]))
    return scalars
