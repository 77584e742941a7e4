"""Observes the ops of `ops` steps and of CUDA graph captures, and records what they teach."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from stepstats import clock, torch_private
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.phases import PhaseTimer
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.compiled import CompiledNames, CompiledRun, ForwardLabels
from stepstats.frameworks.pytorch.events import FAILED, Event
from stepstats.frameworks.pytorch.hooks import hooks
from stepstats.frameworks.pytorch.modules import Models, ModuleIndex, unwrapped
from stepstats.frameworks.pytorch.op_names import OpNamer
from stepstats.frameworks.pytorch.op_rows import op_table, with_doubts, write_ops
from stepstats.frameworks.pytorch.ops import OpObserver, Origins
from stepstats.frameworks.stacks import Stacks
from stepstats.patching import CallObserver
from stepstats.trace.intervals import innermost
from stepstats.trace.lessons import Teaching
from stepstats.trace.model import NO_NODE, NO_STEP, Capture, Phase
from stepstats.trace.table import Table, lookup

_MAX_CAPTURES = 1024

_Replay = tuple[int, int, int, int]  # Start, end, step and thread.
_pack_replay = PACKERS[Section.REPLAYS]


class Observations:
    """One at a time. An `ops` step that overlaps another has only the program's own nodes."""

    def __init__(self, host: Host, models: Models, on_missing: Callable[[str, Exception], None]) -> None:
        self.is_possible = True
        self._host, self._models, self._on_missing = host, models, on_missing
        self._stacks, self._origins, self._compiled = Stacks(host.journal), Origins(), CompiledNames()
        self._can_name_compiled = True
        self.observer: OpObserver | None = None
        self._compile_watch: CallObserver | None = None
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._parameters: dict[str, int] = {}
        self._runs: dict[int, CompiledRun] = {}  # The compiled graph that is running, by thread.

        self._capture_began: int | None = None
        self._captured: list[tuple[Any, Table]] = []  # Graphs and their launches, until their ops are named.
        self._capture_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._captured_forwards: weakref.WeakKeyDictionary[Any, ForwardLabels] = weakref.WeakKeyDictionary()
        self._replay_began: dict[int, int] = {}
        self._early_replays: list[tuple[Any, _Replay]] = []  # Of graphs whose ops are not yet named.

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer is not None:
            self._optimizers[id(optimizer)] = optimizer

    def begin_step(self, step: Step, timer: PhaseTimer) -> None:
        if self.observer is None:
            self._origins = Origins()
            if observer := self._start(timer):
                observer.step = step
                self._mark_kinds(observer)
                observer.start()

    def end_step(self, step: Step) -> None:
        if (observer := self.observer) is None or observer.step is not step:
            return
        try:
            observer.stop()
            observer.storages.note_frees(clock.now())
            index = self._name(observer)
            self._mark_kinds(observer)
            journal = self._host.journal
            if observer.ops:
                write_ops(observer, step, index, journal)
            if (parameters := index.trainable_parameters()) != self._parameters:
                self._parameters = parameters
                journal.note("parameters", step.number, parameters)
            if self._host.is_tracing() and not observer.was_cut_short:
                ops = with_doubts(op_table(observer), observer, index, journal)
                self._host.teach(step.number, Teaching(ops, observer.timer.table(step.number)))
        finally:
            self._origins = Origins()
            self.abandon()

    def abandon(self) -> None:
        observer, self.observer = self.observer, None
        self._captured.clear()
        self._early_replays.clear()
        if self._compile_watch:
            self._compile_watch.remove()
            self._compile_watch = None
        if observer:
            observer.stop()
            for run in observer.runs:
                self._compiled.end(run, None)
            observer.release()

    # Events

    def enter(self, event: Event, subject: Any, phase: Phase | None, step_timer: PhaseTimer | None) -> None:
        observer = self.observer
        if observer and not observer.is_here():
            observer = None
        if observer and observer.timer is not step_timer and threading.get_ident() == observer.ident:
            observer.timer.enter(phase, 0)

        if event is events.BACKWARD:
            if observer:
                observer.enter_backward()
        elif event is events.OPTIMIZER:
            if observer and subject[0] is not None:
                self.add_optimizer(subject[0])
                observer.storages.mark_optimizer(subject[0], clock.now())
        elif event is events.COMPILED:
            self._enter_compiled(subject[0], subject[1], observer)
        elif event is events.REPLAY:
            self._replay_began[threading.get_ident()] = clock.now()
        elif event is events.CAPTURE_BEGIN:
            self._host.saw_graph()
            self._capture_ids.pop(subject, None)
            is_wanted = self.is_possible and len(self._host.journal.names.captures) < _MAX_CAPTURES
            if is_wanted and self._capture_began is None and self._host.begin_capture():
                self._capture_began = clock.now()

    def leave(self, event: Event, subject: Any, result: Any, step: Step | None, step_timer: PhaseTimer | None) -> None:
        observer = self.observer
        if observer and not observer.is_here():
            observer = None
        if observer and observer.timer is not step_timer and threading.get_ident() == observer.ident:
            observer.timer.leave(0)

        if event is events.BACKWARD:
            if observer:
                observer.leave_backward()
                self._mark_kinds(observer)
        elif event is events.COMPILED:
            self._leave_compiled(result)
            if observer:
                observer.thread().run = None
        elif event is events.REPLAY:
            self._leave_replay(subject, step, observer)
        elif self._capture_began is not None:
            if event is events.CAPTURE_END or (event is events.CAPTURE_BEGIN and result is FAILED):
                self._end_capture(subject if result is not FAILED else None, self._capture_began)
            elif event is events.CAPTURE_BEGIN:
                self._begin_capture()

    # Observing

    def _start(self, timer: PhaseTimer) -> OpObserver | None:
        if not self.is_possible:
            return None
        try:
            dispatch = torch_private.Dispatch()
            if not dispatch.suits_compiled_code:
                if torch_private.Dynamo.is_in_use():
                    raise AttributeError("its dispatch modes would change compiled code")
                self._compile_watch = CallObserver(*dispatch.compile_switch(), before=self._on_compile_switch)
            self.observer = OpObserver(self._host, dispatch, self._stacks, timer, self._origins)
        except torch_private.MISSING as error:
            self.is_possible = False
            self._on_missing("naming ops", error)
        return self.observer

    def _on_compile_switch(self, compiler: object) -> None:
        if compiler is not None and self.observer:
            self.observer.stop()
            self.observer.was_cut_short = True

    def _mark_kinds(self, observer: OpObserver) -> None:
        now = clock.now()
        called = observer.places.modules.alive(op.place.chain[0] for op in observer.ops if op.place.chain)
        for model in {id(each): each for each in (*called, *(module for module, _ in self._models.alive()))}.values():
            observer.storages.mark_model((*model.parameters(), *model.buffers()), now)
        for optimizer in list(self._optimizers.values()):
            observer.storages.mark_optimizer(optimizer, now)

    def _name(self, observer: OpObserver) -> ModuleIndex:
        modules = observer.places.modules
        outermost = modules.alive(
            op.place.chain[0] for op in observer.ops if op.place.chain and op.phase is Phase.FORWARD
        )
        index = self._models.index((*outermost, *self._compiled.find_models(observer.runs)))
        for module in outermost:
            hooks.watch(module)
        if index.paths and not self._parameters and "" in index.modules:
            self._host.journal.note("model", NO_STEP, type(unwrapped(index.modules[""])).__name__)

        for run in observer.runs:
            self._compiled.label(run, index, modules)
        namer = OpNamer(index, modules, self._host.journal, self._stacks)
        for op in observer.ops:
            namer.name(op)
        for graph, launches in self._captured:
            ops = op_table(observer)
            found = innermost(ops["ident"], ops["start"], ops["end"], launches["thread"], launches["time"])
            nodes = lookup(ops["node"], found, NO_NODE)
            if np.any(nodes):
                capture = Capture(tuple(launches["kind"].tolist()), tuple(nodes.tolist()))
                self._capture_ids[graph] = self._host.journal.add_sequence(capture)
        for graph, replay in self._early_replays:
            self._write_replay(graph, replay)
        return index

    def _enter_compiled(self, graph: Any, inputs: list[Any], observer: OpObserver | None) -> None:
        if not self._can_name_compiled:
            return
        try:
            # Inductor may capture a CUDA graph inside this call, by when it has emptied the list.
            if observer or torch_private.Inductor.may_capture(graph):
                run = CompiledRun(graph, torch_private.Inductor.is_backward(graph), list(map(id, inputs)))
                self._runs[threading.get_ident()] = run
                if run.is_backward:
                    self._compiled.link_to_forward(run, inputs)
                if observer:
                    self._compiled.begin(run, inputs, observer)
        except (*torch_private.MISSING, OSError) as error:
            self._can_name_compiled = False
            self._on_missing("naming compiled kernels", error)

    def _leave_compiled(self, outputs: Any) -> None:
        if run := self._runs.pop(threading.get_ident(), None):
            self._compiled.end(run, outputs)
            if not run.is_backward and torch_private.Inductor.may_capture(run.graph):
                self._compiled.await_backward(run)

    # CUDA graphs

    def _begin_capture(self) -> None:
        self._capture_began = clock.now()  # What capture_begin() launched itself is not in the graph.
        if self.observer is None and (observer := self._start(PhaseTimer())):
            observer.start()
            if run := self._runs.get(threading.get_ident()):
                self._compiled.begin(run, [], observer)

    def _end_capture(self, graph: Any, since: int) -> None:
        self._capture_began = None
        launches, observer = self._host.end_capture(since), self.observer
        if observer and graph is not None and launches is not None and not observer.was_cut_short:
            # Other threads go on with their own work meanwhile, which does not go into the graph.
            is_own = np.isin(launches["thread"], [ident & 0xFFFFFFFF for ident in observer.threads])
            self._captured.append((graph, launches.take(is_own)))
            if (run := self._runs.get(threading.get_ident())) and run.forward and not run.is_backward:
                self._captured_forwards[graph] = run.forward
        if observer and observer.step is None:
            try:
                observer.stop()
                self._name(observer)
            finally:
                self.abandon()

    def _leave_replay(self, graph: Any, step: Step | None, observer: OpObserver | None) -> None:
        self._host.saw_graph()
        ident = threading.get_ident()
        began = self._replay_began.pop(ident, 0)
        if observer:
            observer.skip_launches()
        if (run := self._runs.get(ident)) and not run.is_backward and run.forward is None:
            run.forward = self._captured_forwards.get(graph)
        if began and self._host.is_tracing():
            replay = began, clock.now(), step.number if step else NO_STEP, ident & 0xFFFFFFFF
            if any(graph is captured for captured, _ in self._captured):
                self._early_replays.append((graph, replay))
            else:
                self._write_replay(graph, replay)

    def _write_replay(self, graph: Any, replay: _Replay) -> None:
        if capture := self._capture_ids.get(graph):
            self._host.journal.add(Section.REPLAYS, _pack_replay(*replay, capture))
