"""Where a PyTorch program passes through our code, for as long as anyone listens.

PyTorch's own hooks will not do: torch.compile traces them and compiles again when they come or go, and those
of a module are pickled with it. Each place here is one that torch.compile does not look at.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
from torch import is_grad_enabled

from stepstats import torch_private
from stepstats.clock import EPOCH_OFFSET_NS
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.phases import PhaseTimer
from stepstats.frameworks.pytorch import events
from stepstats.frameworks.pytorch.events import FAILED, Event, Listener
from stepstats.frameworks.pytorch.library_calls import LibraryCalls
from stepstats.frameworks.pytorch.modules import has_parameters, live_modules, outermost
from stepstats.frameworks.pytorch.passes import Passes, Sampler
from stepstats.frameworks.pytorch.sizes import batch_size, count_batch, main_input
from stepstats.frameworks.pytorch.threads import close_passes, forget_passes, open_passes, this_thread
from stepstats.patching import CallObserver, Patch
from stepstats.torch_private import compiled_as
from stepstats.trace.model import Phase

_ENTERING = object()
_OTHER, _OPTIMIZER = Phase.OTHER, Phase.OPTIMIZER
_UNKNOWN_OPTIMIZER: tuple[Any, bool] = None, False
_MOST_NESTED_CALLS = 12
_PLAIN_CALL = torch_private.ModuleCalls.plain_call


class _NoHost:
    light_step = None


class _Hooks:
    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        # If only one collector listens, its light steps are timed here, and only the other listeners are told.
        self.host: Host | _NoHost = _NoHost()
        self.other_listeners: tuple[Listener, ...] = ()
        self.has_seen_closure = False  # An optimizer that takes one is more than a stretch of time.
        self.sampler: Sampler | None = None  # It makes steps of some passes of inference.
        self._library_calls: LibraryCalls | None = None
        self._hosts: dict[Listener, Host] = {}
        self._lock = threading.RLock()
        self._patches: list[Patch] = []
        self._missing: dict[str, Exception] = {}
        self._module_calls: torch_private.ModuleCalls | None = None
        self._watched_classes: dict[type, Patch] = {}
        self._search: list[Patch] = []
        self._watches_inductor = False
        self._modules_imported = 0
        self._open_ranges: dict[int, tuple[tuple[Any, bool], Step | None]] = {}
        self.switch_compiler: Callable[[object], object] = _no_compiler

    def add(self, listener: Listener, *, first: bool = False, host: Host | None = None) -> None:
        """The first listener is the first to hear of an entry, and the last to hear of its end."""
        with self._lock:
            if not self.listeners:
                self._install()
            self.listeners = (listener, *self.listeners) if first else (*self.listeners, listener)
            if host:
                self._hosts[listener] = host
            self._choose_host()
            for feature, error in self._missing.items():
                listener.on_missing(feature, error)

    def remove(self, listener: Listener) -> None:
        with self._lock:
            self.listeners = tuple(each for each in self.listeners if each is not listener)
            self._hosts.pop(listener, None)
            self._choose_host()
            if not self.listeners:
                self.stop_searching()
                if self._library_calls:
                    self._library_calls.remove()
                    self._library_calls = None
                while self._patches:
                    self._patches.pop().remove()
                while self._watched_classes:
                    self._watched_classes.popitem()[1].remove()
                self._open_ranges.clear()
                self._watches_inductor, self._modules_imported, self.has_seen_closure = False, 0, False

    def _choose_host(self) -> None:
        self.host = next(iter(self._hosts.values())) if len(self._hosts) == 1 else _NoHost()
        self.other_listeners = tuple(each for each in self.listeners if each not in self._hosts)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        forget_passes()

    def open_steps(self) -> list[Step]:
        """In this thread or task, one for each collector that has one."""
        return [step for host in list(self._hosts.values()) if (step := host.open_step())]

    def steps_begun(self) -> int:
        return sum([host.steps_begun() for host in list(self._hosts.values())])

    def report_failure(self, error: Exception) -> None:
        for listener in self.listeners[-1:]:
            listener.on_error(error)

    def _on_generate(self, model: Any) -> None:
        self.watch(model)
        open_passes(self.steps_begun(), model)

    # Modules

    def watch(self, module: Any) -> None:
        """Report the calls of this module, and of others of its class, when no other module is around them."""
        kind, calls = type(module), self._module_calls
        if kind in self._watched_classes or calls is None or isinstance(module, torch.jit.ScriptModule):
            return
        if torch_private.Dynamo.is_in_use() and calls.is_traced_through(module):
            return
        self._watch_class(kind)

    def search(self) -> None:
        """Report the calls of any module, which slows them all a little, and watch those that are reported."""
        with self._lock:
            if self._search or not self.listeners or self._module_calls is None or torch_private.Dynamo.is_in_use():
                return
            self._search.append(CallObserver(torch, "compile", after=self._on_compile))
            self._search.append(Patch(torch.nn.Module, self._module_calls.attribute, _call_module))

    def watch_all(self) -> None:
        """Beside torch.compile, which would notice a search, models are looked for among Python's objects."""
        if not self._search:
            for module in outermost(filter(has_parameters, live_modules())):
                self.watch(module)

    def stop_searching(self) -> None:
        while self._search:
            with contextlib.suppress(IndexError):
                self._search.pop().remove()

    def follow_imports(self) -> None:
        """The compiler is loaded only when it is first used."""
        if self._watches_inductor or not self.listeners or self._modules_imported == len(sys.modules):
            return
        self._modules_imported = len(sys.modules)
        with self._lock:
            if self._module_calls and (compiled_module := torch_private.Dynamo.compiled_module_class()):
                self._watch_class(compiled_module)
            with self._feature("naming compiled kernels"):
                self._watches_inductor = True
                if graph_class := torch_private.Inductor.graph_class():
                    self._surround(graph_class, "__call__", events.COMPILED, lambda *graph_and_inputs: graph_and_inputs)
                else:
                    self._watches_inductor = False

    def _on_compile(self, *_: object) -> None:
        self.stop_searching()
        self.follow_imports()

    def _watch_class(self, kind: type) -> None:
        with self._lock:
            if self.listeners and kind not in self._watched_classes:
                self._watched_classes[kind] = Patch(kind, torch_private.ModuleCalls.attribute, _call_module)

    def step_aside(self) -> tuple[list[type], bool]:
        """Stops watching modules, and returns what `come_back()` needs."""
        with self._lock:
            watched = list(self._watched_classes), bool(self._search)
            while self._watched_classes:
                self._watched_classes.popitem()[1].remove()
            self.stop_searching()
        return watched

    def come_back(self, classes: list[type], was_searching: bool) -> None:
        for kind in classes:
            self._watch_class(kind)
        if was_searching:
            self.search()

    # Installing

    def _install(self) -> None:
        self._missing.clear()
        self._module_calls = None
        try:
            self._dynamo = torch_private.Dynamo()
        except torch_private.MISSING as error:
            self._missing["timing phases"] = error
            self._watches_inductor = True
            return
        self.switch_compiler = self._dynamo.switch
        self._dynamo.never_compile(_call_module, _call_deep_module, _run, _notify, PhaseTimer.switch)
        self._dynamo.never_compile(_call_without_gradients, _guarded, count_batch, batch_size, main_input)
        self._library_calls = LibraryCalls(self._dynamo, self._on_generate, self.report_failure)
        with self._feature("timing forward"):
            self._module_calls = torch_private.ModuleCalls()
        with self._feature("timing backward"):
            self._surround(*torch_private.backward_function(), events.BACKWARD)
        with self._feature("timing DataLoaders"):
            self._surround_loader(torch_private.loader_iterator_class(), "__next__", events.BATCH)
            self._surround_loader(torch.utils.data.DataLoader, "__iter__", events.LOADER)
        self._watch_optimizers()
        for name, event in (
            ("capture_begin", events.CAPTURE_BEGIN),
            ("capture_end", events.CAPTURE_END),
            ("replay", events.REPLAY),
        ):
            self._surround(torch.cuda.CUDAGraph, name, event)

    @contextlib.contextmanager
    def _feature(self, name: str) -> Iterator[None]:
        try:
            yield
        except torch_private.MISSING as error:
            self._missing[name] = error
            for listener in self.listeners:
                listener.on_missing(name, error)

    def _surround(
        self, owner: Any, name: str, event: Event, subject_of: Callable[..., Any] = lambda first, *_: first
    ) -> None:
        original = getattr(owner, name)

        def surrounded(*args: Any, **kwargs: Any) -> Any:
            return _run(event, subject_of(*args), original, args, kwargs)

        self._dynamo.never_compile(surrounded, subject_of)
        self._patches.append(Patch(owner, name, compiled_as(original)(functools.wraps(original)(surrounded))))

    def _surround_loader(self, owner: Any, name: str, event: Event) -> None:
        original = getattr(owner, name)

        def surrounded(loader: Any) -> Any:
            thread = this_thread
            was_loading, thread.is_loading = thread.is_loading, True
            try:
                thread.calls_timed_elsewhere += 1
                if (thread.passes or event is events.LOADER) and not was_loading:
                    _guarded(_begin_loading, event)
                return _run(event, loader, original, (loader,), {})
            except StopIteration:
                if thread.passes:
                    _guarded(thread.passes.run_out_of_batches)
                raise
            finally:
                thread.is_loading = was_loading

        self._dynamo.never_compile(surrounded)
        self._patches.append(Patch(owner, name, compiled_as(original)(functools.wraps(original)(surrounded))))

    def _watch_optimizers(self) -> None:
        """Each optimizer's step() opens a profiler range, which torch.compile leaves out."""
        ranges, open_ranges = torch.autograd.profiler.record_function, self._open_ranges
        enter, leave = ranges.__enter__, ranges.__exit__

        def enter_range(self: Any) -> Any:
            if isinstance(self.name, str) and self.name.startswith("Optimizer.step#"):
                step, subject = hooks.host.light_step, _UNKNOWN_OPTIMIZER
                if step is None or step.current or step.ident != get_ident() or hooks.has_seen_closure:
                    step = None
                if step is None or hooks.other_listeners:
                    subject = torch_private.optimizer_call(sys._getframe(1))  # Reading a frame's locals is slow.
                    hooks.has_seen_closure |= subject[1]
                    _notify(events.OPTIMIZER, subject, _ENTERING, step is not None)
                open_ranges[id(self)] = subject, step
                if step is not None:
                    step.current, step.since = _OPTIMIZER, monotonic_ns() + EPOCH_OFFSET_NS
            return enter(self)

        def leave_range(self: Any, error_type: Any, error: Any, traceback: Any) -> Any:
            try:
                return leave(self, error_type, error, traceback)
            finally:
                if open_ranges and (call := open_ranges.pop(id(self), None)):
                    subject, step = call
                    if step is not None:
                        step.switch(_OTHER, monotonic_ns() + EPOCH_OFFSET_NS)
                    if step is None or hooks.other_listeners:
                        _notify(events.OPTIMIZER, subject, None if error is None else FAILED, step is not None)

        self._dynamo.never_compile(enter_range, leave_range, torch_private.optimizer_call)
        self._patches += Patch(ranges, "__enter__", enter_range), Patch(ranges, "__exit__", leave_range)


def _no_compiler(_: object) -> None:
    return None


def _call_plainly(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, _PLAIN_CALL)(*args, **kwargs)


@compiled_as(_call_plainly)
def _call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """This becomes a method of the program's classes. It is no closure, so that they can still be pickled by value."""
    thread = this_thread
    depth = thread.depth
    thread.depth = depth + 1
    try:
        if not depth:
            if not is_grad_enabled():
                return _call_without_gradients(module, args, kwargs)
            result = _run(events.FORWARD, module, getattr(module, _PLAIN_CALL), args, kwargs)
            step = hooks.host.light_step
            if step is None or thread.passes or thread.is_loading or step.ident != get_ident():
                _guarded(_count_call, module, args, kwargs)
            else:
                count_batch(step, module, args, kwargs)
            return result
        if depth == _MOST_NESTED_CALLS:
            return _call_deep_module(module, args, kwargs)
        return getattr(module, _PLAIN_CALL)(*args, **kwargs)
    finally:
        thread.depth = depth


def _call_without_gradients(module: Any, args: Any, kwargs: Any) -> Any:
    passes, is_reported = _guarded(_begin_pass, module, args, kwargs) or (None, True)
    try:
        if not is_reported:
            return getattr(module, _PLAIN_CALL)(*args, **kwargs)
        return _run(events.FORWARD, module, getattr(module, _PLAIN_CALL), args, kwargs)
    finally:
        if passes is None:
            _guarded(_count_call, module, args, kwargs)
        else:
            _guarded(_end_pass, passes)


def _guarded(function: Callable[..., Any], *args: Any) -> Any:
    """Runs our own code where torch.compile does not see it, and keeps its failure from the program."""
    compiler = hooks.switch_compiler(None)
    try:
        return function(*args)
    except Exception as error:
        hooks.report_failure(error)
        return None
    finally:
        if compiler is not None:
            hooks.switch_compiler(compiler)


def _current_passes() -> Passes:
    passes, steps_begun = this_thread.passes, hooks.steps_begun()
    return passes if passes and passes.steps_begun == steps_begun else open_passes(steps_begun)


def _begin_loading(event: Event) -> None:
    if event is events.LOADER:
        _current_passes().start_loader()
    elif (passes := this_thread.passes) and passes.steps_begun == hooks.steps_begun():
        passes.wait_for_batch(monotonic_ns() + EPOCH_OFFSET_NS)
    else:
        close_passes()


def _begin_pass(module: Any, args: Any, kwargs: Any) -> tuple[Passes, bool] | None:
    """None if the call is part of a step, as a teacher's is, or of making a batch."""
    if this_thread.is_loading or not hooks.listeners:
        return None
    if this_thread.is_in_batch_function and has_parameters(module):
        this_thread.calls_timed_elsewhere += 1
    for step in hooks.open_steps():
        is_evaluating = step.has_run_optimizer and not module.training
        if step.kind or step.current or not (this_thread.stretch or is_evaluating):
            return None
    passes = _current_passes()
    if not passes.has_begun and has_parameters(module):
        hooks.watch(module)
    return passes, passes.begin(module, args, kwargs, hooks.sampler)


def _end_pass(passes: Passes) -> None:
    if passes.end():
        passes.steps_begun = hooks.steps_begun()


def _count_call(module: Any, args: Any, kwargs: Any) -> None:
    if this_thread.is_loading:
        return
    steps = hooks.open_steps()
    if (passes := this_thread.passes) and is_grad_enabled() and has_parameters(module):
        passes.close_for_training(module, args, kwargs, steps[0] if steps else None)
        close_passes()
    for step in steps:
        if step.kind and not is_grad_enabled():  # No backward parts its batches.
            step.counted_fields = 0
        if not step.current:
            count_batch(step, module, args, kwargs)


def _call_deep_module(module: Any, args: Any, kwargs: Any) -> Any:
    """Each call through us takes a frame, which would make a recursive model overflow the stack sooner."""
    compiler = hooks.switch_compiler(None)
    watched = hooks.step_aside()
    hooks.switch_compiler(compiler)
    try:
        return getattr(module, _PLAIN_CALL)(*args, **kwargs)
    finally:
        compiler = hooks.switch_compiler(None)
        hooks.come_back(*watched)
        hooks.switch_compiler(compiler)


def _run(event: Event, subject: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """An outermost phase of a light step is timed right here, since each further call costs a microsecond."""
    result, step = FAILED, hooks.host.light_step
    if step is None or step.current or step.ident != get_ident() or (phase := event.simple_phase) is None:
        try:
            _notify(event, subject, _ENTERING)
            result = function(*args, **kwargs)
            return result
        finally:
            _notify(event, subject, result)
    try:
        if hooks.other_listeners:
            _notify(event, subject, _ENTERING, True)
        step.current, step.since = phase, monotonic_ns() + EPOCH_OFFSET_NS
        result = function(*args, **kwargs)
        return result
    finally:
        step.switch(_OTHER, monotonic_ns() + EPOCH_OFFSET_NS)
        if hooks.other_listeners:
            _notify(event, subject, result, True)


def _notify(event: Event, subject: Any, result: Any, only_others: bool = False) -> None:
    compiler = hooks.switch_compiler(None)
    listeners = hooks.other_listeners if only_others else hooks.listeners
    try:
        while listeners:
            told = hooks.listeners
            for listener in listeners if result is _ENTERING else listeners[::-1]:
                try:
                    if result is _ENTERING:
                        listener.enter(event, subject)
                    else:
                        listener.leave(event, subject, result)
                except Exception as error:
                    listener.on_error(error)
            if hooks.listeners is told or result is not _ENTERING:
                break
            # `stepstats run` makes its collector on hearing of the first forward, which that must hear of too.
            listeners = tuple(listener for listener in hooks.listeners if listener not in told)
    finally:
        if compiler is not None:
            hooks.switch_compiler(compiler)


hooks = _Hooks()
