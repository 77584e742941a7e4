"""Replays the same step of one or more ranks with other durations."""

from collections.abc import Sequence

import numpy as np

from stepstats.analysis.prediction.step_graph import Kind, StepGraph, places_in_order
from stepstats.trace.table import Array, Table

_MAX_CARRYING_STREAMS = 4  # The busiest. Each costs a pass over the graph.


class Replay:
    """One step hands over to the next through carriers: the hosts, and each of the GPUs' streams.

    A stream may still be working when its host begins the next step. So a step is a max-plus matrix from when each
    carrier was free to when it is free again, and in the long run it takes that matrix's greatest cycle mean.
    """

    def __init__(self, graphs: Sequence[StepGraph]) -> None:
        self.graphs = graphs
        self._origins = np.cumsum([0, *(len(graph.times) for graph in graphs)])[:-1]
        self._first_edges = np.cumsum([0, *(len(graph.edges) for graph in graphs)])[:-1]
        sources, targets = (self._numbered([graph.edges[end] for graph in graphs]) for end in ("source", "target"))
        shifts, collectives = _join(graphs)
        self.is_joined = bool(collectives.size)
        self._measured = np.concatenate([graph.times + shift for graph, shift in zip(graphs, shifts, strict=True)])

        # A collective ends its own duration after the last rank has come to it.
        shared = collectives + self._first_edges[:, None]
        others = np.array([np.roll(shared, by, axis=0) for by in range(1, len(graphs))], np.int64).ravel()
        edges = np.concatenate((np.arange(len(sources)), np.tile(shared.ravel(), len(graphs) - 1)))
        sources, targets = np.concatenate((sources, sources[others])), targets[edges]
        places = places_in_order(self._measured, np.concatenate([graph.turns for graph in graphs]))
        order = np.argsort(places[targets], kind="stable")
        self._sources, self._targets, self._edges = sources[order], targets[order], edges[order]

        # For each carrier, its moments on each rank: the first, the last, and that rank's origin.
        self._carriers = [(self._origins, self._numbered([np.array([g.host_end]) for g in graphs]), self._origins)]
        ranked = [_busiest_streams(graph) for graph in graphs]
        for place in range(min(max(map(len, ranked)), _MAX_CARRYING_STREAMS)):
            own = [(graph, streams[place : place + 1]) for graph, streams in zip(graphs, ranked, strict=True)]
            firsts = self._numbered([graph.leftovers[stream] for graph, stream in own])
            lasts = self._numbered([graph.device_ends[stream] for graph, stream in own])
            self._carriers.append((firsts, lasts, self._numbered([stream * 0 for _, stream in own])))

    def as_it_was(self) -> float:
        """The step's time after what the step before really left: that of its host or of its GPU, on any rank."""
        leftovers = self._numbered([graph.leftovers for graph in self.graphs])
        known = np.concatenate((self._origins, leftovers))
        times = self._times(self._weights([graph.edges["ns"] for graph in self.graphs]), known, known)
        lengths: list[float] = []
        for graph, origin in zip(self.graphs, self._origins.tolist(), strict=True):
            own = times[origin:] - times[origin]
            lengths += own[graph.host_end], own[graph.device_ends].max(initial=0) - own[graph.leftovers].max(initial=0)
        return float(max(lengths))

    def period(self, durations: Sequence[Array]) -> float:
        """The time of each step, if this one is repeated. `durations` has one for each edge of each graph."""
        weights = self._weights(durations)
        step = steps = np.array([self._hand_overs(self._from(weights, each)) for each in range(len(self._carriers))])
        period = step.diagonal().max()
        for count in range(2, len(step) + 1):
            steps = (steps[:, :, None] + step[None, :, :]).max(axis=1)
            period = max(period, steps.diagonal().max() / count)
        return float(period)

    def path(self, durations: Sequence[Array]) -> Table:
        """The longest way from a carrier back to itself, as its edges in order: `graph`, `edge` and `ns`."""
        weights = self._weights(durations)
        every = [self._from(weights, carrier) for carrier in range(len(self._carriers))]
        carrier = int(np.argmax([self._hand_overs(times)[each] for each, times in enumerate(every)]))
        times, (_, lasts, origins) = every[carrier], self._carriers[carrier]
        is_binding = np.isfinite(times[self._targets]) & (times[self._sources] + weights == times[self._targets])
        cause = np.full(len(times), -1)
        cause[self._targets[is_binding]] = np.flatnonzero(is_binding)
        causes, sources, path = cause.tolist(), self._sources.tolist(), []
        moment = int(lasts[np.argmax(times[lasts] - self._measured[origins])])
        while (index := causes[moment]) >= 0:
            path.append(index)
            moment = sources[index]
        chosen = np.array(path[::-1], np.int64)
        graphs = np.searchsorted(self._first_edges, self._edges[chosen], "right") - 1
        return Table({"graph": graphs, "edge": self._edges[chosen] - self._first_edges[graphs], "ns": weights[chosen]})

    def _from(self, weights: Array, carrier: int) -> Array:
        firsts, _, origins = self._carriers[carrier]
        return self._times(weights, firsts, origins)

    def _hand_overs(self, times: Array) -> list[float]:
        return [float((times[lasts] - self._measured[origins]).max()) for _, lasts, origins in self._carriers]

    def _times(self, weights: Array, known: Array, like: Array) -> Array:
        """Of each moment, if those that are `known` come when `like` did. Minus infinity if it follows none of them."""
        start = np.full(len(self._measured), -np.inf)
        start[known] = self._measured[like]
        times: list[float] = start.tolist()
        for source, target, ns in zip(self._sources.tolist(), self._targets.tolist(), weights.tolist(), strict=True):
            if (time := times[source] + ns) > times[target]:
                times[target] = time
        return np.array(times)

    def _weights(self, durations: Sequence[Array]) -> Array:
        weights: Array = np.concatenate(durations)[self._edges]
        return weights

    def _numbered(self, moments: Sequence[Array]) -> Array:
        """From each graph's own numbers to those that they all share."""
        return np.concatenate([own + origin for own, origin in zip(moments, self._origins, strict=True)])


def _busiest_streams(graph: StepGraph) -> Array:
    work = graph.edges.take(np.isin(graph.edges["kind"], (Kind.KERNEL, Kind.COPY, Kind.COLLECTIVE)))
    streams = np.searchsorted(graph.device_ends, work["target"])  # Each one's moments are numbered in a row.
    return np.argsort(-np.bincount(streams, work["ns"], len(graph.device_ends)), kind="stable")


def _join(graphs: Sequence[StepGraph]) -> tuple[Array, Array]:
    """What to add to each rank's times for a common clock; and collectives' edges, a row for each rank.

    Ranks leave a collective together, whatever their clocks say. Each of those edges is cut down to the time after
    the last rank's arrival, since the rest was spent waiting.
    """
    rows, names = [], []
    for graph in graphs:
        own = np.flatnonzero(graph.edges["kind"] == Kind.COLLECTIVE)
        rows.append(own := own[np.argsort(graph.times[graph.edges["target"][own]], kind="stable")])
        names.append([graph.labels[label - 1] for label in graph.edges["label"][own].tolist()])
    is_one_step = len({graph.number for graph in graphs}) == 1
    if len(graphs) < 2 or not is_one_step or not names[0] or any(each != names[0] for each in names):
        return np.zeros(len(graphs), np.int64), np.zeros((len(graphs), 0), np.int64)
    starts, ends = (
        np.array([graph.times[graph.edges[end][own]] for graph, own in zip(graphs, rows, strict=True)])
        for end in ("source", "target")
    )
    shifts = np.median(ends[0] - ends, axis=1).astype(np.int64)
    transfers = ends + shifts[:, None] - (starts + shifts[:, None]).max(axis=0)
    is_shared = (transfers > 0).all(axis=0)
    for graph, own, durations in zip(graphs, rows, transfers, strict=True):
        graph.edges["ns"][own[is_shared]] = durations[is_shared]
    return shifts, np.array(rows)[:, is_shared]
