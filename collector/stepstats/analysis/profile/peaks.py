"""The high-water mark of the memory that a set of nodes allocated within a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepstats.analysis.profile.nodes import NONE
from stepstats.analysis.profile.records import Records
from stepstats.analysis.steps.selection import Chosen
from stepstats.analysis.totals.distributions import grown
from stepstats.analysis.totals.sums import OverSteps
from stepstats.trace.model import NO_STEP, Phase
from stepstats.trace.table import Array


class Peak(NamedTuple):
    bytes: int
    is_lower_bound: bool  # Without a history of allocations, it is only the largest peak of one execution.


class _Side:
    """The memory of the host, or that of the GPUs."""

    def __init__(self) -> None:
        self.largest: Array = np.empty(0, np.int64)  # Each node's highest peak in one execution.
        self.is_untold: Array = np.empty(0, bool)  # Whether some execution of each node lacks a whole history.
        # A step's allocations and frees in order, each as a node and a size. Training repeats itself, so these are few.
        self.histories: dict[bytes, None] = {}


@dataclass
class _Sides(OverSteps):
    host: _Side = field(default_factory=_Side)
    gpu: _Side = field(default_factory=_Side)


class Histories:
    """What Peaks needs of a run."""

    def __init__(self, phase: Phase | None) -> None:
        self._phase, self._has_gpu, self._sides = phase, False, _Sides()

    @property
    def side(self) -> _Side:
        """Of GPU memory if any is recorded, and else of the host's."""
        return self._sides.gpu if self._has_gpu else self._sides.host

    def add(self, records: Records, steps: Chosen, is_continued: bool) -> None:
        """`is_continued`: an earlier batch was of the same process."""
        trace = records.trace
        is_admitted = self._sides.admits(steps.grade)
        if not len(trace.memory) + len(trace.allocations):
            return
        is_gpu = np.array(["gpu" in name.lower() for name in trace.names.strings])
        self._has_gpu |= bool(is_gpu[trace.memory["allocator"]].any())
        if is_admitted:
            is_counted = np.isin(trace.spans["step"], steps.numbers)
            if self._phase is not None:
                is_counted &= records.span_phases == self._phase
            of_span = np.append(np.where(is_counted, records.number_of[trace.spans["node"]], NONE), NONE)
            is_cut = is_continued and NO_STEP in steps.numbers  # Only steps come whole.
            _add(self.side, records, of_span, is_gpu == self._has_gpu, is_cut)


def _add(side: _Side, records: Records, of_span: Array, is_counted: Array, is_cut: bool) -> None:
    spans, memory, changes = records.trace.spans, records.trace.memory, records.trace.allocations
    rows = np.flatnonzero((of_span[changes["span"]] != NONE) & is_counted[changes["allocator"]])
    rows = rows[changes["step"][rows] == spans["step"][changes["span"][rows]]]  # This leaves out frees in later steps.
    rows = rows[np.lexsort((changes["time"][rows], changes["step"][rows]))]
    for step in np.split(rows, np.flatnonzero(np.diff(changes["step"][rows])) + 1) if len(rows) else ():
        side.histories[np.stack((of_span[changes["span"][step]], changes["bytes"][step]), axis=1).tobytes()] = None

    has_history = np.zeros(len(spans), bool)
    has_history[changes["span"][rows]] = not is_cut
    is_kept = (of_span[memory["span"]] != NONE) & is_counted[memory["allocator"]]
    owners, peaks, size = memory["span"][is_kept], memory["peak_bytes"][is_kept], int(of_span.max()) + 1
    side.largest, side.is_untold = grown(side.largest, size, NONE), grown(side.is_untold, size)
    np.maximum.at(side.largest, of_span[owners], peaks)
    side.is_untold[of_span[owners[~has_history[owners] & (peaks > 0)]]] = True


class Peaks:
    """Each is the largest of any step, and of any rank."""

    def __init__(self, histories: Histories, places: Array) -> None:
        """`places` puts each node on a line, on which the sets that are asked for are ranges."""
        side, nodes = histories.side, np.flatnonzero(places != NONE)
        self._largest = np.full(places.max(initial=NONE) + 1, NONE)
        np.maximum.at(self._largest, places[nodes], grown(side.largest, len(places), NONE)[nodes])
        self._is_untold = np.zeros(len(self._largest), bool)
        self._is_untold[places[nodes[grown(side.is_untold, len(places))[nodes]]]] = True

        owners, self._sizes = np.frombuffer(b"".join(side.histories), np.int64).reshape(-1, 2).T
        self._steps = np.repeat(np.arange(len(side.histories)), [len(each) // 16 for each in side.histories])
        self._rows = np.argsort(places[owners], kind="stable")
        self._places = places[owners[self._rows]]

    def of(self, first: int, end: int) -> Peak | None:
        peak = int(self._largest[first:end].max(initial=NONE))
        start, stop = np.searchsorted(self._places, (first, end))
        if len(rows := np.sort(self._rows[start:stop])):
            firsts = np.append(0, np.flatnonzero(np.diff(self._steps[rows])) + 1)
            levels = np.cumsum(self._sizes[rows])
            before = levels[firsts] - self._sizes[rows[firsts]]
            peak = max(peak, int((np.maximum.reduceat(levels, firsts) - before).max()))
        return None if peak == NONE else Peak(peak, bool(self._is_untold[first:end].any()))
