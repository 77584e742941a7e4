"""A step as moments, and what each had to wait for."""

import enum
from dataclasses import dataclass, field

import numpy as np

from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import Phase, Trace
from stepstats.trace.table import Array, Groups, Table


class Kind(enum.IntEnum):
    """What the time along an edge is spent on."""

    INPUT = 0
    HOST = 1
    LAUNCH = 2  # From a launch to the start of its work on an idle stream.
    QUEUE = 3  # Between two events that were already queued.
    KERNEL = 4
    COPY = 5
    COLLECTIVE = 6
    STALL = 7  # A GPU had work queued and did not start it, for a reason that is not on record.


class Turn(enum.IntEnum):
    """Among moments that have the same time, the order in which they may depend on each other."""

    END = 0
    MAIN_THREAD = 1
    TASK_START = 2
    DEVICE_START = 3


# An edge's `phase` for the rest of the turn, after the step has ended.
BETWEEN_STEPS = len(Phase)
EDGE_PHASE_LABELS = [*PHASE_LABELS, "between steps"]

_LONGEST_NS = {Kind.LAUNCH: 1_000_000, Kind.QUEUE: 100_000}

EDGE = np.dtype(
    [
        ("source", "i8"),
        ("target", "i8"),
        ("ns", "f8"),  # The target comes at least this long after the source.
        ("kind", "i8"),
        ("node", "i8"),  # Whose time it is.
        ("within", "i8"),  # The program's own node that was open.
        ("phase", "i8"),
        ("label", "i8"),  # For a device event, this is 1 more than an index into StepGraph.labels.
        ("in_op", "?"),
        ("is_launching", "?"),  # Host time that a CUDA graph would do away with.
        ("uses_link", "?"),
        ("is_wait", "?"),  # It follows a wait for the GPU or for another of the program's threads.
        ("is_twin", "?"),  # The same work as another edge with this target.
        ("is_in_loop", "?"),  # It is on the step's own thread, or on a thread that this one waits for.
    ]
)


@dataclass
class StepGraph:
    """A moment comes as soon as all of its edges allow. Times count from the origin."""

    trace: Trace  # It holds only this step.
    origin: int  # The step's start, less the wait for its input.
    # These are the measured times. Moment 0 is the origin.
    times: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    turns: Array = field(default_factory=lambda: np.full(1, -1))
    edges: Table = field(default_factory=lambda: Table.from_tuples(EDGE))
    labels: list[str] = field(default_factory=list)
    host_end: int = 0  # A moment.
    # Moments for each stream: the end of this step's work, and that of earlier steps' or else the origin.
    device_ends: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    leftovers: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def number(self) -> int:
        return int(self.trace.steps["number"][0])

    def add_moments(self, times: Array, turns: Array | Turn) -> Array:
        first = len(self.times)
        self.times = np.concatenate((self.times, times))
        self.turns = np.concatenate((self.turns, np.broadcast_to(turns, len(times))))
        return np.arange(first, len(self.times))

    def add_edges(self, source: Array, target: Array, **columns: Array | float) -> None:
        """Add edges from `source` to `target`, except those that have -1 at either end."""
        given = {"source": source, "target": target, **columns}
        edges = Table(
            {name: np.broadcast_to(given.get(name, 0), len(target)).astype(EDGE[name]) for name in EDGE.names or ()}
        )
        self.edges = self.edges.followed_by(edges.take((source >= 0) & (target >= 0)))

    def settle(self) -> None:
        """Drops what the measured times contradict, and fits each `ns` to them, so that a replay gives them back.

        Of a moment's edges, the one that would have allowed it last takes up all the time that is unexplained.
        """
        places = places_in_order(self.times, self.turns)
        edges = self.edges = self.edges.take(places[self.edges["source"]] < places[self.edges["target"]])
        is_loose = np.bincount(edges["target"], minlength=len(self.times)) == 0
        is_loose[0] = is_loose[self.leftovers] = False
        self.add_edges(np.zeros(is_loose.sum(), np.int64), np.flatnonzero(is_loose), kind=Kind.QUEUE)

        edges = self.edges
        available = self.times[edges["target"]] - self.times[edges["source"]]
        binding = Groups(edges["target"]).argmax(edges["ns"].astype(np.int64) - available)
        edges["ns"] = np.minimum(edges["ns"], available)
        edges["ns"][binding] = available[binding]
        for kind, longest in _LONGEST_NS.items():
            edges["kind"][(edges["kind"] == kind) & (edges["ns"] > longest)] = Kind.STALL


def places_in_order(times: Array, turns: Array) -> Array:
    """Each moment's place in an order in which every edge points forward."""
    places = np.empty(len(times), np.int64)
    places[np.lexsort((turns, times))] = np.arange(len(times))
    return places
