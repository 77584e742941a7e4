"""Closes a frame whose `__exit__` was interrupted before it could start.

Python runs signal handlers when a function begins. So if Ctrl-C comes while the last statement of a block is
in C, as `c = a @ b` is, KeyboardInterrupt is raised on entry to `__exit__`, where no `try` can catch it.
But the `with` statement then lets go of its bound method, and that we can see.
"""

import functools
from collections.abc import Callable
from typing import Any


class Interrupted(BaseException):
    """Stands in, in the log, for whatever exception a signal handler raised."""


class _WatchedExit(functools.partial[None]):
    def __del__(self) -> None:
        if getattr(self.args[0], "_is_open", False):
            self(Interrupted, Interrupted(), None)


class GuardedExit:
    """A decorator for `__exit__`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __get__(self, frame: Any, owner: type | None = None) -> Callable[..., None]:
        if frame is None:
            return self._function
        # Only a `with` statement asks for __exit__ before it enters, and holds on to it until the end.
        is_watched = not hasattr(frame, "_parent")
        return (_WatchedExit if is_watched else functools.partial)(self._function, frame)
