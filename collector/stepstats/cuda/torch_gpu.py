"""PyTorch's events and memory figures, on CUDA, ROCm and XPU alike. Importing this does not import PyTorch."""

import threading
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from stepstats import torch_private_gpu
from stepstats.cuda.timers import Stream
from stepstats.patching import Patch

_SCAN_PERIOD_NS = 1_000_000_000
_EAGER_SCANS = 8  # A program often moves its model in its first steps.
# This is a share of the memory in use. A stray scalar on GPU 0 does not make a job use two GPUs.
_MAIN_DEVICE_SHARE = 0.99


class DevicesInUse:
    """The devices on which PyTorch holds memory. The current device need not be among them."""

    def __init__(self, accelerator: torch_private_gpu.Accelerator) -> None:
        self._accelerator = accelerator
        self._scans = self._scan_at = 0
        self.all: list[int] = []
        self.main: int | None = None  # The one that has nearly all of it.

    def refresh(self, *, at_once: bool = False) -> None:
        """Reading every device is slow, so this does it only now and then."""
        now = monotonic_ns()
        if now < self._scan_at and not at_once:
            return
        self._scans += 1
        if self._scans >= _EAGER_SCANS:
            self._scan_at = now + _SCAN_PERIOD_NS
        figures = {device: self._accelerator.memory(device) for device in self._accelerator.devices}
        self.all = [device for device, (_, highest) in figures.items() if highest]
        # A step that frees all it made leaves only its peak to go by.
        sizes = {device: in_use for device, (in_use, _) in figures.items() if in_use}
        sizes = sizes or {device: figures[device][1] for device in self.all}
        least = sum(sizes.values()) * _MAIN_DEVICE_SHARE
        self.main = next((device for device, size in sizes.items() if size >= least), None)


class Peaks:
    """Resetting PyTorch's peak would change what the program reads, so that peak counts only when it has moved."""

    def __init__(self, accelerator: torch_private_gpu.Accelerator) -> None:
        self._accelerator, self._devices = accelerator, DevicesInUse(accelerator)
        self._highest: dict[int, int] = {}  # PyTorch's own peak on each device, when we last read it.
        self._has_read = False

    def read(self, *, is_first_step: bool, has_failed: bool) -> int:
        """The most that the fullest device is known to have held since the last reading."""
        self._devices.refresh(at_once=has_failed)
        peak = 0
        for device in self._devices.all:
            in_use, highest = self._accelerator.memory(device)
            has_moved = self._highest.get(device, 0 if is_first_step or self._has_read else highest) != highest
            self._highest[device] = highest
            peak = max(peak, highest if has_moved else in_use)
        self._has_read = True
        return peak


class TorchTimer:
    def __init__(self, accelerator: torch_private_gpu.Accelerator) -> None:
        self._accelerator, self._module = accelerator, accelerator.module
        self._devices = DevicesInUse(accelerator)
        self._device: int | None = None
        self._stream = Stream(-1, 0, None)  # The latest, since making PyTorch's object for one is slow.
        # PyTorch's ids of the streams that each thread switched to.
        self._switches: dict[int, set[tuple[int, int, int]]] = {}
        self._streams: dict[tuple[int, int, int], Stream] = {}
        self._patch: Patch | None = None

    def find_device(self) -> bool:
        """Returns whether PyTorch is using a GPU."""
        try:
            self._devices.refresh(at_once=True)
        except RuntimeError:  # A pluggable allocator keeps no figures.
            self._device = self._module.current_device()
        else:
            self._device = self._devices.main
        is_in_use = self._device is not None or bool(self._devices.all)
        if is_in_use and self._patch is None:
            self._patch = self._accelerator.observe_stream_switches(self._switches)
        return is_in_use

    def is_capturing(self) -> bool:
        try:
            return self._accelerator.is_capturing()
        except RuntimeError:  # The default stream, while another library captures a blocking one.
            return True

    def current_stream(self) -> Stream | None:
        if (device := self._device) is None or self.is_capturing():
            return None
        stream, handle = self._stream, self._accelerator.stream_handle(device)
        if handle != stream.handle or device != stream.device:
            stream = self._stream = Stream(device, handle, self._module.current_stream(device))
        return stream

    def take_side_streams(self) -> Sequence[Stream]:
        if not self._switches:
            return ()
        switches = self._switches.get(threading.get_ident(), ())
        self._switches.clear()
        for ids in switches:
            if ids not in self._streams:
                self._streams[ids] = Stream(ids[1], *self._accelerator.stream_with_ids(*ids))
        return [self._streams[ids] for ids in switches]

    def new_event(self) -> Any:
        # We avoid torch.Event, because recording one switches back to the current device in a way that creates a
        # context there.
        return self._module.Event(enable_timing=True)

    def is_done(self, event: Any) -> bool:
        return bool(event.query())

    def elapsed_ns(self, first: Any, last: Any) -> int:
        return round(float(first.elapsed_time(last)) * 1e6)

    def close(self) -> None:
        if self._patch:
            self._patch.remove()
            self._patch = None
