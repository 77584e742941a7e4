"""Reads the observer's events as ops. An op is what reaches a kernel, so `addmm` is one and `linear` is not."""

import enum
import itertools
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepstats import torch_private, torch_private_marks
from stepstats.frameworks.pytorch.observer import Recording
from stepstats.frameworks.pytorch.places import Place
from stepstats.trace.ops.names import DDP_REDUCER, EVALUATE, Named, op_type
from stepstats.trace.table import Array, position_of

MAX_OPS = 60_000
# A thread with more events than the first number ran on where the observer could not be stopped. The second are read.
RUNAWAY_EVENTS, _EVENTS_OF_RUNAWAY = 700_000, 100_000

_COMMUNICATING = re.compile(rf"FSDP::|FullyShardedDataParallel\._?p|{re.escape(DDP_REDUCER)}")
_BACKEND_CALL = re.compile(r"(nccl|rccl|gloo|mpi|ucc|xccl):\w")
_KINDS = {"push": 1, "pop": 2, "memory_alloc": 3}
_NOWHERE = Place()

Result = tuple[Any, Any]  # A tensor's dtype and shape. Either can be None.


@dataclass(eq=False, slots=True)
class Op:
    kind: str
    start: int
    end: int
    ident: int = 0
    shapes: list[list[int]] = field(default_factory=list)  # Of its arguments. Empty for one that is no tensor.
    node: "BackwardNode | None" = None  # The one that ran it.
    recipe: str = ""  # The outermost composite op that it is part of.
    is_communication: bool = False
    parts: "list[Op] | None" = None  # Only for an autograd.Function, which stands for its node and is no op itself.
    # What is worked out later:
    place: Place = _NOWHERE
    has_node: bool = False
    parameter: int = 0  # The id of the one that it stands for.
    inputs: "list[tuple[Op, int]]" = field(default_factory=list)  # Slot -1 is a control edge.
    outputs: list[Result] = field(default_factory=list)
    values: dict[int, Any] | None = None  # The arguments that are no tensors and are known, by position.
    allocated: int = 0  # The size of the largest block that it made.
    stack: tuple[int, ...] = ()
    fused: tuple[str, ...] | None = None  # In a compiled graph, the modules that it came from.
    named: Named | None = None
    node_id: int = 0


@dataclass(eq=False, slots=True)
class BackwardNode:
    """One run of an autograd node."""

    name: str
    number: int
    forward_thread: int  # In the observer's own numbering.
    start: int
    end: int
    shapes: list[list[int]]
    ops: list[Op] = field(default_factory=list)
    origin: Op | None = None
    parameter: int = 0  # The id of the one whose gradient it accumulates.


class Origins:
    """The forward op behind each autograd node. An op is stamped with the number that the next node will get."""

    def __init__(self) -> None:
        self._by_thread: dict[int, tuple[list[int], list[Op]]] = {}

    def of_thread(self, thread: int) -> tuple[list[int], list[Op]]:
        stamps, ops = self._by_thread.setdefault(thread, ([], []))
        del stamps[:-MAX_OPS], ops[:-MAX_OPS]
        return stamps, ops

    def find(self, thread: int, number: int) -> Op | None:
        stamps, ops = self._by_thread.get(thread, ((), ()))
        index = bisect_right(stamps, number)
        return ops[index - 1] if index else None


@dataclass
class ThreadOps:
    is_first: bool  # It started the observer.
    ops: list[Op] = field(default_factory=list)
    functions: list[Op] = field(default_factory=list)
    nodes: list[BackwardNode] = field(default_factory=list)
    memory: list[tuple[int, int, bool]] = field(default_factory=list)  # Time, change in bytes, and whether on a GPU.
    backend_calls: list[tuple[int, list[list[int]]]] = field(default_factory=list)  # Of collectives: time and shapes.
    has_open_range: bool = False
    cut_at: int | None = None


class _Role(enum.Enum):
    OP = enum.auto()
    COMPOSITE = enum.auto()
    PASSING = enum.auto()
    NODE = enum.auto()
    COMMUNICATION = enum.auto()
    BACKEND_CALL = enum.auto()
    RANGE = enum.auto()


class OpReader:
    """Reading a field of an event is slow, so this skips all that happens inside an op."""

    def __init__(self, private: torch_private_marks.RecordFunction) -> None:
        self._private = private
        self._roles: dict[str, tuple[_Role, str]] = {}

    def read(self, recording: Recording, origins: Origins) -> list[ThreadOps]:
        threads = [self._read_thread(events, recording, origins) for events in recording.threads if events]
        for thread in threads:
            for node in thread.nodes:
                if node.number >= 0:
                    node.origin = origins.find(node.forward_thread, node.number)
        if len(self._roles) > 1 << 14:  # A program can give each of its ranges a name of its own.
            self._roles.clear()
        return threads

    def _read_thread(self, events: list[Any], recording: Recording, origins: Origins) -> ThreadOps:
        event_class, offset = self._private.event_class, recording.clock_offset
        name_of, stamp_of, elapsed = event_class.name, event_class.sequence_nr, event_class.cpu_elapsed_us
        first = events[0]
        thread = ThreadOps(is_first=first.kind() == "mark")
        base = round(first.start_us() * 1000) + offset
        if len(events) > RUNAWAY_EVENTS:
            events = events[:_EVENTS_OF_RUNAWAY]
            thread.cut_at = base + int(elapsed(first, events[-1]) * 1000)
        kinds = np.fromiter(map(_KINDS.get, map(event_class.kind, events), itertools.repeat(0)), np.int8, len(events))
        pushes, closes, afters = _nesting(events, kinds, event_class.handle)

        def times(index: int) -> tuple[int, int]:
            start, close = base + int(elapsed(first, pushes[index]) * 1000), closes[index]
            return start, recording.stopped_at if close < 0 else base + int(elapsed(first, events[close]) * 1000)

        (stamps, stamped), ops, roles, is_op = origins.of_thread(first.thread_id()), thread.ops, self._roles, _Role.OP
        # What is open, and the index of the first event after the innermost of those.
        node: BackwardNode | None = None
        function: Op | None = None
        recipe, is_communication, until = "", False, len(pushes)
        around: list[tuple[BackwardNode | None, Op | None, str, bool, int]] = []
        index, count = 0, len(pushes)
        while index < count:
            while index >= until:
                node, function, recipe, is_communication, until = around.pop()
            event, after = pushes[index], afters[index]
            name = name_of(event)
            role, kind = roles.get(name) or self._meet(name)
            if role is is_op and (after == index + 1 or not self._hands_over(name, pushes[index + 1])):
                op = Op(kind, *times(index), 0, event.shapes(), node, recipe, is_communication)
                if len(ops) >= MAX_OPS or (thread.cut_at and closes[index] < 0):
                    thread.cut_at = op.start
                    break
                ops.append(op)
                if node:
                    node.ops.append(op)
                if function and function.parts is not None:
                    function.parts.append(op)
                if (stamp := stamp_of(event)) >= 0:
                    stamps.append(stamp)
                    stamped.append(op)
                if kind.startswith("c10d."):
                    self._read_backend_calls(pushes[index + 1 : after], op.start, thread)
                index = after
                continue
            if role is _Role.PASSING:
                index = after
                continue
            if role is _Role.BACKEND_CALL:  # It ends whenever the collective does.
                thread.backend_calls.append((times(index)[0], event.shapes()))
                index += 1
                continue

            around.append((node, function, recipe, is_communication, until))
            until = min(after, until)
            thread.has_open_range |= closes[index] < 0
            if role is _Role.COMPOSITE:
                recipe = recipe or kind
            elif role is _Role.COMMUNICATION:
                is_communication = True
            elif role is _Role.NODE:
                node, function = BackwardNode(name.removeprefix(EVALUATE), -1, 0, *times(index), []), None
                # The hooks that come before the node itself can run ops.
                inner = next((each for each in range(index + 1, after) if name_of(pushes[each]) == node.name), None)
                if inner is not None:
                    event = pushes[inner]
                    node.number, node.forward_thread = stamp_of(event), event.fwd_thread_id()
                    node.shapes = event.shapes() if node.number < 0 else []
                thread.nodes.append(node)
            elif (node is None or name != node.name) and (stamp := stamp_of(event)) >= 0:
                function = Op(kind, *times(index), node=node, parts=[])
                thread.functions.append(function)
                stamps.append(stamp)
                stamped.append(function)
            index += 1

        for position in np.flatnonzero(kinds == _KINDS["memory_alloc"]).tolist():
            event = events[position]
            time = base + int(elapsed(first, event) * 1000)
            if thread.cut_at and time > thread.cut_at:
                break
            on_host = event.cpu_memory_usage()
            thread.memory.append((time, on_host or event.cuda_memory_usage(), not on_host))
        return thread

    def _hands_over(self, name: str, first_inside: Any) -> bool:
        """Whether autocast or Python code takes the op, and then runs the real one inside it."""
        inner = first_inside.name()
        if inner in torch_private.PYTHON_DISPATCH_EVENTS:
            return True
        return inner in (name, "aten::to") and int(first_inside.sequence_nr()) >= 0

    def _read_backend_calls(self, events: list[Any], time: int, thread: ThreadOps) -> None:
        thread.backend_calls += ((time, each.shapes()) for each in events if _BACKEND_CALL.match(each.name()))

    def _meet(self, name: str) -> tuple[_Role, str]:
        if name.startswith(EVALUATE):
            role = _Role.NODE
        elif name in torch_private.PASSING_OPS:
            role = _Role.PASSING
        elif _COMMUNICATING.match(name):
            role = _Role.COMMUNICATION
        elif _BACKEND_CALL.match(name):
            role = _Role.BACKEND_CALL
        elif (is_composite := self._private.is_composite(name)) is None:
            role = _Role.RANGE
        else:
            role = _Role.COMPOSITE if is_composite else _Role.OP
        found = self._roles[name] = role, op_type(name)
        return found


def _nesting(events: list[Any], kinds: Array, handle_of: Any) -> tuple[list[Any], list[int], list[int]]:
    """The events that begin something, the position of each one's end or -1, and the first to begin after that end."""
    starts, ends = np.flatnonzero(kinds == _KINDS["push"]), np.flatnonzero(kinds == _KINDS["pop"])
    pushes, pops = (list(map(events.__getitem__, positions.tolist())) for positions in (starts, ends))
    # An end can lack its beginning, if the observer could not read the op's shapes.
    push_handles, pop_handles = (np.fromiter(map(handle_of, each), np.int64, len(each)) for each in (pushes, pops))
    closes = np.append(ends, -1)[position_of(push_handles, pop_handles)]
    afters = np.where(closes < 0, len(starts), np.searchsorted(starts, closes))
    return pushes, closes.tolist(), np.maximum(afters, np.arange(1, len(starts) + 1)).tolist()
