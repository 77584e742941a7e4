"""A framework's own CUDA events, on the stream that its work goes to."""

import ctypes
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from stepstats.cuda.driver import Driver
from stepstats.cuda.pools import device_pool_use


class Stream(NamedTuple):
    device: int
    handle: int
    native: Any  # The framework's object, which its events' record() takes.


class Timer(Protocol):
    """Any of these may raise RuntimeError, which is the base of both frameworks' errors from CUDA."""

    def current_stream(self) -> Stream | None:
        """None if an event would create a context or join a captured graph, or if no one stream has the work."""

    def is_capturing(self) -> bool: ...

    def take_side_streams(self) -> Sequence[Stream]:
        """Return the streams that this thread is known to have switched to since the last call."""

    def new_event(self) -> Any: ...

    def is_done(self, event: Any) -> bool:
        """Call it, and elapsed_ns(), with the capture mode relaxed."""

    def elapsed_ns(self, first: Any, last: Any) -> int:
        """Both must be done, and on one device."""


class CupyTimer:
    def __init__(self, cupy: Any, driver: Driver) -> None:
        self._cupy, self._cuda, self._driver = cupy, cupy.cuda, driver

    @property
    def is_likely_in_use(self) -> bool:
        """JAX works on streams of its own, so beside it, CuPy must show that it has work too."""
        return not has_jax_on_gpu() or (self._driver.has_context() and device_pool_use(self._cupy)[1] > 0)

    def current_stream(self) -> Stream | None:
        if not self._driver.has_context() or self._is_captured(stream := self._cuda.get_current_stream()):
            return None
        return Stream(self._cuda.runtime.getDevice(), stream.ptr, stream)

    def is_capturing(self) -> bool:
        return self._driver.has_context() and self._is_captured(self._cuda.get_current_stream())

    def _is_captured(self, stream: Any) -> bool:
        try:
            return bool(stream.is_capturing())
        except self._cuda.runtime.CUDARuntimeError:  # The default stream, while another is being captured.
            return True

    def take_side_streams(self) -> Sequence[Stream]:
        return ()

    def new_event(self) -> Any:
        return self._cuda.Event()

    def is_done(self, event: Any) -> bool:
        return bool(event.done)

    def elapsed_ns(self, first: Any, last: Any) -> int:
        return round(float(self._cuda.get_elapsed_time(first, last)) * 1e6)


def has_jax_on_gpu() -> bool:
    return "cuda" in getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())


# Objects that hold CUDA events. Destroying an event calls CUDA, which a forked child must never do.
event_owners: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _keep_events_for_ever() -> None:
    # A reference that nobody owns outlasts both the garbage collector and the interpreter's shutdown.
    for owner in list(event_owners):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_events_for_ever)
