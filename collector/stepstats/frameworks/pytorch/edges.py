"""Gives the ops of forward their inputs and their call stacks.

Autograd's graph has an edge for each input that needs a gradient. The observer has only the shapes of the others, so
they are matched by shape: to the module's own tensors, to those that passed into it, and to the ops just before.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod

import torch

from stepstats.frameworks.pytorch.autograd_graph import Input
from stepstats.frameworks.pytorch.calls import Boundary, Value
from stepstats.frameworks.pytorch.modules import ModuleIndex
from stepstats.frameworks.pytorch.ops import Op, Result
from stepstats.frameworks.pytorch.places import Chain, Place
from stepstats.frameworks.stacks import RawStack
from stepstats.trace.model import BUFFER_OP, INPUT_OP, PARAMETER_OP, Phase

_JOINS = "aten.cat", "aten.stack"  # The observer has no shapes for a list of tensors.
_LOOK_BACK = 8
_ROUNDING = 512  # Of blocks on a GPU.
_Port = tuple[Op, int]


@dataclass(slots=True)
class _Call:
    values: list[Value] = field(default_factory=list)  # That its code can use, the latest last.
    unused: list[Op] = field(default_factory=list)  # Its own ops whose results nothing has used yet.
    ops: list[Op] = field(default_factory=list)
    weights_used: set[int] = field(default_factory=set)


class Sources:
    """An op for each tensor that is older than the step, made when something first uses it."""

    def __init__(self, index: ModuleIndex) -> None:
        self.ops: dict[object, Op] = {}
        self._index = index

    def of(self, tensor_id: int, result: Result, user: Op) -> Op:
        known = self._index.tensors.get(tensor_id)
        key = tensor_id if known else (tensor_id, result)
        if (op := self.ops.get(key)) is None:
            op = self.ops[key] = Op(INPUT_OP, user.start, user.start, user.ident, outputs=[result])
            op.place = Place(within=user.place.within)
            if known:
                tensor = known[2]
                op.kind, op.parameter = PARAMETER_OP if tensor.requires_grad else BUFFER_OP, tensor_id
                op.outputs = [(tensor.dtype, self._index.local_shape(tensor))]
        return op


class EdgeFinder:
    def __init__(
        self,
        index: ModuleIndex,
        path_of: Callable[[Chain], str],
        called: Iterable[str],
        exact: dict[Op, list[Input]],
        sources: Sources,
    ) -> None:
        self._index, self._path_of, self._exact, self._sources = index, path_of, exact, sources
        # By module and shape. A module that is never called has its tensors used by the one around it.
        self._weights: dict[tuple[str, object], list[tuple[int, bool]]] = {}
        called = {"", *called}
        for key, (path, _, tensor) in index.tensors.items():
            while path not in called:
                path = path.rpartition("/")[0]
            self._weights.setdefault((path, index.local_shape(tensor)), []).append((key, tensor.requires_grad))

    def link(self, ops: Sequence[Op], boundaries: Sequence[Boundary]) -> None:
        """Both are one thread's, in order."""
        calls, waiting = [_Call()], list(reversed(boundaries))
        stack: RawStack = ()
        for op in ops:
            while waiting and waiting[-1].time <= op.start:
                stack = waiting[-1].stack
                self._cross(waiting.pop(), calls)
            op.stack = stack
            if op.node is None and op.place.phase is not Phase.OPTIMIZER:
                if op.fused is None:
                    self._find_inputs(op, calls[-1])
                calls[-1].unused.append(op)
                calls[-1].ops.append(op)
        while waiting:
            self._cross(waiting.pop(), calls)

    def _cross(self, boundary: Boundary, calls: list[_Call]) -> None:
        call = calls[-1]
        for value in boundary.values:
            _find_producer(value, call)
        if boundary.is_entry:
            calls.append(_Call(list(boundary.values)))
        elif len(calls) > 1:
            calls.pop()
            calls[-1].values = list(boundary.alive)

    def _find_inputs(self, op: Op, call: _Call) -> None:
        exact, found = list(self._exact.get(op, ())), op.inputs
        # A scalar tensor looks like any argument that is no tensor, unless the op changes it.
        shapes = [tuple(shape) for at, shape in enumerate(op.shapes) if shape or (not at and op.kind.endswith("_"))]
        for position, shape in enumerate(shapes):
            for edge in exact:
                if edge.result[1] == shape:
                    exact.remove(edge)
                    found.append(self._port(edge, op))
                    break
            else:
                if port := self._by_shape(op, shape, call, shapes[position:]):
                    found.append(port)
        found += (self._port(edge, op) for edge in exact)
        if op.kind in _JOINS and not op.has_node:
            found += (self._use(value, op) for value in call.values if not value.is_used)
            found += ((each, 0) for each in call.unused[-_LOOK_BACK:])
        # It may have changed one of these inputs through a view.
        if call.ops and (previous := call.ops[-1]).kind.endswith("_") and (previous, 0) not in found:
            found.append((previous, -1))
        if call.unused:
            call.unused = [each for each in call.unused[-_LOOK_BACK:] if (each, 0) not in found]

    def _port(self, edge: Input, user: Op) -> _Port:
        return edge.producer or self._sources.of(edge.leaf, edge.result, user), edge.slot

    def _by_shape(
        self, op: Op, shape: tuple[int, ...], call: _Call, shapes_left: list[tuple[int, ...]]
    ) -> _Port | None:
        """`shapes_left` starts with this input's. If the graph has the op's edges, this input needs no gradient."""
        any_will_do = op not in self._exact
        for key, requires_grad in (
            self._weights.get((self._path_of(op.place.chain), shape), ()) if op.place.chain else ()
        ):
            if key not in call.weights_used and (any_will_do or not requires_grad):
                call.weights_used.add(key)
                return self._sources.of(key, (None, shape), op), 0

        values = [each for each in call.values if each.shape == shape and (any_will_do or not each.requires_grad)]
        values = [each for each in reversed(values) if each.producer not in op.inputs]
        # Operands are computed from left to right, so of the newest that the op may take, the oldest comes first.
        if fresh := [each for each in values if not each.is_used][: shapes_left.count(shape)]:
            return self._use(fresh[-1], op)
        for maker in call.unused[-len(shapes_left) :]:
            if (any_will_do or not maker.has_node) and (maker, 0) not in op.inputs and _may_have_made(maker, shape):
                maker.outputs = maker.outputs or [(None, shape)]
                return maker, 0
        if values:
            return self._use(values[0], op)
        for maker in reversed(call.ops[-_LOOK_BACK:]):
            if maker.outputs and maker.outputs[0][1] == shape and (any_will_do or not maker.has_node):
                return maker, 0
        return None

    def _use(self, value: Value, user: Op) -> _Port:
        value.is_used = True
        if value.producer is None:
            value.producer = self._sources.of(value.id, (value.dtype, value.shape), user), 0
        return value.producer


def _find_producer(value: Value, call: _Call) -> None:
    """Among the ops that the module has run, for a tensor that it passes on."""
    for maker in reversed(call.unused[-_LOOK_BACK:]):
        is_in_place = maker.kind.endswith("_")
        if (value.producer is None or is_in_place) and _may_have_made(maker, value.shape, value.dtype):
            slot = next((slot for slot, (_, shape) in enumerate(maker.outputs) if shape == value.shape), 0)
            if len(maker.outputs) <= 1:
                maker.outputs = [(value.dtype, value.shape)]
                call.unused.remove(maker)
            value.producer, value.is_used = (maker, slot), False
            return


def _may_have_made(op: Op, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> bool:
    if op.outputs:
        return any(known == shape for _, known in op.outputs)
    if op.kind.endswith("_"):
        return bool(op.shapes) and tuple(op.shapes[0]) == shape
    return not op.allocated or op.allocated >= prod(shape) * (dtype.itemsize if dtype else 1)


def complete_dtypes(ops: Iterable[Op]) -> None:
    """A result has the dtype of its op's first input, if the memory that the op took agrees."""
    for op in ops:
        if len(op.outputs) != 1 or op.outputs[0][0] is not None or not op.inputs:
            continue
        shape, (producer, slot) = op.outputs[0][1], op.inputs[0]
        dtype = producer.outputs[slot][0] if 0 <= slot < len(producer.outputs) else None
        if dtype is None or shape is None:
            continue
        if not op.allocated or 0 <= op.allocated - prod(shape) * dtype.itemsize < _ROUNDING:
            op.outputs = [(dtype, shape)]
