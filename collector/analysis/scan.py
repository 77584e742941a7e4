"""Adds up inputs of any size: a batch at a time here, or a group of ranks at a time on a Dask cluster."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, Self, TypeVar

from collector.analysis.summary import Summary, summary_of
from collector.analysis.totals import Totals
from collector.errors import InputError
from collector.formats.inputs import AnyPath, Source, has_records, sources
from collector.formats.runlog.board import SAMPLES_SUFFIX
from collector.formats.runlog.samples import SamplesReader
from collector.formats.runlog.stream import BATCH_BYTES, read_log_in_batches
from collector.trace.model import Samples, Trace

Progress = Callable[[float], object]  # Is told the share that is done.

_TASKS_FOR_EACH_WORKER = 4
_CONNECT_SECONDS = 10


class _Mergeable(Protocol):
    def merge(self, later: Self) -> None: ...


_Result = TypeVar("_Result", bound=_Mergeable)


def summarize_files(*inputs: AnyPath, scheduler: str | None = None, progress: Progress | None = None) -> Summary:
    """`summarize(load(*inputs))`, without holding a whole log, or more than one rank, in memory.

    `scheduler` is the address of a Dask cluster whose workers have stepstats, and see the files under the same paths.
    """
    return summary_of(scan(Totals.of, inputs, scheduler=scheduler, progress=progress))


def scan(
    measure: Callable[[Trace, Source], _Result],
    inputs: Sequence[AnyPath],
    *,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> _Result:
    found = sources(*(Path(path).absolute() if scheduler else path for path in inputs))
    if not found:
        raise InputError("no input was given")
    add_up = functools.partial(_add_up, measure, [Path(path).absolute() for path in inputs])
    parts = [add_up(found, progress)] if scheduler is None else _on_cluster(add_up, found, scheduler, progress)
    total, is_readable = None, False
    for part, has_any in parts:
        total, is_readable = _merged(total, part), is_readable or has_any
    if total is None or not is_readable:  # One log with nothing readable in it spoils no other.
        raise InputError(f"{found[0].paths[0]}: empty, damaged throughout, or not a stepstats run log")
    return total


def _merged(total: _Result | None, later: _Result | None) -> _Result | None:
    if total is not None and later is not None:
        total.merge(later)
    return later if total is None else total


def _add_up(
    measure: Callable[[Trace, Source], _Result],
    inputs: list[Path],
    group: Sequence[Source],
    progress: Progress | None = None,
) -> tuple[_Result | None, bool]:
    """Also whether any of them has records."""
    total, is_readable, samples_of = None, False, functools.lru_cache(maxsize=1)(_samples_of)
    try:
        sizes = [sum(path.stat().st_size for path in source.paths) for source in group]
        done, everything = 0, sum(sizes) or 1
        for source, size in zip(group, sizes, strict=True):
            folder = source.paths[0].absolute().parent
            for count, trace in enumerate(
                read_log_in_batches(source.paths[0]) if source.is_run_log else [source.read()], 1
            ):
                if source.is_run_log and folder in inputs:
                    trace.samples = samples_of(folder, trace.process.machine)
                if has_records(trace) or trace.damaged_bytes:
                    total, is_readable = _merged(total, measure(trace, source)), is_readable or has_records(trace)
                if progress:
                    progress((done + (min(count * BATCH_BYTES, size) if source.is_run_log else size)) / everything)
            done += size
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    return total, is_readable


def _samples_of(folder: Path, machine: str) -> list[Samples]:
    files = folder.glob(f"machine-{machine}-*{SAMPLES_SUFFIX}") if machine.isalnum() else ()
    return [SamplesReader(file).read() for file in sorted(files)]


def _on_cluster(
    add_up: Callable[[Sequence[Source]], tuple[_Result | None, bool]],
    found: Sequence[Source],
    address: str,
    progress: Progress | None,
) -> Iterator[tuple[_Result | None, bool]]:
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
        size = -(
            -len(found) // (workers * _TASKS_FOR_EACH_WORKER)
        )  # A task for each rank would cost more than the rank.
        futures = client.map(add_up, [found[start : start + size] for start in range(0, len(found), size)], pure=False)
        for count, future in enumerate(futures, 1):
            yield future.result()
            future.release()
            if progress:
                progress(count / len(futures))
