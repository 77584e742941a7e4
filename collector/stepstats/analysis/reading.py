"""Inputs of any size, read a process and a batch at a time, as often as need be."""

import contextlib
import copy
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from stepstats.errors import InputError
from stepstats.formats.inputs import AnyPath, Source, has_records, nothing_readable, sources
from stepstats.formats.runlog.board import SAMPLES_SUFFIX
from stepstats.formats.runlog.follower import BATCH_BYTES, read_log_in_batches
from stepstats.formats.runlog.samples import SamplesReader
from stepstats.trace.model import Samples, Trace
from stepstats.trace.table import Array, Table, stacked

if TYPE_CHECKING:
    from stepstats.formats.tensorflow.run_metadata import Outline

Progress = Callable[[float], object]  # Is told the share that is done.

_EMPTY = Trace()
_DROPPED = -2


class Reading:
    """A process is known by its index in `sources`. Only a run log comes in more than one batch."""

    def __init__(
        self,
        inputs: Sequence[AnyPath | Trace],
        *,
        rank: int | None = None,
        graph: AnyPath | None = None,
        op_log: AnyPath | None = None,
        progress: Progress | None = None,
    ) -> None:
        paths = [Path(each) for each in inputs if not isinstance(each, Trace)]
        self.sources: list[Source | Trace] = [*(each for each in inputs if isinstance(each, Trace)), *sources(*paths)]
        self.name, self.rank, self.progress = str(paths[0]) if paths else "the trace", rank, progress
        self.files = [*paths, *(each for each in self.sources if isinstance(each, Source)), graph, op_log]
        self.is_readable = False  # Some source has had records.
        self.damage: dict[int, str] = {}  # What to say of it, by process.
        self._folders = {path.absolute() for path in paths}
        self._samples: dict[tuple[Path, str], list[Samples]] = {}  # Of the latest machine.
        self._latest: dict[int, Trace] = {}  # Another tool's file, which would be slow to parse again.
        self._additions = {}
        if graph is not None or op_log is not None:
            from stepstats.formats.tensorflow.files import read_graph, read_op_log

            for field, path, read in (("source_graph", graph, read_graph), ("op_log", op_log, read_op_log)):
                if path is not None:
                    self._additions[field] = read(Path(path)).SerializeToString()

    def __iter__(self) -> Iterator[tuple[int, Trace]]:
        """Every batch, with its process."""
        return ((process, batch) for process in self.processes() for batch in self.batches(process))

    def processes(self) -> Iterator[int]:
        """Read each before taking the next. One log with nothing readable in it spoils no other, but all do."""
        yield from range(len(self.sources))
        self.require_records()

    def require_records(self) -> None:
        if not self.is_readable and self.sources and isinstance(first := self.sources[0], Source):
            raise nothing_readable(first)

    def part(self, start: int, stop: int) -> Self:
        """Some of the processes, to be read elsewhere."""
        part = copy.copy(self)
        part.sources, part.files, part.progress = self.sources[start:stop], [], None
        return part

    def forget(self) -> None:
        self._latest.clear()

    def batches(self, process: int) -> Iterator[Trace]:
        """They hold whole steps and share their `names`, so be done with each before asking for the next."""
        source = self.sources[process]
        try:
            for count, batch in enumerate(self._read(process), 1):
                is_intact = batch is source or has_records(batch)
                self.is_readable |= is_intact
                if (is_intact or batch.damaged_bytes) and self.rank in (None, batch.process.rank):
                    if batch.damaged_bytes:
                        self.damage[process] = "".join(batch.bodies("message")[-1:])
                    yield self._completed(batch, source)
                if self.progress:
                    size = source.paths[0].stat().st_size if isinstance(source, Source) and source.is_run_log else 0
                    self.progress((process + min(count * BATCH_BYTES / (size or 1), 1)) / len(self.sources))
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error

    def whole(self) -> Iterator[tuple[int, Trace]]:
        """Each process in one piece."""
        return ((process, joined(own)) for process in self.processes() if (own := list(self.batches(process))))

    def reduced(self, process: int, keep: Callable[[Trace], Array | None]) -> Trace | None:
        """The steps of a process that `keep` gives the numbers of, or None for all.

        It is shown the steps that it has kept so far, together with the next batch.
        """
        kept = None
        for batch in self.batches(process):
            kept = joined([kept, batch]) if kept else batch
            if (numbers := keep(kept)) is not None:
                kept = kept.select_steps(numbers)
        return kept

    def step(
        self, step: int | None, notice: Callable[[Trace], object] | None = None
    ) -> tuple[dict[int, Trace], list["Outline"]]:
        """What select_step() would give, by process, and nothing if no step has finished. Raises IndexError.

        Also the outlines of the processes that have steps. `notice` is shown every batch.
        """
        from stepstats.formats.tensorflow.run_metadata import find_step, outline_of

        outlines, guesses = {}, {}
        for process, batches in itertools.groupby(self, key=lambda each: each[0]):
            parts = []
            for _, batch in batches:
                if notice:
                    notice(batch)
                if len(batch.steps):
                    parts.append(outline_of(batch))
                    with contextlib.suppress(IndexError):  # A right guess saves reading the process again.
                        guesses[process] = batch.select_steps(np.array([find_step(parts[-1:], step)[0]]))
            if parts:
                outlines[process] = parts[0]._replace(steps=stacked([part.steps for part in parts]))
        if not outlines:
            return {}, []
        order = sorted(outlines, key=lambda process: (outlines[process].rank, outlines[process].steps["start"][0]))
        number, places = find_step(ordered := [outlines[process] for process in order], step)
        found = {}
        for process in (order[place] for place in places):
            if process in guesses and number in guesses[process].steps["number"]:
                found[process] = guesses[process]
            else:
                found[process] = self.steps(process, [number])[number]
        return found, ordered

    def steps(self, process: int, numbers: Sequence[int]) -> dict[int, Trace]:
        """Those that the process has, each alone. It stops reading when it has them all."""
        found = {}
        for batch in self.batches(process):
            for number in np.intersect1d(batch.steps["number"], numbers).tolist():
                found[number] = batch.select_steps(np.array([number]))
            if found.keys() >= set(numbers):
                break
        return found

    def _read(self, process: int) -> Iterator[Trace]:
        if isinstance(source := self.sources[process], Trace):
            yield source
        elif not source.is_run_log:
            if process not in self._latest:
                self.forget()
                self._latest[process] = source.read()
            yield self._latest[process]
        else:
            if self.rank is not None:  # The first frame tells another rank's log.
                first = next(read_log_in_batches(source.paths[0], 1))
                if first.process.pid and first.process.rank != self.rank:
                    yield first
                    return
            yield from read_log_in_batches(source.paths[0], BATCH_BYTES)

    def _completed(self, batch: Trace, source: Source | Trace) -> Trace:
        if isinstance(source, Source) and source.is_run_log:
            key = folder, machine = source.paths[0].absolute().parent, batch.process.machine
            if folder in self._folders and machine.isalnum():
                if key not in self._samples:
                    files = sorted(folder.glob(f"machine-{machine}-*{SAMPLES_SUFFIX}"))
                    self._samples = {key: [SamplesReader(file).read() for file in files]}
                batch.samples = self._samples[key]
        if not self._additions:
            return batch
        graph, op_log = self._additions.get("source_graph"), self._additions.get("op_log")
        return dataclasses.replace(batch, source_graph=graph or batch.source_graph, op_log=op_log or batch.op_log)


def joined(batches: Sequence[Trace]) -> Trace:
    """Batches of one log, or some steps of each."""
    if len(batches) == 1:
        return batches[0]
    last = batches[-1]
    whole = dataclasses.replace(last, notes=[note for batch in batches for note in batch.notes], saved=[])
    whole.dropped_records = sum(batch.dropped_records for batch in batches)
    parts, count = defaultdict(list), 0
    for batch in batches:
        # Another executor's records have ids of their own in each batch, so their rows are made anew below.
        is_ours = ~batch.spans["saved"]
        new_rows = np.append(np.where(is_ours, count + np.cumsum(is_ours) - 1, _DROPPED), -1)
        count += int(is_ours.sum())
        for name, table in vars(batch).items():
            if isinstance(table, Table):
                own = Table({column: table[column] for column in getattr(_EMPTY, name).columns})
                is_kept = ~own["saved"] if "saved" in own.columns else np.ones(len(own), bool)
                if "span" in own.columns:
                    own["span"] = new_rows[own["span"]]
                    is_kept &= own["span"] != _DROPPED
                parts[name].append(own if is_kept.all() else own.take(is_kept))
    for name, tables in parts.items():
        setattr(whole, name, stacked(tables))
    if saved := [each for batch in batches for each in batch.saved]:
        from stepstats.formats.tensorflow.step_stats_reader import add_saved  # Loads protobuf, so only when needed.

        add_saved(whole, saved)
    return whole
