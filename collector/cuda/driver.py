"""The few questions that we put to the CUDA driver, through the copy that the program has loaded."""

import ctypes
import os

_CAPTURE_MODE_RELAXED = 2


class Driver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @classmethod
    def if_initialized(cls) -> "Driver | None":
        try:
            library = ctypes.PyDLL("libcuda.so.1", os.RTLD_NOLOAD)
        except (OSError, AttributeError):  # Windows has no RTLD_NOLOAD.
            return None
        return cls(library) if library.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == 0 else None

    def major_version(self) -> int:
        version = ctypes.c_int()
        self._library.cuDriverGetVersion(ctypes.byref(version))
        return version.value // 1000

    def has_context(self) -> bool:
        """Whether this thread has one. Without it, any call through CuPy would create one on GPU 0."""
        context = ctypes.c_void_p()
        self._library.cuCtxGetCurrent(ctypes.byref(context))
        return bool(context.value)

    def swap_capture_mode(self, mode: int = _CAPTURE_MODE_RELAXED) -> int:
        """Returns this thread's previous mode.

        In the default mode, merely querying an event ruins a graph capture that is under way in any thread.
        """
        value = ctypes.c_int(mode)
        self._library.cuThreadExchangeStreamCaptureMode(ctypes.byref(value))
        return value.value
