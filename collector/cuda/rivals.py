"""Other clients of CUPTI. It serves one at a time, and gives its records to whoever asked last."""

import gc
import os
import sys
from collections.abc import Callable

from collector.patching import CallObserver

# Nsight Systems, Nsight Compute and compute-sanitizer enter a process through these.
_INJECTION_VARIABLES = ("CUDA_INJECTION64_PATH", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "NSYS_PROFILING_SESSION_ID")
_OTHER_PROFILERS = ("triton.profiler", "cupti", "jax", "tensorflow")
_TORCH_PROFILER = "torch.autograd.profiler"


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
        if not self._observers and _TORCH_PROFILER in sys.modules:
            self._install()
        return self._is_active

    def may_hold_slot_idly(self) -> bool:
        """torch.profiler keeps the subscriber slot after it stops. Any other holder is at work."""
        if any(variable in os.environ for variable in _INJECTION_VARIABLES):
            return False
        return self._has_run or (_TORCH_PROFILER in sys.modules and sys.modules.keys().isdisjoint(_OTHER_PROFILERS))

    def remove(self) -> None:
        while self._observers:
            self._observers.pop().remove()

    def _install(self) -> None:
        module = sys.modules[_TORCH_PROFILER]
        self._observers.append(CallObserver(module, "_prepare_profiler", before=self._on_prepare))
        self._observers.append(CallObserver(module, "_disable_profiler", after=self._on_disable))
        # One that was prepared before we came leaves no sign of it but its own object.
        self._is_active = module._is_profiler_enabled or any(
            type(profile) is module.profile and profile.entered and profile.kineto_results is None
            for profile in gc.get_referrers(module.profile)
        )

    def _on_prepare(self, *_: object) -> None:
        self._is_active = self._has_run = True
        self._before_start()

    def _on_disable(self, *_: object) -> None:
        self._is_active, self._has_run = False, True
        self._after_stop()
