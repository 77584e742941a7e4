"""Tuning of Python's garbage collector, for work that makes millions of objects of which almost none is garbage.

Looking through them again and again can take half of the time. Nothing here is ever applied to a job that we record.
"""

import atexit
import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 5_000_000


def collect_rarely() -> None:
    """For a process that does one piece of work and exits. It also skips the last collection, at exit."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """For a call in someone else's process, whose settings it puts back."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
