"""Names the running asyncio or trio task in a way that the launch callback can repeat without the GIL.

Tasks interleave on one thread, so the thread and time of a launch do not say whose it is. Each task has
its own contextvars.Context, and the thread's state points to the current one.
"""

import contextvars
import ctypes
import functools
import sys

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThreadState_Get", ctypes.pythonapi))
_SEARCHED_WORDS = 34  # Fewer than any version's PyThreadState has, and more than its offset of `context`.


@functools.cache
def context_offset() -> int | None:
    """Where a thread's state keeps its context. It differs between versions of Python, so we look."""
    probe = contextvars.Context()
    words = probe.run(lambda: list((ctypes.c_size_t * _SEARCHED_WORDS).from_address(_thread_state())))
    return words.index(id(probe)) * ctypes.sizeof(ctypes.c_size_t) if id(probe) in words else None


def current_task() -> int:
    """0 outside an event loop. cuda/cupti_bridge.c computes the same number."""
    # Both asyncio and trio keep these hooks set for as long as their loop runs on this thread.
    if sys.get_asyncgen_hooks().firstiter is None or (offset := context_offset()) is None:
        return 0
    return ctypes.c_size_t.from_address(_thread_state() + offset).value >> 4 & 0x7FFFFFFF
