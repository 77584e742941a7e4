"""The parts of CuPy that stepstats uses, on the simulated GPU. test_real_libraries.py checks them against CuPy."""

import itertools
import threading
import time
import weakref
from types import SimpleNamespace

_RELAXED = 2


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class _Thread(threading.local):
    def __init__(self):
        self.hooks, self.streams, self.device = {}, [], 0


_thread = _Thread()


class MemoryHook:
    name = "MemoryHook"

    def __enter__(self):
        assert self.name not in _thread.hooks
        _thread.hooks[self.name] = self
        return self

    def __exit__(self, *_):
        del _thread.hooks[self.name]


class PooledPinnedMemory:
    def __init__(self, mem, pool):
        self.ptr, self.size = mem.ptr, mem.size


class _Block:
    def __init__(self, pool, address, size):
        self.pool, self.ptr, self.size, self.device = pool, address, size, _thread.device

    def __del__(self):
        self.pool.used -= self.size
        for hook in _thread.hooks.values():
            hook.free_postprocess(device_id=self.device, mem_size=self.size, mem_ptr=self.ptr, pmem_id=id(self))


class MemoryPool:
    def __init__(self):
        self.used, self.limit, self._addresses = 0, 1 << 40, itertools.count(1 << 40, 1 << 32)

    def used_bytes(self):
        return self.used

    def malloc(self, size, address=None):
        rounded = -(-size // 512) * 512
        address = 0 if self.used + rounded > self.limit else address or next(self._addresses)
        for hook in _thread.hooks.values():
            hook.malloc_postprocess(device_id=_thread.device, size=size, mem_size=rounded, mem_ptr=address, pmem_id=0)
        if not address:
            raise OutOfMemoryError(size)
        self.used += rounded
        return _Block(self, address, rounded)


def make_cupy(gpu):
    """A module object. Beside CuPy's names, it has `standin`, through which tests look inside."""
    state = SimpleNamespace(thread=_thread, capturing=None, capture_is_ruined=False, events=0, is_broken=False)
    state.live_events = weakref.WeakSet()  # Freeing a real one calls CUDA.
    numbers = itertools.count(13)

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            self.number = 7 if null else next(numbers)
            self.ptr = 0 if null else self.number << 8

        def __enter__(self):
            _thread.streams.append(self)
            return self

        def __exit__(self, *_):
            _thread.streams.pop()

        def is_capturing(self):
            if state.capturing and not self.ptr:
                raise CUDARuntimeError("cudaErrorStreamCaptureImplicit")
            return state.capturing is self

    class Event:
        def __init__(self):
            state.live_events.add(self)

        def record(self, stream):
            if state.is_broken:
                raise CUDARuntimeError("cudaErrorIllegalAddress")
            state.events += 1
            state.capture_is_ruined |= state.capturing is not None and (state.capturing is stream or not stream.ptr)
            self.time = max(gpu.busy_until[_thread.device, stream.number], time.monotonic_ns())

        @property
        def done(self):
            state.capture_is_ruined |= state.capturing is not None and gpu.driver.standin_capture_mode() != _RELAXED
            return self.time <= time.monotonic_ns()

    def get_elapsed_time(first, last):
        if not (first.done and last.done):
            raise CUDARuntimeError("cudaErrorNotReady")
        return (last.time - first.time) / 1e6

    def get_current_stream():
        return _thread.streams[-1] if _thread.streams else null_stream

    class RawKernel:
        """Takes every kernel to spin for the nanoseconds of its first argument."""

        def __init__(self, code, name):
            self._name = name

        def __call__(self, grid, block, arguments):
            gpu.kernel(self._name, int(arguments[0]), device=_thread.device, stream=get_current_stream().number)

    null_stream, pool = Stream(null=True), MemoryPool()
    state.allocator = pool.malloc
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError, getDevice=lambda: _thread.device, deviceSynchronize=gpu.synchronize
    )
    cuda = SimpleNamespace(
        Event=Event,
        MemoryHook=MemoryHook,
        MemoryPool=MemoryPool,
        Stream=Stream,
        alloc=lambda size: state.allocator(size),
        get_allocator=lambda: state.allocator,
        get_current_stream=get_current_stream,
        get_elapsed_time=get_elapsed_time,
        pinned_memory=SimpleNamespace(PooledPinnedMemory=PooledPinnedMemory),
        runtime=runtime,
        set_allocator=lambda allocator: setattr(state, "allocator", allocator),
    )
    return SimpleNamespace(cuda=cuda, RawKernel=RawKernel, get_default_memory_pool=lambda: pool, standin=state)
