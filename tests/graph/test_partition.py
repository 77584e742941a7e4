import json

import pytest
from google.protobuf import text_format

from stepstats.errors import InputError
from stepstats.formats.tensorflow.files import read_graph
from stepstats.graph.model import Graph
from stepstats.graph.partition import partition
from stepstats.protos import GraphDef, RunMetadata
from tests.support.helpers import DATA, run_python, stepstats
from tests.support.partitions import structure

CASES = DATA / "tensorflow"
TASK = "/job:localhost/replica:0/task:0"


def recorded(case, file="partitions.pb"):
    return RunMetadata.FromString((CASES / case / file).read_bytes()).partition_graphs


def graph_of(*nodes):
    """Each is (name, op, device, inputs), then attributes as text. Its type is float unless those say otherwise."""
    graph = GraphDef()
    for name, op, device, inputs, *attrs in nodes:
        node = graph.node.add(name=name, op=op, device=device, input=inputs)
        node.attr["T"].type = node.attr["dtype"].type = 1
        for key, value in (attr.split("=") for attr in attrs):
            text_format.Merge(value, node.attr[key])
    return graph


def ops_of(part):
    return [node.op for node in part.graph_def.node]


def test_a_session_s_partitions():
    parts = partition(read_graph(CASES / "multi_device/graph.pb"), feeds=["net/x:0"], fetches=["net/total:0"])
    assert structure(part.graph_def for part in parts) == structure(recorded("multi_device", "run_metadata_0.pb"))
    assert [part.device for part in parts] == [f"{TASK}/device:CPU:{index}" for index in range(3)]
    assert {part.graph_def.versions.producer for part in parts} == {2474}


@pytest.mark.parametrize("case", ["function_partition", "gpu_partition"])
@pytest.mark.parametrize("ints_on_device", [0, 1])
def test_a_function_s_partitions_arguments_and_results(case, ints_on_device):
    parts = partition(read_graph(CASES / case / "graph.pb"), incarnations={}, ints_on_device=bool(ints_on_device))
    assert structure(part.graph_def for part in parts) == structure(recorded(case))
    expected = json.loads((CASES / case / "arg_ret.json").read_text())[f"ints_on_device={ints_on_device}"]
    assert expected == {
        part.device: {"args": [a._asdict() for a in part.arguments], "rets": [r._asdict() for r in part.results]}
        for part in parts
    }


@pytest.mark.extras
def test_fresh_partitions_of_a_real_session():
    run_python("-m", "tests.support.partition_with_tensorflow", TF_ENABLE_ONEDNN_OPTS="0")  # It would rename ops.


def test_a_device_in_another_s_loop_gets_a_loop_of_its_own():
    graph = read_graph(CASES / "while_rnn/graph.pb")
    [far] = [node for node in graph.node if node.op == "Tanh"]
    far.device = "/cpu:1"
    _, part = partition(graph, default_device="/cpu:0")
    nodes = Graph.of(part.graph_def)
    [merge] = [node.name for node in nodes if node.op == "Merge"]
    assert merge.startswith("_cloop")
    assert {"Enter", "Switch", "NextIteration", "Const", "Tanh"} < set(ops_of(part))
    assert [node.controls for node in nodes if "Recv" in node.op] == [(merge,)] * 2  # Data, and the condition.


def test_spellings_of_one_device_are_one_part():
    names = "/gpu:0", "/device:GPU:0", f"{TASK}/device:GPU:0", "GPU:0"
    [part] = partition(graph_of(*((f"n{i}", "NoOp", name, []) for i, name in enumerate(names))))
    assert {node.device for node in part.graph_def.node} == {names[2]}


def test_an_edge_between_the_two_memories_of_a_gpu():
    graph = graph_of(
        ("sizes", "Const", "/gpu:0", [], "dtype=type: DT_INT64"),
        ("x", "Const", "/gpu:0", []),
        ("y", "Reshape", "/gpu:0", ["x", "sizes"], "Tshape=type: DT_INT64"),
    )
    nodes = {node.op: node for node in partition(graph)[0].graph_def.node}
    assert nodes["_HostRecv"].input == ["^" + nodes["_Send"].name]
    assert nodes["Reshape"].input == ["x", nodes["_HostRecv"].name]


def test_incarnations_and_names_that_are_taken():
    graph = graph_of(
        ("a", "Const", "/cpu:0", []),
        ("a/_0", "Neg", "/cpu:1", ["a"]),
        ("a/_1", "Neg", "/cpu:0", ["a/_0"]),
        ("own", "_Recv", "/cpu:1", [], 'send_device=s: "/cpu:0"'),
    )
    parts = partition(graph, incarnations={"/cpu:0": 2**64 - 2})
    nodes = [node for part in parts for node in part.graph_def.node]
    assert len({node.name for node in nodes}) == len(nodes) == 8
    found = {(n.attr["send_device"].s[-1:], n.attr["send_device_incarnation"].i) for n in nodes if n.op[0] == "_"}
    assert found == {(b"0", -2), (b"1", 0)}


def test_each_part_has_only_the_functions_that_it_reaches_and_a_new_name():
    graph = graph_of(("a", "partition_0", "/cpu:0", []), ("b", "Custom", "/cpu:1", ["a"], 'f=func {name: "other"}'))
    for name, calls in {"partition_0": ["inner"], "inner": [], "other": [], "unused": []}.items():
        function = graph.library.function.add()
        function.signature.name = name
        function.signature.output_arg.add(name="out", type=9)
        for called in calls:
            function.node_def.add(name="call", op=called)
    parts = partition(graph)
    libraries = [[function.signature.name for function in part.graph_def.library.function] for part in parts]
    assert libraries == [["partition_0", "inner"], ["other"]]
    assert [part.function_name for part in parts] == ["partition_1", "partition_2"]
    assert parts[0].graph_def.node[-1].attr["T"].type == 9  # The function's own type, whatever T says.


def test_a_node_without_a_device_joins_those_that_it_is_colocated_with():
    graph = graph_of(("v", "VariableV2", "/cpu:1", []), ("read", "Identity", "", ["v"], '_class=list {s: "loc:@v"}'))
    assert [part.device for part in partition(graph)] == [f"{TASK}/device:CPU:1"]


def test_a_long_chain():
    graph = graph_of(*((f"n{i}", "Neg", f"/cpu:{i // 1000}", [f"n{i - 1}"] if i > 0 else []) for i in range(3000)))
    assert [len(part.graph_def.node) for part in partition(graph, fetches=["n2999"])] == [1003, 1002, 1002]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("a", "NoOp", "", [])], "a has no device"),
        ([("a", "NoOp", "/job:ps", [])], "does not say which device"),
        ([("a", "NoOp", "the big one", [])], "no device name"),
        ([("a", "Neg", "/cpu:0", ["gone"])], "which is no node"),
        ([("v", "VariableV2", "/cpu:0", []), ("w", "Assign", "/cpu:1", ["v", "v"])], "must be on one device"),
        ([("a", "Custom", "/cpu:0", []), ("b", "Custom", "/cpu:1", ["a:1"])], "type of a:1 is not known"),
        ([("a", "_Arg", "/cpu:0", [])], "lacks the attribute index"),
    ],
)
def test_bad_graphs(nodes, message):
    with pytest.raises(InputError, match=message):
        partition(graph_of(*nodes))


def test_the_command(tmp_path):
    stepstats("partition", CASES / "gpu_partition/graph.pb", "-o", tmp_path, "--incarnation", "/cpu:7", 5)
    index = json.loads((tmp_path / "partitions.json").read_text())
    assert structure(read_graph(tmp_path / entry["file"]) for entry in index) == structure(recorded("gpu_partition"))
    expected = json.loads((CASES / "gpu_partition/arg_ret.json").read_text())["ints_on_device=0"]
    assert {entry["device"]: {"args": entry["args"], "rets": entry["rets"]} for entry in index} == expected

    refused = stepstats("partition", tmp_path / "partition_0.pb", "-o", tmp_path, check=False)
    assert (refused.returncode, "refusing to write over" in refused.stderr) == (2, True)
