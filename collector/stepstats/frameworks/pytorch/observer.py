"""Starts and stops PyTorch's RecordFunction observer, which sees each op from C++ and changes none."""

import ctypes
import threading
import time
from typing import Any, NamedTuple

from stepstats import clock, torch_private_marks
from stepstats.torch_private_marks import Compiler

_ERRORS_ONLY = 2


class Recording(NamedTuple):
    threads: list[list[Any]]  # The events of each.
    ident: int  # Of the thread that started the observer.
    clock_offset: int  # What turns the events' times into ours.
    stopped_at: int


class OpObserver:
    """It sees the thread that starts it, and autograd's threads while they work for that one.

    It is a profiler to PyTorch, which allows one in each thread. So it must be stopped before the program's starts.
    """

    def __init__(self) -> None:
        self.private = torch_private_marks.RecordFunction()
        self.is_on = False
        self._ident = self._graph_task = self._clock_offset = self._log_level = 0
        self._is_spoilt = False
        self._callback_lists: tuple[list[Any], list[Any]] | None = None

    def start(self) -> bool:
        """False if it is not free to start."""
        private = self.private
        if self.is_on or torch_private_marks.is_profiling() or private.would_profile_others():
            return False
        self._ident, self._graph_task, self._is_spoilt = threading.get_ident(), private.graph_task(), False
        self._clock_offset = min(_clock_difference() for _ in range(3))[1]
        # It would warn of each older block that is freed, and of each nested tensor, whose shape it cannot read.
        self._log_level = private.log_level.value
        self.is_on = True
        private.log_level.value = max(self._log_level, _ERRORS_ONLY)
        private.enable()
        self._callback_lists = Compiler.callbacks()
        for callbacks, callback in zip(self._callback_lists or (), (self._pause, self._resume), strict=False):
            callbacks.append(callback)
        return True

    @property
    def can_stop(self) -> bool:
        """Only its own thread can stop it. Inside a backward, that thread has just a copy of its state."""
        return threading.get_ident() == self._ident and self.private.graph_task() in (self._graph_task, -1)

    def make_way(self) -> None:
        """For a profiler that starts inside a backward: takes the observer off that copy of the thread's state."""
        if self.is_on and not self.can_stop and self.private.graph_task() >= 0 and self.private.is_enabled():
            self.private.disable()
            self._is_spoilt = True

    def stop(self) -> Recording | None:
        """Unless it `can_stop`, this does nothing, and must be called again."""
        private = self.private
        if not self.is_on or not self.can_stop:
            return None
        threads = private.disable() if private.is_enabled() else []
        if self._is_spoilt:  # PyTorch takes its callbacks to be gone already, and they would corrupt the next profiler.
            private.clear_callbacks()
        self.is_on, private.log_level.value = False, self._log_level
        for callbacks, callback in zip(self._callback_lists or (), (self._pause, self._resume), strict=False):
            if callback in callbacks:
                callbacks.remove(callback)
        return None if self._is_spoilt else Recording(threads, self._ident, self._clock_offset, clock.now())

    def _pause(self, *arguments: Any) -> None:
        """The compiler runs ops by the hundred thousand, on tensors that are not real."""
        if not Compiler.is_only_capturing(arguments) and self.private.is_enabled():
            self.private.switch(False)

    def _resume(self, *_: Any) -> None:
        self.private.switch(True)


def give_memory_back() -> None:
    """The C library keeps what many small objects have freed, unless it is asked to give that back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _clock_difference() -> tuple[int, int]:
    """How long it took to read, and our clock less the wall clock."""
    before, wall, after = clock.now(), time.time_ns(), clock.now()
    return after - before, (before + after) // 2 - wall
