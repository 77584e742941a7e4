"""The types of a node's ports, and which of them are in host memory.

A GraphDef says neither: both come from TensorFlow's registries, of which `scripts.generate_op_table` keeps a digest.
"""

import functools
import gzip
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stepstats.errors import InputError
from stepstats.graph.functions import FunctionLibrary
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.protos import AttrValue, OpDef

TABLE = Path(__file__).with_name("ops.json.gz")
UNKNOWN_TYPE, FLOAT, INT32, STRING, RESOURCE = 0, 1, 3, 7, 20  # These are values of TensorFlow's DataType.
OUTPUT_TYPES = "_output_types"  # An attribute by which an op of no registry can declare them.

_REFERENCE_OFFSET = 100  # DT_FLOAT_REF is DT_FLOAT + 100.
_MAX_PORTS = 1_000_000
_COMPILED_DEVICES = ("TPU", "XLA_CPU", "XLA_GPU")
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall", "SymbolicGradient", "While", "StatelessWhile"})
_FORCED_TO_HOST = "_input_hostmem", "_output_hostmem"

_Values = Mapping[str, tuple[int, ...]]  # Of the attributes that give types and counts.


class Slot(NamedTuple):
    """One input or output."""

    dtype: int = UNKNOWN_TYPE
    on_host: bool = False
    is_reference: bool = False
    argument: str = ""  # A list of tensors is one argument,
    position: int = 0  # and this is the place in it.


UNKNOWN_SLOT = Slot()


class Signature(NamedTuple):
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    has_kernel: bool = True  # False only where TensorFlow is known to have none for this type of device.

    def input(self, index: int) -> Slot:
        return self.inputs[index] if index < len(self.inputs) else UNKNOWN_SLOT

    def output(self, index: int) -> Slot:
        return self.outputs[index] if index < len(self.outputs) else UNKNOWN_SLOT


def is_on_host(dtype: int, device_type: str, ints_on_device: bool = False) -> bool:
    """The rule wherever no kernel has a say."""
    return dtype in (STRING, RESOURCE) or (
        dtype == INT32 and not ints_on_device and device_type not in _COMPILED_DEVICES
    )


class Signatures:
    """The signatures of TensorFlow's ops and of a graph's functions. Any other op has what its attributes suggest."""

    def __init__(self, graph: Graph) -> None:
        self._functions = FunctionLibrary(graph.library).functions
        self._ops: dict[str, tuple[dict[str, Any] | None, tuple[str, ...]]] = {}
        self._known: dict[tuple[Any, ...], Signature] = {}

    def of(self, node: Node, device_type: str) -> Signature:
        op, keys = self._ops.get(node.op) or self._look_up(node.op)
        attrs = node.source.attr
        # Bytes are the quickest thing to hash, and few nodes differ in them.
        key = node.op, device_type, *[attrs[name].SerializeToString() if name in attrs else None for name in keys]
        if (signature := self._known.get(key)) is None:
            values = {name: _numbers(attrs[name]) for name in keys if name in attrs}
            signature = self._known[key] = (
                _of_unknown_op(values, device_type) if op is None else _of_op(node, op, values, device_type)
            )
        return signature

    def is_known(self, op: str) -> bool:
        return op in self._functions or op in _table()

    def _look_up(self, name: str) -> tuple[dict[str, Any] | None, tuple[str, ...]]:
        op = _describe(self._functions[name].signature) if name in self._functions else _table().get(name)
        keys = {OUTPUT_TYPES, "out_type", "dtype", "T"}
        if op is not None:
            keys = {key for argument in (*op["in"], *op["out"]) for key in argument[2:4] if key}
            keys.update(key for kernels in op["kernels"].values() for allowed, _ in kernels for key in allowed)
            keys.update(_FORCED_TO_HOST if name in _CALLS or name in self._functions else ())
        self._ops[name] = op, tuple(keys)
        return self._ops[name]


@functools.cache
def _table() -> Mapping[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = json.loads(gzip.decompress(TABLE.read_bytes()))
    return table


def _describe(function: OpDef) -> dict[str, Any]:
    def arguments(declared: Iterable[OpDef.ArgDef]) -> list[Any]:
        return [(a.name, a.type, a.type_attr or a.type_list_attr, a.number_attr, a.is_ref) for a in declared]

    defaults = {attr.name: _numbers(attr.default_value) for attr in function.attr if attr.HasField("default_value")}
    return {
        "in": arguments(function.input_arg),
        "out": arguments(function.output_arg),
        "defaults": defaults,
        "kernels": {},
    }


def _numbers(value: AttrValue) -> tuple[int, ...]:
    kind = value.WhichOneof("value")
    return (value.type,) if kind == "type" else (value.i,) if kind == "i" else (*value.list.type, *value.list.i)


def _of_op(node: Node, op: Mapping[str, Any], given: _Values, device_type: str) -> Signature:
    values = {**op["defaults"], **given}
    kernels = op["kernels"]
    matching = (
        host_arguments
        for allowed, host_arguments in (*kernels.get(device_type, ()), *kernels.get("DEFAULT", ()))
        if all(each in types for key, types in allowed.items() if types for each in values.get(key, ()))
    )
    on_host = next(matching, None)
    has_kernel = on_host is not None or not kernels or device_type not in ("CPU", "GPU")
    if node.op in _CALLS or device_type in _COMPILED_DEVICES:
        on_host = None

    def slots(arguments: list[Any], forced: str) -> tuple[Slot, ...]:
        found: list[Slot] = []
        for name, fixed_type, type_attr, number_attr, is_reference in arguments:
            count = next(iter(values.get(number_attr, ())), 1)
            if count > _MAX_PORTS:
                raise InputError(f"{node.name} has over {_MAX_PORTS:,} inputs or outputs")
            types = values.get(type_attr, (UNKNOWN_TYPE,)) if type_attr else (fixed_type,)
            for position, declared in enumerate(tuple(types) * count):
                dtype = declared % _REFERENCE_OFFSET
                is_host = is_on_host(dtype, device_type, ints_on_device=on_host is not None)
                is_host = is_host or name in (on_host or ()) or len(found) in values.get(forced, ())
                found.append(Slot(dtype, is_host, is_reference or declared != dtype, name, position))
        return tuple(found)

    return Signature(slots(op["in"], _FORCED_TO_HOST[0]), slots(op["out"], _FORCED_TO_HOST[1]), has_kernel)


def _of_unknown_op(values: _Values, device_type: str) -> Signature:
    """Guess a signature from TensorFlow's conventions for naming attributes, which cover only the first output."""
    types = next((values[key] for key in (OUTPUT_TYPES, "out_type", "dtype", "T") if key in values), ())
    return Signature(outputs=tuple(Slot(dtype, is_on_host(dtype, device_type)) for dtype in types))
