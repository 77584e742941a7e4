"""`stats.node(...)`: the hot path. It is written out flat, because each call costs a tenth of its budget."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from contextvars import Token
from time import monotonic_ns
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from collector.clock import EPOCH_OFFSET_NS
from collector.formats.runlog.rows import PACKERS, Section
from collector.record.frames import Frame
from collector.record.journal import NodeKey
from collector.record.outputs import Output, describe
from collector.record.recorder import Recorder
from collector.trace.dtypes import DTYPES
from collector.trace.model import MAX_RANK, UNKNOWN, NodeInfo

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")

_pack_span = PACKERS[Section.SPANS]


class _Details:
    """What most nodes do without."""

    def __init__(self, flops: int | None = None, outputs: tuple[Output, ...] = ()) -> None:
        self.declared = flops, outputs
        self.flops, self.outputs = flops, list(outputs)  # Of the execution that is open.
        self.original: Node | None = None  # If this node stands in for one that was entered while open.
        self.has_stand_ins = False


class Node(Frame):
    """A context manager that times its block, and a decorator that times each call."""

    __slots__ = ("_details", "_key", "_recorder", "_token")

    _details: _Details | None
    _key: NodeKey
    _recorder: Recorder
    _token: Token[Frame]

    is_node = True

    def __enter__(self) -> Self:
        if self._is_open:
            return self._enter_stand_in()
        recorder = self._recorder
        parent = recorder.current.get()
        while not parent._is_open:  # This is open_frame().
            parent = parent._parent
        try:
            self._scope = parent._scope.children[self._key]
        except (KeyError, TypeError):  # New, or not a name.
            self._scope = recorder.journal.child_scope(parent._scope, self._key)
        step = parent._step
        self._step = step if step.is_open else recorder.latest_step
        self._parent = parent
        self._children_ns = self._children_open = self._task = 0
        self._is_open = True
        self._token = recorder.current.set(self)

        start = monotonic_ns() + EPOCH_OFFSET_NS
        if start > recorder.attention_at:
            start = recorder.attend(parent, self, start)
        self._start = start
        if not parent._children_open:
            parent._children_since = start
        parent._children_open += 1
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        end = monotonic_ns() + EPOCH_OFFSET_NS
        if self._details is not None and (stand_in := self._end_details()):
            return stand_in.__exit__(error_type, error, traceback)
        recorder, parent, start, step = self._recorder, self._parent, self._start, self._step
        self._is_open = False
        try:  # noqa: SIM105
            recorder.current.reset(self._token)
        except ValueError:  # A generator that is closed from another context. Ours skips closed frames.
            pass

        parent._children_open -= 1
        if not parent._children_open:
            parent._children_ns += end - parent._children_since
        self_ns = (self._children_since if self._children_open else end) - start - self._children_ns
        recorder.add_span(
            _pack_span(start, end, self_ns, step.number, self._scope.id, recorder.local.thread, self._task)
        )

        if error is not None and step.is_open and step.failure != id(error):
            step.failed_node, step.failure = self._scope.path, id(error)
        # After the row is added: if the collector was finalized meanwhile, this is what reports it.
        if end > recorder.attention_at:
            recorder.attend(self, parent, end)
        return None

    def __call__(self, function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function):

            async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
                with self._copy():
                    return await function(*args, **kwargs)

            return cast(_Function, functools.wraps(function)(timed_coroutine))

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._copy():
                return function(*args, **kwargs)

        return cast(_Function, functools.wraps(function)(timed))

    def output(self, value: _Value) -> _Value:
        """Record an array, or a `collector.Output`, as this node's next output. Returns it."""
        self._ensure_details().outputs.append(describe(value))
        return value

    def add_flops(self, count: int) -> None:
        details = self._ensure_details()
        details.flops = _checked_flops(_checked_flops(count) + (details.flops or 0))

    def _ensure_details(self) -> _Details:
        if self._details is None:
            self._details = _Details()
        return self._details

    def _copy(self) -> Self:
        node = type(self)()
        node._recorder, node._key, node._is_open = self._recorder, self._key, False
        node._details = self._details and _Details(*self._details.declared)
        return node

    def _enter_stand_in(self) -> Self:
        """One object is being entered recursively, or by several threads, and each needs its own state."""
        self._ensure_details().has_stand_ins = True
        stand_in = self._copy()
        stand_in._ensure_details().original = self
        return stand_in.__enter__()

    def _end_details(self) -> "Node | None":
        """Writes the details of this execution, unless it is a stand-in's that ends: then returns that."""
        details = self._ensure_details()
        frame = self._recorder.current.get()
        while details.has_stand_ins and frame is not self and hasattr(frame, "_parent"):
            if isinstance(frame, Node) and frame._is_open and frame._details and frame._details.original is self:
                return frame
            frame = frame._parent

        journal, span = self._recorder.journal, (self._step.number, self._scope.id, self._start)
        if details.flops is not None:
            journal.add(Section.FLOPS, PACKERS[Section.FLOPS](*span, details.flops))
        for slot, output in enumerate(details.outputs):
            shape = output.shape
            rank = UNKNOWN if shape is None or len(shape) > MAX_RANK else len(shape)
            row = PACKERS[Section.OUTPUTS](
                *(*span, output.bytes, output.allocation_id, journal.string_id(output.allocator), slot),
                *(DTYPES.get(output.dtype, (0,))[0], rank, *(*(shape or ()), *[0] * MAX_RANK)[:MAX_RANK]),
            )
            journal.add(Section.OUTPUTS, row)
        details.flops, details.outputs = details.declared[0], list(details.declared[1])
        return None


def describe_node(
    node: Node, op: str, inputs: "Iterable[str | Node]", outputs: Iterable[object], flops: int | None
) -> None:
    """Apply the optional arguments of `stats.node()`."""
    if isinstance(inputs, str | Node):
        inputs = [inputs]
    if not isinstance(op, str):
        raise TypeError(f"a node's op must be a string, not {type(op).__name__}")
    node._key = NodeInfo(cast(str, node._key), op, tuple(map(_input_name, inputs)))
    if isinstance(outputs, Output) or hasattr(outputs, "dtype"):
        outputs = [outputs]
    described = tuple(map(describe, outputs))
    if described or flops is not None:
        node._details = _Details(None if flops is None else _checked_flops(flops), described)


def _input_name(producer: object) -> str:
    if isinstance(producer, str):
        return producer
    if isinstance(producer, Node) and hasattr(producer, "_scope"):
        return producer._scope.path
    raise TypeError(f"a node's inputs are names, or nodes that have run, not {type(producer).__name__}")


def _checked_flops(count: int) -> int:
    count = int(count) if isinstance(count, float) else operator.index(count)
    if not 0 <= count < 1 << 63:
        raise ValueError(f"a node's FLOPs must be from 0 to 2**63 - 1, not {count}")
    return count
