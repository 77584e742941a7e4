"""What an export was asked for, and the records that this selects."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from collector.errors import InputError
from collector.formats.inputs import Source, load, samples_in, sources
from collector.formats.outputs import spare_inputs
from collector.formats.run_metadata import select_step
from collector.formats.timeline.layout import slice_counts
from collector.trace.model import IMPORTED, NO_STEP, Level, Samples, Trace
from collector.trace.table import Array


class Request:
    def __init__(
        self,
        inputs: Sequence[str | os.PathLike[str] | Trace],
        output: Path,
        step: int | slice | None,
        rank: int | None,
        graph: Path | None,
        op_log: Path | None,
        progress: Callable[[float], object] | None,
    ) -> None:
        if isinstance(step, slice) and step.step is not None:
            raise InputError("a range of steps takes no stride")
        self.output, self.step, self.graph = output, step, graph
        self.remarks: list[str] = []
        self._rank, self._progress = rank, progress
        paths = [Path(each) for each in inputs if not isinstance(each, Trace)]
        self.name = str(paths[0]) if paths else "the trace"

        found = sources(*paths)
        self._inputs = (*paths, *found, graph, op_log)
        self.spare_inputs(output)

        self._readers = [_holding(each) for each in inputs if isinstance(each, Trace)]
        if graph or op_log:
            if self._readers:
                raise InputError(f"{graph or op_log}: for traces that are already loaded, give this to load()")
            self._readers += map(_holding, load(*paths, graph=graph, op_log=op_log))
        else:
            samples = {folder: samples_in(folder) for folder in paths if folder.is_dir()}
            self._readers += [functools.partial(_read, source, samples) for source in found]

    def spare_inputs(self, path: Path) -> None:
        spare_inputs(path, self._inputs)

    def processes(self) -> Iterator[Trace]:
        """Whole, and read one at a time, so that a run need not fit in memory."""
        is_empty = True
        for done, read in enumerate(self._readers):
            if self._progress:
                self._progress(done / len(self._readers))
            trace = read()
            if self._rank in (None, trace.process.rank):
                if trace.damaged_bytes:
                    self.remarks += trace.bodies("message")[-1:]
                if any(map(len, (trace.steps, trace.spans, trace.device_events))):
                    is_empty = False
                    yield trace
        if is_empty:
            raise InputError(f"{self.name}: no step, node or kernel was recorded{self._on_rank}")

    def with_nodes(self) -> list[Trace]:
        """Whole, in order of rank and time."""
        traces = sorted(self.processes(), key=lambda trace: (trace.process.rank, int(trace.steps["start"][:1].sum())))
        if not any(len(trace.spans) or len(trace.device_events) for trace in traces):
            raise InputError(f"{self.name}: no node or kernel was recorded{self._on_rank}")
        return traces

    def chosen(self) -> Iterator[Trace]:
        """The steps that were asked for, of each process that has any of them."""
        if self.step is None:
            yield from self.processes()
        elif isinstance(self.step, int):
            yield from self.one_step([_near(trace, self.step) for trace in self.processes()])
        else:
            is_empty = True
            for trace in self.processes():
                if self.step == slice(None):
                    is_empty = False
                    yield trace
                elif len(numbers := _in_range(trace.steps["number"], self.step)):
                    is_empty = False
                    yield trace.select_steps(numbers)
            if is_empty:
                bounds = ("" if bound is None else str(bound) for bound in (self.step.start, self.step.stop))
                raise InputError(f"{self.name}: there is no step in {':'.join(bounds)}{self._on_rank}")

    def chosen_to_fit(self, max_records: int, *, spares_imported: bool = False) -> Iterator[Trace]:
        """The same, but by default only as many as the format's reader can take."""
        if self.step is not None:
            yield from self.chosen()
            return
        share = max_records // (len(self._readers) if self._rank is None else 1)
        kept = total = 0
        for trace in self.processes():
            is_spared = spares_imported and trace.process.level == IMPORTED
            numbers = _fitting(trace, sys.maxsize if is_spared else share)
            kept, total = kept + int((numbers != NO_STEP).sum()), total + len(trace.steps)
            if len(numbers) <= len(trace.steps) > 0:
                self.remarks += ["left out the records outside steps"] * (NO_STEP not in numbers)
                trace = trace.select_steps(numbers)
            yield trace
        if kept < total:
            self.remarks.append(
                f"kept {kept:,} of {total:,} steps: the latest, and the latest of each level; "
                "--step FIRST:END chooses others, and --step : all"
            )

    def one_step(self, traces: Sequence[Trace]) -> list[Trace]:
        step = self.single_step()
        traces = sorted(traces, key=lambda trace: (trace.process.rank, int(trace.steps["start"][:1].sum())))
        if len({trace.process.level == IMPORTED for trace in traces}) > 1:
            raise InputError(f"{self.name}: one step cannot come from both a run and another tool's files")
        try:
            selected = select_step(traces, step)
        except IndexError as error:
            raise InputError(f"{self.name}: {error}") from error

        if missing := {trace.process.rank for trace in traces} - {trace.process.rank for trace in selected}:
            self.remarks.append(f"ranks without this step: {', '.join(map(str, sorted(missing)))}")
        for number, level in selected[0].steps.rows("number", "level"):
            ops_steps = traces[0].steps["number"][traces[0].steps["level"] == Level.OPS]
            if level == Level.OPS and selected[0].process.level != IMPORTED:
                self.remarks.append(f"step {number} was at level ops, which inflates host times")
            elif step is None:
                has_more = len(ops_steps) and level != Level.OPS
                hint = f"; --step {ops_steps[-1]} has ops and memory by node" if has_more else ""
                self.remarks.append(f"chose step {number}{hint}")
        return selected

    def single_step(self) -> int | None:
        if isinstance(self.step, slice):
            raise InputError(f"{self.output}: this format holds one step, not a range")
        return self.step

    @property
    def _on_rank(self) -> str:
        return "" if self._rank is None else f" on rank {self._rank}"


def _holding(trace: Trace) -> Callable[[], Trace]:
    return lambda: trace


def _read(source: Source, samples: dict[Path, list[Samples]]) -> Trace:
    trace = source.read()
    trace.samples = samples.get(source.paths[0].parent, []) if source.is_run_log else []
    return trace


def _near(trace: Trace, step: int) -> Trace:
    """Without the records that cannot be of that step, but with every row of `steps` to choose among."""
    if step < 0 or not len(trace.steps):
        return trace
    return dataclasses.replace(trace.select_steps(np.array([step])), steps=trace.steps)


def _in_range(numbers: Array, steps: slice) -> Array:
    end = int(numbers.max(initial=-1)) + 1
    first, last, _ = steps.indices(end)
    result: Array = numbers[(numbers >= first) & (numbers < last)]
    return result


def _fitting(trace: Trace, limit: int) -> Array:
    """The latest step of each level, then the latest steps, as far as they fit; and NO_STEP if that fits too."""
    steps, counts = trace.steps, slice_counts(trace)
    latest = [row for level in (Level.KERNELS, Level.OPS) for row in np.flatnonzero(steps["level"] == level)[-1:]]
    order = np.arange(len(steps))[::-1]
    order = np.concatenate((np.array(latest, np.int64), order[~np.isin(order, latest)]))
    rows = order[: max(int(np.searchsorted(np.cumsum(counts[order]), limit, "right")), 1)]
    outside = sum(int((table["step"] == NO_STEP).sum()) for table in (trace.spans, trace.device_events))
    has_room = outside <= max(limit - int(counts[rows].sum()), limit // 100)
    return np.append(steps["number"][rows], np.full(int(has_room), NO_STEP))
