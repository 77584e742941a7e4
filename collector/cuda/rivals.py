"""Other clients of CUPTI. It serves one at a time, and gives its records to whoever asked last."""

import os
import sys
from collections.abc import Callable

from collector.patching import CallObserver
from collector.torch_private import Profiler

# Nsight Systems, Nsight Compute and compute-sanitizer enter a process through these.
_INJECTION_VARIABLES = ("CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID")
_OTHER_PROFILERS = ("triton.profiler", "cupti", "jax", "tensorflow")


def other_client() -> str | None:
    """One that may be in this process, apart from torch.profiler."""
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
        self._is_active = False
        self._has_run = False

    def is_active(self) -> bool:
        if not self._observers and (backend := Profiler.backend()):
            self._install(backend)
        return self._is_active

    def may_hold_slot_idly(self) -> bool:
        """torch.profiler keeps the subscriber slot after it stops. Any other holder is at work."""
        if any(variable in os.environ for variable in _INJECTION_VARIABLES):
            return False
        return self._has_run or (Profiler.backend() is not None and other_client() is None)

    def remove(self) -> None:
        while self._observers:
            self._observers.pop().remove()

    def _install(self, backend: object) -> None:
        self._observers.append(CallObserver(backend, Profiler.prepare, before=self._on_prepare))
        self._observers.append(CallObserver(backend, Profiler.disable, after=self._on_disable))
        self._is_active = Profiler.is_running(backend)

    def _on_prepare(self, *_: object) -> None:
        self._is_active = self._has_run = True
        self._before_start()

    def _on_disable(self, *_: object) -> None:
        # With this set, a thread of its own unloads CUPTI at some later moment, and the names in our records with it.
        self._is_active, self._has_run = os.environ.get("TEARDOWN_CUPTI") == "1", True
        self._after_stop()
