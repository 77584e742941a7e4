"""Adds up inputs of any size: a batch at a time here, or a group of ranks at a time on a Dask cluster."""

from collections.abc import Iterator
from pathlib import Path

from stepstats.analysis.summary.build import Summary, summary_of_reading
from stepstats.analysis.totals.run import Totals
from stepstats.errors import InputError
from stepstats.formats.inputs import AnyPath
from stepstats.formats.reading import Progress, Reading
from stepstats.trace.launches import LaunchChoice

_TASKS_FOR_EACH_WORKER = 4  # A task for each rank would cost more than the rank.
_CONNECT_SECONDS = 10


def summarize_files(
    *inputs: AnyPath,
    launch: LaunchChoice = None,
    graph: AnyPath | None = None,
    op_log: AnyPath | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """`summarize(load(*inputs))`, without holding a whole log, or more than one rank, in memory.

    `launch` is the number of a launch in a run folder, or "all". By default it is the latest.
    `scheduler` is the address of a Dask cluster whose workers have stepstats, and see the files under the same paths.
    """
    if not inputs:
        raise InputError("no input was given")
    paths = [Path(path).absolute() if scheduler else path for path in inputs]
    reading, totals = Reading(paths, launch=launch, graph=graph, op_log=op_log, progress=progress), Totals()
    for part, read in [_add_up(reading)] if scheduler is None else _on_cluster(reading, scheduler):
        totals.merge(part)
        reading.merge(read)
    reading.require_records()
    return summary_of_reading(totals, reading)


def _add_up(reading: Reading) -> tuple[Totals, Reading]:
    totals = Totals()
    for process, source in enumerate(reading.sources):
        for batch in reading.batches(process):
            totals.merge(Totals.of(batch, str(source)))
            del batch  # Or it would still be held while the next is read.
    reading.forget()
    return totals, reading


def _on_cluster(reading: Reading, address: str) -> Iterator[tuple[Totals, Reading]]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask: pip install 'stepstats[cluster]'") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: cannot reach a Dask scheduler there: {error}") from error
    with client:
        if not (workers := sum(client.nthreads().values())):
            raise InputError(f"{address}: the cluster has no workers")
        size = -(-len(reading.sources) // (workers * _TASKS_FOR_EACH_WORKER))
        parts = [reading.part(start, start + size) for start in range(0, len(reading.sources), size)]
        futures = client.map(_add_up, parts, pure=False)
        for count, future in enumerate(futures, 1):
            yield future.result()
            future.release()
            if reading.progress:
                reading.progress(count / len(futures))
