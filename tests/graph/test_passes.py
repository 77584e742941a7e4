"""What each pass rewrites in a GraphDef, and what it must not. test_optimizer_real.py runs the results."""

import json

import numpy as np
import pytest

from stepstats.graph import FunctionLibrary, Graph, optimize
from stepstats.protos import AttrValue
from tests.support.graph_builders import (
    BOOL,
    FLOAT,
    HALF,
    INT32,
    STRING,
    UNKNOWN_FIELD,
    call,
    const,
    function,
    graph,
    node,
    ops,
    optimized,
    placeholder,
    recorded,
    value_of,
)
from tests.support.helpers import DATA

X = placeholder("x", (2, 3))
BRANCH = X, placeholder("p", (), BOOL), node("switch", "Switch", "x", "p"), node("taken", "Identity", "switch:1")


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("tensorflow/*/grappler/*.pb")), ids=lambda p: f"{p.parts[-3]}-{p.stem}"
)
def test_no_more_nodes_than_grappler(path):
    def counts(message):
        return len(message.node), sum(len(each.node_def) for each in message.library.function)

    case = json.loads((path.parent.parent / "case.json").read_text())
    options = {} if path.stem == "default" else {"passes": [path.stem], "max_iterations": 1}
    result = optimize(recorded(path.parts[-3]), case["fetches"] + case["targets"], fail_on_errors=True, **options)
    theirs = counts(recorded(path.parts[-3], f"grappler/{path.name}"))
    assert all(ours <= limit for ours, limit in zip(counts(result.to_graph_def()), theirs, strict=True))
    again = optimize(result.to_graph_def(), result.keep, fail_on_errors=True)
    assert path.stem != "default" or not again.effective_passes


@pytest.mark.parametrize(
    ("op", "left", "right", "expected"),
    [
        ("Div", -7, 2, -3),
        ("FloorDiv", -7, 2, -4),
        ("FloorMod", -7, 2, 1),
        ("Mod", -7, 2, -1),
        ("AddV2", 2**31 - 1, 1, -(2**31)),
        ("Sum", [2**31 - 1, 1], 0, -(2**31)),
        ("RealDiv", 1.0, -0.0, -np.inf),
        ("Mul", np.inf, 0.0, np.nan),
        ("Mul", [[1.0], [2.0]], [3.0, 4.0], [[3.0, 4.0], [6.0, 8.0]]),
        ("Div", 1, 0, None),
        ("FloorDiv", -(2**31), -1, None),
        ("Pow", 2, -1, None),
        ("Maximum", np.nan, 1.0, None),
        ("Mul", 1e-30, 1e-10, None),
        ("AddV2", [1, 2], [1, 2, 3], None),
    ],
)
def test_folding_gives_tensorflow_s_value_or_none(op, left, right, expected):
    first = const("a", left)
    dtype = first.attr["dtype"].type
    result = optimized(first, const("b", right), node("c", op, "a", "b", T=dtype), passes=["constfold"])
    if expected is None:
        assert op in ops(result)
    else:
        np.testing.assert_array_equal(
            value_of(result), np.array(expected, {FLOAT: "f4", INT32: "i4"}[dtype]), strict=True
        )


def test_a_cast_out_of_range_and_a_rounded_logarithm_are_left_to_tensorflow():
    assert "Cast" in ops(optimized(const("a", 3e9), node("c", "Cast", "a", SrcT=FLOAT, DstT=INT32)))
    logarithm = const("a", 8.0), node("log", "Log", "a")
    assert ops(optimized(*logarithm)) == ["Const"]
    assert ops(optimized(*logarithm, node("up", "Ceil", "log"))) == ["Ceil", "Const", "Log"]


def test_folding_keeps_to_its_size_limits():
    assert "Fill" in ops(optimized(const("n", [1 << 20] * 2), const("v", 1.0), node("f", "Fill", "n", "v")))
    tiled = const("v", [1.0, 2.0]), const("n", [100_000]), node("t", "Tile", "v", "n")
    assert "Tile" in ops(optimized(*tiled))
    assert value_of(optimized(*tiled, parameters={"constfold": {"max_growth_bytes": 1 << 20}})).shape == (200_000,)
    huge = const("v", 1.0)
    huge.attr["value"].tensor.tensor_shape.dim.add(size=1 << 50)
    assert "Exp" in ops(optimized(huge, node("e", "Exp", "v")))


def test_shapes_fold_as_far_as_they_are_declared():
    def size(axis):
        bounds = const("from", [axis]), const("to", [axis + 1]), const("by", [1])
        part = node("n", "StridedSlice", "s", "from", "to", "by", T=INT32, shrink_axis_mask=AttrValue(i=1))
        return optimized(placeholder("x", (-1, 3)), node("s", "Shape", "x"), *bounds, part)

    assert value_of(size(1)) == 3 and "x" in size(1)  # The caller goes on feeding it.
    assert "Shape" in ops(size(0))


def test_a_constant_stays_in_its_branch():
    result = optimized(*BRANCH, const("a", 2.0, "^taken"), const("b", 3.0), node("c", "Mul", "a", "b"))
    assert value_of(result) == 6 and result["c"].controls == ("taken",) and result["taken"].inputs == (("switch", 1),)
    result = optimized(
        *BRANCH, const("one", 1.0, "^taken"), node("m", "Mul", "x", "one"), node("j", "Merge", "m", "switch")
    )
    assert (result["m"].op, result["m"].controls, result["j"].controls) == ("Identity", ("taken",), ())


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([const("c", np.ones((1, 3))), node("y", "Mul", "c", "x")], []),
        ([const("c", np.ones((4, 2, 3))), node("y", "Mul", "c", "x")], ["Const", "Mul"]),
        ([const("c", 0.0), node("y", "Mul", "x", "c")], ["Const", "Mul"]),
        ([const("c", 0.0), node("y", "AddV2", "x", "c")], []),
        (
            [const("c", 0.0), node("y", "AddV2", "x", "c"), node("z", "Reciprocal", "y")],
            ["AddV2", "Const", "Reciprocal"],
        ),
        ([const("c", 0.0), node("y", "Sub", "c", "x")], ["Const", "Sub"]),
        ([node("y", "Sub", "x", "x")], ["Sub"]),
        ([node("y", "Neg", "x"), node("z", "Neg", "y")], []),
        ([node("y", "Neg", "x"), node("z", "AddV2", "x", "y")], ["Sub"]),
        ([node("y", "Reciprocal", "x"), node("z", "Reciprocal", "y")], ["Reciprocal"] * 2),
        ([node("y", "Less", "x", "x"), node("z", "LogicalNot", "y")], ["Less", "LogicalNot"]),
        ([node("y", "Equal", "x", "x"), node("z", "LogicalNot", "y")], ["NotEqual"]),
        ([const("p", [1, 0]), node("y", "Transpose", "x", "p"), node("z", "MatMul", "y", "x")], ["MatMul"]),
        ([const("s", [-1, 3]), node("y", "Reshape", "x", "s")], []),
        ([const("s", [3, 2]), node("y", "Reshape", "x", "s")], ["Const", "Reshape"]),
        ([node("y", "Cast", "x", SrcT=FLOAT, DstT=HALF), node("z", "Cast", "y", SrcT=HALF, DstT=FLOAT)], ["Cast"] * 2),
    ],
)
def test_arithmetic_holds_for_every_input(nodes, expected):
    assert ops(optimized(X, *nodes)) == expected


def test_factors_are_combined_only_where_the_digits_stay_or_on_request():
    def count(first, **options):
        nodes = X, const("a", first), const("b", 0.3), node("y", "Mul", "x", "a"), node("z", "Mul", "b", "y")
        return ops(optimized(*nodes, **options)).count("Mul")

    assert (count(2.0), count(0.7), count(0.7, parameters={"arithmetic": {"reassociate": True}})) == (1, 2, 1)


def test_the_gradient_of_a_bias_needs_no_shapes_although_the_batch_size_is_unknown():
    shapes = placeholder("x", (-1, 3)), node("s", "Shape", "x"), const("b", [3])
    sums = [node(f"sum{side}", "Sum", "x", f"axes:{side}") for side in (0, 1)]
    parts = node("dx", "Reshape", "sum0", "s"), node("db", "Reshape", "sum1", "b"), node("both", "AddV2", "dx", "db")
    result = optimized(*shapes, node("axes", "BroadcastGradientArgs", "s", "b", T=INT32), *sums, *parts)
    assert ops(result) == ["AddV2", "Const", "Sum"]


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (node("a", "Mul", "x", "y"), node("b", "Mul", "y:0", "x"), 1),
        (node("a", "Sub", "x", "y"), node("b", "Sub", "y", "x"), 2),
        (node("a", "Maximum", "x", "y"), node("b", "Maximum", "y", "x"), 2),
        (node("a", "Add", "x", "y", T=STRING), node("b", "Add", "y", "x", T=STRING), 2),
        (node("a", "Exp", "x"), node("b", "Exp", "x", device="/gpu:0"), 2),
        (node("a", "LeakyRelu", "x"), node("b", "LeakyRelu", "x", alpha=AttrValue(f=0.5)), 2),
        (node("a", "RandomUniform", "x"), node("b", "RandomUniform", "x"), 2),
        (node("a", "FromTheFuture", "x"), node("b", "FromTheFuture", "x"), 2),
        (const("a", 0.0), const("b", -0.0), 2),
    ],
)
def test_only_the_same_computation_is_merged(first, second, count):
    result = optimized(
        X, placeholder("y"), first, second, node("c", "Atan2", "a", "b"), passes=["common_subexpressions"]
    )
    assert ops(result).count(first.op) == count


def test_kept_fed_and_unfamiliar_nodes_are_left_intact():
    newer = node("newer", "Neg", "a")
    newer.MergeFromString(UNKNOWN_FIELD)
    special = [node("kept", "Neg", "a"), node("fed", "Exp", "a"), newer, node("odd", "Neg", "a", mode=AttrValue(i=2))]
    tail = node("after", "Neg", "fed"), node("all", "AddN", "kept", "after", "newer", "odd")
    result = optimized(const("a", 1.0), *special, *tail, keep=["out", "kept:0"], feeds=["fed:0"])
    assert [result[each.name].source for each in (*special, *tail)] == [*special, *tail]


def test_a_copy_of_an_old_variable_stays_a_copy():
    variable = node("v", "VariableV2", T=None, dtype=FLOAT), node("read", "Identity", "v"), const("zero", -0.0)
    assert ops(optimized(*variable, node("copy", "AddV2", "read", "zero"))) == [
        "AddV2",
        "Const",
        "Identity",
        "VariableV2",
    ]
    updates = [node(f"u{index}", "InplaceAdd", f"e{index}", "x", "x") for index in (0, 1)]
    result = optimized(X, node("e0", "Exp", "x"), node("e1", "Exp", "x"), *updates, node("s", "Sub", "u0", "u1"))
    assert ops(result).count("Exp") == 2


def test_what_is_only_waited_for_hands_on_its_own_waits():
    effect = node("effect", "Print", "x")
    chain = [node(f"n{index}", "Exp", f"n{index - 1}" if index else "effect") for index in range(30)]
    result = optimized(
        X, effect, *chain, node("gate", "NoOp", "^n29", "^x"), node("y", "Tanh", "x", "^gate"), max_iterations=1
    )
    assert ops(result) == ["Print", "Tanh"] and result["y"].controls == ("effect",)


def test_colocation_outlives_the_node_that_named_it():
    group = {"_class": AttrValue(list={"s": [b"loc:@same"]})}
    result = optimized(
        X, node("same", "Identity", "x"), node("a", "Exp", "same", **group), node("b", "Sin", "a", **group)
    )
    assert "_class" not in result["a"].attr and result["b"].attr["_class"].list.s == [b"loc:@a"]


def test_calls_are_inlined_through_all_levels_and_then_folded():
    inner = function("inner", node("n", "Square", "a"), results={"out": "n:y:0"})
    outer = function(
        "outer", node("n", "inner", "a", T=None), call("m", "inner", "n:out:0"), results={"out": "m:output:0"}
    )
    result = optimized(const("a", 3.0), call("c", "outer", "a"), functions=[inner, outer])
    assert value_of(result) == 81 and not result.library.function


@pytest.mark.parametrize(
    "callee",
    [
        function("f", node("n", "Exp", "a"), results={"out": "n:y:0"}, _noinline=AttrValue(b=True)),
        function("f", node("n", "RandomUniform", "a", dtype=FLOAT), results={"out": "n:output:0"}),
        function("f", call("n", "f", "a"), results={"out": "n:output:0"}),
        function("f", node("n", "Exp", "missing"), results={"out": "n:y:0"}),
        function("f", node("n", "FromTheFuture", "a"), node("m", "Sub", "n:y:1", "n:x:0"), results={"out": "m:z:0"}),
    ],
)
def test_some_functions_stay_calls_and_keep_their_bodies(callee):
    result = optimized(X, call("c", "f", "x"), functions=[callee])
    assert ops(result) == ["PartitionedCall"] and list(result.library.function) == [callee]


@pytest.mark.parametrize(("op", "second_input", "calls"), [("Exp", "x", 1), ("Exp", "y", 2), ("RandomUniform", "x", 2)])
def test_equal_calls_are_merged_if_their_function_has_no_effects(op, second_input, calls):
    output = "n:y:0" if op == "Exp" else "n:output:0"
    callee = function("f", node("n", op, "a"), results={"out": output}, _noinline=AttrValue(b=True))
    nodes = X, placeholder("y"), call("c", "f", "x"), call("d", "f", second_input), node("m", "Mul", "c", "d")
    assert ops(optimized(*nodes, functions=[callee])).count("PartitionedCall") == calls


def test_a_body_is_optimized_and_keeps_its_effects():
    nodes = node("log", "Print", "a"), node("dead", "Exp", "a"), node("n", "Neg", "a"), node("m", "Neg", "n:y:0")
    result = optimized(
        X, call("c", "f", "x"), functions=[function("f", *nodes, results={"out": "m:y:0"}), function("g")]
    )
    [(name, body)] = FunctionLibrary(result.library).functions.items()
    assert (name, [each.name for each in body.node_def], dict(body.ret)) == ("f", ["log"], {"out": "a"})


def test_inlining_stops_before_it_explodes():
    def doubling(level):
        calls = call("n", f"f{level - 1}", "a"), call("m", f"f{level - 1}", "n:output:0")
        return function(f"f{level}", *calls, results={"out": "m:output:0"})

    functions = [function("f0", node("n", "Exp", "a"), results={"out": "n:y:0"}), *map(doubling, range(1, 40))]
    options = {"passes": ["function"], "parameters": {"function": {"max_added_nodes": 50}}, "optimize_functions": False}
    assert 20 < len(optimized(X, call("c", "f39", "x"), functions=functions, **options)) < 60


def test_long_chains_need_no_recursion():
    kinds = "Tanh", "Identity", "Neg", "Neg"
    chain = [node(f"n{i}", kinds[i % 4], f"n{i - 1}", f"^n{max(i - 7, 0)}") for i in range(1, 4001)]
    whole = graph(
        placeholder("n0", (2,)), *chain, node("size", "Size", "n4000"), node("out", "IdentityN", "n4000", "size")
    )
    assert ops(Graph.of(optimize(whole, ["out"], fail_on_errors=True).graph)) == ["Const", *["Tanh"] * 1000]


def draws(prefix, count, *inputs):
    return [node(f"{prefix}{i}", "RandomUniform", *inputs, dtype=FLOAT) for i in range(count)]


def waits_for(nodes):
    return [f"^{each.name}" for each in nodes]


@pytest.mark.parametrize("op", ["NoOp", "Identity"])
def test_a_barrier_between_many_nodes_stays(op):
    before, after = draws("a", 100, "x"), draws("b", 100, *(("x", "^all") if op == "NoOp" else ("all",)))
    barrier = node("all", op, *(["x"] if op == "Identity" else []), *waits_for(before))
    result = optimize(graph(X, *before, barrier, *after), fail_on_errors=True)
    assert result.graph.nodes == result.original.nodes


def test_a_constant_that_waits_for_many_nodes_does_not_hand_them_to_each_reader():
    before = draws("a", 100, "x")
    products = [node(f"b{i}", "Mul", f"a{i}", "one") for i in range(100)]
    whole = graph(
        X, *before, const("one", 1.0, *waits_for(before)), *products, *draws("c", 1, *(f"b{i}" for i in range(100)))
    )
    result = optimize(whole, passes=["arithmetic"], fail_on_errors=True)
    assert result.graph.edge_count() == result.original.edge_count()


def test_inlining_a_call_with_many_arguments_and_results_adds_few_edges():
    each, inputs, earlier = range(100), draws("a", 100, "x"), draws("w", 100, "x")
    body = (node(f"n{i}", "Exp", f"p{i}") for i in each)
    wide = function("f", *body, arguments=[f"p{i}" for i in each], results={f"r{i}": f"n{i}:y:0" for i in each})
    calling = node("c", "f", *(f"a{i}" for i in each), *waits_for(earlier), T=None)
    readers = [node(f"out{i}", "Sin", f"c:{i}") for i in each]
    result = optimize(graph(X, *inputs, *earlier, calling, *readers, functions=[wide]), fail_on_errors=True)
    assert "c" not in result.graph and result.graph.edge_count() < 3 * result.original.edge_count()
    assert result.graph.ancestors(["out7"]) >= {node.name for node in (*inputs, *earlier)}
