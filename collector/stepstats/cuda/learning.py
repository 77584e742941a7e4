"""Turns the device events of `ops` steps into kernel maps, and notices steps that no kernel map covers."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from stepstats.formats.runlog.journal import Journal
from stepstats.trace.intervals import innermost
from stepstats.trace.kernel_maps import ObservedOps
from stepstats.trace.marks import marks_at
from stepstats.trace.model import NO_NODE, DeviceKind, KernelMap
from stepstats.trace.naming import activities, in_launch_order, is_in_graph, phases_at, split_rows
from stepstats.trace.table import Array, Table, lookup

_MAX_KERNEL_MAPS = 256
_MAX_AWAITED_STEPS = 64
_MAX_REMEMBERED_SEQUENCES = 1024
_NOVEL_SHARE = 0.02


class Learner:
    """Writes kernel maps to the log. The caller holds the recorder's lock.

    The readers of the log use the maps to name the kernels of other steps.
    """

    def __init__(self, journal: Journal, on_novel_step: Callable[[int], object]) -> None:
        self._journal, self._on_novel_step = journal, on_novel_step
        self._awaited: dict[int, ObservedOps] = {}
        self._observed_counts: list[Counter[int]] = []  # How often each activity ran in each observed step.
        self._covered: set[int] = set()  # Hashes of sequences.
        self._written_maps: set[object] = set()

    def expect(self, step: int, observed_ops: ObservedOps) -> None:
        if len(self._awaited) < _MAX_AWAITED_STEPS:
            self._awaited[step] = observed_ops

    @property
    def is_interested(self) -> bool:
        return bool(self._awaited or self._observed_counts)

    def step_settled(self, step: int, rows: Array | None) -> None:
        """`rows` are all the DEVICE_EVENTS that were launched during it, or None if some are missing."""
        observed = self._awaited.pop(step, None)
        if rows is None or not len(rows):
            return
        if observed is None and (sequence := hash(rows["name"].tobytes())) in self._covered:
            return
        events = Table.from_structured(rows)
        events = events.take(~is_in_graph(events) & (events["kind"] != DeviceKind.INTERVAL))
        if observed is not None:
            self._learn(events, observed)
        elif len(events) and self._observed_counts and min(self._novelties(events)) > _NOVEL_SHARE:
            self._on_novel_step(step)
        elif len(self._covered) < _MAX_REMEMBERED_SEQUENCES:
            self._covered.add(sequence)

    def _learn(self, events: Table, observed_ops: ObservedOps) -> None:
        journal, tokens, (ops, phases, marks, until) = self._journal, activities(events), observed_ops
        if len(journal.names.lessons) >= _MAX_KERNEL_MAPS:
            return
        if (counts := Counter(tokens.tolist())) not in self._observed_counts:
            self._observed_counts.append(counts)
        found = innermost(ops["ident"], ops["start"], ops["end"], events["thread"], events["launch"])
        columns = tokens, phases_at(events["launch"], phases), lookup(ops["node"], found, NO_NODE)
        marked = None if marks is None else marks_at(marks, events["thread"], events["launch"])
        rows = in_launch_order(events)
        for own in split_rows(rows[events["launch"][rows] < until], events["device"], events["stream"]):
            stream = int(events["device"][own[0]]), int(events["stream"][own[0]])
            own_activities, own_phases, own_nodes = (tuple(column[own].tolist()) for column in columns)
            kernel_map = KernelMap(
                *stream, own_activities, own_phases, own_nodes, () if marked is None else tuple(marked[own].tolist())
            )
            # A node has several ids if its inputs vary, which adds nothing to the map.
            key = (
                *kernel_map[:4],
                kernel_map.marks,
                hash(tuple(journal.names.nodes[node].name for node in kernel_map.nodes)),
            )
            if any(kernel_map.nodes) and key not in self._written_maps:
                self._written_maps.add(key)
                journal.add_sequence(kernel_map)

    def _novelties(self, events: Table) -> list[float]:
        """Return how much these events differ from each observed step.

        That is the share of time in surplus events, or the share of events that are missing, whichever is larger.
        """
        tokens, rows, counts = np.unique(activities(events), return_inverse=True, return_counts=True)
        times = np.bincount(rows, events["end"] - events["start"])
        novelties = []
        for observed_counts in self._observed_counts:
            shared = np.minimum(counts, [observed_counts[token] for token in tokens.tolist()])
            surplus = float((times * (1 - shared / counts)).sum() / max(times.sum(), 1))
            novelties.append(max(surplus, 1 - float(shared.sum()) / max(observed_counts.total(), 1)))
        return novelties
