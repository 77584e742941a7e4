"""Each step's time on the GPU, between two events on the stream of the framework that the program uses."""

import importlib
from collections import defaultdict
from typing import Any

from stepstats import torch_private_gpu
from stepstats.cuda.driver import Driver
from stepstats.cuda.pools import imported_cupy
from stepstats.cuda.timers import CupyTimer, Timer, event_owners, has_jax_on_gpu
from stepstats.cuda.torch_gpu import TorchTimer
from stepstats.trace.model import UNKNOWN

_CHOICE_PERIOD_NS = 1_000_000_000
_EAGER_CHOICES = 4
# How long a side stream may go on after the step's own: this share of the step, and the events' own error.
_OVERHANG_SHARE, _OVERHANG_NS = 0.05, 50_000


class Stopwatch:
    """The events of one step. It is used again for later steps, so that a plain step creates none."""

    __slots__ = ("device", "first", "handle", "is_stopped", "last", "side_events", "sides_used", "timer")

    def __init__(self, timer: Timer, device: int) -> None:
        self.timer, self.device, self.handle = timer, device, 0
        self.first, self.last = timer.new_event(), timer.new_event()
        self.side_events: list[Any] = []  # These are on the other streams that the step switched to.
        self.sides_used = 0
        self.is_stopped = False  # If not, there is no figure.

    def stop(self) -> None:
        timer = self.timer
        stream, sides = timer.current_stream(), timer.take_side_streams()
        if stream is None or stream.handle != self.handle or stream.device != self.device:
            return
        self.last.record(stream.native)
        for side in sides:
            if side.device == self.device and side.handle != self.handle:
                if self.sides_used == len(self.side_events):
                    self.side_events.append(timer.new_event())
                self.side_events[self.sides_used].record(side.native)
                self.sides_used += 1
        self.is_stopped = True

    def read(self) -> int | None:
        """None while the GPU is at work on the step. UNKNOWN if the events did not cover that work."""
        if not self.is_stopped:
            return UNKNOWN
        timer, sides = self.timer, self.side_events[: self.sides_used]
        if not (timer.is_done(self.last) and all(map(timer.is_done, sides))):
            return None
        elapsed = timer.elapsed_ns(self.first, self.last)
        for side in sides:
            if timer.elapsed_ns(self.last, side) > elapsed * _OVERHANG_SHARE + _OVERHANG_NS:
                return UNKNOWN
        return elapsed


class StepTimes:
    def __init__(self, driver: Driver | None) -> None:
        self._driver = driver
        self.timer: Timer | None = None
        self._torch: TorchTimer | None = None
        self._cupy: CupyTimer | None = None
        self._has_tried_importing_cupy = False
        self._choices = self._choose_at = 0
        self._stopwatches: list[Stopwatch] = []
        self._spare: defaultdict[tuple[Timer, int], list[Stopwatch]] = defaultdict(list)
        event_owners.add(self)

    def start(self, now: int) -> Stopwatch | None:
        if now >= self._choose_at:
            self._choices += 1
            if self._choices >= _EAGER_CHOICES:
                self._choose_at = now + _CHOICE_PERIOD_NS
            self._choose()
        if (timer := self.timer) is None or (stream := timer.current_stream()) is None:
            return None
        if spare := self._spare[timer, stream.device]:
            stopwatch = spare.pop()
        else:
            self._stopwatches.append(stopwatch := Stopwatch(timer, stream.device))
        stopwatch.handle = stream.handle
        stopwatch.first.record(stream.native)
        return stopwatch

    def give_back(self, stopwatch: Stopwatch) -> None:
        stopwatch.is_stopped, stopwatch.sides_used = False, 0
        self._spare[stopwatch.timer, stopwatch.device].append(stopwatch)

    def timer_for_nodes(self) -> Timer | None:
        """For when CUPTI cannot be had. Only this imports CuPy, and only if no framework has events to offer."""
        if self.timer is None:
            self._choose()
        if timer := self.timer or self._torch:
            return timer
        if self._driver is None or has_jax_on_gpu():
            return None
        if self._cupy is None and not self._has_tried_importing_cupy:
            self._has_tried_importing_cupy = True
            try:
                self._cupy = CupyTimer(importlib.import_module("cupy"), self._driver)
            except Exception:  # A CuPy that does not suit the machine fails to import in many ways.
                return None
        return self._cupy

    def close(self) -> None:
        if self._torch:
            self._torch.close()

    def _choose(self) -> None:
        if self._torch is None and (accelerator := torch_private_gpu.Accelerator.find()) and accelerator.has_events:
            self._torch = TorchTimer(accelerator)
        if self._torch and self._torch.find_device():
            self.timer = self._torch
            return
        if self._cupy is None and self._driver and (cupy := imported_cupy()):
            self._cupy = CupyTimer(cupy, self._driver)
        # Our own import of CuPy says nothing about where the program's work goes.
        is_in_use = self._cupy and not self._has_tried_importing_cupy and self._cupy.is_likely_in_use
        self.timer = self._cupy if is_in_use else None
