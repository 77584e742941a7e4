"""Files of RunMetadata, StepStats and GraphDef, binary or text."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from collector.errors import InputError
from collector.formats.step_stats_reader import add_saved, check_times
from collector.protos import GraphDef, RunMetadata, StepStats
from collector.trace.model import IMPORTED, STEP, UNKNOWN, DeviceKind, GpuSource, Graph, Process, Saved, Trace
from collector.trace.table import Table

_TEXT_SUFFIXES = (".pbtxt", ".textproto", ".txtpb", ".txt")
_MAX_FILE_BYTES = (1 << 31) - 1  # Protobuf's own limit.

_Message = TypeVar("_Message", bound=Message)


def read_run_metadata(path: Path) -> RunMetadata:
    """A file of bare StepStats is accepted too. Neither says which it is, so its contents decide."""
    contents = _read(path)
    metadata = _parse(RunMetadata, contents, path)
    if isinstance(metadata, str) or not (_has_records(metadata.step_stats) or _has_graphs(metadata)):
        step_stats = _parse(StepStats, contents, path)
        if isinstance(metadata, str) and isinstance(step_stats, str):
            detail = step_stats if contents.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"dev_stats") else metadata
            raise InputError(f"{path}: not a run log, RunMetadata or StepStats, or else cut short or damaged{detail}")
        if isinstance(step_stats, str) or not _has_records(step_stats):
            raise InputError(f"{path}: holds no step statistics")
        metadata = RunMetadata(step_stats=step_stats)
    try:
        for entry in metadata.step_stats.dev_stats:
            for record in entry.node_stats:
                check_times(record)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return metadata


def read_graph(path: Path) -> GraphDef:
    graph = _parse(GraphDef, _read(path), path)
    if isinstance(graph, str):
        raise InputError(f"{path}: not a GraphDef, or else cut short or damaged{graph}")
    if not graph.node or not all(node.name and node.op for node in graph.node):
        raise InputError(f"{path}: not a GraphDef")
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
    trace = Trace(Process(level=IMPORTED))
    steps: list[Saved] = []
    graphs: dict[tuple[bytes, ...], Graph] = {}
    graph_nodes: dict[tuple[bytes, ...], frozenset[str]] = {}
    without_graph: defaultdict[frozenset[str], list[int]] = defaultdict(list)
    for message in messages:
        key = tuple(partition.SerializeToString(deterministic=True) for partition in message.partition_graphs)
        if key and key not in graphs:
            graphs[key] = Graph(key, [])
            nodes = (node for partition in message.partition_graphs for node in partition.node)
            graph_nodes[key] = frozenset(node.name for node in nodes if not node.op.endswith(("Send", "Recv")))
        if _has_records(message.step_stats):
            entries = message.step_stats.dev_stats
            if key:
                graphs[key].steps.append(len(steps))
            else:
                without_graph[frozenset(each.node_name for entry in entries for each in entry.node_stats)].append(
                    len(steps)
                )
            steps.append(Saved(len(steps), message.step_stats.SerializeToString()))

    # TensorFlow writes the graphs only when asked to, which is often in the first step alone.
    for recorded, numbers in without_graph.items():
        candidates = [key for key, nodes in graph_nodes.items() if _is_run_of(recorded, nodes)]
        if candidates:
            graphs[min(candidates, key=lambda key: len(recorded ^ graph_nodes[key]))].steps.extend(numbers)
    trace.graphs = list(graphs.values())
    add_saved(trace, steps)
    trace.steps = _steps(trace, len(steps))
    return trace


def _is_run_of(recorded: frozenset[str], graph_nodes: frozenset[str]) -> bool:
    """It fetched the same results, or ran most of the graph. Untaken branches leave no records."""
    fetched, results = ({name for name in names if name.startswith("_retval_")} for names in (recorded, graph_nodes))
    return fetched == results and (bool(results) or len(recorded & graph_nodes) >= 0.75 * len(graph_nodes))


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
    steps["gpu_source"][events["step"]] = np.where(is_interval, GpuSource.CUDA_EVENTS, GpuSource.SAVED)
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


def _parse(message_class: type[_Message], contents: bytes, path: Path) -> _Message | str:
    """The message, or else what can be added to an error to say where it went wrong."""
    from google.protobuf import text_format

    try:
        if path.suffix.lower() in _TEXT_SUFFIXES:
            return text_format.Parse(contents.decode("utf-8-sig"), message_class())
        return message_class.FromString(contents)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: its name says text, but it is not UTF-8") from error
    except text_format.ParseError as error:
        return f": {str(error)[:200]}"
    except (DecodeError, RecursionError):
        return ""
