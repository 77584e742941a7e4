"""What a collector records of PyTorch in every step: its phases, its wait for input, and its peak on the GPU."""

import os
import threading
from typing import Any

import torch

from collector import clock, torch_private
from collector.formats.runlog.rows import PACKERS, Section
from collector.frameworks.host import Host, Step
from collector.frameworks.phases import PhaseTimer
from collector.frameworks.pytorch.hooks import FAILED, Event, hooks, phase_of
from collector.frameworks.pytorch.modules import Models
from collector.frameworks.pytorch.observations import Observations
from collector.trace.model import NO_STEP, Level, Phase

_SEARCHED_STEPS = 2
_MIN_STEP_FOR_TWO_READINGS_NS = 50_000_000

_pack_phase = PACKERS[Section.PHASES]


class TorchWatcher:
    def __init__(self, host: Host, model: object) -> None:
        self._host = host
        self._models = Models(model)
        self._observations = Observations(host, self._models, self.on_missing)
        self._timers: dict[Step, PhaseTimer] = {}
        self._waiting_since: dict[int, int] = {}  # For a DataLoader, by thread.
        self._evaluating: int | None = None  # The thread that has run a model since its last batch, outside steps.
        self._has_stepped = False  # Since a loader last started.
        self._steps_to_search = _SEARCHED_STEPS
        self._has_seen_work = self._knows_rank = False
        self._cuda_memory: torch_private.CudaMemory | None = None
        self._highest: dict[int, int] = {}  # By device: PyTorch's own peak when we last read it.
        try:
            self._cuda_memory = torch_private.CudaMemory()
        except torch_private.MISSING as error:
            if torch.version.cuda:
                self.on_missing("reading its memory on the GPU", error)
        hooks.add(self)
        hooks.follow_imports()
        for module, _ in self._models.alive():
            hooks.watch(module)
        self._find_rank()

    @property
    def can_name_ops(self) -> bool:
        return (self._has_seen_work or torch.cuda.is_initialized()) and self._observations.is_possible

    def close(self, *, may_wait: bool) -> None:
        hooks.remove(self)
        self._observations.abandon()

    # Steps

    def begin_step(self, step: Step) -> None:
        self._timers[step] = timer = PhaseTimer()
        self._evaluating, self._has_stepped = None, True
        hooks.follow_imports()
        if step.level is Level.OPS:
            self._steps_to_search = max(self._steps_to_search, 1)
        if self._steps_to_search > 0:
            hooks.search()
        if not self._knows_rank:
            self._find_rank()
        if step.level is Level.OPS:
            self._observations.begin_step(step, timer)

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None:
        if (timer := self._timers.pop(step, None)) is None:
            return
        timer.finish(end)
        for start, stop, own_ns, phase in timer.rows:
            self._host.journal.add(Section.PHASES, _pack_phase(start, stop, own_ns, step.number, phase))
        if step.level is Level.OPS:
            self._observations.end_step(step)
        if self._steps_to_search > 0:
            self._steps_to_search -= 1
            if not self._steps_to_search:
                hooks.stop_searching()
        elif timer.has_run_backward and all(row[3] != Phase.FORWARD for row in timer.rows):
            self._steps_to_search = 1  # The program has moved on to another model.
        is_short = timer.rows and end - timer.rows[0][0] < _MIN_STEP_FOR_TWO_READINGS_NS
        if step.level or has_failed or not (is_short and timer.has_run_backward):
            self._read_memory(step)

    # Events

    def enter(self, event: Event, subject: Any) -> None:
        step = self._host.open_step()
        timer = self._timers.get(step) if step else None
        phase = phase_of(event, subject, timer)
        if phase is Phase.INPUT:
            self._waiting_since.setdefault(ident := threading.get_ident(), clock.now())
            if step is None and self._evaluating == ident:
                self._host.forget_input_wait()  # The last batch was for evaluation.
                self._evaluating = None
        elif phase is Phase.FORWARD and step is None and not torch.is_grad_enabled():
            if threading.get_ident() not in self._waiting_since:
                self._evaluating = threading.get_ident()
        elif step and timer and phase:
            self._has_seen_work = True
            if event is Event.FORWARD and self._steps_to_search and timer.current in (Phase.OTHER, Phase.OPTIMIZER):
                hooks.watch(subject)
                self._models.add(subject)
            elif event is Event.BACKWARD and not timer.has_run_backward:
                self._read_memory(step)  # Activations are at their highest.
        self._observations.enter(event, subject, phase, timer)
        if timer:
            timer.enter(phase, clock.now(), is_waiting=event is Event.OPTIMIZER and subject[1])

    def leave(self, event: Event, subject: Any, result: Any) -> None:
        now, step = clock.now(), self._host.open_step()
        timer = self._timers.get(step) if step else None
        if timer:
            timer.leave(now)
        if event in (Event.BATCH, Event.LOADER) and (since := self._waiting_since.pop(threading.get_ident(), 0)):
            if event is Event.LOADER:
                self._has_stepped = False
            if result is FAILED and step is None and not self._has_stepped:
                self._host.forget_input_wait()  # The loader has run out, and no step used its batches.
            else:
                self._host.loader_waited(now - since)
        self._observations.leave(event, subject, result, step, timer)

    def on_error(self, error: Exception) -> None:
        self._host.report_failure(error)

    def on_missing(self, feature: str, error: Exception) -> None:
        self._host.journal.report(feature, f"{feature} is off with PyTorch {torch.__version__}: {error}")

    def _read_memory(self, step: Step) -> None:
        """Resetting PyTorch's peak would change what the program reads, so that counts only when it has moved."""
        if self._cuda_memory and torch.cuda.is_initialized():
            device = torch.cuda.current_device()
            in_use, highest = self._cuda_memory.read(device)
            has_moved = self._highest.get(device, highest if step.number else 0) != highest
            self._highest[device] = highest
            if peak := highest if has_moved else in_use:
                step.device_peak_bytes = max(step.device_peak_bytes, peak)

    def _find_rank(self) -> None:
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            self._knows_rank = True
            self._host.set_rank(distributed.get_rank())
            self._host.journal.note("world_size", NO_STEP, distributed.get_world_size())


os.register_at_fork(after_in_child=hooks.after_fork)
