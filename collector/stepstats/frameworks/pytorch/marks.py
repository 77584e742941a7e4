"""Takes marks: when each module is entered and left, and when backward reaches another module's autograd nodes.

A mark is four numbers at the end of one list: the time, autograd's sequence counter, the thread, and a code.
places.py makes sense of them when the step has ended.

While marks are taken, the function that is Module.__call__ has our code in place of its own. Unlike a wrapper, that
adds no frame to the stack. Unlike a hook, it is not pickled with a model. Unlike a new attribute, it changes no class,
which would empty Python's caches for every kind of module. The code is put back while compiled code runs, so that
torch.compile never sees ours.
"""

import enum
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any, Protocol

import torch

from stepstats import torch_private, torch_private_marks
from stepstats.frameworks.pytorch.modules import CalledModules
from stepstats.patching import CallObserver, Patch
from stepstats.torch_private_marks import Compiler

FIELDS = 4
MAX_MARKS = 250_000
MAX_NODES = 500_000  # That are visited in one step.
_NEVER = 1 << 64
_MAX_NUMBER = 1 << 60  # A node that must run first has the highest number of all.


class Code(enum.IntEnum):
    """A code above 0 is the key of a module that is being entered."""

    LEAVE = 0  # Whatever was entered last.
    INPUT = -1
    FORWARD = -2
    BACKWARD = -3
    OPTIMIZER = -4
    CLOSURE = -5  # An optimizer that has yet to run its closure.
    SAME = -6  # Entering this changes nothing.
    CHECKPOINT = -7
    RECOMPUTE = -8
    LEAVE_BACKWARD = -9
    NODES_DONE = -10  # What is left of backward belongs to no module, as DDP's wait for the other ranks does.


# The codes from here down hold a number and a tag: NUMBERED - (number * TAGS + tag).
NUMBERED, TAGS = -16, 4
NODE, CHECKPOINT_NODE, SCOPE = range(3)  # An autograd node runs, or the program opens or closes a node of its own.


class CallListener(Protocol):
    def enter_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def leave_module(self, result: Any) -> None: ...


# The next two functions run with the globals of PyTorch's module, where we put this name. They can use no other.
_stepstats_marking: Any = None


def _marked_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    marks, now, counter, thread, keys, meet, limit, _ = _stepstats_marking
    try:
        marks += (now(), counter(), thread(), (len(marks) < limit and keys.get(id(self))) or meet(self))
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        return self._call_impl(*args, **kwargs)
    finally:
        marks += (now(), counter(), thread(), 0)


def _heard_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    marks, now, counter, thread, keys, meet, limit, listener = _stepstats_marking
    result = None
    try:
        listener.enter_module(self, args, kwargs)
        marks += (now(), counter(), thread(), (len(marks) < limit and keys.get(id(self))) or meet(self))
        if self._compiled_call_impl is not None:
            result = self._compiled_call_impl(*args, **kwargs)
        else:
            result = self._call_impl(*args, **kwargs)
        return result
    finally:
        marks += (now(), counter(), thread(), 0)
        listener.leave_module(result)


HEARD_CALL_CODE = _heard_call.__code__
# There is one Module.__call__ for all collectors and threads. Unlike a lock, this says who has it, so that stop() can
# give it up wherever an interrupt came.
_owners: dict[str, "Marker"] = {}


class _Nobody:
    """For a call that began just as the marks stopped."""

    def enter_module(self, *_: object) -> None:
        pass

    leave_module = enter_module


class Marker:
    """One collector's. It takes marks from start() to stop()."""

    def __init__(self) -> None:
        self.private = private = torch_private_marks.Marking()
        self.marks: list[int] = []
        self.is_on = self.has_overflowed = False
        # On several devices, nodes do not run in the order of their numbers, so each needs a mark of its own.
        self.marks_every_node = False
        self._dynamo = dynamo = torch_private.Dynamo()
        self._modules = CalledModules()
        self._code = private.module_call_code
        self._patches: list[Patch] = []
        self._hooked: dict[int, set[int]] = {}  # The numbers of nodes, by the thread that called backward.
        self._walked_until = self._visited = 0
        self._awaits_first_node = False
        self._hooks: list[dict[int, Callable[[Any], None]]] = [{}, {}]  # By tag.
        self._carriers = [private.hook_carrier(hooks) for hooks in self._hooks]
        dynamo.never_compile(_marked_call, _heard_call, _Nobody.enter_module)
        dynamo.never_compile(Marker._meet, Marker.add, Marker._on_nodes_done)

    def start(self, modules: CalledModules, listener: CallListener | None) -> bool:
        """False if marks are being taken for another step."""
        if _owners.setdefault("call", self) is not self:
            return False
        self.is_on, self.has_overflowed, self._modules = True, False, modules
        self.marks, self._hooked, self._walked_until, self._visited = [], {}, 0, 0
        self.add(Code.LEAVE)
        counter, limit = self.private.next_sequence_number, MAX_MARKS * FIELDS
        state = self.marks, monotonic_ns, counter, get_ident, modules.keys, self._meet, limit, listener or _Nobody()
        self.private.module_call.__globals__["_stepstats_marking"] = state
        for tag, hooks in enumerate(self._hooks):
            hooks[0] = self._node_hook(tag)
        self._surround(self.private.checkpoint_context, Code.CHECKPOINT)
        self._surround(self.private.recompute_context, Code.RECOMPUTE)
        self._code = (_heard_call if listener else _marked_call).__code__
        self._watch_compiler()
        return True

    def stop(self) -> None:
        """The hooks stay on autograd's nodes, where they do nothing."""
        if _owners.get("call") is not self:
            return
        self._code = self.private.module_call.__code__ = self.private.module_call_code
        self.private.module_call.__globals__["_stepstats_marking"] = [], int, int, int, {}, id, 0, _Nobody()
        for hooks in self._hooks:
            hooks.clear()
        while self._patches:
            self._patches.pop().remove()
        self.add(Code.LEAVE)
        self.is_on = False
        _owners.clear()

    def add(self, code: int) -> None:
        if self.is_on:
            self.marks += (monotonic_ns(), self.private.next_sequence_number(), get_ident(), int(code))

    def add_open_modules(self) -> None:
        """Those that were entered before the marks began. Their ends get no mark."""
        frames = [frame for frame in _stack() if frame.f_code is self.private.inner_call_code]
        for frame in reversed(frames):
            self.add(self._modules.key_of(frame.f_locals["self"]))

    def _meet(self, module: Any) -> int:
        compiler = self._dynamo.switch(None)
        try:
            if len(self.marks) >= MAX_MARKS * FIELDS:
                self._overflow()
            return self._modules.key_of(module)
        except Exception:  # The stack is full, or the module is half made. Its time goes to its caller.
            return int(Code.SAME)
        finally:
            self._dynamo.switch(compiler)

    def _overflow(self) -> None:
        self.has_overflowed = True
        self.stop()

    # Backward

    def mark_graph(self, roots: list[Any], *, is_outermost: bool) -> None:
        """Puts a hook on each node through which backward can enter a stretch of forward between two marks.

        The engine runs nodes from the highest sequence number down, so it finishes one stretch before the next.
        """
        if not self.is_on or not roots or self.private.is_autograd_compiled():
            return
        self._awaits_first_node |= is_outermost
        # Nodes from before the last backward fall outside these bounds, and each of them gets a hook.
        bounds = [] if self.marks_every_node else sorted(set(self.marks[self._walked_until + 1 :: FIELDS]))
        bounds, self._walked_until = [*bounds, _NEVER], len(self.marks)
        hooked = self._hooked.setdefault(get_ident(), set())
        accumulator, checkpoint_node = self.private.accumulator, self.private.checkpoint_node
        carrier, checkpoint_carrier = self._carriers
        seen = set()
        pending: list[tuple[Iterable[tuple[Any, int]], int, int]] = [([(root, 0) for root in roots], _NEVER, 0)]
        while pending:
            edges, low, high = pending.pop()
            for node, _ in edges:
                kind = type(node)
                if kind is accumulator or node is None:
                    continue
                number = node._sequence_nr()
                if low <= number < high and kind is not checkpoint_node:
                    if node not in seen:
                        seen.add(node)
                        pending.append((node.next_functions, low, high))
                    continue
                if number not in hooked and number < _MAX_NUMBER:
                    hooked.add(number)
                    node._register_hook_dict(checkpoint_carrier if kind is checkpoint_node else carrier)
                if node not in seen:
                    seen.add(node)
                    stretch = bisect_right(bounds, number)
                    first = _NEVER if kind is checkpoint_node else bounds[stretch - 1]
                    pending.append((node.next_functions, first, bounds[stretch]))
        self._visited += len(seen)
        if self._visited > MAX_NODES:
            self._overflow()

    def _node_hook(self, tag: int) -> Callable[[Any], None]:
        marks, counter, current_node = self.marks, self.private.next_sequence_number, self.private.current_node
        first_code = NUMBERED - tag

        def mark_node(_: Any) -> None:
            if (node := current_node()) is not None and (number := node._sequence_nr()) < _MAX_NUMBER:
                marks.extend((monotonic_ns(), counter(), get_ident(), first_code - TAGS * number))
                if self._awaits_first_node:
                    self._awaits_first_node = False
                    self.private.after_backward(self._on_nodes_done)

        self._dynamo.never_compile(mark_node)
        return mark_node

    def _on_nodes_done(self) -> None:
        self.add(Code.NODES_DONE)

    def _surround(self, context_class: Any, code: Code) -> None:
        enter, leave = context_class.__enter__, context_class.__exit__

        def marked_enter(context: Any) -> Any:
            result = enter(context)
            self.add(code)
            return result

        def marked_leave(context: Any, *error: Any) -> Any:
            self.add(Code.LEAVE)
            return leave(context, *error)

        self._dynamo.never_compile(marked_enter, marked_leave)
        self._patches += Patch(context_class, "__enter__", marked_enter), Patch(context_class, "__exit__", marked_leave)

    # torch.compile

    def _watch_compiler(self) -> None:
        if (compiler := Compiler.frames()) is None:
            self._patches.append(CallObserver(torch, "compile", after=self._on_first_compile))
            self.private.module_call.__code__ = self._code
            return
        switch, call = getattr(compiler, Compiler.switch), self.private.module_call
        frames = {id(frame) for frame in _stack() if Compiler.is_entry(frame)}  # Those that run compiled code.

        def watched_switch(callback: object) -> object:
            frame = id(sys._getframe(1))
            if frame in frames:
                frames.discard(frame)
                if not frames:
                    call.__code__ = self._code
            elif callback is not None:
                frames.add(frame)
                call.__code__ = self.private.module_call_code
            return switch(callback)

        self._dynamo.never_compile(watched_switch)
        self._patches.append(Patch(compiler, Compiler.switch, watched_switch))
        if not frames:
            call.__code__ = self._code

    def _on_first_compile(self, *_: object) -> None:
        if Compiler.frames() is not None and isinstance(self._patches[-1], CallObserver):
            self._patches.pop().remove()
            self._watch_compiler()


def _stack() -> Iterable[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
