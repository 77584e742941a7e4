"""Finds the GPU once the program has initialised CUDA, and keeps its failures away from the program."""

import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from stepstats import torch_private_gpu
from stepstats.cuda import detaching
from stepstats.cuda.driver import Driver, initialized_driver
from stepstats.cuda.options import Options
from stepstats.formats.runlog.journal import Journal, logger
from stepstats.record.device import DeviceMonitor
from stepstats.trace.model import NO_STEP

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_EAGER_PROBES = 16
_PROBE_PERIOD_NS = 1_000_000_000  # A failed probe searches the library path.
_NOT_NVIDIA = (
    "this GPU is not NVIDIA's, so there are no kernels, no GPU times of modules or ops, and no figures from NVML; "
    "PyTorch gives the GPU time of steps and of your own nodes, and peak memory"
)


class GpuConnection:
    """`monitor` is None until CUDA is up, and again after a failure. The caller holds `lock`."""

    def __init__(
        self, journal: Journal, lock: threading.RLock, options: Options, on_novel_step: Callable[[int], object]
    ) -> None:
        self.driver: Driver | None = None
        self.monitor: DeviceMonitor | None = None
        self.probe_at: float = 0  # When to call find() next.
        self._journal, self._lock = journal, lock
        self._options, self._on_novel_step = options, on_novel_step
        self._probes, self._device = 0, ("", "")

    def find(self, now: int) -> None:
        self._probes += 1
        if self._probes > _EAGER_PROBES:
            self.probe_at = now + (_PROBE_PERIOD_NS // 50 if self._options.always_trace else _PROBE_PERIOD_NS)
        self.guarded(self._connect)

    def guarded(
        self, function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            monitor, self.monitor, self.probe_at = self.monitor, None, float("inf")
            self._journal.report("gpu", f"GPU timing failed, and is off from here on: {type(error).__name__}: {error}")
            try:
                if monitor:
                    monitor.release()
            except Exception:
                logger.debug("could not release the GPU", exc_info=True)
            return None

    def note_device(self) -> None:
        """A program may choose its device after CUDA is up, so this is asked again now and then."""
        if self.driver and (device := self.driver.device()) and device != self._device:
            self._device = uuid, name = device
            self._journal.note("gpu", NO_STEP, uuid)
            self._journal.note("gpu_name", NO_STEP, name)

    def saw_graph(self) -> None:
        """Note that the program uses CUDA graphs. Kernel tracing must then stay loaded, even if it starts later."""
        detaching.saw_graph()

    def close(self) -> None:
        if self.monitor:
            self.guarded(self.monitor.close)
        self.monitor = None

    def _connect(self) -> None:
        driver = initialized_driver()
        accelerator = None if driver else torch_private_gpu.Accelerator.find()
        if driver or (accelerator and accelerator.has_events and not accelerator.is_nvidia):
            from stepstats.cuda.learning import Learner
            from stepstats.cuda.monitor import GpuMonitor

            self.driver, self.probe_at = driver, float("inf")
            learner = Learner(self._journal, self._on_novel_step)
            self.monitor = GpuMonitor(driver, self._journal, self._lock, self._options, learner)
            self.monitor.start()
            if driver is None:
                self._journal.report("not nvidia", _NOT_NVIDIA)
