"""How long JAX has spent on tracing, lowering and compiling."""

import functools
import sys
from collections import deque

from stepstats import clock
from stepstats.frameworks import activities
from stepstats.trace.activities import COMPILE

_MOST_STRETCHES = 1 << 16  # Tracing one large model reports thousands of inner functions.
_SHORTEST_RECORDED_NS = 200_000


class Compiling:
    def __init__(self) -> None:
        self.total_ns = self.programs = 0
        self._stretches: deque[tuple[int, int]] = deque(maxlen=_MOST_STRETCHES)

    def on_event(self, event: str, seconds: float, **_: object) -> None:
        """JAX reports a stretch at its end, after the stretches inside it, which must not count twice."""
        if not event.startswith("/jax/core/compile/"):
            return
        self.programs += event.endswith("backend_compile_duration")
        end = clock.now()
        start = end - int(seconds * 1e9)
        while self._stretches and self._stretches[-1][1] > start:
            inner_start, inner_end = self._stretches.pop()
            self.total_ns -= inner_end - inner_start
            start = min(start, inner_start)
        self._stretches.append((start, end))
        self.total_ns += end - start
        if end - start >= _SHORTEST_RECORDED_NS:
            activities.record(COMPILE, start, end)


@functools.cache
def jax_compiling() -> Compiling:
    """One listener serves the whole process, since not every JAX can remove one."""
    compiling = Compiling()
    sys.modules["jax"].monitoring.register_event_duration_secs_listener(compiling.on_event)
    return compiling
