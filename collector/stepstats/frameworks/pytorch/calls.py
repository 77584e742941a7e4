"""In an `ops` step: where each module was called from, and which tensors went in and came out."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from stepstats import clock, torch_private, torch_private_marks
from stepstats.frameworks.pytorch.marks import HEARD_CALL_CODE
from stepstats.frameworks.pytorch.ops import Op
from stepstats.frameworks.stacks import MAX_DEPTH, RawStack, Stacks, is_python_or_ours
from stepstats.patching import CallObserver

# Autograd's nodes and calls of modules, together. Ops cannot be counted while they run, but these can.
MAX_WORK = 20_000

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_MAX_TENSORS = 16  # In one call's arguments, or in its result.


@dataclass(eq=False, slots=True)
class Value:
    """A tensor that has passed into or out of a module."""

    reference: Any  # A weak one, or None once we have let go of the tensor.
    id: int
    dtype: Any
    shape: tuple[int, ...]
    requires_grad: bool
    # What edges.py works out:
    producer: tuple[Op, int] | None = None
    is_used: bool = False

    def is_alive(self) -> bool:
        return (reference := self.reference) is not None and not reference.expired()


class Boundary(NamedTuple):
    time: int
    is_entry: bool
    stack: RawStack  # For the ops from here on.
    values: list[Value]  # The arguments, or the result.
    alive: list[Value]  # After a call, those that its caller can still use.


class _Call(NamedTuple):
    called_from: RawStack
    stack: RawStack
    values: list[Value]


class CallLog:
    """It is called in the middle of the program's calls, so it lets no error out."""

    def __init__(
        self,
        stacks: Stacks,
        marking: torch_private_marks.Marking,
        tensors: torch_private.Tensors,
        on_too_much: Callable[[], object],
    ) -> None:
        self.boundaries: dict[int, list[Boundary]] = {}  # By thread.
        self.error: Exception | None = None
        self.is_on = False
        self._codes, self._marking, self._tensors, self._on_too_much = stacks.codes, marking, tensors, on_too_much
        self._calls: dict[int, list[_Call]] = {}
        self._values: dict[int, Value] = {}
        self._swaps: CallObserver | None = None
        self._is_program: dict[int, bool] = {}  # By the id of code.
        self._forwards: dict[type, RawStack] = {}
        self._owner, self._work_until = get_ident(), marking.next_sequence_number() + MAX_WORK

    def start(self) -> None:
        """Ops outside any module have the stack of this moment."""
        self.is_on = True
        self._swaps = CallObserver(*self._tensors.swap, before=self._forget_tensors)
        self.enter_module(None, (), {})

    def stop(self) -> None:
        self.is_on, self._on_too_much = False, bool
        self._forget_tensors()
        if self._swaps:
            self._swaps.remove()
            self._swaps = None

    def enter_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """`module` is None for another call that gives its ops a stack, such as an optimizer's."""
        if not self.is_on:
            return
        ident = get_ident()
        calls = self._calls.setdefault(ident, [])
        calls.append(calls[-1] if calls else _Call((), (), []))
        try:
            called_from = (self._stack(module is not None) + calls[-1].called_from)[: 2 * MAX_DEPTH]
            values = self._describe((*args, *kwargs.values()))
            call = calls[-1] = _Call(called_from if module is not None else (), called_from, list(values))
            if module is not None:
                call = calls[-1] = call._replace(stack=self._forward_line(type(module)) + called_from)
            self.boundaries.setdefault(ident, []).append(Boundary(clock.now(), True, call.stack, values, []))
            self._work_until -= 1
            if ident == self._owner:
                self.check_work()
        except RecursionError:
            pass
        except Exception as error:
            self.error, self.is_on = error, False

    def leave_module(self, result: Any) -> None:
        if not self.is_on or not (calls := self._calls.get(ident := get_ident())):
            return
        calls.pop()
        try:
            values, caller = self._describe((result,)), calls[-1] if calls else _Call((), (), [])
            recent = caller.values[-_MAX_TENSORS:]
            caller.values[:] = [each for each in recent if each.is_alive() and each not in values] + values
            boundary = Boundary(clock.now(), False, caller.stack, values, list(caller.values))
            self.boundaries.setdefault(ident, []).append(boundary)
        except RecursionError:
            pass
        except Exception as error:
            self.error, self.is_on = error, False

    def _forget_tensors(self, *_: object) -> None:
        while self._values:
            self._values.popitem()[1].reference = None

    def check_work(self) -> None:
        if self._marking.next_sequence_number() > self._work_until:
            self._on_too_much()

    def _describe(self, things: tuple[Any, ...]) -> list[Value]:
        found: list[Value] = []
        with self._marking.without_overrides():
            for tensor in _tensors(things, 3):
                if len(found) == _MAX_TENSORS:
                    break
                if (value := self._values.get(key := self._tensors.identity(tensor))) is None:
                    if tensor.is_nested or self._tensors.is_wrapper(type(tensor)):
                        continue
                    reference = self._tensors.weak_reference(tensor)
                    value = Value(reference, id(tensor), tensor.dtype, tuple(tensor.shape), tensor.requires_grad)
                    self._values[key] = value
                found.append(value)
        return found

    def _stack(self, stops_at_module: bool) -> RawStack:
        """The program's own frames, as far as the module around this call."""
        stack: list[int] = []
        frame: FrameType | None = sys._getframe(3)
        while frame and not (stops_at_module and frame.f_code is HEARD_CALL_CODE):
            if self._is_program.get(key := id(frame.f_code)) or (
                key not in self._is_program and self._meet(frame.f_code)
            ):
                stack += key, frame.f_lasti
            frame = frame.f_back
        return tuple(stack)

    def _forward_line(self, kind: type) -> RawStack:
        """Which line of a module's forward ran an op is not known, so the op gets the first."""
        if (line := self._forwards.get(kind)) is None:
            code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward", len)), "__code__", None)
            line = self._forwards[kind] = (id(code), -1) if code and self._meet(code) else ()
        return line

    def _meet(self, code: CodeType) -> bool:
        self._codes[id(code)] = code
        file = code.co_filename
        is_program = self._is_program[id(code)] = not file.startswith(_TORCH_FOLDER) and not is_python_or_ours(file)
        return is_program


def _tensors(things: Any, depth: int) -> Iterator[Any]:
    for thing in things:
        kind = type(thing)
        if issubclass(kind, torch.Tensor):
            yield thing
        elif depth and (kind is tuple or kind is list):
            yield from _tensors(thing[:_MAX_TENSORS], depth - 1)
        elif depth and issubclass(kind, dict) and dict.__len__(thing) <= _MAX_TENSORS:
            yield from _tensors(list(dict.values(thing)), depth - 1)
