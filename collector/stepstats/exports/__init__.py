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
    """Write runs, files or traces in one of FORMATS. Returns remarks on what was chosen or left out.

    `step` is a step's number or a slice of numbers; negative ones count from the end. `progress` is told the share
    that is done. Raises InputError.
    """
    if format not in _MODULES:
        raise InputError(f"{format}: not a format; there are {', '.join(FORMATS)}")
    given = [inputs] if isinstance(inputs, str | os.PathLike | Trace) else list(inputs)
    reading = Reading(given, launch=launch, rank=rank, graph=graph, op_log=op_log, progress=progress)
    request = Request(reading, Path(output), step, None if graph is None else Path(graph))
    module = importlib.import_module(f"{__name__}.{_MODULES[format]}")
    getattr(module, f"write_{format.replace('-', '_')}")(request)
    return list(dict.fromkeys([*reading.remarks(), *reading.damage.values(), *request.remarks]))
