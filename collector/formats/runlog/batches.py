"""Cuts a stream of frames into Traces of whole steps, so that a run of any length fits in memory."""

import copy

import numpy as np

from collector.formats.runlog.reader import build_trace
from collector.formats.runlog.records import Records
from collector.formats.runlog.rows import AWAITS_GPU, Section
from collector.trace.attribution import attribute
from collector.trace.model import NO_STEP, Names, Process, Trace
from collector.trace.table import Array

# Large enough to amortise NumPy's overhead, and small enough to take a few milliseconds.
_BATCH_BYTES = 1 << 20
_BATCH_FRAMES = 1024
# A step that never ends must not hold its records for ever.
_MAX_HELD_ROWS = 1 << 20
# Nothing says when the kernels of a node outside any step have all arrived, so such nodes wait this long.
_STEPLESS_WAIT_NS = 10_000_000_000

_TIME_COLUMNS = {Section.SPANS: "end", Section.DEVICE_EVENTS: "launch"}


class Batches:
    """A step's rows are spread over frames, mixed with those of other steps. This holds them until all are in."""

    def __init__(self, process: Process, names: Names) -> None:
        self._process = process
        self._names = names
        self._payloads: list[bytes] = []
        self._payload_bytes = 0
        self._held: Records | None = None
        self._held_rows = 0
        self._highest_released = NO_STEP
        self._unreleased: Array = np.empty(0, np.int64)  # Step numbers below the highest released.

    def add(self, payload: bytes) -> bool:
        """Returns whether it is time to call take()."""
        self._payloads.append(payload)
        self._payload_bytes += len(payload)
        # Held rows are gone through again with each batch, so batches grow with them.
        if self._payload_bytes < 16 * self._held_rows:
            return False
        return self._payload_bytes >= _BATCH_BYTES or len(self._payloads) >= _BATCH_FRAMES

    def copy(self) -> "Batches":
        """One that can be finished while this one goes on."""
        duplicate = copy.copy(self)
        duplicate._payloads = list(self._payloads)
        return duplicate

    def take(self, *, final: bool = False) -> Trace:
        """The steps whose records are all in. If `final`, everything."""
        records = Records.decode(self._payloads)
        self._payloads, self._payload_bytes = [], 0
        if self._held is not None:
            for section, table in self._held.tables.items():
                if len(table):
                    records.tables[section] = table.followed_by(records.tables[section])
            records.saved = self._held.saved + records.saved

        self._release_finished_steps(records)
        self._held = None if final or self._held_rows > _MAX_HELD_ROWS else self._hold_back(records)
        self._held_rows = sum(map(len, self._held.tables.values())) + len(self._held.saved) if self._held else 0
        return build_trace(records, self._process, self._names)

    def _release_finished_steps(self, records: Records) -> None:
        steps, settled = records.tables[Section.STEPS], records.tables[Section.GPU_STEPS]["step"]
        finished = steps["number"][(steps["flags"] & AWAITS_GPU == 0) | np.isin(steps["number"], settled)]
        highest = int(finished.max(initial=self._highest_released))
        passed = np.concatenate((self._unreleased, np.arange(self._highest_released + 1, highest + 1)))
        self._highest_released, self._unreleased = highest, passed[~np.isin(passed, finished)]

    def _is_waiting(self, steps: Array) -> Array:
        return (steps > self._highest_released) | np.isin(steps, self._unreleased)

    def _hold_back(self, records: Records) -> Records:
        """Removes from `records`, and returns, what belongs to steps that are still waiting."""
        tables = records.tables
        newest = max(int(tables[section]["end"].max(initial=0)) for section in (Section.SPANS, Section.STEPS))
        traces_between_steps = self._process.level in ("kernels", "ops")
        held = Records({}, [], [])
        masks = {}
        for section, table in tables.items():
            if not len(table):
                continue
            if section == Section.DEVICE_EVENTS:
                # The writer keeps device events back until their step's row is written.
                steps = attribute(table, tables[Section.SPANS], tables[Section.STEPS], self._names.threads).step
            else:
                steps = table["number" if section == Section.STEPS else "step"]
            masks[section] = self._is_waiting(steps)
            if traces_between_steps and section not in (Section.STEPS, Section.GPU_STEPS):
                is_recent = table[_TIME_COLUMNS.get(section, "span_start")] > newest - _STEPLESS_WAIT_NS
                masks[section] |= (steps == NO_STEP) & is_recent
        for section, mask in masks.items():
            held.tables[section] = tables[section].take(mask)
            if mask.any():
                tables[section] = tables[section].take(~mask)

        # Records saved outside any step form one step of their own, which ends with the run.
        steps = np.array([saved.step for saved in records.saved], np.int64)
        is_waiting = (self._is_waiting(steps) | (steps == NO_STEP)).tolist()
        held.saved = [saved for saved, waits in zip(records.saved, is_waiting, strict=True) if waits]
        records.saved = [saved for saved, waits in zip(records.saved, is_waiting, strict=True) if not waits]
        return held
