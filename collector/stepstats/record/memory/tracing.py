"""Starts tracemalloc in a way that is safe to repeat in a long-lived, threaded process."""

import ctypes
import itertools
import sys
import threading
import time
import tracemalloc

_TRACEBACK_FRAMES = 3  # Enough to get out of NumPy's Python wrappers, such as ones().
_RAW_DOMAIN, _OBJECT_DOMAINS = 0, (1, 2)
_PyMemAllocatorEx = ctypes.c_void_p * 5

# Before Python 3.13, each stop leaks about 64 bytes for every place that allocated. Objects are allocated
# in thousands of places and arrays in few, so after this many starts only arrays are traced.
_STARTS_WITH_OBJECTS = 64 if sys.version_info < (3, 13) else float("inf")
_starts = itertools.count()


def start_tracing() -> None:
    """NumPy reports its arrays to tracemalloc itself, so they are traced whichever hooks we take off.

    The hook on the raw allocator always goes. Threads call it without the GIL, and in many releases it crashes
    the process if tracing stops while one waits there. A thread that decompresses data is enough.
    """
    # Following each op of PyTorch makes many objects of our own, and tracing those would triple its cost.
    traces_objects = next(_starts) < _STARTS_WITH_OBJECTS and "torch" not in sys.modules
    domains = (_RAW_DOMAIN,) if traces_objects else (_RAW_DOMAIN, *_OBJECT_DOMAINS)
    allocators = [(domain, _PyMemAllocatorEx()) for domain in domains]
    restore = ctypes.pythonapi.PyMem_SetAllocator
    for domain, allocator in allocators:
        ctypes.pythonapi.PyMem_GetAllocator(domain, allocator)
    tracemalloc.start(_TRACEBACK_FRAMES)
    for domain, allocator in allocators:
        restore(domain, allocator)
    if threading.active_count() > 1:
        time.sleep(0.0002)  # Let a thread that got into the hook just now get out of it.
