"""`stats.step()` and `stats.iterate()`."""

import copy
from collections.abc import Iterable, Iterator
from contextvars import Token
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

import numpy as np

from stepstats import clock
from stepstats.record.frames import Frame
from stepstats.record.interrupts import GuardedExit
from stepstats.record.recorder import Recorder, silent_recorder
from stepstats.trace.activities import MAX_STEP_SIZE, TRAIN
from stepstats.trace.model import Level

_Batch = TypeVar("_Batch")


class Step(Frame):
    """A context manager around one step."""

    __slots__ = ("_guard", "_level", "_recorder", "_token")

    _level: Level | None
    _recorder: Recorder
    _token: Token[Frame]

    @property
    def number(self) -> int:
        """From 0, in the order in which steps began; -1 if this one is not being recorded."""
        return self._step.number

    @property
    def level(self) -> str:
        return self._step.level.name.lower()

    def __enter__(self) -> Self:
        if hasattr(self, "_parent"):
            raise RuntimeError("this step was already entered: call stats.step() for each step")
        recorder = self._recorder
        parent = recorder.current.get()
        while not parent._is_open:  # This is open_frame(), which costs too much to call.
            parent = parent._parent
        self._parent, self._scope = parent, parent._scope
        self._children_ns = self._children_open = 0
        self._is_open = False
        self._token = recorder.current.set(self)
        # To a node around it, a step is a child like any other.
        since = clock.now()
        if not parent._children_open:
            parent._children_since = since
        parent._children_open += 1
        self._is_open = True
        recorder.begin_step(self, self._level, since)
        return self

    @GuardedExit
    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and self._children_open:
            self._close_children(self._recorder.current.get(), error)
        parent = self._parent
        self._recorder.end_step(self, clock.now(), error)
        if self._is_open:
            self._is_open = False
            parent._children_open -= 1
            if not parent._children_open and parent.is_node:
                parent._children_ns += clock.now() - parent._children_since
            self._recorder.leave_context(self._token)
        self._guard = None


class LabelledStep(Step):
    """A step whose kind or size the program has stated. It is a class of its own so that others pay nothing."""

    __slots__ = ("_kind", "_samples", "_tokens")

    def __init__(self, kind: str, samples: int | None, tokens: int | None) -> None:
        if not isinstance(kind, str):
            raise TypeError(f"a step's kind must be a string, not {type(kind).__name__}")
        if not kind:
            raise ValueError("a step's kind must not be empty")
        self._kind = "" if kind == TRAIN else kind
        self._samples, self._tokens = _checked_size("samples", samples), _checked_size("tokens", tokens)

    def __enter__(self) -> Self:
        step = super().__enter__()._step
        if step.is_open:
            step.kind = self._kind
        return self

    @GuardedExit
    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if (step := self._step).is_open:  # What was stated replaces what the watchers have counted.
            step.samples = step.samples if self._samples is None else self._samples
            step.tokens = step.tokens if self._tokens is None else self._tokens
        _exit_step(self, error_type, error, traceback)


_exit_step = Step.__exit__


def _checked_size(name: str, size: int | None) -> int | None:
    if size is None:
        return None
    # A tensor would pass for a number, but reading one can wait for the GPU.
    if not isinstance(size, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {type(size).__name__}")
    if not 0 <= size <= MAX_STEP_SIZE:
        raise ValueError(f"{name} must be from 0 to {MAX_STEP_SIZE:,}, not {size}")
    return int(size)


class TimedInput(Generic[_Batch]):
    """Like the loader that it wraps, this has a length and can be gone through once for each epoch."""

    def __init__(self, recorder: Recorder, batches: Iterable[_Batch]) -> None:
        self._recorder, self._batches = recorder, batches
        self._current_pass: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        local, batches = self._recorder.local, None
        while True:
            start, was_in_iterate, local.is_in_iterate = clock.now(), local.is_in_iterate, True
            try:
                # A DataLoader starts its workers in iter(), which is part of the wait.
                batches = iter(self._batches) if batches is None else batches
                batch = next(batches)
            except StopIteration:
                break
            finally:
                local.is_in_iterate = was_in_iterate
            self._recorder.waited_for_input(clock.now() - start)
            yield batch
            del batch  # Or it would stay alive while the next one is loaded.
        self._recorder.forget_input_wait()  # No step used those batches: a validation pass, say.

    def __next__(self) -> _Batch:
        if self._current_pass is None:
            self._current_pass = iter(TimedInput(self._recorder, self._batches))
        return next(self._current_pass)

    def __reduce__(self) -> tuple[Any, ...]:
        return _silent_input, (self._batches,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TimedInput[_Batch]":
        return TimedInput(self._recorder, copy.deepcopy(self._batches, memo))

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._batches)


def _silent_input(batches: Iterable[_Batch]) -> TimedInput[_Batch]:
    return TimedInput(silent_recorder(), batches)
