"""`export()`, the call behind `stepstats export`. docs/exports.md describes each format."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path

from stepstats.errors import InputError
from stepstats.exports.request import Request
from stepstats.formats.reading import Progress, Reading
from stepstats.trace.launches import LaunchChoice
from stepstats.trace.model import Trace

_Path = str | os.PathLike[str]

# Each format's module has a write_ function for it, and is imported only if it is needed.
_MODULES = {
    "perfetto": "single_files",
    "chrome": "single_files",
    "pprof": "single_files",
    "tensorboard": "folders",
    "parquet": "folders",
    "profile": "tensorflow",
    "run-metadata": "tensorflow",
    "cost-graph": "tensorflow",
    "graph": "tensorflow",
    "op-log": "tensorflow",
}
FORMATS = tuple(_MODULES)


def export(
    inputs: _Path | Trace | Iterable[_Path | Trace],
    format: str,
    output: _Path,
    *,
    step: int | slice | None = None,
    rank: int | None = None,
    launch: LaunchChoice = None,
    graph: _Path | None = None,
    op_log: _Path | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write a run in another tool's format, as `stepstats export` does.

    Args:
        inputs: A run folder, a file or a `Trace`, or several of those.
        format: "perfetto", "chrome", "pprof", "tensorboard", "parquet", "profile", "run-metadata", "cost-graph",
            "graph" or "op-log".
        output: The file to write. For "tensorboard" and "parquet", it is a folder.
        step: Export only this step, or this slice of step numbers. Negative numbers count from the end.
        rank: Export only this rank.
        launch: The number of one launch of a run folder, or "all". By default it is the latest.
        graph: As in `load()`.
        op_log: As in `load()`.
        progress: A function that is called with the share of the work that is done, from 0 to 1.

    Returns:
        Remarks for the user on what was chosen or left out.

    Raises:
        InputError: The format is unknown, or an input cannot be used.

    Example:
        from stepstats import export

        export("runs/example", "perfetto", "last_steps.pftrace", step=slice(-3, None))
    """
    if format not in _MODULES:
        raise InputError(f"{format}: not a format; there are {', '.join(FORMATS)}")
    given = [inputs] if isinstance(inputs, str | os.PathLike | Trace) else list(inputs)
    reading = Reading(given, launch=launch, rank=rank, graph=graph, op_log=op_log, progress=progress)
    request = Request(reading, Path(output), step, None if graph is None else Path(graph))
    module = importlib.import_module(f"{__name__}.{_MODULES[format]}")
    getattr(module, f"write_{format.replace('-', '_')}")(request)
    return list(dict.fromkeys([*reading.remarks(), *reading.damage.values(), *request.remarks]))
