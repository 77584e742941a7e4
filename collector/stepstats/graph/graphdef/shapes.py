"""Static shapes, from placeholders, constants and variables. `_output_shapes` is not read: edits leave it stale."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from stepstats.graph.graphdef.facts import BROADCASTING, PASSING, REDUCTIONS, UNARY, Facts, flag, number
from stepstats.graph.node import Node, Port
from stepstats.protos import TensorShapeProto


class Unknown:
    """A size that is not known in advance. Wherever the same instance stands, it is the same size."""


Dims = tuple[int | Unknown, ...]
Shape = Dims | None  # None if the rank is unknown.
_MAX_RANK = 254
_SCALARS_DECLARED_SINCE = 22  # Before this version of GraphDef, a placeholder's empty shape meant any shape.


class Shapes:
    """Works out only what it is asked for. `nodes` may change, so long as each name keeps its value."""

    def __init__(self, nodes: Mapping[str, Node], facts: Facts, version: int) -> None:
        self._nodes, self._facts, self._version = nodes, facts, version
        self._known: dict[str, Shape] = {}

    def of(self, port: Port) -> Shape:
        if port[0] not in self._known:
            pending = [port[0]]
            while pending:  # There is no rule for Merge, so no loop is followed round.
                node = self._nodes[pending[-1]]
                inputs = node.inputs if node.op in _RULES else ()
                if waiting := [name for name, _ in inputs if name not in self._known]:
                    pending += waiting
                elif pending.pop() not in self._known:
                    self._known[node.name] = self._infer(node)
        return self._known[port[0]]

    def integers(self, port: Port) -> tuple[int, ...]:
        """Raises LookupError unless it is a short constant."""
        value = self._facts.value(self._nodes[port[0]])
        if value is None or value.size > _MAX_RANK or value.dtype.kind != "i":
            raise LookupError(port)
        return tuple(value.ravel().tolist())

    def sizes(self, port: Port) -> Dims:
        """The value of a tensor that holds a shape: a constant, or the output of Shape. Raises LookupError."""
        node = self._nodes[port[0]]
        if node.op == "Shape" and self._facts.is_pure(node):
            return self.dims(node.inputs[0])
        return self.integers(port)

    def dims(self, port: Port) -> Dims:
        """Raises LookupError if the rank is unknown."""
        if (shape := self.of(port)) is None:
            raise LookupError(port)
        return shape

    def _infer(self, node: Node) -> Shape:
        if node.op in ("Placeholder", "PlaceholderV2") and "shape" in node.attr:
            shape = _declared(node.attr["shape"].shape)
            return shape if shape or self._version >= _SCALARS_DECLARED_SINCE else None
        if node.name in self._facts.feeds or not (self._facts.is_pure(node) or node.op in _IMPURE):
            return None
        if node.op == "Const":
            return _declared(node.attr["value"].tensor.tensor_shape) if "value" in node.attr else None
        try:
            return _RULES[node.op](self, node)
        except (LookupError, ValueError):  # Something is unknown, or the node is one that TensorFlow would refuse.
            return None

    def variable(self, node: Node) -> Shape:
        handle = self._nodes[node.inputs[0][0]]
        is_declared = handle.op == "VarHandleOp" and "shape" in handle.attr and handle.name not in self._facts.feeds
        return _declared(handle.attr["shape"].shape) if is_declared else None


def as_integers(shape: Shape) -> tuple[int, ...] | None:
    return None if shape is None or Unknown in map(type, shape) else cast(tuple[int, ...], shape)


def element_count(shape: Shape) -> int | None:
    return math.prod(known) if (known := as_integers(shape)) is not None else None


def broadcast(shapes: Sequence[Dims]) -> Dims:
    dims: list[int | Unknown] = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        stretched = set(sizes) - {1}
        stretched = {size for size in stretched if isinstance(size, int)} or stretched
        if len(stretched) > 1 and Unknown not in map(type, stretched):
            raise ValueError("the shapes do not broadcast")
        dims.append(Unknown() if len(stretched) > 1 else stretched.pop() if stretched else 1)
    return tuple(dims[::-1])


def _declared(message: TensorShapeProto) -> Shape:
    return None if message.unknown_rank else tuple(dim.size if dim.size >= 0 else Unknown() for dim in message.dim)


def _unknown(rank: int) -> Dims:
    return tuple(Unknown() for _ in range(rank))


def _first(shapes: Shapes, node: Node) -> Shape:
    return shapes.of(node.inputs[0])


def _broadcast(shapes: Shapes, node: Node) -> Shape:
    if "incompatible_shape_error" in node.attr and not flag(node, "incompatible_shape_error"):
        return None
    distinct = {shapes.dims(port) for port in node.inputs} - {()}
    return distinct.pop() if len(distinct) == 1 else broadcast(list(distinct))


def _given(index: int) -> Callable[[Shapes, Node], Shape]:
    def rule(shapes: Shapes, node: Node) -> Shape:
        sizes = shapes.sizes(node.inputs[index])
        return None if any(isinstance(size, int) and size < 0 for size in sizes) else sizes

    return rule


def _product(shapes: Shapes, node: Node) -> Shape:
    left, right = (shapes.of(port) or _unknown(2 if node.op == "MatMul" else 0) for port in node.inputs)
    rows = left[-1 if flag(node, "transpose_a") or flag(node, "adj_x") else -2]
    columns = right[-2 if flag(node, "transpose_b") or flag(node, "adj_y") else -1]
    return *broadcast([left[:-2], right[:-2]]), rows, columns


def _reshape(shapes: Shapes, node: Node) -> Shape:
    sizes, before = shapes.sizes(node.inputs[1]), shapes.of(node.inputs[0])
    if (known := as_integers(sizes)) is None or min(known, default=0) >= 0:
        return sizes
    missing: int | Unknown = Unknown()
    if before is not None and (rest := math.prod(size for size in known if size >= 0)):
        fixed = math.prod(size for size in before if isinstance(size, int))
        if fixed % rest == 0:
            missing = _times((fixed // rest, *(size for size in before if isinstance(size, Unknown))))
    return tuple(size if size >= 0 else missing for size in known)


def _reduce(shapes: Shapes, node: Node) -> Shape:
    dims = shapes.dims(node.inputs[0])
    axes = {range(len(dims))[axis] for axis in shapes.integers(node.inputs[1])}
    if flag(node, "keep_dims"):
        return tuple(1 if axis in axes else size for axis, size in enumerate(dims))
    return tuple(size for axis, size in enumerate(dims) if axis not in axes)


def _concat(shapes: Shapes, node: Node) -> Shape:
    parts = [shapes.dims(port) for port in node.inputs[:-1]]
    [axis] = (range(len(parts[0]))[axis] for axis in shapes.integers(node.inputs[-1]))
    return tuple(
        next((size for size in sizes if isinstance(size, int)), sizes[0]) if index != axis else _total(sizes)
        for index, sizes in enumerate(zip(*parts, strict=True))
    )


def _total(sizes: Dims) -> int | Unknown:
    rest = tuple(size for size in sizes if size != 0)
    return rest[0] if len(rest) == 1 else Unknown() if (known := as_integers(rest)) is None else sum(known)


def _inserted(dims: Dims, axis: int, size: int) -> Shape:
    axis = range(len(dims) + 1)[axis]
    return *dims[:axis], size, *dims[axis:]


def _squeeze(shapes: Shapes, node: Node) -> Shape:
    dims, listed = shapes.dims(node.inputs[0]), node.attr["squeeze_dims"].list.i if "squeeze_dims" in node.attr else ()
    if axes := {range(len(dims))[axis] for axis in listed}:
        return tuple(size for axis, size in enumerate(dims) if axis not in axes)
    return None if as_integers(dims) is None else tuple(size for size in dims if size != 1)


def _tile(shapes: Shapes, node: Node) -> Shape:
    pairs = zip(shapes.dims(node.inputs[0]), shapes.sizes(node.inputs[1]), strict=True)
    return tuple(map(_times, pairs))


def _times(sizes: Dims) -> int | Unknown:
    rest = tuple(size for size in sizes if size != 1)
    return rest[0] if len(rest) == 1 else Unknown() if (count := element_count(rest)) is None else count


def _pad(shapes: Shapes, node: Node) -> Shape:
    margins = shapes.integers(node.inputs[1])
    triples = zip(shapes.dims(node.inputs[0]), margins[::2], margins[1::2], strict=True)
    return tuple(map(_total, triples))


def _gather(shapes: Shapes, node: Node) -> Shape:
    dims = shapes.dims(node.inputs[0])
    [axis] = (range(len(dims))[axis] for axis in shapes.integers(node.inputs[2]))
    return None if number(node, "batch_dims") else (*dims[:axis], *shapes.dims(node.inputs[1]), *dims[axis + 1 :])


def _range(shapes: Shapes, node: Node) -> Shape:
    [start], [limit], [step] = map(shapes.integers, node.inputs)
    return (max(-((start - limit) // step), 0),) if step else None


def _window(shapes: Shapes, node: Node) -> Shape:
    """Return the output shape of a convolution or a pooling whose channels come last."""
    attrs = dict(node.attr)
    if "data_format" in attrs and attrs["data_format"].s != b"NHWC":
        return None
    batch, *sizes, channels = shapes.of(node.inputs[0]) or _unknown(4)
    window: Dims
    if node.op == "Conv2D":
        *sides, _, channels = shapes.dims(node.inputs[1])
        window = tuple(sides)
    else:
        window = tuple(attrs["ksize"].list.i[1:3])
        channels = channels if attrs["ksize"].list.i[3] == 1 else Unknown()
    dilations = attrs["dilations"].list.i[1:3] if "dilations" in attrs else (1, 1)
    found: list[int | Unknown] = []
    for size, width, stride, dilation in zip(sizes, window, attrs["strides"].list.i[1:3], dilations, strict=True):
        is_plain = stride > 0 and attrs["padding"].s in (b"SAME", b"VALID")
        if isinstance(size, Unknown) or isinstance(width, Unknown) or not is_plain:
            found.append(Unknown())
        else:
            span = size if attrs["padding"].s == b"SAME" else size - (width - 1) * dilation
            found.append(-(-span // stride))
    return batch, *found, channels


_RANDOM = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt")
_IMPURE = frozenset({"Switch", "ReadVariableOp", *_RANDOM})
# Each gives the shape of every output of its op.
_RULES: dict[str, Callable[[Shapes, Node], Shape]] = {
    **dict.fromkeys([*UNARY, *PASSING, "Cast", "BiasAdd", "AddN", "Snapshot", "Switch", "Conj", "ReverseV2"], _first),
    **dict.fromkeys(["ReluGrad", "TanhGrad", "SigmoidGrad", "Cumsum"], _first),
    **dict.fromkeys(BROADCASTING, _broadcast),
    **dict.fromkeys([*REDUCTIONS, "ArgMax", "ArgMin"], _reduce),
    **dict.fromkeys(["MatMul", "BatchMatMul", "BatchMatMulV2"], _product),
    **dict.fromkeys(["Fill", *_RANDOM], _given(0)),
    **dict.fromkeys(["Conv2D", "MaxPool", "AvgPool"], _window),
    **dict.fromkeys(["Size", "Rank"], lambda shapes, node: ()),
    **dict.fromkeys(["Pad", "PadV2"], _pad),
    "BroadcastTo": _given(1),
    "ConcatV2": _concat,
    "ExpandDims": lambda shapes, node: _inserted(shapes.dims(node.inputs[0]), shapes.integers(node.inputs[1])[0], 1),
    "GatherV2": _gather,
    "Pack": lambda shapes, node: _inserted(shapes.dims(node.inputs[0]), number(node, "axis"), len(node.inputs)),
    "Range": _range,
    "ReadVariableOp": Shapes.variable,
    "Reshape": _reshape,
    "Select": lambda shapes, node: shapes.of(node.inputs[1]),
    "Shape": lambda shapes, node: (len(shapes.dims(node.inputs[0])),),
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda shapes, node: tuple(shapes.dims(node.inputs[0])[i] for i in shapes.integers(node.inputs[1])),
}
