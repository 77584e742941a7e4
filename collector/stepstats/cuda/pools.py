"""Allocations and frees in CuPy's device and pinned pools."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from stepstats.patching import CallObserver

PINNED_ALLOCATOR = "cupy_pinned"

# Given the allocator's name, the address, and the size, which is negative for a free.
Listener = Callable[[str, int, int], None]


def device_allocator(device: int) -> str:
    return f"GPU_{device}_cupy"  # tfprof keeps the allocation records only of names with "GPU" in them.


def imported_cupy() -> Any | None:
    """CuPy, if the program has imported it, and that import has finished."""
    cupy = sys.modules.get("cupy")
    return cupy if hasattr(cupy, "get_default_memory_pool") else None


def device_pool_use(cupy: Any) -> tuple[str, int]:
    """The name of the current device's allocator, and the bytes in use in it. The thread needs a context."""
    pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
    if not isinstance(pool, cupy.cuda.MemoryPool):
        pool = cupy.get_default_memory_pool()
    return device_allocator(cupy.cuda.runtime.getDevice()), pool.used_bytes()


class PoolWatch:
    """CuPy's hooks are per thread, and a thread's are not safe to change from another."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []  # Emptying it silences the hooks that other threads still hold.
        self._thread = threading.local()
        self._pinned_observer: CallObserver | None = None
        self._pinned_blocks: dict[int, weakref.ref[Any]] = {}

    def start(self, listener: Listener) -> None:
        self._listeners[:] = [listener]

    def stop(self) -> None:
        self._listeners.clear()
        self._pinned_blocks.clear()
        if self._pinned_observer:
            self._pinned_observer.remove()
            self._pinned_observer = None
        self.watch_this_thread(False)

    def watch_this_thread(self, wanted: bool) -> None:
        hook = getattr(self._thread, "hook", None)
        if not (wanted and self._listeners):
            if hook is not None:
                self._thread.hook = None
                hook.__exit__(None, None, None)
        elif hook is None and (cupy := imported_cupy()):
            self._thread.hook = _hook_class(cupy.cuda.MemoryHook)(self._listeners).__enter__()
            if self._pinned_observer is None:
                # The pinned pool has no hook, and replacing its allocator would lose the one the user set.
                block_class = cupy.cuda.pinned_memory.PooledPinnedMemory
                self._pinned_observer = CallObserver(block_class, "__init__", after=self._on_pinned_block)

    def _on_pinned_block(self, block: Any, *_: object) -> None:
        address, size, blocks, listeners = block.ptr, block.size, self._pinned_blocks, self._listeners

        def on_free(_: object) -> None:
            blocks.pop(address, None)
            _notify(listeners, PINNED_ALLOCATOR, address, -size)

        blocks[address] = weakref.ref(block, on_free)
        _notify(listeners, PINNED_ALLOCATOR, address, size)


def _notify(listeners: list[Listener], allocator: str, address: int, size: int) -> None:
    # This runs inside the user's allocation, which an error of ours must not fail. Address 0 is a failed one.
    with contextlib.suppress(Exception):
        if address and listeners:
            listeners[0](allocator, address, size)


@functools.cache
def _hook_class(base: type) -> Any:
    class Hook(base):  # type: ignore[misc]
        def __init__(self, listeners: list[Listener]) -> None:
            self.name = f"stepstats-{id(self)}"
            self._listeners = listeners

        def malloc_postprocess(self, *, device_id: int, mem_ptr: int, mem_size: int, **_: object) -> None:
            _notify(self._listeners, device_allocator(device_id), mem_ptr, mem_size)

        def free_postprocess(self, *, device_id: int, mem_ptr: int, mem_size: int, **_: object) -> None:
            _notify(self._listeners, device_allocator(device_id), mem_ptr, -mem_size)

    return Hook
