"""The high-water mark of the memory that a set of nodes allocated within a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collector.analysis.profile.nodes import NONE
from collector.analysis.profile.records import Records
from collector.analysis.profile.steps import Steps
from collector.trace.model import Phase
from collector.trace.table import Array, Table


class Peak(NamedTuple):
    bytes: int
    is_lower_bound: bool  # Without a history of allocations, it is only the largest peak of one execution.


class Peaks:
    """Of GPU memory if any is recorded, and else of the host's. It is the largest of any step, and of any rank."""

    def __init__(self, parts: Sequence[tuple[Records, Steps]], places: Array, phase: Phase | None) -> None:
        """`places` puts each node on a line, on which the sets that are asked for are ranges."""
        on_gpu = [np.array(["gpu" in name.lower() for name in each.trace.names.strings]) for each, _ in parts]
        self.is_of_gpu = any(
            is_gpu[each.trace.memory["allocator"]].any() for is_gpu, (each, _) in zip(on_gpu, parts, strict=True)
        )
        places = np.append(places, NONE).astype(np.int32)
        self._largest = np.full(places.max() + 1, NONE)  # By place: the peak of any one execution.
        self._is_untold = np.zeros(len(self._largest), bool)  # Some execution there has no history.
        self._histories: list[tuple[Table, Table]] = []  # A trace's allocations, and its rows in order of place.
        for is_gpu, (records, steps) in zip(on_gpu, parts, strict=True):
            spans = records.trace.spans
            of_span = places[records.number_of[spans["node"]]]
            of_span[~np.isin(spans["step"], steps.memory)] = NONE
            if phase is not None:
                of_span[records.span_phases != phase] = NONE
            self._add(records, np.append(of_span, np.int32(NONE)), is_gpu == self.is_of_gpu)

    def of(self, first: int, end: int) -> Peak | None:
        peak = int(self._largest[first:end].max(initial=NONE))
        for changes, history in self._histories:
            start, stop = np.searchsorted(history["place"], (first, end))
            rows = history["row"][start:stop][np.argsort(history["turn"][start:stop])]
            if len(rows):
                firsts = np.append(0, np.flatnonzero(np.diff(changes["step"][rows])) + 1)
                levels = np.cumsum(changes["bytes"][rows])
                before = levels[firsts] - changes["bytes"][rows[firsts]]
                peak = max(peak, int((np.maximum.reduceat(levels, firsts) - before).max()))
        return None if peak == NONE else Peak(peak, bool(self._is_untold[first:end].any()))

    def _add(self, records: Records, of_span: Array, is_counted: Array) -> None:
        spans, memory, changes = records.trace.spans, records.trace.memory, records.trace.allocations
        rows = np.flatnonzero((of_span[changes["span"]] != NONE) & is_counted[changes["allocator"]])
        rows = rows[changes["step"][rows] == spans["step"][changes["span"][rows]]]  # Not a free in a later step.
        rows = rows[np.lexsort((changes["time"][rows], changes["step"][rows]))]
        turns = np.argsort(of_span[changes["span"][rows]], kind="stable")
        rows = rows[turns]
        place = of_span[changes["span"][rows]]
        self._histories.append((changes, Table({"place": place, "turn": turns, "row": rows})))

        has_history = np.zeros(len(spans), bool)
        has_history[changes["span"][rows]] = True
        is_kept = (of_span[memory["span"]] != NONE) & is_counted[memory["allocator"]]
        owners, peaks = memory["span"][is_kept], memory["peak_bytes"][is_kept]
        np.maximum.at(self._largest, of_span[owners], peaks)
        self._is_untold[of_span[owners[~has_history[owners] & (peaks > 0)]]] = True
