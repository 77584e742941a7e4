"""`stats.node(...)`: the hot path. It is written out flat, because each call costs a tenth of its budget."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from contextvars import Token
from time import monotonic_ns
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from stepstats.clock import EPOCH_OFFSET_NS
from stepstats.formats.runlog.journal import NodeKey
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.record.frames import Frame, lineage
from stepstats.record.interrupts import GuardedExit
from stepstats.record.outputs import Description, Output, describe
from stepstats.record.recorder import Recorder, silent_recorder
from stepstats.torch_private import compiled_as
from stepstats.trace.model import NodeInfo

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Value = TypeVar("_Value")

_pack_span, _pack_flops, _pack_output = PACKERS[Section.SPANS], PACKERS[Section.FLOPS], PACKERS[Section.OUTPUTS]


class _Details:
    """What most nodes do without."""

    __slots__ = ("declared", "flops", "is_reused", "original", "outputs")

    def __init__(self, flops: int | None = None, outputs: tuple[Description, ...] = ()) -> None:
        self.declared = flops, outputs
        self.flops, self.outputs = flops, list(outputs)
        self.original: Node | None = None  # If this node stands in for one that was entered again.
        self.is_reused = False


class Node(Frame):
    """A context manager that times its block, and a decorator that times each call."""

    __slots__ = ("_details", "_key", "_recorder", "_token")

    _details: _Details | None
    _key: NodeKey
    _recorder: Recorder
    _token: Token[Frame]

    is_node = True

    def __enter__(self) -> "Node":
        if self._start:
            return self._enter_stand_in()
        self._start = 1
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
        self._is_open = False
        if parent is recorder.root:
            self._token = recorder.current.set(self)
        else:
            recorder.current.set(self)

        start = monotonic_ns() + EPOCH_OFFSET_NS
        if start > recorder.attention_at:
            start = recorder.attend(parent, self, start)
        self._start = start
        if not parent._children_open:
            parent._children_since = start
        parent._children_open += 1
        self._is_open = True  # Last, so that an interrupt cannot leave it half open.
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        end = monotonic_ns() + EPOCH_OFFSET_NS
        if self._details is not None:
            if (execution := self._execution()) is not self:
                return execution.__exit__(error_type, error, traceback)
            if self._is_open:
                self._write_details(self._details)
        if not self._is_open:  # An exception closed the frame around it, while its generator was suspended.
            return None
        if error is not None:
            end = self._fail(error)
        recorder = self._recorder
        parent = self._parent
        self._is_open = False
        # A closed frame is skipped, so the context is only reset to let go of the collector.
        if parent is recorder.root:
            recorder.leave_context(self._token)

        start = self._start
        self_ns = end - start
        parent._children_open -= 1
        if not parent._children_open:
            parent._children_ns += self_ns if parent._children_since is start else end - parent._children_since
        if self._children_ns or self._children_open:
            self_ns -= self._children_ns + (end - self._children_since if self._children_open else 0)
        row = _pack_span(start, end, self_ns, self._step.number, self._scope.id, recorder.local.thread, self._task)
        recorder.spans.extend(row)
        # After the row is added: if the collector was finalized meanwhile, this is what reports it.
        if end > recorder.attention_at:
            recorder.attend(self, parent, end)
        return None

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a node cannot decorate a generator, whose call does no work: use stats.iterate()")
        if inspect.iscoroutinefunction(function):

            async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
                with self._copy():
                    return await function(*args, **kwargs)

            return cast(_Function, functools.wraps(function)(timed_coroutine))

        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._copy():
                return function(*args, **kwargs)

        return cast(_Function, compiled_as(function)(functools.wraps(function)(timed)))

    def output(self, value: _Value) -> _Value:
        """Record an array, or a `stepstats.Output`, as this node's next output. Returns it."""
        self._execution()._ensure_details().outputs.append(describe(value))
        return value

    def add_flops(self, count: int) -> None:
        details = self._execution()._ensure_details()
        details.flops = _checked_flops(_checked_flops(count) + (details.flops or 0))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model or dataset that holds a node is pickled for checkpoints and workers. That copy records nothing."""
        return _silent_node, (self._key,)

    def _fail(self, error: BaseException) -> int:
        """Returns when this node ends."""
        if self._children_open:
            self._close_children(self._recorder.current.get(), error)
        step = self._step
        if step.is_open and step.failure != id(error):
            step.failed_node, step.failure = self._scope.path, id(error)
        return monotonic_ns() + EPOCH_OFFSET_NS

    def _ensure_details(self) -> _Details:
        if self._details is None:
            self._details = _Details()
        return self._details

    def _copy(self) -> "Node":
        return _new_node(self._recorder, self._key, self._details and _Details(*self._details.declared))

    def _enter_stand_in(self) -> "Node":
        """Contexts go on pointing to a frame after it closes, so each use of one object gets its own."""
        self._ensure_details().is_reused = True
        stand_in = self._copy()
        stand_in._ensure_details().original = self
        return stand_in.__enter__()

    def _execution(self) -> "Node":
        """This node, or the stand-in for it that is open in this thread or task."""
        if self._details is not None and self._details.is_reused:
            for frame in lineage(self._recorder.current.get()):
                if isinstance(frame, Node) and frame._is_open and frame._details and frame._details.original is self:
                    return frame
        return self

    def _write_details(self, details: _Details) -> None:
        journal, step, node = self._recorder.journal, self._step.number, self._scope.id
        if details.flops is not None:
            journal.add(Section.FLOPS, _pack_flops(step, node, self._start, details.flops))
        for slot, (size, allocation_id, allocator, layout) in enumerate(details.outputs):
            row = _pack_output(
                step, node, self._start, size, allocation_id, journal.string_id(allocator), slot, *layout
            )
            journal.add(Section.OUTPUTS, row)


class GuardedNode(Node):
    """For nodes outside any step, where no frame around them would notice an interrupt. It costs twice as much."""

    __slots__ = ("_guard",)

    @GuardedExit
    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        Node.__exit__(self, error_type, error, traceback)
        self._guard = None


class CompiledNode:
    """What a node is inside torch.compile, where it must leave the graph as it is."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def __call__(self, function: _Function) -> _Function:
        return function

    def output(self, value: _Value) -> _Value:
        return value

    def add_flops(self, count: int) -> None:
        return None


def _new_node(recorder: Recorder, key: NodeKey, details: _Details | None) -> Node:
    """StepStatsCollector.node() does the same inline, to save the call."""
    node = GuardedNode() if recorder.take_guard() else Node()
    node._recorder, node._key, node._start, node._details = recorder, key, 0, details
    return node


def _silent_node(key: NodeKey) -> Node:
    return _new_node(silent_recorder(), key, None)


def describe_node(
    node: Node, op: str, inputs: "Iterable[str | Node]", outputs: Iterable[object], flops: int | None
) -> None:
    """Apply the optional arguments of `stats.node()`."""
    if isinstance(inputs, (str, Node)):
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
        path = producer._scope.path
        return f"{path}:0" if ":" in path else path  # Or the end of its name could be read as a port.
    raise TypeError(f"a node's inputs are names, or nodes that have run, not {type(producer).__name__}")


def _checked_flops(count: int) -> int:
    count = int(count) if isinstance(count, float) else operator.index(count)
    if not 0 <= count < 1 << 63:
        raise ValueError(f"a node's FLOPs must be from 0 to 2**63 - 1, not {count}")
    return count
