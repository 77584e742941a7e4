"""The views of our own runs, of odd graphs, and on the command line. test_tfprof_answers.py has TensorFlow's."""

import io
import json

import numpy as np
import pytest
from click.testing import CliRunner
from rich.console import Console

from stepstats import InputError, StepStatsCollector, load
from stepstats.analysis.profile import Profile, options, to_profile_proto
from stepstats.cli.view import FIGURES
from stepstats.cli.view import view as view_command
from stepstats.formats.tensorflow.files import write_message
from stepstats.protos import GraphDef, GraphNodeProto, ProfileProto, RunMetadata
from stepstats.trace import model
from stepstats.trace.model import CodeLine, GpuSource, Level, NodeInfo, Phase, Process, Trace
from stepstats.trace.table import Table
from stepstats.ui.views import print_view
from tests.support.helpers import DATA, MIB, stepstats

US, EPOCH = 1000, 1_700_000_000 * 10**9
MLP = DATA / "tensorflow/mlp_train"
STEPS = sorted(MLP.glob("run_metadata_?.pb"))


def table(dtype, rows):
    result = Table.from_structured(np.zeros(len(rows), dtype))
    for place, row in enumerate(rows):
        for name, value in row.items():
            result[name][place] = value
    return result


def training_run(rank=0, scale=1):
    """Steps 0 and 1 warm up, 2 has ops, 3 to 5 kernels, and 6 to 9 neither. Step 5's kernels were not recognised."""
    trace = Trace(Process(rank, level="auto"))
    trace.names.strings += ["gemm", "GPU_0_torch"]
    trace.names.stacks[1] = (CodeLine("/src/train.py", 7, "main", 1),)
    trace.names.nodes += [
        NodeInfo("train"),
        NodeInfo("train/fc/aten.mm", "aten.mm", within="train", phase=Phase.FORWARD, stack=1),
        NodeInfo("train/fc/aten.mm/aten.mm", "aten.mm", within="train", phase=Phase.BACKWARD, stack=1),
    ]
    levels = [Level.STEPS] * 2 + [Level.OPS] + [Level.KERNELS] * 3 + [Level.STEPS] * 4
    steps, spans, events = [], [], []
    for number, level in enumerate(levels):
        start = EPOCH + number * 10**9
        source = GpuSource.CUPTI if level else GpuSource.NONE
        steps.append({"number": number, "start": start, "end": start + 200 * US, "level": level, "gpu_source": source})
        times = {1: 5000 if number < 2 else 100} if level != Level.OPS else {1: 900, 2: 10, 3: 20}
        for node, micros in times.items():
            flops = 4000 * (node - 1) or model.UNKNOWN
            timing = {"start": start, "end": start + micros * US, "self_ns": micros * US, "self_micros": micros}
            spans.append({"step": number, "node": node, "flops": flops, **timing})
        for node, micros in {2: 40 * scale, 3: 80 * scale}.items() if level else ():
            owner = {"node": 0 if number == 5 else node, "learned": number in (3, 4), "phase": node}
            timing = {"start": start, "end": start + micros * US}
            events.append({"step": number, "name": 1, "on_stream_all": True, "span": -1, **owner, **timing})
    trace.steps, trace.spans = table(model.STEP, steps), table(model.SPAN, spans)
    trace.device_events = table(model.DEVICE_EVENT, events)

    # Forward frees half of what it takes before backward allocates.
    changes = [(3, 600), (3, -300), (4, 500), (4, -500)]
    rows = [{"time": EPOCH + i, "span": span, "bytes": size} for i, (span, size) in enumerate(changes)]
    trace.allocations = table(model.ALLOCATION, [row | {"step": 2, "allocator": 2} for row in rows])
    uses = [{"span": span, "allocator": 2, "total_bytes": size, "peak_bytes": size} for span, size in changes[::2]]
    trace.memory = table(model.MEMORY, uses)
    return trace


def chain(length, name="n{}".format, op="Op{}".format):
    trace = Trace(Process(level="steps"))
    trace.names.stacks[1] = tuple(CodeLine("a.py", line, "f", 1) for line in range(length))
    trace.names.nodes += [NodeInfo(name(i), op(i), (name(i - 1),) if i else (), stack=1) for i in range(length)]
    trace.spans = Table.from_structured(np.zeros(length, model.SPAN))
    trace.spans["node"] = np.arange(1, length + 1)
    for column, value in {"start": EPOCH, "step": model.NO_STEP, "self_ns": 2 * US, "self_micros": 2}.items():
        trace.spans[column][:] = value
    return trace


def flattened(root):
    entries = [root]
    for entry in entries:
        entries += entry["children"]
    return {entry["name"]: entry for entry in entries}


def as_json(view):
    return flattened(json.loads("".join(view.to_json())))


def shown(view, **choices):
    print_view(view, Console(file=(output := io.StringIO()), width=200), **{"rows": 30} | choices)
    return [" ".join(line.split()) for line in output.getvalue().splitlines()]


def run(*arguments):
    result = CliRunner().invoke(view_command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_each_figure_is_averaged_over_the_steps_that_hold_it():
    view = Profile(training_run()).view("scope")
    forward = view["train/fc/aten.mm"]
    assert (forward.own.run_count, forward.own.cpu_exec_micros, forward.own.requested_bytes) == (1, 10, 600)
    assert (forward.own.float_ops, forward.total.executed_flops) == (4000, 12_000)
    # Neither warm-up nor the inflated step counts, and the ops' time is not counted again in the node around them.
    assert (view["train"].own.cpu_exec_micros, view["train"].total.cpu_exec_micros) == (70, 100)
    assert view["train"].total.host_ns == 100 * US
    # The step that was not recognised takes its share from the ops, and adds nothing to the whole.
    assert (forward.own.accelerator_exec_micros, view["(in no node)/gemm"].own.accelerator_exec_micros) == (30, 30)
    assert (view.root.total.accelerator_exec_micros, view.root.total.gpu_ns) == (120, 120 * US)


def test_one_step_has_only_its_own_records():
    entries = as_json(Profile(training_run(), step=3).view("scope"))
    op = entries["train/fc/aten.mm"]
    assert (op["accelerator_exec_micros"], op["host_ns"], entries["train"]["cpu_exec_micros"]) == (40, None, 100)
    assert list(as_json(Profile(training_run(), step=-1).view("scope"))) == ["_TFProfRoot", "train"]
    with pytest.raises(IndexError, match="no step 10"):
        Profile(training_run(), step=10)


def test_ranks_are_averaged_and_saved_as_steps():
    ranks = [training_run(), training_run(rank=1, scale=3)]
    assert Profile(ranks).view("op").root.total.accelerator_exec_micros == 240
    assert Profile(ranks, step=2)["train/fc/aten.mm"].figures.accelerator_exec_micros == 80
    [node] = [node for node in to_profile_proto(ranks).nodes.values() if node.name == "train/fc/aten.mm"]
    times = {step: runs.accelerator_execs["/device:gpu:0/stream:all"].times for step, runs in node.execs.items()}
    assert {step: each[0].int64_values[1] for step, each in times.items()} == {0: 40, 1: 120}


def test_a_phase_keeps_its_own_records_and_its_share_of_the_whole_step():
    view = Profile(training_run(), phase="backward").view("scope")
    assert (view.root.total.accelerator_exec_micros, view.root.total.cpu_exec_micros) == (80, 20)
    assert view["train/fc/aten.mm"].own.exec_micros == 0 and view.root.peak.bytes == 500
    assert "(all) 20.0 us 80.0 us 40.0% 500 B 100 M" in shown(view)
    assert [entry.name for entry in view.profile.view("code")][1:] == ["train.py:7:main (gradient)"]


def test_phases_of_tensorflows_nodes_add_up():
    traces = load(*STEPS)
    parts = [Profile(traces, phase=phase).view("op") for phase in ("forward", "backward", "optimizer")]
    assert sum(part.root.total.exec_micros for part in parts) == Profile(traces).total(".*").exec_micros
    assert parts[2].names[1:] == ["ResourceApplyGradientDescent"]


def test_the_table_has_sound_figures():
    view = Profile(training_run()).view("scope")
    assert (view.root.total.peak_bytes, view.root.peak) == (1100, (800, False))
    lines = shown(view)
    assert lines[1] == "Scope Host GPU Share Forward Backward Peak FLOP/s"
    assert lines[4:7] == [
        "train 100 us 90.0 us 45.0% 30.0 us 60.0 us 800 B 133 M",
        "fc 30.0 us 90.0 us 45.0% 30.0 us 60.0 us 800 B 133 M",
        "aten.mm 30.0 us 90.0 us 45.0% 30.0 us 60.0 us 800 B 133 M",
    ]
    assert "(in no node) ? 30.0 us 15.0% 10.0 us 20.0 us" in lines
    assert "4 lighter entries are left out: see --rows." in shown(view, rows=1)


def test_a_recorded_run_comes_back_from_its_profile(gpu, tmp_path):
    with StepStatsCollector(level="ops") as stats:
        for _ in range(3):
            with stats.step(), stats.node("net"):
                with stats.node("input") as source:
                    source.output(np.ones((MIB // 4,), np.float32))
                with stats.node("mm", "MatMul", inputs=[source]):
                    gpu.kernel("gemm", 400 * US)
    profile = Profile(stats.trace())
    assert profile["net/mm"].input_shapes == {0: (MIB // 4,)}
    assert profile["net/mm"].figures.accelerator_exec_micros == 400
    assert profile["net/input"].figures.output_bytes == MIB <= profile.view("scope")["net"].peak.bytes

    write_message(to_profile_proto(stats.trace()), tmp_path / "profile.pb")
    again = Profile(load(tmp_path / "profile.pb"))
    for kind in options.VIEWS:
        assert again.view(kind, order_by="name").to_proto() == profile.view(kind, order_by="name").to_proto()


def test_a_graph_adds_to_a_run_and_takes_nothing_away():
    trace = training_run()
    trace.source_graph = GraphDef(node=[{"name": "train/fc/aten.mm", "op": "Product"}]).SerializeToString()
    node = Profile(trace)["train/fc/aten.mm"]
    assert (node.op, node.call_stack[0].line, node.figures.float_ops) == ("Product", 7, 4000)


def test_nodes_outside_steps_are_a_step_of_their_own():
    with StepStatsCollector(level="steps") as stats:
        with stats.node("setup"):
            pass
        with stats.step(), stats.node("work"):
            pass
    assert [node.name for node in Profile(stats.trace())] == ["work"]
    assert [node.name for node in Profile(stats.trace(), step="outside")] == ["setup"]


def test_without_a_graph_the_records_give_types_edges_and_shapes():
    profile = Profile(load(*STEPS[1:]))
    node = profile["net/out/MatMul"]
    assert (node.op, node.input_shapes) == ("MatMul", {0: (8, 16), 1: (16, 3)})
    assert "_SOURCE" not in profile


def test_q12_q21_ports_missing_inputs_and_cycles(tmp_path):
    graph, metadata = GraphDef(), RunMetadata()
    shapes = graph.node.add(name="split", op="Split").attr["_output_shapes"].list.shape
    for size in (2, 3):
        shapes.add().dim.add(size=size)
    graph.node.add(name="a", op="Add", input=["split:1", "gone", "^b"])
    graph.node.add(name="b", op="Neg", input=["a"])
    metadata.step_stats.dev_stats.add(device="/cpu:0").node_stats.add(node_name="a", all_start_micros=1)
    write_message(graph, tmp_path / "graph.pb")
    write_message(metadata, tmp_path / "step.pb")
    traces = load(tmp_path / "step.pb", graph=tmp_path / "graph.pb")
    assert Profile(traces)["a"].input_shapes == {0: (3,), 1: (), 2: ()}
    view = Profile(traces).view("graph", order_by="name")
    assert [(entry.name, entry.depth) for entry in view][1:] == [("a", 1), ("b", 2), ("split", 2)]
    assert dict(to_profile_proto(traces).nodes[1].inputs) == {0: 0, 2: 2}


@pytest.mark.parametrize("length", [1200, pytest.param(100_000, marks=pytest.mark.extras)])
def test_q19_a_chain_works_in_every_view(length):
    profile = Profile(chain(length))
    for kind in options.VIEWS:
        view = profile.view(kind)
        entries = as_json(view)
        assert (len(entries), entries["_TFProfRoot"]["total_exec_micros"]) == (length + 1, 2 * length)
        assert max(entry["depth"] for entry in entries.values()) == (1 if kind == "scope" else length)
        message = view.to_proto()
        assert type(message).FromString(message.SerializeToString()).total_exec_micros == 2 * length
        assert len(shown(view)) < 40
    assert profile.view("graph")["n9"].total.exec_micros == 20


def test_scopes_nest_deeply_up_to_a_limit():
    assert len(as_json(Profile(chain(1, lambda _: "a/" * 3000 + "b")).view("scope"))) == 3002
    with pytest.raises(InputError, match="scopes deep"):
        Profile(chain(1, lambda _: "a/" * 100_000)).view("scope")


def test_names_stay_text(tmp_path):
    names = ["[bold red]x", "\x1b[2Jwipe\nline", "bad\udcffbyte", "a:b:0", 'q"\\%s', "</script>", "/lead", "trail/"]
    with StepStatsCollector(tmp_path / "run") as stats, stats.step():
        for name in names:
            with stats.node(name, name):
                pass
    recorded = {node.name for node in load(tmp_path / "run")[0].names.nodes[1:]}
    write_message(to_profile_proto(load(tmp_path / "run")), tmp_path / "profile.pb")
    assert {
        node.name for node in ProfileProto.FromString((tmp_path / "profile.pb").read_bytes()).nodes.values()
    } == recorded
    for source in ("run", "profile.pb"):
        for kind in ("scope", "graph"):
            assert recorded <= flattened(json.loads(run(kind, tmp_path / source, "--json"))).keys()
        for kind in ("scope", "op", "graph"):
            output = run(kind, tmp_path / source, "--select", "op_types")
            assert "\x1b" not in output and "[bold red]x" in output and r"\x1b[2Jwipe\nline" in output


def test_the_command_prints_the_whole_tree_under_tfprofs_names():
    output = stepstats("view", "scope", *STEPS, "--graph", MLP / "graph.pb", "--op-log", MLP / "op_log.pb", "--json")
    ours = flattened(json.loads(output.stdout))
    theirs = [GraphNodeProto.FromString((MLP / "tfprof/scope.pb").read_bytes())]
    figures = [field.name for field in theirs[0].DESCRIPTOR.fields if field.type == field.TYPE_INT64]
    for entry in theirs:
        theirs += entry.children
        assert [ours[entry.name][name] for name in figures] == [getattr(entry, name) for name in figures]
        assert {child["name"] for child in ours[entry.name]["children"]} == {child.name for child in entry.children}
    assert len(ours) == len(theirs)


def test_the_command_passes_on_every_filter():
    assert set(FIGURES) == set(options.FIGURES)
    assert {option.name for option in view_command.params} >= vars(options.Options()).keys()
    filters = "--type", "_trainable_variables", "--hide", "net", "--order-by", "params", "--max-depth", 3
    lines = run("scope", MLP / "profile.pb", *filters, "--select", "params").splitlines()
    assert [line.split() for line in lines[4:6]] == [["net/hidden", "0", "/", "208"], ["net/out", "0", "/", "51"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--step", 7], "run_metadata_0.pb: there is no step 7"),
        (["--rank", 1], "run_metadata_0.pb: there is no rank 1"),
        (["--show", "("], "'\\(' is not a regular expression"),
        (["--graph", MLP.parent / "gpu_names/graph.pb"], "graph.pb: none of its nodes"),
        (["--op-log", MLP.parent / "gpu_names/op_log.pb"], "op_log.pb: none of its nodes"),
    ],
)
def test_the_command_refuses_what_is_not_there(arguments, cause):
    with pytest.raises(InputError, match=cause):
        run("scope", STEPS[0], *arguments)
