"""Other clients of CUPTI. It serves one at a time, and gives its records to whoever asked last."""

import os
import sys
from collections.abc import Callable

from stepstats.patching import CallObserver
from stepstats.torch_private_gpu import Profiler

# Nsight Systems, Nsight Compute and compute-sanitizer enter a process through these.
_INJECTION_VARIABLES = ("CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID")
_OTHER_PROFILERS = ("triton.profiler", "cupti", "jax", "tensorflow")
_KINETO = "kineto"


def other_client() -> str | None:
    """Return the name of another client of CUPTI that may be in this process, apart from torch.profiler."""
    if any(variable in os.environ for variable in _INJECTION_VARIABLES):
        return "an NVIDIA tool"
    return next((name for name in _OTHER_PROFILERS if name in sys.modules), None)


class TorchProfilerWatch:
    """torch.profiler takes CUPTI's buffers without a word, even for CPU activity only.

    It does so when it prepares, whole steps before it says that it is enabled, so we watch that call.
    """

    def __init__(self, before_start: Callable[[], None], after_stop: Callable[[], None]) -> None:
        self._before_start, self._after_stop = before_start, after_stop
        self._observers: list[CallObserver] = []
        self._holders: set[str] = set()  # Either of its two backends can hold CUPTI.
        self._has_run = False

    def is_active(self) -> bool:
        if not self._observers and (backend := Profiler.backend()):
            self._install(backend)
        return bool(self._holders)

    def may_hold_slot_idly(self) -> bool:
        """torch.profiler keeps the subscriber slot after it stops. Any other holder is at work."""
        if any(variable in os.environ for variable in _INJECTION_VARIABLES):
            return False
        return self._has_run or (Profiler.backend() is not None and other_client() is None)

    def remove(self) -> None:
        while self._observers:
            self._observers.pop().remove()

    def _install(self, backend: object) -> None:
        self._watch(_KINETO, backend, Profiler.prepare, Profiler.disable, Profiler.is_running(backend))
        if monitor := Profiler.monitor():  # It starts before Kineto, and stops after it.
            self._watch("monitor", monitor.CuptiMonitor, "start", "stop", monitor.get_monitor() is not None)

    def _watch(self, holder: str, owner: object, start: str, stop: str, is_running: bool) -> None:
        def before_start(*_: object) -> None:
            self._holders.add(holder)
            self._has_run = True
            self._before_start()

        def after_stop(*_: object) -> None:
            self._has_run = True
            # With this set, a thread of Kineto's unloads CUPTI at some later moment, and our records' names with it.
            if holder != _KINETO or os.environ.get("TEARDOWN_CUPTI") != "1":
                self._holders.discard(holder)
            self._after_stop()

        self._observers.append(CallObserver(owner, start, before=before_start))
        self._observers.append(CallObserver(owner, stop, after=after_stop))
        if is_running:
            self._holders.add(holder)
