"""A Trace as Parquet tables, in which names are text and what is not known is null. Needs the `parquet` extra."""

import contextlib
import glob
import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stepstats.errors import InputError
from stepstats.formats.runlog.rows import DTYPES, Section
from stepstats.trace.labels import PHASE_LABELS, device_event_labels
from stepstats.trace.model import COPY_KINDS, IMPORTED, UNKNOWN, DeviceKind, GpuSource, Level, Trace
from stepstats.trace.samples import gpu_samples, host_samples
from stepstats.trace.steps import step_periods, step_times
from stepstats.trace.table import Array, Table, lookup

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PARTS = "*/process-*.stepstats.parquet"  # Each table has a folder, with a file for each process.
_GROUP_ROWS = 1 << 18


class _Texts(NamedTuple):
    choices: Sequence[str]  # "" is null.
    chosen: Array


class _Numbers(NamedTuple):
    values: Array
    is_null: Array


class _Lists(NamedTuple):
    values: Array  # A row each, of which the first `lengths` count.
    lengths: Array  # UNKNOWN is null.


_Columns = Mapping[str, Array | _Texts | _Numbers | _Lists]


def write_process(batches: Iterable[Trace], process: int, folder: Path) -> None:
    """`process` tells apart the processes of one export, since a rank that was restarted has several."""
    arrow, parquet = _imported("pyarrow"), _imported("pyarrow.parquet")
    writers = {}
    with contextlib.ExitStack() as open_files:
        for rank, (name, count, columns) in _all_tables(batches):
            if name in writers and not count:
                continue
            columns = {"process": np.full(count, process), "rank": np.full(count, rank), **columns}
            choices = {
                key: arrow.array([text or None for text in column.choices] if count else [], arrow.large_string())
                for key, column in columns.items()
                if isinstance(column, _Texts)
            }
            for rows in (slice(first, first + _GROUP_ROWS) for first in range(0, count or 1, _GROUP_ROWS)):
                group = arrow.table(
                    {key: _to_arrow(arrow, each, rows, choices.get(key)) for key, each in columns.items()}
                )
                if name not in writers:
                    (folder / name).mkdir(exist_ok=True)
                    file = open_files.enter_context(
                        (folder / name / f"process-{process:05}.stepstats.parquet").open("wb")
                    )
                    writers[name] = open_files.enter_context(
                        parquet.ParquetWriter(file, group.schema, compression="zstd")
                    )
                writers[name].write_table(group)


def open_tables(folder: str | os.PathLike[str]) -> "DuckDBPyConnection":
    """Open a Parquet export for SQL queries. This needs the `parquet` extra.

    Args:
        folder: The folder that `export()` wrote in the format "parquet".

    Returns:
        An in-memory DuckDB connection, with one view for each table of the export.
    """
    tables = {part.parent for part in Path(folder).absolute().glob(PARTS)}
    if not tables:
        raise InputError(f"{folder}: no Parquet export in this folder")
    duckdb = _imported("duckdb")
    connection: DuckDBPyConnection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for table in sorted(tables):
        try:
            pattern = os.path.join(glob.escape(str(table)), os.path.basename(PARTS))
            connection.read_parquet(pattern, hive_partitioning=False).create_view(table.name)
        except duckdb.Error as error:
            connection.close()
            raise InputError(f"{table}: {str(error).splitlines()[0]}") from error
    return connection


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"Parquet needs {module.partition('.')[0]}: pip install 'stepstats[parquet]'") from error


def _to_arrow(arrow: Any, column: Array | _Texts | _Numbers | _Lists, rows: slice, choices: Any) -> Any:
    if isinstance(column, _Texts):
        return choices.take(column.chosen[rows].astype(np.int64))
    if isinstance(column, _Numbers):
        return arrow.array(column.values[rows].astype(np.int64), mask=column.is_null[rows])
    if isinstance(column, _Lists):
        values, lengths = column.values[rows], column.lengths[rows]
        offsets = np.append(0, np.cumsum(np.maximum(lengths, 0))).astype(np.int32)
        items = values[np.arange(values.shape[1]) < lengths[:, None]].astype(np.int64)
        return arrow.ListArray.from_arrays(offsets, items, mask=arrow.array(lengths == UNKNOWN))
    return arrow.array(column[rows] if column.dtype == bool else column[rows].astype(np.int64))


def _known(column: Array, missing: int = UNKNOWN) -> _Numbers:
    return _Numbers(column, column == missing)


def _as_they_are(table: Table, names: str) -> _Columns:
    return {name: table[name] if table[name].dtype == bool else _known(table[name]) for name in names.split()}


def _times(table: Table) -> _Columns:
    is_untimed = table["end"] == 0
    columns = {"start_ns": table["start"], "end_ns": table["end"], "duration_ns": table["end"] - table["start"]}
    return {name: _Numbers(column, is_untimed) for name, column in columns.items()}


def _choice(members: Any, column: Array) -> _Texts:
    return _Texts([member.name.lower() for member in members], column)


def _all_tables(batches: Iterable[Trace]) -> Iterator[tuple[int, tuple[str, int, _Columns]]]:
    """Yield the rank and each table. A table comes in one piece for each batch."""
    batch, spans, dropped, one = Trace(), 0, 0, np.zeros(1, np.int64)
    for batch in batches:
        yield from ((batch.process.rank, table) for table in _tables(batch, spans))
        spans, dropped = spans + len(batch.spans), dropped + batch.dropped_records
    columns: _Columns = {
        "pid": _known(one + batch.process.pid, 0),
        "level": _Texts([batch.process.level], one),
        "dropped_records": one + dropped,
        "damaged_bytes": one + batch.damaged_bytes,
    }
    yield from ((batch.process.rank, table) for table in (("processes", 1, columns), *_sample_tables(batch)))


def _tables(trace: Trace, first_span: int) -> Iterator[tuple[str, int, _Columns]]:
    """Each table's name, its number of rows, and its columns."""
    strings, spans = trace.names.strings, trace.spans
    nodes, ops = ([getattr(node, each) for node in trace.names.nodes] for each in ("name", "op"))
    threads = ["", *(thread.name or f"thread {thread.native_id}" for thread in trace.names.threads[1:])]

    def span_ids(table: Table) -> _Numbers:
        return _Numbers(table["span"] + first_span, table["span"] < 0)

    def of_span(table: Table) -> _Columns:
        return {"span": span_ids(table), "node": _Texts(nodes, lookup(spans["node"], table["span"], 0))}

    steps = trace.steps
    yield "steps", len(steps), {
        "step": steps["number"],
        **_times(steps),
        "step_period_ns": _known(np.where(steps["turn_end"] > 0, step_periods(trace), UNKNOWN)),
        "step_time_ns": _known(step_times(trace).known),
        "level": _Texts([""] * len(Level), steps["level"])
        if trace.process.level == IMPORTED
        else _choice(Level, steps["level"]),
        "error": _Texts(strings, steps["error"]),
        "gpu_source": _choice(GpuSource, steps["gpu_source"]),
        **_as_they_are(steps, "input_wait_ns overhead_ns gpu_ns host_peak_bytes device_peak_bytes dropped incomplete"),
    }  # fmt: skip

    phases = trace.phases
    yield "phases", len(phases), {
        "phase": _Texts(PHASE_LABELS, phases["phase"]), **_times(phases), **_as_they_are(phases, "step own_ns")
    }  # fmt: skip

    yield "spans", len(spans), {
        "span": first_span + np.arange(len(spans)),
        "node": _Texts(nodes, spans["node"]),
        "op": _Texts(ops, spans["node"]),
        "phase": _Texts(PHASE_LABELS, trace.names.of_nodes("phase")[spans["node"]]),
        "device": _Texts([node.device for node in trace.names.nodes], spans["node"]),
        "thread": _Texts(threads, spans["thread"]),
        **_times(spans),
        **_as_they_are(spans, "step self_ns flops temporary_bytes persistent_bytes"),
    }  # fmt: skip

    events = trace.device_events
    yield "device_events", len(events), {
        "name": _Texts(*device_event_labels(trace)),
        "kind": _choice(DeviceKind, events["kind"]),
        "copy_kind": _Texts(COPY_KINDS, np.where(events["copy_kind"] < len(COPY_KINDS), events["copy_kind"], 0)),
        "node": _Texts(nodes, events["node"]),
        "op": _Texts(ops, events["node"]),
        "phase": _Texts(PHASE_LABELS, events["phase"]),
        "host": _Texts(strings, events["host"]),
        **_times(events),
        "launch_ns": _known(events["launch"], 0),
        **{name: _known(events[name], 0) for name in ("bytes", "correlation", "graph_node")},
        **{name: _Lists(events[name], np.where(events[name].any(axis=1), 3, UNKNOWN)) for name in ("grid", "block")},
        "span": span_ids(events),
        **_as_they_are(events, "step device stream inferred learned"),
    }  # fmt: skip

    outputs = trace.outputs
    yield "outputs", len(outputs), {
        **of_span(outputs),
        "dtype": _dtypes(outputs["dtype"]),
        "shape": _Lists(outputs["dims"], outputs["rank"]),
        "allocator": _Texts(strings, outputs["allocator"]),
        "allocation_id": _Numbers(outputs["allocation_id"], outputs["allocation_id"] <= 0),
        **_as_they_are(outputs, "slot bytes persistent"),
    }  # fmt: skip

    memory = trace.memory
    yield "memory", len(memory), {
        **of_span(memory),
        "allocator": _Texts(strings, memory["allocator"]),
        **_as_they_are(memory, "total_bytes peak_bytes live_bytes in_use_bytes"),
    }  # fmt: skip

    allocations = trace.allocations
    yield "allocations", len(allocations), {
        **of_span(allocations),
        "allocator": _Texts(strings, allocations["allocator"]),
        "time_ns": allocations["time"],
        "bytes": allocations["bytes"],
        **_as_they_are(allocations, "step in_use_bytes"),
    }  # fmt: skip

    waits = trace.waits
    yield "waits", len(waits), {
        **of_span(waits),
        "name": _Texts(strings, waits["name"]),
        "thread": _Texts(threads, waits["thread"]),
        **_times(waits),
        "step": _known(waits["step"]),
    }  # fmt: skip


def _sample_tables(trace: Trace) -> Iterator[tuple[str, int, _Columns]]:
    def figures(samples: Table) -> _Columns:
        names = " ".join(name for name in samples.columns if name not in ("time", "gpu", "pid"))
        return {"time_ns": samples["time"], **_as_they_are(samples, names)}

    by_gpu, gpus = gpu_samples(trace), Table.from_tuples(DTYPES[Section.GPU_SAMPLES])
    for samples in by_gpu.values():
        gpus = gpus.followed_by(samples)
    uuids = _Texts(list(by_gpu), np.repeat(np.arange(len(by_gpu)), [len(samples) for samples in by_gpu.values()]))
    yield "gpu_samples", len(gpus), {"gpu": uuids, **figures(gpus)}
    hosts = host_samples(trace) or Table.from_tuples(DTYPES[Section.HOST_SAMPLES])
    yield "host_samples", len(hosts), figures(hosts)


def _dtypes(column: Array) -> _Texts:
    from stepstats.protos import TensorProto

    data_type: Any = TensorProto.DESCRIPTOR.fields_by_name["dtype"].enum_type
    known = data_type.values_by_number
    used, index = np.unique(column, return_inverse=True)
    return _Texts([known[each].name[3:].lower() if each and each in known else "" for each in used.tolist()], index)
