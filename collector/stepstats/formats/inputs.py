"""Opens whatever a user names: run folders and logs, PyTorch's traces, TensorFlow's files, and folders of those."""

import contextlib
import enum
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepstats.errors import InputError
from stepstats.formats.files import format_suffix, out_of_memory, read_head
from stepstats.formats.runlog.board import SAMPLES_SUFFIX
from stepstats.formats.runlog.frames import MAGIC, SUFFIX
from stepstats.formats.runlog.reader import read_log
from stepstats.formats.runlog.samples import SamplesReader
from stepstats.trace.model import Samples, Trace

AnyPath = str | os.PathLike[str]

_HEAD_BYTES = 1 << 14
# A protobuf message can start with a line break and a brace too, but not go on like this.
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[\w ]+"\s*:')
_KINETO_KEY = re.compile(
    rb'"(schemaVersion|deviceProperties|distributedInfo|process_labels)"'
    rb'|"cat":\s*"(cpu_op|Operator|user_annotation|python_function|cuda_runtime|[kK]ernel)"'
)
# TensorFlow's files in a folder, by name. A name belongs to the first that it matches.
_ROLES = {
    "unused": re.compile(r"(saved_model|cost_graph|partition|fingerprint|keras_metadata)|.*\.xplane\.", re.IGNORECASE),
    "graph": re.compile(r"(graph|graph_def|op_log)\.(pb|binpb|textproto|txtpb)|tfprof_log", re.IGNORECASE),
    "events": re.compile(r".*tfevents"),
    "profile": re.compile(r"profile(_[0-9]+)?(\.pb|\.pbtxt)?(\.gz)?$"),
    "steps": re.compile(
        r".*\.(pb|binpb|pbtxt|textproto|txtpb)(\.gz)?$|(run_meta|step_stats)[\w-]*(\.gz)?$", re.IGNORECASE
    ),
}


class Format(enum.Enum):
    RUN_LOG = enum.auto()
    PYTORCH = enum.auto()
    TENSORFLOW = enum.auto()


class Source(NamedTuple):
    """Where one process's records are: one run log, one PyTorch trace, or all of TensorFlow's files."""

    format: Format
    paths: tuple[Path, ...]

    @property
    def is_run_log(self) -> bool:
        return self.format is Format.RUN_LOG

    def read(self) -> Trace:
        """A run log with nothing intact in it gives a Trace with no records; see has_records()."""
        try:
            with _naming_the_file():
                return self._read()
        except MemoryError as error:
            raise out_of_memory(self.paths[0]) from error

    def _read(self) -> Trace:
        if self.format is Format.RUN_LOG:
            return read_log(self.paths[0])
        if self.format is Format.PYTORCH:
            from stepstats.formats.torch_trace.reader import read_torch_trace

            return read_torch_trace(self.paths[0])
        from stepstats.formats.tensorflow.files import read_tensorflow_files

        return read_tensorflow_files(self.paths)


def load(*inputs: AnyPath, graph: AnyPath | None = None, op_log: AnyPath | None = None) -> list[Trace]:
    """One Trace for each of sources(), by rank and then by time. `graph` is a GraphDef and `op_log` an OpLogProto.

    Raises InputError, naming the file, for anything that cannot be read.
    """
    found = sources(*inputs)
    traces = [source.read() for source in found]
    # One log with nothing readable in it spoils no other.
    if traces and not any(map(has_records, traces)):
        raise nothing_readable(found[0])

    samples = {folder: samples_in(folder) for folder in filter(Path.is_dir, map(Path, inputs))}
    for source, trace in zip(found, traces, strict=True):
        if source.is_run_log:
            trace.samples = list(samples.get(source.paths[0].parent, ()))
    if graph is not None or op_log is not None:
        _add_graph(traces, graph, op_log)
    traces = [trace for trace in traces if has_records(trace) or trace.damaged_bytes]
    return sorted(traces, key=lambda trace: (trace.process.rank, int(trace.steps["start"][:1].sum())))


def sources(*inputs: AnyPath) -> list[Source]:
    """What the inputs hold, from no more than each file's name and first bytes."""
    alone: dict[Path, Source] = {}
    of_tensorflow = []
    with _naming_the_file():
        for path in map(Path, inputs):
            for file, kind in _in_folder(path) if path.is_dir() else [(path, _format_of(path))]:
                if kind is Format.TENSORFLOW:
                    of_tensorflow.append(file)
                else:  # A process that is named twice, alone and by its folder, still ran once.
                    alone[file.resolve()] = Source(kind, (file,))
    return [*alone.values(), *[Source(Format.TENSORFLOW, tuple(of_tensorflow))] * bool(of_tensorflow)]


def samples_in(folder: AnyPath) -> list[Samples]:
    """What daemons recorded beside the logs of a run."""
    with _naming_the_file():
        return [SamplesReader(file).read() for file in _visible(Path(folder)) if file.suffix == SAMPLES_SUFFIX]


def has_records(trace: Trace) -> bool:
    return bool(trace.process.level or len(trace.steps) or len(trace.spans))


def nothing_readable(first: Source) -> InputError:
    return InputError(f"{first.paths[0]}: empty, damaged throughout, or not a stepstats run log")


def _add_graph(traces: list[Trace], graph: AnyPath | None, op_log: AnyPath | None) -> None:
    from stepstats.formats.tensorflow.files import read_graph, read_op_log

    graph_bytes = b"" if graph is None else read_graph(Path(graph)).SerializeToString()
    op_log_bytes = b"" if op_log is None else read_op_log(Path(op_log)).SerializeToString()
    for trace in traces:
        trace.source_graph, trace.op_log = graph_bytes or trace.source_graph, op_log_bytes or trace.op_log


def _in_folder(folder: Path) -> list[tuple[Path, Format]]:
    """Files of one format only, since the others in a run's folder are likely to be exports of it."""
    files = _visible(folder)
    if logs := [(file, Format.RUN_LOG) for file in files if file.suffix == SUFFIX]:
        return logs
    files = list(filter(Path.is_file, files))
    # x.json.gz beside x.json is the same trace.
    if traces := {file.name.removesuffix(".gz"): file for file in reversed(files) if _is_torch_trace(file)}:
        return [(file, Format.PYTORCH) for file in reversed(traces.values())]
    if not (of_tensorflow := _tensorflow_files(files)):
        for file in files:
            _refuse_xplane(file)
        raise InputError(f"{folder}: no run log (*{SUFFIX}), PyTorch trace or file of TensorFlow's in this folder")
    return [(file, Format.TENSORFLOW) for file in of_tensorflow]


def _tensorflow_files(files: list[Path]) -> list[Path]:
    """A profile and an event file repeat the steps that are also there as files, and so does x.pbtxt beside x.pb."""
    by_role: dict[str, dict[str, Path]] = {role: {} for role in _ROLES}
    for file in files:
        if role := next((role for role, pattern in _ROLES.items() if pattern.match(file.name)), None):
            stem = file.name.removesuffix(".gz")
            by_role[role].setdefault(stem if role == "events" else Path(stem).stem, file)
    steps = by_role["steps"] or by_role["profile"] or by_role["events"]
    return [*steps.values(), *by_role["graph"].values()] if steps else []


def _visible(folder: Path) -> list[Path]:
    """With step2 before step10. macOS leaves a hidden "._name" beside each file that it copies."""

    def order(file: Path) -> tuple[str, str]:
        return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), file.name), file.name

    return sorted((file for file in folder.iterdir() if not file.name.startswith(".")), key=order)


def _is_torch_trace(file: Path) -> bool:
    """One that is empty or damaged has to fail, or a rank would go missing in silence."""
    if format_suffix(file) != ".json":
        return False
    head = read_head(file, _HEAD_BYTES)
    return ".pt.trace." in file.name or not head or _KINETO_KEY.search(head) is not None


def _format_of(path: Path) -> Format:
    if path.suffix == SUFFIX:
        return Format.RUN_LOG
    _refuse_xplane(path)
    head = read_head(path, _HEAD_BYTES) if path.is_file() else b""  # Reading from a pipe would use it up.
    if head.startswith(MAGIC):
        return Format.RUN_LOG
    return Format.PYTORCH if format_suffix(path) == ".json" or _JSON.match(head) else Format.TENSORFLOW


def _refuse_xplane(path: Path) -> None:
    if ".xplane." in path.name.lower():
        raise InputError(f"{path}: an XPlane file, which stepstats does not read; open it in XProf, or record the run")


@contextlib.contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
