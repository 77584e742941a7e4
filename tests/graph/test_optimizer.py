"""The meta-optimizer, and `stepstats optimize`."""

import json
import tempfile
import time
from pathlib import Path

import pytest

from stepstats import CostModel, InputError, load
from stepstats.formats.tensorflow.files import read_graph
from stepstats.graph import DeadlineExceeded, MetaOptimizer, Node, Pass, PassError, optimize, register_pass
from stepstats.graph.optimizer import registry
from stepstats.protos import GraphDef, RunMetadata
from tests.support.graph_builders import UNKNOWN_FIELD, call, function, graph, node, placeholder, recorded
from tests.support.helpers import DATA, stepstats

FOLDABLE = DATA / "tensorflow/foldable"


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", {})


def ran(result, index=0):
    return [each.name for each in result.graphs[index].passes if each.iteration == 1]


def costs_of(**microseconds):
    metadata, model = RunMetadata(), CostModel()
    device = metadata.step_stats.dev_stats.add(device="/job:a/replica:0/task:0/device:CPU:0")
    for name, taken in microseconds.items():
        device.node_stats.add(node_name=name, all_start_micros=1, op_end_rel_micros=taken, all_end_rel_micros=taken)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "step.pb").write_bytes(metadata.SerializeToString())
        model.add(*load(Path(folder, "step.pb")))
    return model


def test_toggles_and_lists_choose_the_passes():
    message = recorded("foldable")
    toggled = optimize(message, ["out"], arithmetic=False, function_inlining=False, implementation_selection=False)
    assert ran(toggled) == ["pruning", "common_subexpressions", "constant_folding", "dependency"]
    assert ran(optimize(message, ["out"], passes=["constfold", "pruning"])) == ["constant_folding", "pruning"]
    assert optimize(message, ["out"], passes=[]).to_graph_def() == message == recorded("foldable")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": ["prunning"]}, "no pass named 'prunning': did you mean pruning"),
        ({"custom": ["mine"]}, "no pass named 'mine'"),
        ({"passes": ["pruning"], "arithmetic": False}, "either a list of passes, or toggles"),
        ({"parameters": {"constfold": {"max_byte": 1}}}, "max_byte"),
        ({"parameters": {"constfold": {"max_bytes": "big"}}}, "max_bytes: Expected `int`, got `str`"),
        ({"passes": ["pruning"], "parameters": {"arithmetic": {}}}, "does not run"),
    ],
)
def test_a_wrong_configuration_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        MetaOptimizer(**options)


def test_iterations_stop_at_a_fixed_point_or_at_the_limit():
    @register_pass("shorten")
    def shorten(graph, context, *, down_to):
        if len(graph) > down_to:
            del graph.nodes[max(graph.nodes)]

    message, options = graph(*map(placeholder, "abcdefghi")), {"passes": ["shorten"]}
    options["parameters"] = {"shorten": {"down_to": 6}}
    result = optimize(message, ["a"], **options).graphs[0]
    assert ([each.after.nodes for each in result.passes], result.ending) == (
        [8, 7, 6, 6],
        "nothing changed in iteration 4",
    )
    assert len(optimize(message, ["a"], max_iterations=2, **options).graph) == 7
    assert len(optimize(message, ["a"], min_graph_nodes=9, **options).graph) == 8
    assert len(optimize(message, ["a"], min_graph_nodes=10, **options).graph) == 9


def wreck(graph, context):
    graph["x"].source.attr.clear()
    graph.header.versions.producer = 1
    graph.nodes.clear()
    raise KeyError("oops\x1b[2J")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (wreck, "KeyError"),
        (lambda graph, context: graph.nodes.pop("out") and None, "it removed out"),
        (lambda graph, context: graph.nodes.pop("net/Relu") and None, "net/Relu, which is no node"),
        (lambda graph, context: graph.nodes.update(z=Node("z", "Neg", (("z", 0),))), "depends on itself"),
        (lambda graph, context: 3, "must return a Graph"),
    ],
)
def test_a_failing_pass_is_undone_and_reported(fault, message):
    register_pass("faulty")(fault)
    result = optimize(recorded("foldable"), ["out"], passes=["faulty", "pruning"], max_iterations=1)
    assert result.to_graph_def() == optimize(recorded("foldable"), ["out"], passes=["pruning"]).to_graph_def()
    assert message in result.errors[0] and message in str(result) and "\x1b" not in str(result)
    with pytest.raises(PassError, match=message):
        optimize(recorded("foldable"), ["out"], passes=["faulty"], fail_on_errors=True)


def test_at_the_deadline_the_last_whole_pass_stands(monkeypatch):
    @register_pass("slow")
    def slow(graph, context):
        graph.nodes.clear()
        monkeypatch.setattr(time, "monotonic", lambda: context.deadline)
        context.check_deadline()

    options = {"passes": ["pruning", "slow", "constfold"], "timeout_s": 100}
    result = optimize(recorded("foldable"), ["out"], **options)
    assert (result.timed_out, len(result.graph), ran(result)) == (True, 27, ["pruning", "slow"])
    with pytest.raises(DeadlineExceeded):
        optimize(recorded("foldable"), ["out"], fail_on_errors=True, **options)


def test_each_reachable_function_has_a_turn_after_the_main_graph():
    seen = []
    register_pass("look")(lambda graph, context: seen.append(context.function))
    functions = [function("outer", call("n", "inner", "a")), function("unused"), function("inner")]
    message = graph(placeholder("x"), call("c", "outer", "x"), functions=functions)
    result = optimize(message, passes=["look"], min_graph_nodes=0)
    assert seen == [each.name for each in result.graphs] == ["", "outer", "inner"]


def test_the_prediction_adds_up_the_measured_nodes_that_are_left():
    costs = CostModel()
    costs.add(*load(*FOLDABLE.glob("run_metadata_?.pb")))
    result = optimize(recorded("foldable"), ["out"], costs=costs)
    computing = ["net/copy1", "net/sum_xy", "net/mul_1", "net/Relu", "out"]
    assert result.graphs[0].after[2:] == (sum(costs[name].time.p50_ns for name in computing), 0)
    assert result.graphs[0].before[2] > result.graphs[0].after[2] and "predicted" in str(result)
    assert "predicted" not in str(optimize(recorded("foldable"), ["out"]))


class Rename(Pass):
    def __init__(self, old, new):
        self.old, self.new, self.heard = old, new, []

    def run(self, graph, context):
        graph.nodes |= {each.name: each._replace(op=self.new) for each in graph if each.op == self.old}

    def feedback(self, feedback):
        self.heard.append((feedback.before_ns, feedback.after_ns, feedback.changed, feedback.dropped))


@pytest.fixture
def trial():
    """One of its custom passes is good, and one bad."""
    register_pass("good")(Rename), register_pass("bad")(Rename)
    parameters = {"good": {"old": "Exp", "new": "Fast"}, "bad": {"old": "Sin", "new": "Slow"}}
    nodes = (
        placeholder("x"),
        node("a", "Exp", "x"),
        node("b", "Sin", "a"),
        node("c", "Cos", "b"),
        node("dead", "Tan", "x"),
    )
    return MetaOptimizer(custom=["good", "bad"], parameters=parameters), graph(*nodes)


def kinds(result):
    return [each.op for each in result.graph][1:]


def test_feedback_with_bare_times_drops_the_rewrites_for_that_graph_only(trial):
    optimizer, message = trial
    result = optimizer.optimize(message, ["c"])
    assert optimizer.feedback(result, before=100, after=101) is result
    assert kinds(optimizer.feedback(result, before=100, after=150)) == ["Exp", "Sin", "Cos"]
    assert optimizer.passes["bad"].heard == [(100, 101, True, False), (100, 150, True, True)]
    assert optimizer.optimize(message, ["c"]).dropped == ("good", "bad")
    message.node.pop()
    assert kinds(optimizer.optimize(message, ["c"])) == ["Fast", "Slow", "Cos"]


def test_feedback_with_costs_drops_only_the_pass_to_blame(trial):
    optimizer, message = trial
    result = optimizer.optimize(message, ["c"])
    result = optimizer.feedback(result, before=costs_of(a=10, b=10, c=10), after=costs_of(a=5, b=90, c=10))
    assert (kinds(result), result.dropped) == (["Fast", "Sin", "Cos"], ("bad",))
    with pytest.raises(InputError, match="both be times"):
        optimizer.feedback(result, before=100, after=costs_of(a=1))


def test_tuning_finds_a_bad_rewrite_that_a_good_one_hides(trial):
    optimizer, message = trial
    result = optimizer.tune(message, lambda tried: sum({"Fast": 1, "Slow": 15}.get(n.op, 10) for n in tried), ["c"])
    assert kinds(result) == kinds(optimizer.optimize(message, ["c"])) == ["Fast", "Sin", "Cos"]


def test_the_command_writes_the_same_bytes_each_time(tmp_path):
    source = DATA / "tensorflow/while_rnn/graph.pb"
    keep = [word for node in GraphDef.FromString(source.read_bytes()).node[-3:] for word in ("--keep", node.name)]
    for seed in "012":
        stepstats("optimize", source, *keep, "-o", tmp_path / f"{seed}.pb", PYTHONHASHSEED=seed)
    assert len({file.read_bytes() for file in tmp_path.glob("*.pb")}) == 1


def test_the_command_reads_and_writes_binary_and_text(tmp_path):
    printed = stepstats(
        "optimize", FOLDABLE / "graph.pb", "--keep", "out:0", "--keep", "init", "-o", tmp_path / "a.pbtxt"
    )
    assert "33 -> 8 nodes" in printed.stdout
    assert read_graph(tmp_path / "a.pbtxt") == optimize(recorded("foldable"), ["out", "init"]).to_graph_def()
    options = "--passes", "constfold,pruning", "--set", "constfold.max_bytes=0", "--feed", "net/mul_1", "--json"
    costs = "--costs", FOLDABLE / "run_metadata_1.pb"
    printed = stepstats("optimize", tmp_path / "a.pbtxt", "--keep", "out", "-o", tmp_path / "b.pb", *options, *costs)
    [main] = json.loads(printed.stdout)["graphs"]
    assert main["after"]["nodes"] == len(read_graph(tmp_path / "b.pb").node) == 7 and main["after"]["predicted_ns"] > 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--keep", "gone"], 2, "in.pb: there is no node 'gone' to keep"),
        (["--keep", "out:9"], 2, "in.pb: out has no output 9"),
        (["--keep", "out", "--disable", "remap"], 2, "no pass named 'remap'"),
        (["--keep", "out", "-o", "{input}"], 2, "refusing to write over an input"),
        (["--keep", "out", "-o", "{input}txt"], 2, "unknown fields, which text cannot hold"),
        (["--keep", "out", "--timeout", "0", "--strict"], 1, "time ran out"),
    ],
)
@pytest.mark.slow
def test_the_command_refuses_in_one_line_and_writes_nothing(tmp_path, arguments, status, message):
    source = tmp_path / "in.pb"
    source.write_bytes(original := (FOLDABLE / "graph.pb").read_bytes() + UNKNOWN_FIELD)
    arguments = [each.format(input=source) for each in arguments]
    result = stepstats("optimize", source, "-o", tmp_path / "out.pb", *arguments, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1) and message in result.stderr
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original]
