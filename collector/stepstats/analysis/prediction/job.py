"""The replays of several steps and ranks, taken together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stepstats.analysis.prediction.critical_path import CriticalPath, describe_path
from stepstats.analysis.prediction.replay import Replay
from stepstats.analysis.prediction.sample import Sample
from stepstats.analysis.prediction.step_graph import Kind
from stepstats.analysis.prediction.what_if import WhatIf
from stepstats.trace.table import Array

_NOTICEABLE = 0.95


class Job:
    """Its step time is the mean of its replays, scaled so that with no change it is the one that was measured."""

    def __init__(self, samples: Sequence[Sample], has_slow_loader: bool) -> None:
        """Each is of one rank. A slow loader is one in the background that the steps wait for."""
        self.samples = samples
        self.replays = [
            Replay([sample.graphs[index] for sample in samples])
            for index in range(min(len(sample.graphs) for sample in samples))
        ]
        self.graphs = [graph for replay in self.replays for graph in replay.graphs]
        self._periods: dict[str, Array] = {}
        as_they_were = np.array([replay.as_it_was() for replay in self.replays])
        self.replayed_ns = float(as_they_were.mean())
        self.measured_ns = max(sample.plain_ns or self.replayed_ns for sample in samples)
        # What a step took beyond its repeats, for the sake of the step before, is nothing that a change here alters.
        self._extras = np.maximum(as_they_were - self._period(WhatIf()), 0)
        # Otherwise it is the GPU that sets the pace, and the wait is hidden behind it.
        self.waits_for_input = self._replayed(WhatIf(no_input_wait=True)) < _NOTICEABLE * self.measured_ns
        self.is_loader_bound = has_slow_loader and self.waits_for_input

    def time(self, what_if: WhatIf) -> int:
        if not self.is_loader_bound:
            return self._replayed(what_if)
        pace = self.measured_ns * self._input_ns(what_if) / self._input_ns(WhatIf())
        return max(self._replayed(replace(what_if, no_input_wait=True)), round(pace))

    def critical_path(self, what_if: WhatIf) -> CriticalPath:
        """Return the critical path of the step whose time is closest to the mean."""
        replayed = replace(what_if, no_input_wait=True) if self.is_loader_bound else what_if
        times, ns = self._times(replayed), self._replayed(replayed)
        index = int(np.abs(times - times.mean()).argmin())
        path = self.replays[index].path(self._durations(replayed)[index])
        return describe_path(path, self.replays[index].graphs, float(times[index]), ns, self.time(what_if) - ns)

    def _input_ns(self, what_if: WhatIf) -> float:
        pairs = zip(self.graphs, what_if.durations(self.graphs), strict=True)
        return float(sum(ns[graph.edges["kind"] == Kind.INPUT].sum() for graph, ns in pairs))

    def _replayed(self, what_if: WhatIf) -> int:
        unchanged = self._times(WhatIf()).mean()
        return round(self.measured_ns * (self._times(what_if).mean() / unchanged if unchanged else 1))

    def _times(self, what_if: WhatIf) -> Array:
        times: Array = self._period(what_if) + self._extras
        return times

    def _period(self, what_if: WhatIf) -> Array:
        if (key := repr(what_if)) not in self._periods:
            self._periods[key] = np.array(list(map(Replay.period, self.replays, self._durations(what_if))))
        return self._periods[key]

    def _durations(self, what_if: WhatIf) -> list[list[Array]]:
        every = iter(what_if.durations(self.graphs))
        return [[next(every) for _ in replay.graphs] for replay in self.replays]
