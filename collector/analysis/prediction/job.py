"""The replays of several steps and ranks, taken together."""

from collections.abc import Sequence

import numpy as np

from collector.analysis.prediction.critical_path import CriticalPath, describe_path
from collector.analysis.prediction.replay import Replay
from collector.analysis.prediction.sample import Sample
from collector.analysis.prediction.what_if import WhatIf
from collector.trace.table import Array


class Job:
    """Its step time is the mean of its replays, scaled so that with no change it is the one that was measured."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        """Each is of one rank."""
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

    def time(self, what_if: WhatIf) -> int:
        unchanged = self._times(WhatIf()).mean()
        return round(self.measured_ns * (self._times(what_if).mean() / unchanged if unchanged else 1))

    def critical_path(self, what_if: WhatIf) -> CriticalPath:
        """Of the most ordinary step."""
        times = self._times(what_if)
        index = int(np.abs(times - times.mean()).argmin())
        path = self.replays[index].path(self._durations(what_if)[index])
        return describe_path(path, self.replays[index].graphs, float(times[index]), self.time(what_if))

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
