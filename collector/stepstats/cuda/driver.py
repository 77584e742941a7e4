"""The few questions that we put to the CUDA driver, through the copy that the program has loaded."""

import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable

_LIBRARY = "libcuda.so.1"
_CAPTURE_MODE_RELAXED = 2


def initialized_driver() -> "Driver | None":
    # We avoid ctypes.CDLL, because each attempt with it leaves garbage that only the cycle collector frees.
    if sys.platform != "linux" or not _dlopen()(_LIBRARY.encode(), os.RTLD_NOLOAD | os.RTLD_LAZY):
        return None
    return _driver() if _driver().is_initialized() else None


@functools.cache
def _dlopen() -> Callable[[bytes, int], int | None]:
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", ctypes.pythonapi))


@functools.cache
def _driver() -> "Driver":
    return Driver()


class Driver:
    def __init__(self) -> None:
        self._library = ctypes.PyDLL(_LIBRARY)
        self.get_context = self._library.cuCtxGetCurrent
        self.relaxed_capture = _RelaxedCapture(self._library)

    def is_initialized(self) -> bool:
        status: int = self._library.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p()))
        return status == 0

    def major_version(self) -> int:
        version = ctypes.c_int()
        self._library.cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000

    def device(self) -> tuple[str, str] | None:
        """The UUID and name of this thread's. An ordinal depends on CUDA_VISIBLE_DEVICES, and NVML's order differs."""
        device, raw, name = ctypes.c_int(), ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
        if self._library.cuCtxGetDevice(ctypes.byref(device)) or self._library.cuDeviceGetUuid_v2(raw, device):
            return None
        self._library.cuDeviceGetName(name, len(name), device)
        uuid = "-".join(raw.raw[start:end].hex() for start, end in itertools.pairwise((0, 4, 6, 8, 10, 16)))
        return uuid, name.value.decode(errors="replace")

    def context_on(self, device: int) -> ctypes.c_void_p | None:
        """This thread's, if it is on that device."""
        current = ctypes.c_int()
        if self._library.cuCtxGetDevice(ctypes.byref(current)) or current.value != device:
            return None
        return self._context()

    def _context(self) -> ctypes.c_void_p:
        context = ctypes.c_void_p()
        self._library.cuCtxGetCurrent(ctypes.byref(context))
        return context

    def has_context(self) -> bool:
        """Whether this thread has one. Without it, any call through CuPy would create one on GPU 0."""
        return bool(self._context())


class _RelaxedCapture(threading.local):
    """In the default capture mode, merely querying an event ruins a graph capture under way in any thread."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._exchange = library.cuThreadExchangeStreamCaptureMode
        self._mode = ctypes.c_int()
        self._previous: list[int] = []

    def __enter__(self) -> None:
        self._mode.value = _CAPTURE_MODE_RELAXED
        self._exchange(ctypes.byref(self._mode))
        self._previous.append(self._mode.value)

    def __exit__(self, *_: object) -> None:
        self._mode.value = self._previous.pop()
        self._exchange(ctypes.byref(self._mode))
