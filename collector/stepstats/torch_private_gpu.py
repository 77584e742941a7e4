"""The private names through which we reach PyTorch's GPU, and its use of CUPTI. See also torch_private.py."""

import functools
import gc
import importlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepstats.patching import Patch
from stepstats.torch_private import MISSING, Dynamo, compiled_as, imported_torch


class Accelerator:
    """torch.cuda, which also serves ROCm, or torch.xpu. The public functions take several times as long as these."""

    _MAX_DEVICES = 128  # PyTorch keeps a device's index in a signed byte.
    _LARGEST_POOLED_STREAM_ID = 1 << 16  # The id of a stream that another library made is its address.

    def __init__(self, kind: str) -> None:
        self._torch, self._kind = sys.modules["torch"], kind
        self.module = getattr(self._torch, kind)
        self.is_nvidia = kind == "cuda" and not self._torch.version.hip
        self.stream_handle: Any = self._private("getCurrentRawStream")  # Takes a device.
        # bool() is False. A release that cannot tell cannot capture either.
        self.is_capturing: Callable[[], bool] = self._private("isCurrentStreamCapturing") or bool
        self._statistics = self._private("memoryStats")
        self.has_events = self.stream_handle is not None

    @classmethod
    def find(cls) -> "Accelerator | None":
        """The one that the program has initialised."""
        if torch := imported_torch():
            for kind in ("cuda", "xpu"):
                if hasattr(torch, kind) and getattr(torch, kind).is_initialized():
                    return cls(kind)
        return None

    @functools.cached_property
    def devices(self) -> range:
        """Those that the allocator serves. It refuses any other."""
        for device in range(1, self._MAX_DEVICES):
            try:
                self.memory(device)
            except (RuntimeError, LookupError):
                return range(device)
        return range(self._MAX_DEVICES)

    def memory(self, device: int) -> tuple[int, int]:
        """The bytes in use, and the most since the program last reset that. It creates no context."""
        if self._statistics is None:
            raise RuntimeError("its allocator has no figures")
        allocated = self._statistics(device)["allocated_bytes"]["all"]
        return allocated["current"], allocated["peak"]

    def observe_stream_switches(self, by_thread: dict[int, set[tuple[int, int, int]]]) -> Patch | None:
        """Adds the ids of each stream that becomes current, unless another library could destroy that stream."""
        if (original := self._private("setStream")) is None:
            return None

        def plain(stream_id: int, device_index: int, device_type: int) -> None:
            original(stream_id=stream_id, device_index=device_index, device_type=device_type)

        @compiled_as(plain)
        def observed(stream_id: int, device_index: int, device_type: int) -> None:
            original(stream_id=stream_id, device_index=device_index, device_type=device_type)
            if 0 <= stream_id < self._LARGEST_POOLED_STREAM_ID:
                by_thread.setdefault(threading.get_ident(), set()).add((stream_id, device_index, device_type))

        try:
            Dynamo().never_compile(observed)
        except MISSING:
            return None
        return Patch(self._torch._C, f"_{self._kind}_setStream", observed)

    def stream_with_ids(self, stream_id: int, device_index: int, device_type: int) -> tuple[int, Any]:
        """Its handle, and PyTorch's object."""
        stream = self.module.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)
        return (stream.cuda_stream if self._kind == "cuda" else stream.sycl_queue), stream

    def _private(self, name: str) -> Any:
        return getattr(self._torch._C, f"_{self._kind}_{name}", None)


class Profiler:
    """torch.profiler, which calls the first of these names when it takes CUPTI, and the second when it stops."""

    prepare, disable = "_prepare_profiler", "_disable_profiler"

    @staticmethod
    def backend() -> ModuleType | None:
        return sys.modules.get("torch.autograd.profiler") if imported_torch() else None

    @staticmethod
    def monitor() -> ModuleType | None:
        """From 2.13 on, another backend. It has CUPTI from its CuptiMonitor's start() to its stop()."""
        try:
            return importlib.import_module("torch.profiler._cupti_monitor")
        except MISSING:
            return None

    @staticmethod
    def is_running(backend: Any) -> bool:
        # One that has been prepared and not yet enabled leaves no sign of it but its own object.
        return backend._is_profiler_enabled or any(
            type(profile) is backend.profile and profile.entered and profile.kineto_results is None
            for profile in gc.get_referrers(backend.profile)
        )
