"""From a run log to a Trace."""

import contextlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepstats.errors import InputError
from stepstats.formats.runlog.frames import FrameReader
from stepstats.formats.runlog.labels import NO_SIZE, Size, label_steps
from stepstats.formats.runlog.records import Records
from stepstats.formats.runlog.rows import (
    AWAITS_GPU,
    BEGAN_BEHIND,
    CAPTURED_GRAPH,
    ENDED_BEHIND,
    FAILED_CHECKS,
    INCOMPLETE,
    OPS_INSIDE_NODES,
    PREPARING,
    SAMPLED,
    WITHDRAWN,
    Section,
)
from stepstats.formats.runlog.turns import launch_windows, traced_until, turn_ends, turn_starts
from stepstats.trace.activities import ACTIVITY, Role
from stepstats.trace.attribution import attribute
from stepstats.trace.intervals import innermost
from stepstats.trace.marks import marks_at, module_stretches
from stepstats.trace.memory import memory_by_span, persistent_bytes, temporary_bytes
from stepstats.trace.model import (
    ALLOCATION,
    DEVICE_EVENT,
    LATEST_TIME,
    NO_NODE,
    NO_STEP,
    OUTPUT,
    PHASE,
    SPAN,
    STEP,
    UNKNOWN,
    DeviceKind,
    GpuSource,
    Names,
    Note,
    Process,
    Saved,
    Trace,
)
from stepstats.trace.naming import name_events
from stepstats.trace.table import Array, Table, lookup, position_of


def read_log(path: Path) -> Trace:
    """Everything that is intact in one process's log."""
    frames = FrameReader(path)
    with refusing_malformed(path):
        records = Records.decode(frames.payloads())
        trace = build_trace(records, *records.read_names())
    note_damage(trace, frames, path)
    return trace


@contextlib.contextmanager
def refusing_malformed(path: str | Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, struct.error) as error:
        raise InputError(f"{path}: the log passes its checksums but is malformed: {error}") from error


def note_damage(trace: Trace, frames: FrameReader, path: Path) -> None:
    trace.damaged_bytes = frames.damaged_bytes + frames.tail_bytes
    if not trace.process.pid:  # The first frame is lost.
        trace.process = process_named_by(path)
    if trace.damaged_bytes:
        message = f"{path}: skipped {trace.damaged_bytes:,} bytes that are torn or damaged"
        trace.notes.append(Note("message", NO_STEP, message))


def process_named_by(path: Path) -> Process:
    named = re.match(r"rank(\d{1,9})-", path.name)
    return Process(int(named[1]) if named else 0)


def build_trace(
    records: Records,
    process: Process,
    names: Names,
    *,
    may_align: bool = True,
    starts: Table | None = None,
    size_before: Size = NO_SIZE,
) -> Trace:
    """Link the rows of a log to the spans and steps that they belong to.

    `starts` are the `turn_starts()` of these records and of later ones, for a part of a longer log.
    `size_before` is then that of the last training step before this part.
    """
    tables = {section: records.table(section) for section in records.rows}
    trace = Trace(process, names, notes=records.notes)
    trace.spans = _spans(tables[Section.SPANS], tables[Section.FLOPS])
    if (has_ops_inside := tables[Section.STEPS]["flags"] & OPS_INSIDE_NODES > 0).any():
        _take_out_ops(trace.spans, tables[Section.STEPS]["number"][has_ops_inside], names)
    if len(tables[Section.OUTPUTS]):
        outputs = tables[Section.OUTPUTS]
        outputs = _as(OUTPUT, outputs, span=span_rows(outputs, trace.spans))
        trace.outputs = outputs.take(outputs["span"] >= 0)
    if len(tables[Section.ALLOCATIONS]):
        _add_memory(trace, tables[Section.ALLOCATIONS])
    if len(phases := tables[Section.PHASES]):
        is_ours = phases["phase"] >= PREPARING
        trace.phases = _as(PHASE, phases.take(~is_ours) if is_ours.any() else phases)
    if len(tables[Section.DEVICE_EVENTS]):
        trace.device_events = _device_events(tables, launch_windows(records), names)
        gpu_rows = tables[Section.GPU_STEPS]
        if len(failed := gpu_rows["step"][gpu_rows["flags"] & FAILED_CHECKS > 0]):
            is_kept = ~np.isin(trace.device_events["step"], failed)
            trace.device_events = trace.device_events.take(is_kept)
            tables[Section.DEVICE_EVENTS] = tables[Section.DEVICE_EVENTS].take(is_kept)
    trace.steps = _steps(tables[Section.STEPS], tables[Section.GPU_STEPS], trace.device_events)
    trace.steps["turn_end"] = turn_ends(trace.steps, turn_starts(records) if starts is None else starts)
    trace.steps["turn_end"] = np.where(trace.steps["is_sampled"], trace.steps["end"], trace.steps["turn_end"])
    if len(activities := tables[Section.ACTIVITIES]) or size_before != NO_SIZE:
        label_steps(trace.steps, activities, size_before)
        trace.activities = _as(ACTIVITY, activities.take(activities["role"] != Role.LABEL))
    _add_last_peaks(trace)
    trace.steps["traced_until"] = traced_until(trace.steps, phases)
    if len(marks := tables[Section.MARKS]):
        trace.marks = module_stretches(marks)
    if len(trace.device_events):
        launches = tables[Section.DEVICE_EVENTS]
        marked = marks_at(marks, launches["thread"], launches["launch"])
        name_events(trace, _captures_replayed(launches, tables[Section.REPLAYS]), marked, may_align=may_align)
    trace.dropped_records = int(tables[Section.GPU_STEPS]["dropped"].sum())
    if records.saved:
        _add_saved(trace, records.saved)
        has_saved_kernels = np.isin(trace.steps["number"], trace.device_events["step"][trace.device_events["saved"]])
        trace.steps["gpu_source"][has_saved_kernels & (trace.steps["gpu_source"] == GpuSource.NONE)] = GpuSource.SAVED
    return trace


def _add_last_peaks(trace: Trace) -> None:
    """They were read after the last step's row had been written."""
    for note in trace.notes:
        if note.kind == "last_peaks":
            is_last = trace.steps["number"] == note.step
            for column, peak in zip(("host_peak_bytes", "device_peak_bytes"), note.body, strict=True):
                trace.steps[column][is_last] = np.maximum(trace.steps[column][is_last], peak)


def _add_saved(trace: Trace, saved: list[Saved]) -> None:
    from google.protobuf.message import DecodeError  # Protobuf is loaded only when needed.

    from stepstats.formats.tensorflow.step_stats_reader import add_saved

    try:
        add_saved(trace, saved)
    except DecodeError as error:
        raise ValueError("what was given to save() is no StepStats") from error


def span_rows(rows: Table, spans: Table) -> Array:
    """The span that each row names by its `node` and `span_start`, or -1."""
    found = innermost(spans["node"], spans["start"], spans["end"], rows["node"], rows["span_start"])
    return np.where(lookup(spans["start"], found, 0) == rows["span_start"], found, -1)


def _as(schema: np.dtype[np.void], source: Table, **columns: Array) -> Table:
    """A table of this schema from the given columns, then those of `source`, then zeros."""
    columns = source.columns | columns
    return Table(
        {
            name: np.ascontiguousarray(columns[name], schema[name].base)
            if name in columns
            else np.zeros(len(source), schema[name])
            for name in schema.names or ()
        }
    )


def _spans(rows: Table, flops: Table) -> Table:
    spans = _as(SPAN, rows, self_micros=(rows["self_ns"] + 500) // 1000, flops=np.full(len(rows), UNKNOWN))
    owners = span_rows(flops, spans)
    spans["flops"][owners[owners >= 0]] = flops["flops"][owners >= 0]
    return spans


def _take_out_ops(spans: Table, steps: Array, names: Names) -> None:
    """An op is known only when its step ends, after the node around it has been written."""
    paths: dict[str | None, int] = {}
    is_op = names.of_nodes("is_op")[spans["node"]]
    nodes, ops = np.flatnonzero(~is_op), spans.take(is_op & np.isin(spans["step"], steps))
    if len(nodes):
        lanes = np.array(
            [paths.setdefault(each.within if each.is_op else each.name, len(paths)) for each in names.nodes]
        )
        around = spans.take(nodes)
        found = innermost(lanes[around["node"]], around["start"], around["end"], lanes[ops["node"]], ops["start"])
        own = spans["self_ns"].copy()
        np.subtract.at(own, nodes[found[found >= 0]], (ops["end"] - ops["start"])[found >= 0])
        spans["self_ns"] = own.clip(0)
        spans["self_micros"] = (spans["self_ns"] + 500) // 1000


def _add_memory(trace: Trace, rows: Table) -> None:
    spans = trace.spans
    trace.allocations = _as(ALLOCATION, rows, span=span_rows(rows, spans))
    trace.memory = memory_by_span(trace.allocations, spans["end"])
    spans["temporary_bytes"] = temporary_bytes(trace.memory, len(spans))
    spans["persistent_bytes"] = persistent_bytes(trace.allocations.take(rows["is_block"] > 0), spans["step"])


def _device_events(tables: dict[Section, Table], steps: Table, names: Names) -> Table:
    rows, spans = tables[Section.DEVICE_EVENTS], tables[Section.SPANS]
    owners = attribute(rows, spans, steps, names.threads)
    is_timed = (rows["start"] > 0) & (rows["end"] >= rows["start"]) & (rows["end"] < LATEST_TIME)
    return _as(
        DEVICE_EVENT,
        rows,
        start=np.where(is_timed, rows["start"], 0),
        end=np.where(is_timed, rows["end"], 0),
        node=lookup(spans["node"], owners.span, NO_NODE),
        on_stream_all=(rows["kind"] == DeviceKind.KERNEL) | (rows["kind"] == DeviceKind.INTERVAL),
        **owners._asdict(),
    )


def _captures_replayed(events: Table, replays: Table) -> Array:
    """For each event, the capture whose graph was being launched, or 0."""
    found = innermost(replays["thread"], replays["start"], replays["end"], events["thread"], events["launch"])
    return lookup(replays["capture"], found, 0)


def _steps(rows: Table, gpu_rows: Table, device_events: Table) -> Table:
    rows = rows.take(rows["flags"] & WITHDRAWN == 0)
    rows = rows.take(np.unique(rows["number"], return_index=True)[1])  # In order, and each once.
    gpu = position_of(rows["number"], gpu_rows["step"])
    flags = rows["flags"] | lookup(gpu_rows["flags"], gpu, 0)
    has_failed_checks = lookup(gpu_rows["flags"], gpu, 0) & FAILED_CHECKS > 0
    # A plain step's row brings only its `gpu_ns`, and such rows are written several at a time.
    still_in_flight = (flags & AWAITS_GPU > 0) & (gpu < 0) & (rows["level"] > 0)
    lacks_times = np.isin(rows["number"], device_events["step"][device_events["end"] == 0])
    return _as(
        STEP,
        rows,
        # The events are never on JAX's streams, and do not wait for them.
        gpu_ns=np.where(flags & ENDED_BEHIND, UNKNOWN, lookup(gpu_rows["gpu_ns"], gpu, UNKNOWN)),
        captured_graph=flags & CAPTURED_GRAPH,
        is_sampled=flags & SAMPLED,
        began_behind=flags & BEGAN_BEHIND,
        ended_behind=flags & ENDED_BEHIND,
        gpu_source=np.where(has_failed_checks, GpuSource.NONE, lookup(gpu_rows["source"], gpu, GpuSource.NONE)),
        dropped=lookup(gpu_rows["dropped"], gpu, 0),
        incomplete=(flags & INCOMPLETE > 0) | still_in_flight | lacks_times,
    )
