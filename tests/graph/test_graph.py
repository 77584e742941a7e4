"""The Graph, and its function library."""

import pytest

from stepstats import InputError, StepStatsCollector
from stepstats.graph import FunctionLibrary, Graph
from stepstats.protos import AttrValue, GraphDef
from tests.support.graph_builders import UNKNOWN_FIELD, call, function, graph, node, placeholder
from tests.support.helpers import DATA, run_code


@pytest.mark.parametrize("path", sorted(DATA.glob("tensorflow/*/graph.pb")), ids=lambda path: path.parent.name)
def test_a_graph_def_converts_back_without_loss(path):
    message = GraphDef.FromString(path.read_bytes() + UNKNOWN_FIELD)
    message.node[-1].MergeFromString(UNKNOWN_FIELD)
    message.node.append(node("new", "FromTheFuture", f"{message.node[0].name}:0", colour=AttrValue(s=b"\xff")))
    expected = message.SerializeToString(deterministic=True)
    converted = Graph.of(message)
    message.Clear()
    assert converted.to_graph_def().SerializeToString(deterministic=True) == expected


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([placeholder("x"), placeholder("x")], "two nodes are named x"),
        ([node("y", "Neg", "^gone")], "y has the input gone, which is no node"),
        ([node("a", "Neg", "b"), node("b", "Neg", "a")], "depends on itself"),
    ],
)
def test_a_broken_graph_is_refused(nodes, message):
    with pytest.raises(InputError, match=message):
        Graph.of(graph(*nodes)).sort()


def test_a_long_chain_is_sorted_from_its_far_end():
    chain = [placeholder("0"), *(node(str(index), "Neg", str(index - 1)) for index in range(1, 5000))]
    assert [each.name for each in Graph.of(graph(*chain[::-1])).topological_order()] == [each.name for each in chain]


def test_a_recorded_name_that_runs_twice_closes_no_cycle():
    with StepStatsCollector() as stats, stats.step():
        with stats.node("a", inputs=["b"]) as first:
            pass
        with stats.node("b", inputs=[first]):
            pass
    assert [(each.name, each.inputs) for each in Graph.of(stats.trace())] == [("a", ()), ("b", (("a", 0),))]


def test_the_library_finds_what_is_reachable_and_fresh_names():
    branch = node("n", "Case", branches=AttrValue(list={"func": [{"name": "branch"}]}))
    functions = [
        function("outer", node("n", "inner", "a"), branch),
        *(function(name) for name in ("unused", "branch", "gradient", "f_0", "f_2")),
        *(function(name, api_implements="i") for name in ("inner", "twin")),
    ]
    message = graph(call("c", "outer"), functions=functions)
    message.library.gradient.add(function_name="outer", gradient_func="gradient")
    library = FunctionLibrary(message.library)
    assert library.reachable(message.node) == ["outer", "branch", "gradient", "inner", "twin"]
    assert not library.to_message(["inner"]).gradient
    assert [library.fresh_name("f"), library.fresh_name("f")] == ["f_1", "f_3"]


def test_no_framework_is_imported():
    run_code("""
        import sys, stepstats.graph as tools
        from tests.support.graph_builders import recorded
        [getattr(tools, name) for name in tools.__all__]
        tools.optimize(recorded("function_library"))
        assert not {"tensorflow", "torch", "jax", "cupy"} & sys.modules.keys()
    """)
