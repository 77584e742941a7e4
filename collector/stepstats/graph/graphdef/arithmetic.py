"""Algebra that holds for every input, NaN and infinities included. So `x * 0` and `x - x` stay as they are."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Container, Sequence

import numpy as np

from stepstats.graph.graphdef.facts import COMPARISONS, PASSING, REDUCTIONS, SOURCES, data_type, flag, waits_of
from stepstats.graph.graphdef.shapes import Shapes
from stepstats.graph.graphdef.tensors import NUMPY_TYPES, only_element, type_attrs
from stepstats.graph.model import Graph
from stepstats.graph.node import Node, Port
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import MAX_INHERITED, Sweep, feeding, unique
from stepstats.protos import AttrValue
from stepstats.trace.table import Array

_ADDS = frozenset({"Add", "AddV2"})
# An op's neutral operand, and the sides on which it may stand.
_NEUTRAL = {
    **dict.fromkeys([*_ADDS, "LogicalOr", "BitwiseOr", "BitwiseXor"], (0, (1, 0))),
    **dict.fromkeys(["Mul", "LogicalAnd"], (1, (1, 0))),
    **dict.fromkeys(["Div", "RealDiv", "Pow"], (1, (1,))),
    **dict.fromkeys(["Sub", "BiasAdd"], (0, (1,))),
}
_SELF_INVERSE = frozenset({"Neg", "LogicalNot", "Invert", "Conj"})
_IDEMPOTENT = frozenset({"Abs", "Ceil", "Floor", "Relu", "Relu6", "Rint", "Round", "Sign"})
_OPPOSITES = {"Equal": "NotEqual", "Less": "GreaterEqual", "Greater": "LessEqual"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_FLOAT, _DOUBLE, _INT32 = 1, 2, 3
_MAX_EXPONENT = 8  # Of a power of two that is moved past another factor.
_MAX_COMBINED_BYTES = 1 << 20
# Given -0.0 for 0.0, these give an equal result.
_BLIND_TO_SIGNED_ZERO = (
    _ADDS
    | COMPARISONS
    | PASSING
    | REDUCTIONS
    | SOURCES
    | _IDEMPOTENT
    | frozenset(
        "AddN ArgMax ArgMin AvgPool BatchMatMul BatchMatMulV2 BiasAdd BroadcastTo Cast ConcatV2 Conv2D Cos Elu Enter "  # noqa: SIM905
        "Erf Exit Exp ExpandDims GatherV2 LeakyRelu Log LogSoftmax MatMul Maximum MaxPool Merge Minimum Mul Neg "
        "NextIteration Pack Pad Reshape Select SelectV2 Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt Square "
        "SquaredDifference Squeeze StridedSlice Sub Switch Tanh Tile Transpose Unpack".split()
    )
)


def simplify(graph: Graph, context: Context, reassociate: bool) -> Graph:
    return _Simplifier(graph, context, reassociate).run()


class _Simplifier:
    """Each rule returns whether it has changed the node."""

    def __init__(self, graph: Graph, context: Context, reassociate: bool) -> None:
        self._sweep, self._facts, self._reassociate = Sweep(graph, context.check_deadline), context.facts, reassociate
        self._nodes = self._sweep.nodes
        self._shapes = Shapes(self._nodes, self._facts, graph.header.versions.producer)
        self._mutable = self._facts.mutable(graph.nodes)

    def run(self) -> Graph:
        for node in self._sweep:
            if (rules := _RULES.get(node.op)) and self._facts.is_free(node) and node.name not in self._mutable:
                if self._mutable and any(name in self._mutable for name, _ in node.inputs):
                    continue  # `variable + 0` is how one takes a copy.
                for rule in rules:
                    if rule(self, node):
                        break
        return self._sweep.finish(self._facts.is_free)

    def neutral(self, node: Node) -> bool:
        neutral, sides = _NEUTRAL[node.op]
        for side in sides if len(node.inputs) == 2 else ():
            value, other = self._value(node.inputs[side]), node.inputs[1 - side]
            if value is None or value.dtype.kind == "c" or not value.size or value.flat[0] != neutral:
                continue
            if (single := only_element(value)) is None:
                continue
            # -0.0 + 0.0 is 0.0, which a later division would show.
            loses_sign = value.dtype.kind == "f" and not neutral and np.signbit(single) == (node.op == "Sub")
            if loses_sign and node.name in self._sign_of_zero_matters:
                continue
            if node.op == "BiasAdd" or self._stretches_nothing(value, other):
                return self._forward(node, other, [node.inputs[side]])
        return False

    def cheaper_op(self, node: Node) -> bool:
        """`x * -1` is `-x`, and `x ** 2` its square."""
        operand, op = (-1, "Neg") if node.op == "Mul" else (2, "Square")
        for side in ((1, 0) if node.op == "Mul" else (1,)) if len(node.inputs) == 2 else ():
            value = self._value(node.inputs[side])
            if value is not None and not value.ndim and data_type(node) in (_FLOAT, _DOUBLE) and value == operand:
                return self._become(node, op, (node.inputs[1 - side],), waits_of(self._nodes, [node.inputs[side]]))
        return False

    def constants_together(self, node: Node) -> bool:
        """`a * (x * b)` is `x * (a * b)`."""
        ops = {"Mul"} if node.op == "Mul" else _ADDS
        if (outer := self._with_constant(node)) is None or (inner_node := self._producer(outer[0], ops)) is None:
            return False
        if (inner := self._with_constant(inner_node)) is None or self._uses[inner_node.name] != 1:
            return False
        (_, outer_port, first), (operand, inner_port, second) = outer, inner
        if first.dtype != second.dtype or max(first.nbytes, second.nbytes) > _MAX_COMBINED_BYTES:
            return False
        if (first.ndim and second.ndim and first.shape != second.shape) or first.dtype.kind not in "fiu":
            return False
        with np.errstate(all="ignore"):
            combined = np.asarray(first * second if node.op == "Mul" else first + second)
        if first.dtype.kind == "f" and not self._may_round_as(node, first, second, combined):
            return False
        waits = unique(waits_of(self._nodes, [outer_port, inner_port]))
        constant = self._facts.constant(self._sweep.names.like(f"{node.name}/combined"), combined, waits, node)
        inputs = operand, (self._sweep.put(constant).name, 0)
        self._sweep.put(node._replace(inputs=inputs, controls=unique((*node.controls, *inner_node.controls))))
        return True

    def without_negation(self, node: Node) -> bool:
        """`a + -b` is `a - b`, and the square of `-x` is that of `x`."""
        is_unary = node.op in ("Square", "Abs")
        for side in (0,) if is_unary else (1,) if node.op == "Sub" else (1, 0):
            if len(node.inputs) == (1 if is_unary else 2) and (negation := self._producer(node.inputs[side], {"Neg"})):
                inputs = (negation.inputs[0],) if is_unary else (node.inputs[1 - side], negation.inputs[0])
                op = node.op if is_unary else "AddV2" if node.op == "Sub" else "Sub"
                return self._become(node, op, inputs, list(negation.controls))
        return False

    def repeated(self, node: Node) -> bool:
        if not node.inputs or (inner := self._producer(node.inputs[0], {node.op})) is None:
            return False
        if node.op in _IDEMPOTENT:
            return self._forward(node, node.inputs[0])
        return self._forward(node, inner.inputs[0], waits=inner.controls)

    def opposite_comparison(self, node: Node) -> bool:
        inner = self._producer(node.inputs[0], _OPPOSITES.keys()) if node.inputs else None
        if inner is None or self._uses[inner.name] != 1 or inner.device != node.device:
            return False
        dtype = NUMPY_TYPES.get(data_type(inner))
        if dtype is None or (dtype.kind not in "iu" and inner.op not in ("Equal", "NotEqual")):  # NaN is neither.
            return False
        controls = unique((*node.controls, *inner.controls))
        self._sweep.put(inner._replace(name=node.name, op=_OPPOSITES[inner.op], controls=controls))
        return True

    def transpose(self, node: Node) -> bool:
        if (order := self._permutation(node)) is None:
            return False
        if order == sorted(order):
            return self._forward(node, node.inputs[0], node.inputs[1:])
        inner = self._producer(node.inputs[0], {"Transpose"})
        if inner is None or (first := self._permutation(inner)) is None or len(first) != len(order):
            return False
        if [first[axis] for axis in order] != sorted(order):
            return False
        return self._forward(node, inner.inputs[0], [node.inputs[1], inner.inputs[1]], inner.controls)

    def transposed_operand(self, node: Node) -> bool:
        for side, key in enumerate(("transpose_a", "transpose_b") if len(node.inputs) == 2 else ()):
            if (inner := self._producer(node.inputs[side], {"Transpose"})) and self._permutation(inner) == [1, 0]:
                inputs = (inner.inputs[0], node.inputs[1]) if side == 0 else (node.inputs[0], inner.inputs[0])
                controls = unique((*node.controls, *inner.controls, *waits_of(self._nodes, inner.inputs[1:])))
                flipped = node.with_attrs(**{key: AttrValue(b=not flag(node, key))})
                self._sweep.put(flipped._replace(inputs=inputs, controls=controls))
                return True
        return False

    def same_shape(self, node: Node) -> bool:
        """It moves no element if the shape stays as it is."""
        if not node.inputs or (after := self._shapes.of((node.name, 0))) is None:
            return False
        if after != self._shapes.of(node.inputs[0]) or not all(map(self._can_go, node.inputs[1:])):
            return False
        return self._forward(node, node.inputs[0], node.inputs[1:])

    def broadcast_gradient(self, node: Node) -> bool:
        """A broadcast's gradient sums over axes that it works out from two shapes, and reshapes to one of those."""
        total = self._producer(node.inputs[0], {"Sum"}) if len(node.inputs) == 2 else None
        finder = total and len(total.inputs) == 2 and self._producer(total.inputs[1], {"BroadcastGradientArgs"})
        if not total or not finder or len(finder.inputs) != 2 or self._uses[total.name] != 1:
            return False
        try:
            source, target = self._shapes.dims(total.inputs[0]), self._shapes.sizes(node.inputs[1])
            both = [self._shapes.sizes(port) for port in finder.inputs]
        except LookupError:
            return False
        if both[total.inputs[1][1] > 0] != target or len(source) != max(map(len, both)):
            return False
        pairs = list(zip(source, (1,) * (len(source) - len(target)) + target, strict=True))
        if any(size != wanted != 1 for size, wanted in pairs):
            return False
        waits = (*total.controls, *finder.controls, *waits_of(self._nodes, finder.inputs))
        if source == target:
            return self._forward(node, total.inputs[0], node.inputs[1:], waits)
        axes = [axis for axis, (_, wanted) in enumerate(pairs) if wanted == 1]
        value = np.array(axes, NUMPY_TYPES[data_type(total, "Tidx", _INT32)])
        name = self._sweep.names.like(f"{total.name}/axes")
        # In a loop, a constant needs an edge to put it there. Elsewhere that would only keep it from being shared.
        self._sweep.put(self._facts.constant(name, value, unique(waits) if self._has_loops else (), total))
        name = self._sweep.put(
            total.with_attrs(_output_shapes=None)._replace(
                name=self._sweep.names.like(f"{total.name}/fixed"),
                inputs=(total.inputs[0], (name, 0)),
                controls=unique(waits),
            )
        ).name
        self._sweep.put(node._replace(inputs=((name, 0), node.inputs[1])))
        return True

    def reshape_of_reshape(self, node: Node) -> bool:
        inner = self._producer(node.inputs[0], {"Reshape", "Squeeze", "ExpandDims"}) if len(node.inputs) == 2 else None
        if inner is None or any(self._value(port) is None for port in inner.inputs[1:]):
            return False
        controls = unique((*node.controls, *inner.controls, *waits_of(self._nodes, inner.inputs[1:])))
        self._sweep.put(node._replace(inputs=(inner.inputs[0], node.inputs[1]), controls=controls))
        return True

    def same_type(self, node: Node) -> bool:
        keys = ("SrcT", "DstT") if node.op == "Cast" else ("T", "type")
        is_same = len(node.inputs) == 1 and data_type(node, keys[0]) == data_type(node, keys[1]) != 0
        return is_same and self._forward(node, node.inputs[0], type_key=keys[0])

    def single_operand(self, node: Node) -> bool:
        return len(node.inputs) == 1 and self._forward(node, node.inputs[0])

    def _forward(
        self, node: Node, port: Port, constants: Sequence[Port] = (), waits: tuple[str, ...] = (), type_key: str = "T"
    ) -> bool:
        """It becomes an Identity that waits for all that it did. If that is nothing, its consumers skip it."""
        controls = unique((*node.controls, *waits, *waits_of(self._nodes, constants)))
        dtype = data_type(node, type_key) or self._facts.signatures.of(node, "CPU").output(0).dtype
        if not dtype:
            return False
        source = type_attrs(T=dtype)
        if "_class" in node.attr:
            source.attr["_class"].CopyFrom(node.attr["_class"])
        self._sweep.put(Node(node.name, "Identity", (port,), controls, node.device, source))
        if not controls:
            self._sweep.moved_outputs[node.name, 0] = port
            self._sweep.skip(node.name)
        return True

    def _become(self, node: Node, op: str, inputs: tuple[Port, ...], waits: list[str]) -> bool:
        new = node._replace(op=op, inputs=inputs, controls=unique((*node.controls, *waits)))
        kernels = (
            [self._facts.signatures.of(each, kind).has_kernel for each in (node, new)] for kind in ("CPU", "GPU")
        )
        if any(had and not has for had, has in kernels):
            return False
        self._sweep.put(new)
        return True

    def _value(self, port: Port) -> Array | None:
        node = self._nodes[port[0]]
        is_usable = node.op == "Const" and not port[1] and len(node.controls) <= MAX_INHERITED
        return self._facts.value(node) if is_usable else None

    def _can_go(self, port: Port) -> bool:
        node = self._nodes[port[0]]
        return self._facts.is_pure(node) and len(node.controls) <= MAX_INHERITED

    def _producer(self, port: Port, ops: Container[str]) -> Node | None:
        node = self._nodes[port[0]]
        if node.op not in ops or not node.inputs or not self._facts.is_pure(node):
            return None
        is_crowded = len(node.controls) > MAX_INHERITED
        return None if is_crowded or any(name in self._mutable for name, _ in node.inputs) else node

    def _with_constant(self, node: Node) -> tuple[Port, Port, Array] | None:
        """Return a binary node's other operand, its constant operand and that constant's value, if it has one."""
        for side in (1, 0) if len(node.inputs) == 2 else ():
            if (value := self._value(node.inputs[side])) is not None:
                return node.inputs[1 - side], node.inputs[side], value
        return None

    def _permutation(self, node: Node) -> list[int] | None:
        value = self._value(node.inputs[1]) if len(node.inputs) == 2 else None
        if value is None or value.ndim != 1 or value.size > 256:
            return None
        order: list[int] = value.tolist()
        return order if sorted(order) == list(range(len(order))) else None

    def _stretches_nothing(self, constant: Array, operand: Port) -> bool:
        if not constant.ndim:
            return True
        shape = self._shapes.of(operand)
        if shape is None or len(shape) < constant.ndim:
            return False
        return all(size in (1, other) for size, other in zip(constant.shape[::-1], shape[::-1], strict=False))

    def _may_round_as(self, node: Node, first: Array, second: Array, combined: Array) -> bool:
        """A power of two only moves the exponent, so the digits are the same wherever it is applied."""
        size = np.abs(combined)
        if not (np.isfinite(size) & (size >= np.finfo(size.dtype).tiny)).all():
            return False
        if self._reassociate:
            return True
        factors = (only_element(first), only_element(second))
        parts = (math.frexp(abs(float(factor))) for factor in factors if factor is not None)
        is_exact = any(digits == 0.5 and abs(exponent - 1) <= _MAX_EXPONENT for digits, exponent in parts)
        return is_exact and node.op == "Mul" and data_type(node) in (_FLOAT, _DOUBLE)

    @functools.cached_property
    def _sign_of_zero_matters(self) -> set[str]:
        return feeding(self._sweep.graph, lambda node: node.op not in _BLIND_TO_SIGNED_ZERO)

    @functools.cached_property
    def _has_loops(self) -> bool:
        return any(node.op.endswith("Enter") for node in self._sweep.graph)

    @functools.cached_property
    def _uses(self) -> Counter[str]:
        uses = Counter(name for node in self._sweep.graph for name, _ in node.inputs)
        uses.update(self._facts.keep)
        return uses


def _rules() -> dict[str, list[Callable[[_Simplifier, Node], bool]]]:
    rules: dict[str, list[Callable[[_Simplifier, Node], bool]]] = {}
    for rule, ops in (
        (_Simplifier.neutral, _NEUTRAL),
        (_Simplifier.constants_together, {"Mul", *_ADDS}),
        (_Simplifier.cheaper_op, {"Mul", "Pow"}),
        (_Simplifier.repeated, _SELF_INVERSE | _IDEMPOTENT),
        (_Simplifier.without_negation, {"Sub", "Square", "Abs", *_ADDS}),
        (_Simplifier.opposite_comparison, {"LogicalNot"}),
        (_Simplifier.transpose, {"Transpose"}),
        (_Simplifier.transposed_operand, {"MatMul"}),
        (_Simplifier.same_shape, {"Reshape", "BroadcastTo", "Tile", "Squeeze", "Pad"}),
        (_Simplifier.broadcast_gradient, {"Reshape"}),
        (_Simplifier.reshape_of_reshape, {"Reshape"}),
        (_Simplifier.same_type, {"Cast", "Bitcast"}),
        (_Simplifier.single_operand, {"AddN"}),
    ):
        for op in ops:
            rules.setdefault(op, []).append(rule)
    return rules


_RULES = _rules()
