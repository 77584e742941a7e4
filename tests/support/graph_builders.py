"""Small GraphDefs, written in a line a node."""

import numpy as np

from stepstats.graph import Graph, optimize
from stepstats.graph.graphdef.tensors import constant_attrs, to_array
from stepstats.protos import AttrValue, FunctionDef, GraphDef, NodeDef
from tests.support.helpers import DATA

FLOAT, INT32, STRING, BOOL, HALF = 1, 3, 7, 10, 19
UNKNOWN_FIELD = b"\xf8\x7f\x2a"  # Number 2047, with the value 42.


def recorded(case, file="graph.pb"):
    return GraphDef.FromString((DATA / "tensorflow" / case / file).read_bytes())


def node(name, op, *inputs, device="", **attrs):
    """A number is a type, and `T` is float unless it is given."""
    attrs = ({} if op in ("NoOp", "Cast", "LogicalNot") else {"T": FLOAT}) | attrs
    values = {key: AttrValue(type=each) if isinstance(each, int) else each for key, each in attrs.items() if each}
    return NodeDef(name=name, op=op, input=inputs, device=device, attr=values)


def const(name, value, *controls, dtype=None):
    value = np.asarray(value, dtype or (np.float32 if np.asarray(value).dtype.kind == "f" else np.int32))
    return NodeDef(name=name, op="Const", input=controls, attr=constant_attrs(value).attr)


def placeholder(name, shape=None, dtype=FLOAT):
    message = node(name, "Placeholder", T=None, dtype=dtype)
    message.attr["shape"].shape.unknown_rank = shape is None
    for size in shape or ():
        message.attr["shape"].shape.dim.add(size=size)
    return message


def call(name, function, *inputs, device=""):
    types = {key: AttrValue(list={"type": [FLOAT] * count}) for key, count in (("Tin", len(inputs)), ("Tout", 1))}
    return node(name, "PartitionedCall", *inputs, device=device, T=None, f=AttrValue(func={"name": function}), **types)


def function(name, *nodes, arguments=("a",), results=None, **attrs):
    results = results or {"out": "a"}
    signature = {
        "name": name,
        "input_arg": [{"name": each, "type": FLOAT} for each in arguments],
        "output_arg": [{"name": each, "type": FLOAT} for each in results],
    }
    values = {key: AttrValue(s=each.encode()) if isinstance(each, str) else each for key, each in attrs.items()}
    return FunctionDef(signature=signature, node_def=nodes, ret=results, attr=values)


def graph(*nodes, functions=()):
    return GraphDef(node=nodes, library={"function": functions}, versions={"producer": 2000})


def optimized(*nodes, functions=(), keep=("out",), **options):
    """The last node feeds one named `out`, which is kept."""
    whole = graph(*nodes, node("out", "Identity", nodes[-1].name), functions=functions)
    result = optimize(whole, keep, **{"min_graph_nodes": 0, "fail_on_errors": True} | options)
    return Graph.of(result.to_graph_def())


def ops(result):
    """Sorted, without the placeholders and `out`."""
    return sorted(each.op for each in result if each.op != "Placeholder" and each.name != "out")


def value_of(result):
    return to_array(result[result["out"].inputs[0][0]].attr["value"].tensor)
