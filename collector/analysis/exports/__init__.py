"""`export()`, the call behind `stepstats export`. docs/exports.md describes each format."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from collector.analysis.exports import folders, single_files, tensorflow
from collector.analysis.exports.request import Request
from collector.errors import InputError
from collector.trace.model import Trace

_Path = str | os.PathLike[str]

_WRITERS = {
    "perfetto": single_files.write_perfetto,
    "chrome": single_files.write_chrome,
    "pprof": single_files.write_pprof,
    "tensorboard": folders.write_tensorboard,
    "parquet": folders.write_parquet,
    "profile": tensorflow.write_profile,
    "run-metadata": tensorflow.write_run_metadata,
    "cost-graph": tensorflow.write_cost_graph,
    "graph": tensorflow.write_graph,
    "op-log": tensorflow.write_op_log,
}
FORMATS = tuple(_WRITERS)


def export(
    inputs: _Path | Trace | Iterable[_Path | Trace],
    format: str,
    output: _Path,
    *,
    step: int | slice | None = None,
    rank: int | None = None,
    graph: _Path | None = None,
    op_log: _Path | None = None,
    progress: Callable[[float], object] | None = None,
) -> list[str]:
    """Write runs, files or traces in one of FORMATS. Returns remarks on what was chosen or left out.

    `step` is a step's number or a slice of numbers; negative ones count from the end. `progress` is told the share
    of the processes that is done. Raises InputError.
    """
    if format not in _WRITERS:
        raise InputError(f"{format}: not a format; there are {', '.join(FORMATS)}")
    given = [inputs] if isinstance(inputs, str | os.PathLike | Trace) else list(inputs)
    graph_path, op_log_path = (None if path is None else Path(path) for path in (graph, op_log))
    request = Request(given, Path(output), step, rank, graph_path, op_log_path, progress)
    _WRITERS[format](request)
    return list(dict.fromkeys(request.remarks))
