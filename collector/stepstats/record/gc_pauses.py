"""Times the garbage collector's pauses.

A callback written in Python would swallow a Ctrl-C that came during a collection. So the callback is `getattr`:
the collector passes it "start" or "stop", and those properties note the time without running any Python.
"""

import functools
import gc
import operator
import time
from collections import deque

from stepstats.clock import EPOCH_OFFSET_NS

_MAX_STAMPS = 1 << 16
_LONG_NS, _MAX_LONG_ONES = 50_000, 256


class _Stamper:
    start = property(operator.methodcaller("stamp_start"))
    stop = property(operator.methodcaller("stamp_stop"))

    def __init__(self, stamps: deque[int]) -> None:
        times = iter(time.monotonic_ns, None)
        self.stamp_start = map(stamps.append, map(operator.neg, times)).__next__
        self.stamp_stop = map(stamps.append, times).__next__


class GcPauses:
    def __init__(self) -> None:
        self.stamps: deque[int] = deque(maxlen=_MAX_STAMPS)  # Starts are negative.
        self.long_ones: deque[tuple[int, int]] = deque(maxlen=_MAX_LONG_ONES)  # The latest that were taken.
        self._callback = functools.partial(getattr, _Stamper(self.stamps))
        gc.callbacks.append(self._callback)

    def take(self, since: int, until: int) -> tuple[int, int, int] | None:
        """The start of the first pause, the end of the last, and their total."""
        first = last = total = start = 0
        while self.stamps:
            stamp = self.stamps.popleft()
            if stamp < 0:
                start = EPOCH_OFFSET_NS - stamp
            elif since <= start <= until:
                first, last = first or start, stamp + EPOCH_OFFSET_NS
                total += last - start
                if last - start > _LONG_NS:
                    self.long_ones.append((start, last))
        return (first, last, total) if total else None

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
