"""GPU work of a known length. It uses the driver alone, so it is the same beside any framework, or none."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

KERNEL_NAME = "stepstats_spin_kernel"
NO_DEVICE = 100

_NOT_READY = 600
_NON_BLOCKING = 1
_CAPTURE_MODE_GLOBAL = 0
# The driver compiles this for whichever GPU it has. The kernel reads the GPU's clock until the time has passed.
_PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry stepstats_spin_kernel(.param .u64 nanoseconds)
{
    .reg .pred %p;
    .reg .b64 %length, %start, %now;
    ld.param.u64 %length, [nanoseconds];
    mov.u64 %start, %globaltimer;
AGAIN:
    mov.u64 %now, %globaltimer;
    sub.s64 %now, %now, %start;
    setp.lt.u64 %p, %now, %length;
    @%p bra AGAIN;
    ret;
}
"""


class CudaError(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Cuda:
    """The initialised driver. Raises OSError if there is none."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise CudaError(f"{function} failed with {(name.value or b'error').decode()} ({status})", status)

    def number(self, function: str, *arguments: Any) -> int:
        """The result of a function that writes an integer through its first argument."""
        self.call(function, byref(result := c_int()), *arguments)
        return result.value

    def handle(self, function: str, *arguments: Any) -> c_void_p:
        self.call(function, byref(result := c_void_p()), *arguments)
        return result


class Spinner:
    """A stream of the first GPU. `stream` is a framework's handle; without one, a new stream is made."""

    def __init__(self, stream: int | None = None) -> None:
        self._cuda = cuda = Cuda()
        self._context = cuda.handle("cuDevicePrimaryCtxRetain", cuda.number("cuDeviceGet", 0))
        self.enter_thread()
        module = cuda.handle("cuModuleLoadData", _PTX)
        self._kernel = cuda.handle("cuModuleGetFunction", module, KERNEL_NAME.encode())
        self._stream = cuda.handle("cuStreamCreate", _NON_BLOCKING) if stream is None else c_void_p(stream)
        self.spin(1000)  # The first launch loads the kernel, which is slow.
        self.wait()

    @property
    def stream(self) -> int:
        return self._stream.value or 0

    def enter_thread(self) -> None:
        self._cuda.call("cuCtxSetCurrent", self._context)

    def spin(self, nanoseconds: int) -> None:
        length = c_uint64(nanoseconds)
        arguments = (c_void_p * 1)(ctypes.addressof(length))
        self._cuda.call("cuLaunchKernel", self._kernel, 1, 1, 1, 1, 1, 1, 0, self._stream, arguments, None)

    def wait(self) -> None:
        self._cuda.call("cuStreamSynchronize", self._stream)

    def is_busy(self) -> bool:
        try:
            self._cuda.call("cuStreamQuery", self._stream)
        except CudaError as error:
            if error.status != _NOT_READY:
                raise
            return True
        return False

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Puts the kernels into the graph that replay() launches. This mode is the strictest, and PyTorch's."""
        self._cuda.call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_MODE_GLOBAL)
        yield
        self._cuda.call("cuStreamEndCapture", self._stream, byref(graph := c_void_p()))
        self._graph = self._cuda.handle("cuGraphInstantiateWithFlags", graph, c_uint64(0))

    def replay(self) -> None:
        self._cuda.call("cuGraphLaunch", self._graph, self._stream)
