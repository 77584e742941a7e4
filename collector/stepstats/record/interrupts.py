"""Closes a frame whose `__exit__` was interrupted before it could start.

Python runs signal handlers when a function begins. So if Ctrl-C comes while the last statement of a block is
in C, as `c = a @ b` is, KeyboardInterrupt is raised on entry to `__exit__`, where no `try` can catch it.
But the `with` statement then lets go of what it was to call, and a weak reference sees that.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any


class Interrupted(BaseException):
    """Stands in, in the log, for whatever exception a signal handler raised."""


class GuardedExit:
    """A decorator for `__exit__`, which must end by setting `_guard` to None.

    That keeps the callback off the normal path, where it would swallow a Ctrl-C that happened to land in it.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, frame: Any, owner: type | None = None) -> Callable[..., None]:
        if frame is None:
            return self._function
        # Not a bound method: from 3.14 on, Python takes one apart and lets go of it before the call.
        method = functools.partial(self._function, frame)
        # Only a `with` statement asks for __exit__ before it enters, and holds on to it until the end.
        if not hasattr(frame, "_parent"):
            frame._guard = weakref.ref(method, functools.partial(self._on_release, frame))
        return method

    def _on_release(self, frame: Any, _: object) -> None:
        frame._guard = None
        if getattr(frame, "_is_open", False):
            self._function(frame, Interrupted, Interrupted(), None)
