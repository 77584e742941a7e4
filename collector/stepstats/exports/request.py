"""What an export was asked for, and the records that this selects."""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from stepstats.errors import InputError
from stepstats.formats.joining import joined
from stepstats.formats.outputs import spare_inputs
from stepstats.formats.reading import Reading
from stepstats.formats.timeline.layout import slice_counts
from stepstats.trace.model import IMPORTED, NO_STEP, Level, Trace
from stepstats.trace.table import Array

_Item = TypeVar("_Item")


class Request:
    def __init__(self, reading: Reading, output: Path, step: int | slice | None, graph: Path | None) -> None:
        if isinstance(step, slice) and step.step is not None:
            raise InputError("a range of steps takes no stride")
        self.reading, self.output, self.step, self.graph = reading, output, step, graph
        self.name, self.remarks = reading.name, list[str]()
        self.spare_inputs(output)

    def spare_inputs(self, path: Path) -> None:
        spare_inputs(path, self.reading.files)

    def batches(self) -> Iterator[tuple[int, Trace]]:
        """The steps that were asked for, a batch at a time, each with its process."""
        if isinstance(self.step, int):
            yield from self.one_step().items()
        elif self.step is None or self.step == slice(None):
            yield from self._unless_none(self._recorded())
        else:
            bounds = ("" if bound is None else str(bound) for bound in (self.step.start, self.step.stop))
            yield from self._unless_none(self._in_range(self.step), f"there is no step in {':'.join(bounds)}")

    def to_fit(self, max_records: int, *, spares_imported: bool = False) -> Iterator[Trace]:
        """One Trace for each process. By default it has only as many steps as the format's reader can take."""
        if self.step is not None:
            yield from (joined(list(batches)) for batches in by_process(self.batches()))
            return
        share = max_records // (len(self.reading.sources) if self.reading.rank is None else 1)
        kept = left_out = 0

        def keep(trace: Trace) -> Array | None:
            nonlocal left_out
            numbers = _fitting(trace, sys.maxsize if spares_imported and trace.process.level == IMPORTED else share)
            if len(numbers) > len(trace.steps) or not len(trace.steps):
                return None
            if NO_STEP not in numbers:
                self.remarks.append("left out the records outside steps")
            left_out += len(trace.steps) - int((numbers != NO_STEP).sum())
            return numbers

        traces = (self.reading.reduced(process, keep) for process in self.reading.processes())
        for trace in self._unless_none(trace for trace in traces if trace and _has_any(trace)):
            kept += len(trace.steps)
            yield trace
        if left_out:
            self.remarks.append(
                f"kept {kept:,} of {kept + left_out:,} steps: the latest, and the latest of each level; "
                "--step FIRST:END chooses others, and --step : all"
            )

    def one_step(self, notice: Callable[[Trace], object] | None = None) -> dict[int, Trace]:
        """Return the chosen step of each process, in order of rank.

        If no process has steps, their records form one. `notice` sees every batch.
        """
        step, kinds = self.single_step(), set()

        def look(batch: Trace) -> None:
            if _has_any(batch):
                kinds.add(batch.process.level == IMPORTED)
                if len(kinds) > 1:
                    raise InputError(f"{self.name}: one step cannot come from both a run and another tool's files")
                if notice:
                    notice(batch)

        try:
            found, outlines = self.reading.step(step, look)
        except IndexError as error:
            raise InputError(f"{self.name}: {error}") from error
        if not found:
            found = dict(self._unless_none(each for each in self.reading.whole() if _has_any(each[1])))
            if step not in (None, 0, -1):
                raise InputError(f"{self.name}: there is no step {step}: no step has finished")
            return found

        if missing := {outline.rank for outline in outlines} - {trace.process.rank for trace in found.values()}:
            self.remarks.append(f"ranks without this step: {', '.join(map(str, sorted(missing)))}")
        first, steps = next(iter(found.values())), outlines[0].steps
        [(number, level)], ops_steps = first.steps.rows("number", "level"), steps["number"][steps["level"] == Level.OPS]
        if level == Level.OPS and first.process.level != IMPORTED:
            self.remarks.append(f"step {number} was at level ops, which inflates host times")
        elif step is None:
            has_more = len(ops_steps) and level != Level.OPS
            hint = f"; --step {ops_steps[-1]} has ops and memory by node" if has_more else ""
            self.remarks.append(f"chose step {number}{hint}")
        return found

    def single_step(self) -> int | None:
        if isinstance(self.step, slice):
            raise InputError(f"{self.output}: this format holds one step, not a range")
        return self.step

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.name}: {cause}{'' if self.reading.rank is None else f' on rank {self.reading.rank}'}")

    def _unless_none(
        self, items: Iterator[_Item], cause: str = "no step, node or kernel was recorded"
    ) -> Iterator[_Item]:
        if (first := next(items, None)) is None:
            raise self.refusal(cause)
        yield first
        del first
        yield from items

    def _recorded(self) -> Iterator[tuple[int, Trace]]:
        """An empty last batch counts too, since it says how much of the log was lost."""
        latest = None
        for process, batch in self.reading:
            if process == latest or _has_any(batch):
                latest = process
                yield process, batch

    def _in_range(self, steps: slice) -> Iterator[tuple[int, Trace]]:
        for process in self.reading.processes():
            end = sys.maxsize
            if min(steps.start or 0, steps.stop or 0) < 0:
                batches = self.reading.batches(process)
                end = max((int(batch.steps["number"].max(initial=-1)) for batch in batches), default=-1) + 1
            first, stop, _ = steps.indices(end)
            for batch in self.reading.batches(process):
                numbers = batch.steps["number"]
                if len(numbers := numbers[(numbers >= first) & (numbers < stop)]):
                    yield process, batch.select_steps(numbers)


def by_process(batches: Iterator[tuple[int, Trace]]) -> Iterator[Iterator[Trace]]:
    return ((batch for _, batch in own) for _, own in itertools.groupby(batches, key=lambda each: each[0]))


def _has_any(trace: Trace) -> bool:
    return any(map(len, (trace.steps, trace.spans, trace.device_events)))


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
