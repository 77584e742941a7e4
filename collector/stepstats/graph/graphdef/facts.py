"""What the passes may assume about a node. Whatever is not known to be harmless is left alone."""

import enum
import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from google.protobuf.unknown_fields import UnknownFieldSet

from stepstats.formats.files import read_bytes
from stepstats.graph.graphdef import tensors
from stepstats.graph.node import Node, Port
from stepstats.graph.partition.signatures import Signatures
from stepstats.protos import NodeDef
from stepstats.trace.table import Array

PURE_OPS = Path(__file__).with_name("pure_ops.json.gz")  # It also lists the names of their attributes.

UNARY = frozenset(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Invert IsFinite IsInf IsNan "  # noqa: SIM905
    "LeakyRelu Log Log1p LogicalNot LogSoftmax Neg OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign "
    "Sin Sinh Softmax Softplus Softsign Sqrt Square Tan Tanh ZerosLike".split()
)
COMPARISONS = frozenset({"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"})
BROADCASTING = COMPARISONS | frozenset(
    "Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Div DivNoNan FloorDiv FloorMod LogicalAnd LogicalOr Maximum "  # noqa: SIM905
    "Minimum Mod Mul Pow RealDiv SelectV2 SquaredDifference Sub TruncateDiv TruncateMod".split()
)
REDUCTIONS = frozenset({"Sum", "Mean", "Prod", "Max", "Min", "All", "Any"})
PASSING = frozenset({"Identity", "StopGradient", "PreventGradient"})
SOURCES = frozenset({"Placeholder", "PlaceholderV2", "_Arg"})  # Alive, and outside every loop.

# These never hand back the memory of an input.
_ALLOCATING = UNARY | BROADCASTING | {"MatMul", "BatchMatMulV2", "Conv2D", "BiasAdd", "Shape", "Size", "Rank", "Fill"}
_BRANCHING = ("Switch", "SwitchN", "Recv")
# Underscored attributes that are only notes. Any other may ask for a kernel, a compiler or a cluster.
NOTES = frozenset({"_output_shapes", "_has_manual_control_dependencies", "_handle_dtypes", "_handle_shapes"})
_HARMLESS = NOTES | {"_class", "_user_specified_name", "_gradient_op_type", "_acd_function_control_output"}


class _Outputs(enum.Enum):
    VALUES = enum.auto()
    REFERENCES = enum.auto()
    UNKNOWN = enum.auto()


class Facts:
    """Lasts for all the passes over one graph. Nodes share their attributes, so the answers are kept by those."""

    def __init__(self, signatures: Signatures, keep: Collection[str], feeds: Collection[str]) -> None:
        self.keep, self.feeds = frozenset(keep), frozenset(feeds)
        self.signatures = signatures
        self._allowed = _allowed_attrs()
        # Each entry holds its message, whose id could otherwise be given to another.
        self._plain: dict[int, tuple[NodeDef, str, bool]] = {}
        self._outputs_by_op: dict[str, _Outputs] = {}
        self._values: dict[int, tuple[NodeDef, Array | None]] = {}
        self._fingerprints: dict[int, tuple[NodeDef, object]] = {}

    def is_pure(self, node: Node) -> bool:
        """Its outputs depend on its inputs alone, it does nothing else, and we understand all of it."""
        entry = self._plain.get(id(node.source))
        if entry is None or entry[1] != node.op:
            allowed = self._allowed.get(node.op)
            is_plain = allowed is not None and allowed.issuperset(node.attr) and not has_unknown_fields(node)
            entry = self._plain[id(node.source)] = node.source, node.op, is_plain
        return entry[2] and node.name not in self.feeds

    def is_free(self, node: Node) -> bool:
        """It may be replaced or removed."""
        return node.name not in self.keep and self.is_pure(node)

    def value(self, node: Node) -> Array | None:
        """Return the value of a Const node, or None if it is not known."""
        if node.op != "Const" or not self.is_pure(node):
            return None
        if (entry := self._values.get(id(node.source))) is None:
            attr = node.attr.get("value")
            entry = self._values[id(node.source)] = node.source, None if attr is None else tensors.to_array(attr.tensor)
        return entry[1]

    def constant(self, name: str, value: Array, controls: tuple[str, ...], like: Node) -> Node:
        """A new Const, placed with `like`."""
        source = tensors.constant_attrs(value)
        if "_class" in like.attr:
            source.attr["_class"].CopyFrom(like.attr["_class"])
        self._values[id(source)], self._plain[id(source)] = (source, value), (source, "Const", True)
        return Node(name, "Const", (), controls, like.device, source)

    def fingerprint(self, node: Node) -> object:
        """Equal for equal attributes, however a constant is encoded."""
        if (entry := self._fingerprints.get(id(node.source))) is None:
            value, attrs = self.value(node), node.attr
            content: object = None
            if value is not None:
                single = tensors.only_element(value)
                content = (
                    value.dtype,
                    value.shape,
                    hashlib.sha256((value if single is None else single).tobytes()).digest(),
                )
            ignored = NOTES if value is None else NOTES | {"value", "dtype"}
            rest = [(key, attrs[key].SerializeToString(deterministic=True)) for key in attrs if key not in ignored]
            entry = self._fingerprints[id(node.source)] = node.source, (content, frozenset(rest))
        return entry[1]

    def can_wait_on(self, producer: Node) -> bool:
        """Whether a control edge from it says as much as a data edge. It does not say which branch a Switch took."""
        if producer.op in SOURCES or self.is_pure(producer):
            return True
        return not (
            producer.name in self.feeds
            or producer.op.endswith(_BRANCHING)
            or self._outputs(producer) == _Outputs.UNKNOWN
        )

    def mutable(self, nodes: Mapping[str, Node]) -> set[str]:
        """The nodes whose outputs may share memory with something that is written to, as old variables are."""
        found: set[str] = set()
        others = [node for node in nodes.values() if node.op not in self._allowed and node.op not in SOURCES]
        pending = [node.inputs[0][0] for node in others if "Inplace" in node.op and node.inputs]
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += [each for each, _ in nodes[name].inputs if nodes[name].op not in _ALLOCATING]
        found.update(node.name for node in others if self._outputs(node) != _Outputs.VALUES)
        if found:
            for node in nodes.values():
                if node.op not in _ALLOCATING and any(name in found for name, _ in node.inputs):
                    found.add(node.name)
        return found

    def _outputs(self, node: Node) -> _Outputs:
        if (known := self._outputs_by_op.get(node.op)) is None:
            signature = self.signatures.of(node, "CPU")
            if not any(slot.argument for slot in (*signature.inputs, *signature.outputs)):
                return _Outputs.UNKNOWN
            known = _Outputs.REFERENCES if any(slot.is_reference for slot in signature.outputs) else _Outputs.VALUES
            self._outputs_by_op[node.op] = known
        return known


def has_unknown_fields(node: Node) -> bool:
    return len(UnknownFieldSet(node.source)) > 0


def waits_of(nodes: Mapping[str, Node], ports: Collection[Port]) -> list[str]:
    """The control inputs that stand for these data inputs. A constant only passes on what it waits for."""
    found: list[str] = []
    for name, _ in ports:
        found += nodes[name].controls if nodes[name].op == "Const" else (name,)
    return found


def flag(node: Node, key: str) -> bool:
    return key in node.attr and node.attr[key].b


def number(node: Node, key: str, default: int = 0) -> int:
    return node.attr[key].i if key in node.attr else default


def data_type(node: Node, key: str = "T", default: int = 0) -> int:
    return node.attr[key].type if key in node.attr else default


@functools.cache
def _allowed_attrs() -> Mapping[str, frozenset[str]]:
    return {op: _HARMLESS.union(attrs) for op, attrs in json.loads(read_bytes(PURE_OPS)).items()}
