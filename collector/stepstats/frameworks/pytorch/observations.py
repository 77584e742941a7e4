"""Begins and ends the observation of traced steps and of CUDA graph captures, and yields to the program's profiler."""

import threading
import weakref
from collections.abc import Callable
from time import thread_time_ns
from typing import Any

import numpy as np

from stepstats import clock, torch_private, torch_private_marks
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.compiled import CompiledRun, ForwardLabels
from stepstats.frameworks.pytorch.events import FAILED, Event
from stepstats.frameworks.pytorch.modules import Models
from stepstats.frameworks.pytorch.observation import Observation, Tools, without_collections
from stepstats.frameworks.pytorch.observer import give_memory_back
from stepstats.frameworks.pytorch.op_rows import op_table
from stepstats.frameworks.pytorch.op_session import OpSession
from stepstats.patching import CallObserver
from stepstats.trace.intervals import innermost
from stepstats.trace.marks import marks_at
from stepstats.trace.model import NO_NODE, NO_STEP, Capture, Level, Phase
from stepstats.trace.module_kernel_maps import other_kernels
from stepstats.trace.table import Table, lookup

_MAX_CAPTURES = 1024

_Replay = tuple[int, int, int, int]  # Start, end, step and thread.
_pack_replay = PACKERS[Section.REPLAYS]


def _cpu_ns() -> int:
    """This thread's CPU time, less the time of compiling, during which the observer pauses."""
    return thread_time_ns() - torch_private.compile_ns()


class Observations:
    """One at a time. A traced step that overlaps another has only the program's own nodes."""

    def __init__(self, host: Host, models: Models, on_missing: Callable[[str, Exception], None]) -> None:
        self.wants_events = False  # Besides those of compiled graphs, captures and replays.
        self._host, self._on_missing = host, on_missing
        self._current: Observation | None = None
        self._cpu_at = (NO_STEP, 0), 0  # The latest step and its thread, and that thread's CPU time at its start.
        self._can_name_compiled = True
        self._runs: dict[int, CompiledRun] = {}  # The compiled graph that is running, by thread.

        self._capture_began: int | None = None
        self._capture_session: OpSession | None = None  # If the observer was started only for it.
        self._captured: list[tuple[Any, Table, OpSession]] = []  # Graphs and their launches, until their ops are named.
        self._capture_ids: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._captured_forwards: weakref.WeakKeyDictionary[Any, ForwardLabels] = weakref.WeakKeyDictionary()
        self._replay_began: dict[int, int] = {}
        self._early_replays: list[tuple[Any, _Replay]] = []  # Of graphs whose ops are not yet named.

        self._tools: Tools | None = None
        self._profiler_watches: list[CallObserver] = []
        try:
            self._has_been_profiled = torch_private_marks.is_profiling()
            self._tools = Tools(host, models, on_missing)
            entries = torch_private_marks.profiler_entries()
            self._profiler_watches = [CallObserver(*entry, before=self._yield_to_profiler) for entry in entries]
        except torch_private.MISSING as error:
            self._tools = None
            on_missing("naming modules and ops", error)

    @property
    def can_mark(self) -> bool:
        return self._tools is not None

    @property
    def can_observe_ops(self) -> bool:
        return self._tools is not None and self._tools.observer is not None

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer is not None and self._tools:
            self._tools.optimizers[id(optimizer)] = optimizer

    def begin_step(self, step: Step) -> None:
        """For every step that is not light, as is `end_step()`. A long step is never light."""
        if self._tools and self._tools.has_memory_to_give_back:
            self._tools.has_memory_to_give_back = False
            give_memory_back()
        self._cpu_at = (step.number, threading.get_ident()), _cpu_ns()
        if step.level:
            self._begin(step, with_ops=step.level is Level.OPS)

    def end_step(self, step: Step) -> None:
        is_observed = bool(self._current and self._current.sessions)
        if self._tools and not is_observed and self._cpu_at[0] == (step.number, threading.get_ident()):
            self._tools.latest_cpu_ns.append(_cpu_ns() - self._cpu_at[1])
        if self._current and self._current.step is step:
            self._end(self._current)

    def close(self) -> None:
        while self._profiler_watches:
            self._profiler_watches.pop().remove()
        if self._current:
            self._current.is_interrupted = True
            self._end(self._current)
        self._stop_stray_observer()

    def _begin(self, step: Step | None, *, with_ops: bool) -> None:
        if self._current and self._current.step and not self._current.step.is_open:  # An interrupt hid its end.
            self._current.is_interrupted = True
            self._end(self._current)
        self._stop_stray_observer()
        # With stacks, PyTorch's profiler knows a module's call by the code that we would replace.
        if (tools := self._tools) is None or self._current or torch_private_marks.is_profiling():
            return
        if self._has_been_profiled and tools.observer and (with_ops or step is None):
            self._has_been_profiled = False
            tools.observer.private.end_open_ranges()
        self._current, self.wants_events = (observation := Observation(tools, step)), True
        if not observation.start(with_ops=with_ops):
            self._current, self.wants_events = None, False

    def _end(self, observation: Observation) -> None:
        with without_collections():
            try:
                observation.stop()
                if observation.has_started and not observation.is_interrupted:
                    self._name_captures(observation.finish())
            finally:
                observation.stop()  # A second try, if an interrupt came in the first.
                self._current, self._captured, self._early_replays = None, [], []
                observation.release()
                self.wants_events = bool(self._tools and self._tools.observer and self._tools.observer.is_on)
                self._stop_stray_observer()

    def _stop_stray_observer(self) -> None:
        """A step that ended in another thread, or inside a backward, could not stop it."""
        observer = self._tools.observer if self._tools else None
        if self._current is None and observer and observer.is_on and observer.can_stop:
            observer.stop()
            observer.private.end_open_ranges()
            self.wants_events = False

    def _yield_to_profiler(self, *_: object) -> None:
        self._has_been_profiled = True
        observer = self._tools.observer if self._tools else None
        was_on = bool(observer and observer.is_on)
        if self._current:
            self._current.is_interrupted = True
            self._current.stop()
        if observer and was_on:
            observer.make_way()
            observer.stop()
            observer.private.end_open_ranges()

    # Events

    def enter(self, event: Event, subject: Any, phase: Phase | None) -> None:
        if (observation := self._here()) is not None:
            if event is events.OPTIMIZER:
                self.add_optimizer(subject[0])
            observation.enter(event, subject, phase)
        if event is events.COMPILED:
            self._enter_compiled(subject[0], subject[1], observation.session if observation else None)
        elif event is events.REPLAY:
            self._replay_began[threading.get_ident()] = clock.now()
        elif event is events.CAPTURE_BEGIN:
            self._host.saw_graph()
            self._capture_ids.pop(subject, None)
            is_wanted = self.can_mark and len(self._host.journal.names.captures) < _MAX_CAPTURES
            if is_wanted and self._capture_began is None and self._host.begin_capture():
                self._capture_began = clock.now()

    def leave(self, event: Event, subject: Any, result: Any, step: Step | None) -> None:
        if (observation := self._here()) is not None:
            observation.leave(event)
        if event is events.COMPILED:
            self._leave_compiled(result)
        elif event is events.REPLAY:
            self._leave_replay(subject, step)
        elif self._capture_began is not None:
            if event is events.CAPTURE_END or (event is events.CAPTURE_BEGIN and result is FAILED):
                self._end_capture(subject if result is not FAILED else None, self._capture_began)
            elif event is events.CAPTURE_BEGIN:
                self._begin_capture()

    def _here(self) -> Observation | None:
        if self._current is None and self.wants_events:
            self._stop_stray_observer()
        return self._current if self._current and self._current.is_here() else None

    # Compiled graphs

    def _enter_compiled(self, graph: Any, inputs: list[Any], session: OpSession | None) -> None:
        if not self._can_name_compiled or self._tools is None:
            return
        try:
            # Inductor may capture a CUDA graph inside this call, by when it has emptied the list.
            if session or torch_private.Inductor.may_capture(graph):
                run = CompiledRun(graph, torch_private.Inductor.is_backward(graph), list(map(id, inputs)))
                self._runs[threading.get_ident()] = run
                if run.is_backward:
                    self._tools.compiled.link_to_forward(run, inputs)
                if session:
                    self._tools.compiled.begin(run, inputs)
                    session.runs.append(run)
        except (*torch_private.MISSING, OSError) as error:
            self._can_name_compiled = False
            self._on_missing("naming compiled kernels", error)

    def _leave_compiled(self, outputs: Any) -> None:
        if self._tools and (run := self._runs.pop(threading.get_ident(), None)):
            self._tools.compiled.end(run, outputs)
            if not run.is_backward and torch_private.Inductor.may_capture(run.graph):
                self._tools.compiled.await_backward(run)

    # CUDA graphs

    def _begin_capture(self) -> None:
        self._capture_began = clock.now()  # What capture_begin() launched itself is not in the graph.
        if (observation := self._here()) and observation.session:
            return
        if observation:
            observation.start_ops()
        else:
            self._begin(None, with_ops=True)
        if self._tools and (observation := self._here()) and (session := observation.session):
            self._capture_session = session
            if run := self._runs.get(threading.get_ident()):
                self._tools.compiled.begin(run, [])
                session.runs.append(run)

    def _end_capture(self, graph: Any, since: int) -> None:
        self._capture_began = None
        launches, observation = self._host.end_capture(since), self._here()
        own_session, self._capture_session = self._capture_session, None
        if observation is None:
            return
        if graph is not None and launches is not None and (session := own_session or observation.session):
            self._captured.append((graph, launches, session))
            if (run := self._runs.get(threading.get_ident())) and run.forward and not run.is_backward:
                self._captured_forwards[graph] = run.forward
        if observation.step is None:
            self._end(observation)
        elif own_session:
            observation.stop_ops()

    def _name_captures(self, marks: Table) -> None:
        journal = self._host.journal
        for graph, launches, session in self._captured:
            # Other threads go on with their own work meanwhile, which does not go into the graph.
            own = launches.take(np.isin(launches["thread"], [ident & 0xFFFFFFFF for ident in session.idents()]))
            ops, marked = op_table(session.ops), marks_at(marks, own["thread"], own["time"])
            nodes = lookup(
                ops["node"], innermost(ops["ident"], ops["start"], ops["end"], own["thread"], own["time"]), 0
            )
            for row in np.flatnonzero((nodes == NO_NODE) & (marked != NO_NODE)).tolist():
                mark, was_observed = int(marked[row]), own["time"][row] < session.cut_at
                nodes[row] = journal.node_id(other_kernels(journal.names.nodes[mark])) if was_observed else mark
            if np.any(nodes):
                capture = Capture(tuple(own["kind"].tolist()), tuple(nodes.tolist()))
                self._capture_ids[graph] = journal.add_sequence(capture)
        for graph, replay in self._early_replays:
            self._write_replay(graph, replay)

    def _leave_replay(self, graph: Any, step: Step | None) -> None:
        self._host.saw_graph()
        ident = threading.get_ident()
        began = self._replay_began.pop(ident, 0)
        if (run := self._runs.get(ident)) and not run.is_backward and run.forward is None:
            run.forward = self._captured_forwards.get(graph)
        if began and self._host.is_tracing():
            replay = began, clock.now(), step.number if step else NO_STEP, ident & 0xFFFFFFFF
            if any(graph is captured[0] for captured in self._captured):
                self._early_replays.append((graph, replay))
            else:
                self._write_replay(graph, replay)

    def _write_replay(self, graph: Any, replay: _Replay) -> None:
        if capture := self._capture_ids.get(graph):
            self._host.journal.add(Section.REPLAYS, _pack_replay(*replay, capture))
