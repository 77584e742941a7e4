"""Replaces nodes whose values are known in advance with constants."""

import math

import numpy as np

from stepstats.graph.graphdef import kernels
from stepstats.graph.graphdef.facts import BROADCASTING, data_type, waits_of
from stepstats.graph.graphdef.shapes import Shapes, Unknown, element_count
from stepstats.graph.graphdef.tensors import NUMPY_TYPES, listed_element
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import MAX_INHERITED, Sweep, feeding, unique
from stepstats.trace.table import Array

_MEASURING = frozenset({"Shape", "ShapeN", "Size", "Rank"})
_PRODUCTS = frozenset({"MatMul", "BatchMatMul", "BatchMatMulV2"})
# Their outputs can be far larger than their inputs, so their sizes are worked out first.
_GROWING = BROADCASTING | _PRODUCTS | {"Fill", "BroadcastTo", "Tile", "Range", "GatherV2", "Pad", "PadV2"}
_MAX_MULTIPLICATIONS = 1 << 30
_MAX_SWEEP_BYTES = 512 << 20  # The steps towards a result are held until the sweep ends.


def fold(graph: Graph, context: Context, max_bytes: int, max_growth_bytes: int) -> Graph:
    return _Folder(graph, context, max_bytes, max_growth_bytes).run()


class _Folder:
    def __init__(self, graph: Graph, context: Context, max_bytes: int, max_growth_bytes: int) -> None:
        self._sweep, self._facts = Sweep(graph, context.check_deadline), context.facts
        self._shapes = Shapes(self._sweep.nodes, self._facts, graph.header.versions.producer)
        self._mutable = self._facts.mutable(graph.nodes)
        self._max_bytes, self._max_growth_bytes, self._room = max_bytes, max_growth_bytes, _MAX_SWEEP_BYTES
        self._exact: set[str] | None = None

    def run(self) -> Graph:
        sweep, facts, nodes = self._sweep, self._facts, self._sweep.nodes
        for node in sweep:
            if not node.inputs or not (node.op in kernels.FOLDABLE or node.op in _MEASURING):
                continue
            first = nodes[node.inputs[0][0]].op
            is_candidate = first == "Const" or node.op in _MEASURING or (first, node.op) == ("Shape", "StridedSlice")
            if is_candidate and facts.is_free(node) and node.name not in self._mutable and self._room > 0:
                if node.op in _MEASURING:
                    self._fold_sizes(node)
                elif first == "Shape":
                    self._fold_part_of_shape(node)
                else:
                    self._fold_values(node)
        return sweep.finish(facts.is_free, drop_all_unused=True)

    def _fold_values(self, node: Node) -> None:
        inputs = self._values(node, 0)
        if inputs is None or (input_bytes := sum(value.nbytes for value in inputs)) > self._max_bytes:
            return
        if kernels.is_approximate(node) and node.name in self._must_be_exact():
            return
        if node.op in _GROWING and not self._is_small(node, inputs):
            return
        if (outputs := kernels.evaluate(node, inputs)) is None:
            return
        size = sum(value.nbytes for value in outputs)
        # What repeats one value is stored as one value.
        stored = sum(map(_stored_bytes, outputs)) - sum(map(_stored_bytes, inputs))
        if size <= self._max_bytes and stored <= self._max_growth_bytes:
            self._room -= size + input_bytes
            self._replace(node, outputs, waits_of(self._sweep.nodes, node.inputs))

    def _fold_sizes(self, node: Node) -> None:
        sizes: list[object] = []
        for port in node.inputs:
            producer, shape = self._sweep.nodes[port[0]], self._shapes.of(port)
            count = element_count(shape)
            if shape is None or (count is None and node.op != "Rank") or not self._facts.can_wait_on(producer):
                return
            sizes.append(len(shape) if node.op == "Rank" else count if node.op == "Size" else shape)
        try:
            outputs = [kernels.sizes_as(node, each) for each in sizes]
        except (OverflowError, LookupError):
            return
        self._replace(node, outputs, waits_of(self._sweep.nodes, node.inputs))

    def _fold_part_of_shape(self, node: Node) -> None:
        """`tf.shape(x)[1]` may be known although the batch size is not."""
        measure, bounds = self._sweep.nodes[node.inputs[0][0]], self._values(node, 1)
        if bounds is None or not measure.inputs or not self._facts.is_pure(measure):
            return
        if (shape := self._shapes.of(measure.inputs[0])) is None:
            return
        try:
            sizes = kernels.sizes_as(measure, [-1 if isinstance(size, Unknown) else size for size in shape])
        except (OverflowError, LookupError):
            return
        if (outputs := kernels.evaluate(node, [sizes, *bounds])) is not None and (outputs[0] >= 0).all():
            self._replace(node, outputs, waits_of(self._sweep.nodes, node.inputs))

    def _values(self, node: Node, first: int) -> list[Array] | None:
        values = []
        for name, index in node.inputs[first:]:
            producer = self._sweep.nodes[name]
            is_crowded = len(producer.controls) > MAX_INHERITED + len(node.controls)
            if index or is_crowded or name in self._mutable or (value := self._facts.value(producer)) is None:
                return None
            values.append(value)
        return values

    def _is_small(self, node: Node, inputs: list[Array]) -> bool:
        if node.op in BROADCASTING and len({value.shape for value in inputs} - {()}) <= 1:
            return True
        count = element_count(self._shapes.of((node.name, 0)))
        item_bytes = NUMPY_TYPES.get(data_type(node), inputs[0].dtype).itemsize
        if count is None or count * item_bytes > self._max_bytes:
            return False
        return node.op not in _PRODUCTS or math.sqrt(count * inputs[0].size * inputs[1].size) <= _MAX_MULTIPLICATIONS

    def _must_be_exact(self) -> set[str]:
        """In `ceil(log(8) / log(2))`, TensorFlow's own rounding decides the result, so only it may compute the log."""
        if self._exact is None:
            graph, constants = self._sweep.graph, set()
            for node in graph:
                is_fixed = all(name in constants for name, _ in node.inputs) and self._facts.is_pure(node)
                if is_fixed or node.op in _MEASURING:
                    constants.add(node.name)
            self._exact = feeding(graph, lambda node: node.name in constants and _is_discontinuous(node))
        return self._exact

    def _replace(self, node: Node, outputs: list[Array], waits: list[str]) -> None:
        """The constants wait for all that the node did, which also keeps them in its branch and its loop."""
        sweep, controls = self._sweep, unique((*waits, *node.controls))
        if len(controls) > MAX_INHERITED + len(node.controls) or not outputs:
            return
        sweep.put(self._facts.constant(node.name, outputs[0], controls, node))
        for index, value in enumerate(outputs[1:], 1):
            name = sweep.names.like(f"{node.name}/output_{index}")
            sweep.put(self._facts.constant(name, value, controls, node))
            sweep.moved_outputs[node.name, index] = name, 0


def _is_discontinuous(node: Node) -> bool:
    if node.op == "Cast":
        return NUMPY_TYPES.get(data_type(node, "DstT"), np.dtype(float)).kind != "f"
    return node.op in kernels.DISCONTINUOUS


def _stored_bytes(value: Array) -> int:
    single = listed_element(value) if value.nbytes > 1024 else None
    return value.nbytes if single is None else value.itemsize
