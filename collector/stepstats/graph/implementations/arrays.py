"""NumPy's, CuPy's, PyTorch's and JAX's arrays behind one face. No library is imported: the caller has done that."""

import functools
import sys
import time
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from stepstats.trace.table import Array

_Work = Callable[[], object]


class Backend:
    """Handles NumPy's arrays. The backends of other libraries override what differs."""

    library = "numpy"

    def form(self, array: Any) -> Hashable:
        """All that a choice depends on. It is asked for on every call."""
        return array.dtype, array.shape, array.flags.c_contiguous, array.flags.f_contiguous

    def device_type(self, array: Any) -> str:
        return "CPU"

    def hardware(self, array: Any) -> str:
        """The model of its device, if that is not the processor."""
        return ""

    def can_run(self, array: Any) -> bool:
        """False while it only stands for an array, or while its stream is being captured."""
        return True

    def copy(self, array: Any) -> Any:
        """Return a copy with the same strides, because speed depends on them."""
        if array.flags.forc or type(array) is not np.ndarray or array.dtype.hasobject or not array.size:
            return array.copy(order="K")
        reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        memory = np.empty(sum(map(abs, reach)) + array.itemsize, np.uint8)
        copy = np.ndarray(array.shape, array.dtype, memory, -sum(each for each in reach if each < 0), array.strides)
        copy[...] = array
        return copy

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array)

    def time_ns(self, array: Any, work: _Work) -> float:
        """Of work on this array's device, until that has finished."""
        start = time.perf_counter_ns()
        work()
        return time.perf_counter_ns() - start

    @property
    def module(self) -> Any:
        return sys.modules[self.library]


class CuPy(Backend):
    library = "cupy"

    def form(self, array: Any) -> Hashable:
        return super().form(array), array.device.id

    def device_type(self, array: Any) -> str:
        return "GPU"

    def hardware(self, array: Any) -> str:
        return str(self.module.cuda.runtime.getDeviceProperties(array.device.id)["name"].decode())

    def can_run(self, array: Any) -> bool:
        try:
            return not self.module.cuda.get_current_stream().is_capturing()
        except self.module.cuda.runtime.CUDARuntimeError:  # The default stream, while another is being captured.
            return False

    def copy(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="K")

    def to_numpy(self, array: Any) -> Array:
        return np.asarray(array.get())

    def time_ns(self, array: Any, work: _Work) -> float:
        cuda = self.module.cuda
        with array.device:
            stream, start, end = cuda.get_current_stream(), cuda.Event(), cuda.Event()
            stream.synchronize()  # Behind earlier work, the time that launches take would be hidden.
            start.record(stream)
            work()
            end.record(stream)
            end.synchronize()
            return float(cuda.get_elapsed_time(start, end)) * 1e6


class Torch(Backend):
    library = "torch"

    def form(self, array: Any) -> Hashable:
        torch, kind = self.module, array.device.type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        is_dense = array.layout == torch.strided and array.is_contiguous()
        modes = array.requires_grad and torch.is_grad_enabled(), is_cast and torch.get_autocast_dtype(kind)
        return array.dtype, tuple(array.shape), array.device, array.layout, is_dense, modes

    def device_type(self, array: Any) -> str:
        return "GPU" if array.device.type == "cuda" else str(array.device.type).upper()

    def hardware(self, array: Any) -> str:
        if array.device.type == "cuda":
            return str(self.module.cuda.get_device_name(array.device))
        return f"{array.device.type} with {self.module.get_num_threads()} threads"

    def can_run(self, array: Any) -> bool:
        torch = self.module
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or array.is_meta or torch.jit.is_tracing():
            return False
        try:
            if array.layout == torch.strided:
                array.data_ptr()
        except RuntimeError:  # Inside vmap and its kin, a tensor is a wrapper with no memory of its own.
            return False
        return not (array.device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def copy(self, array: Any) -> Any:
        data = array.detach()
        if data.layout != self.module.strided or data.is_contiguous() or not data.numel():
            data = data.clone()
        else:
            span = 1 + sum((size - 1) * stride for size, stride in zip(data.shape, data.stride(), strict=True))
            data = data.as_strided((span,), (1,)).clone().as_strided(data.shape, data.stride())
        if isinstance(array, self.module.nn.Parameter):
            data = self.module.nn.Parameter(data, array.requires_grad)
        elif array.requires_grad:  # What is not a leaf may be written to.
            data = data.requires_grad_() if array.is_leaf else data.requires_grad_().clone()
        if array.is_leaf and array.grad is not None:
            data.grad = array.grad.detach().clone()
        return data

    def to_numpy(self, array: Any) -> Array:
        data = array.detach().to_dense()
        is_narrow = data.is_floating_point() and data.element_size() < 4
        return np.asarray((data.float() if is_narrow else data).numpy(force=True))

    def time_ns(self, array: Any, work: _Work) -> float:
        torch, device = self.module, array.device
        if device.type == "cpu":
            return super().time_ns(array, work)
        if device.type != "cuda":
            torch.accelerator.synchronize(device)
            return super().time_ns(array, lambda: (work(), torch.accelerator.synchronize(device)))
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        stream.synchronize()
        start.record(stream)
        work()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e6


class Jax(Backend):
    library = "jax"

    def form(self, array: Any) -> Hashable:
        return array.dtype, array.shape, self._device(array).platform

    def device_type(self, array: Any) -> str:
        return str(self._device(array).platform).upper()

    def hardware(self, array: Any) -> str:
        return str(self._device(array).device_kind)

    def can_run(self, array: Any) -> bool:
        # Inside `jit`, even an op on a concrete array is only traced.
        tracer = self.module.core.Tracer
        return not isinstance(array, tracer) and not isinstance(self.module.numpy.negative(0), tracer)

    def copy(self, array: Any) -> Any:
        """It cannot be written to, but it can be donated."""
        return array.copy()

    def to_numpy(self, array: Any) -> Array:
        if self.module.dtypes.issubdtype(array.dtype, self.module.dtypes.prng_key):
            array = self.module.random.key_data(array)
        return np.asarray(array.astype(np.float32) if array.dtype.kind == "V" else array)

    def time_ns(self, array: Any, work: _Work) -> float:
        return super().time_ns(array, lambda: self.module.block_until_ready(work()))

    def _device(self, array: Any) -> Any:
        is_concrete = not isinstance(array, self.module.core.Tracer)
        return min(array.devices(), key=lambda device: device.id) if is_concrete else self.module.devices()[0]


NUMPY = Backend()
_CLASSES: list[tuple[Backend, str]] = [(Torch(), "Tensor"), (CuPy(), "ndarray"), (Jax(), "Array"), (NUMPY, "ndarray")]
_BY_TYPE: dict[type, Backend | None] = {}


def backend_of(value: object) -> Backend | None:
    try:
        return _BY_TYPE[type(value)]
    except KeyError:
        loaded = ((backend, getattr(sys.modules.get(backend.library), name, ())) for backend, name in _CLASSES)
        found = next((backend for backend, kind in loaded if isinstance(value, kind)), None)
        return _BY_TYPE.setdefault(type(value), found)


@functools.cache
def processor() -> str:
    import platform
    from pathlib import Path

    info = Path("/proc/cpuinfo")
    lines = info.read_text(errors="replace").splitlines() if info.exists() else []
    return next((line for line in lines if line.startswith("model name")), "") + platform.machine()
