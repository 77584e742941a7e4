"""What a collector records of PyTorch in every step: its phases, its wait for input, and its peak on the GPU."""

import os
import threading
from time import monotonic_ns
from typing import Any

import torch

from stepstats import clock, torch_private
from stepstats.clock import EPOCH_OFFSET_NS
from stepstats.cuda.torch_gpu import Peaks
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.phases import PhaseTimer
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.events import FAILED, Event
from stepstats.frameworks.pytorch.hooks import hooks
from stepstats.frameworks.pytorch.modules import Models
from stepstats.frameworks.pytorch.observations import Observations
from stepstats.trace.model import NO_STEP, Level, Phase

_OPS = Level.OPS
_SEARCHED_STEPS = 2
_MIN_STEP_FOR_TWO_READINGS_NS = 50_000_000

_pack_phase = PACKERS[Section.PHASES]


class TorchWatcher:
    def __init__(self, host: Host, model: object) -> None:
        self._host = host
        self._models = Models(model)
        self._observations = Observations(host, self._models, self.on_missing)
        self._timers: dict[Step | None, PhaseTimer] = {}
        self._waiting_since: dict[int, int] = {}  # For a DataLoader, by thread.
        self._worker_counts: set[int | None] = {None}  # Of those that have been noted.
        self._evaluating: int | None = None  # The thread that has run a model since its last batch, outside steps.
        self._has_stepped = False  # Since a loader last started.
        self._latest_optimizer = self._next_scan = 0
        self._phase_rows = host.journal.pending[Section.PHASES]
        self._steps_to_search = _SEARCHED_STEPS
        self._compile_ns = torch_private.compile_ns()
        self._has_seen_model = self._knows_rank = False
        self._peaks: Peaks | None = None  # Until the program has initialised a GPU.
        self._can_read_memory = True
        hooks.add(self)
        hooks.follow_imports()
        for module, _ in self._models.alive():
            hooks.watch(module)
        self._find_rank()

    @property
    def can_name_ops(self) -> bool:
        return (self._has_seen_model or torch.cuda.is_initialized()) and self._observations.is_possible

    def close(self, *, may_wait: bool) -> None:
        hooks.remove(self)
        self._observations.abandon()

    # Steps

    def begin_step(self, step: Step) -> None:
        self._timers[step] = timer = PhaseTimer()
        self._evaluating, self._has_stepped = None, True
        hooks.follow_imports()
        is_observed = step.level is _OPS
        if self._steps_to_search or is_observed:
            self._steps_to_search = max(self._steps_to_search, 1)
            hooks.search()
            self._find_rank()
        if is_observed:
            self._observations.begin_step(step, timer)

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None:
        try:
            if (timer := self._timers.pop(step, None)) is None:
                return
            timer.finish(end)
            for start, stop, own_ns, phase in timer.rows:
                self._phase_rows.append(_pack_phase(start, stop, own_ns, step.number, phase))
        finally:  # No interrupt may leave the dispatch mode on.
            if step.level is _OPS:
                self._observations.end_step(step)
        if timer.has_run_backward and not timer.has_run_forward:  # The model is not one that we are watching.
            self._steps_to_search = 1
            hooks.search()
            if step.number >= self._next_scan:
                self._next_scan = 2 * step.number + 4
                hooks.watch_all()
        elif self._steps_to_search:
            self._steps_to_search -= 1
            if not self._steps_to_search:
                hooks.stop_searching()
        if (compile_ns := torch_private.compile_ns()) != self._compile_ns:
            self._host.journal.note("compiling", step.number, max(compile_ns - self._compile_ns, 0))
            self._compile_ns = compile_ns
        if self._can_read_memory:
            is_read = timer.has_run_backward and end - timer.rows[0][0] < _MIN_STEP_FOR_TWO_READINGS_NS
            if step.level or has_failed or not is_read:
                self._read_memory(step, has_failed=has_failed)

    # Events

    def enter(self, event: Event, subject: Any) -> None:
        """This runs a few times a step on cold caches, so the common case touches little."""
        step = self._host.open_step()
        timer, phase, is_waiting = self._timers.get(step), event.phase, False
        if event is events.FORWARD:
            if self._steps_to_search or timer is None:
                self._note_model(subject, timer)
        elif event is events.BACKWARD:
            if self._can_read_memory and step and timer and not timer.has_run_backward:
                self._read_memory(step)  # Activations are at their highest.
        elif event is events.OPTIMIZER:
            is_waiting = subject[1]
            if self._latest_optimizer != id(subject[0]):
                self._latest_optimizer = id(subject[0])
                self._observations.add_optimizer(subject[0])
        elif phase is not None:
            self._begin_waiting(step)
            if event is events.BATCH and (workers := torch_private.workers_of(subject)) not in self._worker_counts:
                self._worker_counts.add(workers)
                self._host.journal.note("loader_workers", NO_STEP, workers)
        elif event is events.COMPILED and timer:
            phase = _phase_of_compiled(subject[0], timer)

        if self._observations.observer or event.phase is None:
            self._observations.enter(event, subject, phase, timer)
        if timer:
            timer.enter(phase, monotonic_ns() + EPOCH_OFFSET_NS, is_waiting)

    def leave(self, event: Event, subject: Any, result: Any) -> None:
        now, step = monotonic_ns() + EPOCH_OFFSET_NS, self._host.open_step()
        if timer := self._timers.get(step):
            timer.leave(now)
        if self._waiting_since and event.phase is Phase.INPUT:
            self._end_waiting(event, now, has_run_out=result is FAILED and step is None)
        if self._observations.observer or event.phase is None:
            self._observations.leave(event, subject, result, step, timer)

    def on_error(self, error: Exception) -> None:
        self._host.report_failure(error)

    def on_missing(self, feature: str, error: Exception) -> None:
        self._host.journal.report(feature, f"{feature} is off with PyTorch {torch.__version__}: {error}")

    def _note_model(self, module: Any, timer: PhaseTimer | None) -> None:
        if timer is None:
            self._host.show_progress()
            if not torch.is_grad_enabled() and threading.get_ident() not in self._waiting_since:
                self._evaluating = threading.get_ident()
        elif timer.current in (Phase.OTHER, Phase.OPTIMIZER):
            self._has_seen_model = True
            hooks.watch(module)
            self._models.add(module)

    def _begin_waiting(self, step: Step | None) -> None:
        self._waiting_since.setdefault(ident := threading.get_ident(), clock.now())
        if step is None and self._evaluating == ident:
            self._host.forget_input_wait()  # The last batch was for evaluation.
            self._evaluating = None

    def _end_waiting(self, event: Event, now: int, *, has_run_out: bool) -> None:
        since = self._waiting_since.pop(threading.get_ident(), None)
        self._has_stepped &= event is not events.LOADER
        if has_run_out and not self._has_stepped:
            self._host.forget_input_wait()  # No step used its batches.
        elif since is not None:
            self._host.loader_waited(now - since)

    def _read_memory(self, step: Step, *, has_failed: bool = False) -> None:
        if self._peaks is None:
            if (accelerator := torch_private.Accelerator.find()) is None:
                return
            self._peaks = Peaks(accelerator)
        try:
            peak = self._peaks.read(is_first_step=step.number == 0, has_failed=has_failed)
        except RuntimeError as error:  # A pluggable allocator, such as RMM's, keeps no figures.
            self._can_read_memory = False
            return self.on_missing("reading its memory on the GPU", error)
        if peak:
            step.device_peak_bytes = max(step.device_peak_bytes, peak)

    def _find_rank(self) -> None:
        distributed = torch.distributed
        if not self._knows_rank and distributed.is_available() and distributed.is_initialized():
            self._knows_rank = True
            self._host.set_rank(distributed.get_rank())
            self._host.journal.note("world_size", NO_STEP, distributed.get_world_size())


def _phase_of_compiled(graph: Any, timer: PhaseTimer) -> Phase | None:
    """A compiled function calls no module and no optimizer that we can see."""
    inductor = torch_private.Inductor
    if timer.current is not Phase.OTHER or inductor.is_backward(graph):
        return None
    if not (timer.has_run_backward and inductor.is_inference(graph)):
        return Phase.FORWARD
    return Phase.OPTIMIZER if inductor.is_update(graph) else None


os.register_at_fork(after_in_child=hooks.after_fork)
