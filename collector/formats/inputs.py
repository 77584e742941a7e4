"""Opens whatever a user names: run folders, single logs, and TensorFlow's files."""

import os
from collections.abc import Iterator
from pathlib import Path

from collector.errors import InputError
from collector.formats.runlog.board import SAMPLES_SUFFIX
from collector.formats.runlog.frames import MAGIC, SUFFIX
from collector.formats.runlog.reader import read_log
from collector.formats.runlog.samples import SamplesReader
from collector.trace.model import Trace


def load(*inputs: str | os.PathLike[str]) -> list[Trace]:
    """One Trace for each process's log, and one for all TensorFlow files together, each of them a step.

    Raises InputError, naming the file, for anything that cannot be read.
    """
    try:
        files = [file for path in inputs for file in _expand(Path(path))]
        is_log = {file: _is_log(file) for file in files}
        # A log that is named twice, alone and by its folder, still happened once.
        logs = {file.resolve(): file for file in files if is_log[file]}
        traces = [read_log(file) for file in logs.values()]
        for folder in dict.fromkeys(file.parent for file in logs.values() if Path(file.parent) in map(Path, inputs)):
            samples = [SamplesReader(file).read() for file in _visible(folder, SAMPLES_SUFFIX)]
            for file, trace in zip(logs.values(), traces, strict=True):
                trace.samples += samples if file.parent == folder else ()
        if others := [file for file in files if not is_log[file]]:
            from collector.formats.tensorflow_files import read_run_metadata, trace_from_run_metadata

            traces.append(trace_from_run_metadata(map(read_run_metadata, others)))
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error

    # One log with nothing readable in it spoils no other.
    is_readable = [bool(trace.process.level or len(trace.steps) or len(trace.spans)) for trace in traces]
    if files and not any(is_readable):
        raise InputError(f"{files[0]}: empty, damaged throughout, or not a stepstats run log")
    traces = [trace for trace, readable in zip(traces, is_readable, strict=True) if readable or trace.damaged_bytes]
    return sorted(traces, key=lambda trace: (trace.process.rank, int(trace.steps["start"][:1].sum())))


def _expand(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    logs = _visible(path, SUFFIX)
    if not logs:
        raise InputError(f"{path}: no run log (*{SUFFIX}) in this folder")
    yield from logs


def _visible(folder: Path, suffix: str) -> list[Path]:
    """macOS leaves a hidden "._name" beside each file that it copies."""
    return sorted(file for file in folder.iterdir() if file.suffix == suffix and not file.name.startswith("."))


def _is_log(path: Path) -> bool:
    if path.suffix == SUFFIX:
        return True
    if not path.is_file():  # Reading from a pipe would use it up.
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
