"""Files of RunMetadata, StepStats and GraphDef, binary or text."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from collector.errors import InputError
from collector.formats.step_stats_reader import add_saved
from collector.protos import GraphDef, RunMetadata, StepStats
from collector.trace.model import STEP, UNKNOWN, DeviceKind, GpuSource, Saved, Trace
from collector.trace.table import Table

_TEXT_SUFFIXES = (".pbtxt", ".textproto", ".txtpb", ".txt")
_MAX_FILE_BYTES = (1 << 31) - 1  # Protobuf's own limit.

_Message = TypeVar("_Message", bound=Message)


def read_run_metadata(path: Path) -> RunMetadata:
    """A file of bare StepStats is accepted too. Neither says which it is, so its contents decide."""
    contents = _read(path)
    metadata = _parse(RunMetadata, contents, path)
    if metadata is not None and (_has_records(metadata.step_stats) or _has_graphs(metadata)):
        return metadata
    step_stats = _parse(StepStats, contents, path)
    if step_stats is not None and _has_records(step_stats):
        return RunMetadata(step_stats=step_stats)
    if metadata is None and step_stats is None:
        raise InputError(f"{path}: not a run log, RunMetadata or StepStats, or else cut short or damaged")
    raise InputError(f"{path}: holds no step statistics")


def read_graph(path: Path) -> GraphDef:
    graph = _parse(GraphDef, _read(path), path)
    if graph is None or not graph.node or not all(node.name and node.op for node in graph.node):
        raise InputError(f"{path}: not a GraphDef, or else cut short or damaged")
    return graph


def write_message(message: Message, path: Path) -> None:
    from google.protobuf import text_format

    is_text = path.suffix.lower() in _TEXT_SUFFIXES
    contents = text_format.MessageToBytes(message) if is_text else message.SerializeToString()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def trace_from_run_metadata(messages: Iterable[RunMetadata]) -> Trace:
    """One step for each message that has step statistics, numbered from 0."""
    trace = Trace()
    steps: list[Saved] = []
    graphs: dict[bytes, None] = {}
    for message in messages:
        if _has_records(message.step_stats):
            steps.append(Saved(len(steps), message.step_stats.SerializeToString()))
        graphs |= dict.fromkeys(graph.SerializeToString(deterministic=True) for graph in message.partition_graphs)
    trace.graphs = list(graphs)
    try:
        add_saved(trace, steps)
    except OverflowError as error:
        raise InputError("a record's time is out of range: do its *_micros fields hold nanoseconds?") from error
    trace.steps = _steps(trace, len(steps))
    return trace


def _steps(trace: Trace, count: int) -> Table:
    """StepStats has no record of the step itself, so a step lasts from its first record to its last."""
    steps = Table.from_structured(np.zeros(count, STEP))
    steps["number"] = np.arange(count)
    for column in ("input_wait_ns", "overhead_ns", "host_peak_bytes", "device_peak_bytes", "gpu_ns"):
        steps[column][:] = UNKNOWN
    steps["start"][:] = np.iinfo(np.int64).max
    for table in (trace.spans, trace.device_events):
        timed = table["start"] > 0
        np.minimum.at(steps["start"], table["step"][timed], table["start"][timed])
        np.maximum.at(steps["end"], table["step"][timed], table["end"][timed])
    steps["start"] = np.minimum(steps["start"], steps["end"])
    events = trace.device_events
    is_interval = events["kind"] == DeviceKind.INTERVAL
    steps["gpu_source"][events["step"]] = np.where(is_interval, GpuSource.CUDA_EVENTS, GpuSource.CUPTI)
    return steps


def _has_records(step_stats: StepStats) -> bool:
    return any(entry.device and any(record.node_name for record in entry.node_stats) for entry in step_stats.dev_stats)


def _has_graphs(metadata: RunMetadata) -> bool:
    return any(node.name and node.op for graph in metadata.partition_graphs for node in graph.node)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than 2 GiB, the limit of a protobuf message")
        contents = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if not contents:
        raise InputError(f"{path}: the file is empty")
    return contents


def _parse(message_class: type[_Message], contents: bytes, path: Path) -> _Message | None:
    from google.protobuf import text_format

    try:
        if path.suffix.lower() in _TEXT_SUFFIXES:
            return text_format.Parse(contents.decode("utf-8-sig"), message_class())
        return message_class.FromString(contents)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: its name says text, but it is not UTF-8") from error
    except (DecodeError, text_format.ParseError, RecursionError):
        return None
