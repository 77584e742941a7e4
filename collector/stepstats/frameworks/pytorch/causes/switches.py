"""Notes the debugging switches that stay on. It records only that a known switch is on, and no value."""

import functools
import operator
import os
import statistics
import sys
import tracemalloc
from collections import Counter, deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple

import torch

from stepstats import torch_private_state
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.own_lines import find_line
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.causes.probe import Probe
from stepstats.frameworks.pytorch.events import Event
from stepstats.patching import Patch
from stepstats.trace.cause_notes import Frames, SwitchNote
from stepstats.trace.model import Level

_LEAST_SIGHTINGS = 4
_TIMED_STEPS = 32
_ANOMALY = "anomaly_mode"


class _Switch(NamedTuple):
    is_on: Callable[[], object]
    words: set[str]  # The line that turns it on has one of these names or strings.


def _gpu_variable(name: str) -> _Switch:
    return _Switch(lambda: torch.cuda.is_initialized() and os.environ.get(name, "0") not in ("", "0"), {name})


def _checks_collectives() -> bool:
    distributed = torch.distributed
    is_in_use = distributed.is_available() and distributed.is_initialized()
    return bool(is_in_use and distributed.get_debug_level().name == "DETAIL")


def _has_monitor(tool: str) -> bool:
    """From Python 3.12 on, profilers and tracers may use sys.monitoring."""
    monitoring = getattr(sys, "monitoring", None)
    return monitoring is not None and monitoring.get_tool(getattr(monitoring, tool)) is not None


_SWITCHES = {
    _ANOMALY: _Switch(torch.is_anomaly_enabled, {"set_detect_anomaly", "detect_anomaly", "set_anomaly_enabled"}),
    "launch_blocking": _gpu_variable("CUDA_LAUNCH_BLOCKING"),
    "no_memory_caching": _gpu_variable("PYTORCH_NO_CUDA_MEMORY_CACHING"),
    "cuda_sanitizer": _gpu_variable("TORCH_CUDA_SANITIZER"),
    "distributed_debug": _Switch(_checks_collectives, {"TORCH_DISTRIBUTED_DEBUG", "set_debug_level"}),
    "torch_profiler": _Switch(torch_private_state.is_profiler_on, {"profile"}),
    "memory_history": _Switch(torch_private_state.is_memory_history_on, {"_record_memory_history"}),
    "tracemalloc": _Switch(tracemalloc.is_tracing, {"tracemalloc"}),
    "python_profiler": _Switch(
        lambda: (sys.getprofile() or _has_monitor("PROFILER_ID")) and not torch_private_state.is_profiler_on(),
        {"setprofile", "Profile", "cProfile"},
    ),
    "python_tracer": _Switch(lambda: sys.gettrace() or _has_monitor("COVERAGE_ID"), {"settrace", "Coverage"}),
}


class SwitchProbe(Probe):
    """A switch has been left on if it is on now, and was in at least half of the steps that we looked at."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._looks = 0
        self._sightings: Counter[str] = Counter()
        self._noted: set[str] = set()
        self._lines: dict[str, Frames] = {}
        self._was_anomalous_backward = False
        self._timer: _StackTimer | None = None
        self._anomaly_costs: deque[int] = deque(maxlen=_TIMED_STEPS)

    def begin_step(self, step: Step) -> None:
        if self._sightings[_ANOMALY] and not step.level and self._timer is None:
            self._timer = _StackTimer()

    def enter(self, event: Event, subject: Any, step: Step) -> None:
        if event is events.BACKWARD:  # A `with` block may turn it off again before the step ends.
            self._was_anomalous_backward = torch.is_anomaly_enabled()

    def end_step(self, step: Step, *, has_failed: bool) -> None:
        if self._timer and (cost := self._timer.total_ns()):
            self._anomaly_costs.append(cost)
        self.close()
        if step.level is Level.OPS:  # We use a profiler and tracemalloc ourselves then.
            return
        on = {name for name, switch in _SWITCHES.items() if switch.is_on()}
        if self._was_anomalous_backward:
            on.add(_ANOMALY)
        self._looks += 1
        self._sightings.update(on)
        left_on = {name for name in on if self._sightings[name] >= max(_LEAST_SIGHTINGS, self._looks / 2)}
        has_better_cost = _ANOMALY in left_on and self._sightings[_ANOMALY].bit_count() == 1
        if left_on != self._noted or has_better_cost:
            self._noted = left_on
            self._host.journal.note("switches", step.number, list(map(self._describe, sorted(left_on))))

    def close(self) -> None:
        if self._timer:
            self._timer.remove()
            self._timer = None

    def _describe(self, name: str) -> SwitchNote:
        if name not in self._lines:
            self._lines[name] = find_line(_SWITCHES[name].words, _calls_or_sets)
        costs = self._anomaly_costs if name == _ANOMALY else None
        return {"name": name, "cost_ns": round(statistics.fmean(costs)) if costs else None, "stack": self._lines[name]}


def _calls_or_sets(words: set[str]) -> bool:
    return any(word.startswith(("CALL", "STORE_SUBSCR")) for word in words)


class _StackTimer:
    """Times the stack traces that anomaly mode takes.

    It is made of built-in functions, because a Python function would appear in the traces that PyTorch prints.
    """

    def __init__(self) -> None:
        self._times: list[int] = []
        self._patch: Patch | None = None
        owner, name = torch_private_state.anomaly_stack_function()
        if original := getattr(owner, name, None):
            stamps = map(self._times.append, iter(monotonic_ns, None))
            calls = map(operator.itemgetter(1), zip(stamps, iter(original, None), stamps, strict=False))
            self._patch = Patch(owner, name, functools.partial(next, calls))

    def total_ns(self) -> int:
        return max(sum(map(operator.sub, self._times[1::2], self._times[::2])), 0)

    def remove(self) -> None:
        if self._patch:
            self._patch.remove()
