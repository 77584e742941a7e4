"""Cost graphs, against the ones that TensorFlow built from the same steps."""

import pytest

from stepstats import CostModel, CostModelManager, StepStatsCollector, load
from stepstats.protos import CostGraphDef, GraphDef, NodeExecStats, RunMetadata
from tests.support.helpers import DATA

CASES = DATA / "tensorflow"

# Where TensorFlow's answer is wrong: the node, and the right value of the field.
CORRECTIONS = {
    "convnet": {},
    "foldable": {},
    "function_library": {},
    "multi_device": {},
    # Q7: it keeps the last step's temporary memory, not the largest.
    "mlp_train": {
        f"train/update_net/{variable}/ResourceApplyGradientDescent": {"temporary_memory_size": size}
        for variable, size in {"hidden/kernel": 768, "hidden/bias": 64, "out/kernel": 192, "out/bias": 12}.items()
    },
    # Q6: it takes two unknown allocation ids for the same allocation.
    "while_rnn": {"rnn/loop/GatherV2/Enter": {"alias_input_port": -1}},
    "gpu_names": {
        "net/lower_case": {"compute_cost": 150},  # Q1: it misses /gpu:1/stream:all.
        "net/other_worker": {"compute_cost": 160},  # Q2: it confuses GPU 0 of two workers.
        "net/metadata_without_op": {"compute_cost": 43},  # Q4: it does not know name#id=1#...
        "net/at_at_in_name": {"compute_cost": 44},  # ...or name@@kernel.
        "net/three_kernels": {"temporary_memory_size": 8192},  # Q7.
    },
}


def inputs(case):
    return [*sorted((CASES / case).glob("run_metadata_?.pb")), *(CASES / case).glob("partitions.pb")]


def corrected_answer(case):
    answer = CostGraphDef.FromString((CASES / case / "cost_graph.pb").read_bytes())
    for node in answer.node:
        for field, value in CORRECTIONS[case].get(node.name, {}).items():
            holder = node.output_info[0] if field == "alias_input_port" else node
            assert getattr(holder, field) != value
            setattr(holder, field, value)
    return answer


@pytest.mark.parametrize("case", CORRECTIONS)
def test_cost_graphs_equal_tensorflows_but_for_its_faults(case):
    manager = CostModelManager()
    manager.add(*load(*inputs(case)))
    assert manager.cost_graph() == corrected_answer(case)


@pytest.mark.parametrize("case", CORRECTIONS)
def test_a_manager_accumulates_one_collector_for_each_step(case):
    messages = [RunMetadata.FromString(path.read_bytes()) for path in inputs(case)]
    partitions = [graph for message in messages for graph in message.partition_graphs]
    manager = CostModelManager()
    for message in messages[:3]:
        stats = StepStatsCollector()
        for entry in message.step_stats.dev_stats:
            for record in entry.node_stats:
                stats.save(entry.device, record)
        for graph in partitions * 2:  # Asking again adds nothing.
            assert stats.build_cost_model(graph, manager) is manager.model(graph)

    assert manager.cost_graph() == corrected_answer(case)
    at_once = CostModelManager()
    at_once.add(*load(*inputs(case)))
    assert [[cost.count for cost in model] for model in manager] == [
        [cost.count for cost in model] for model in at_once
    ]


def test_steps_of_different_graphs_stay_apart(tmp_path):
    def write(name, nodes, micros, has_graph):
        message = RunMetadata(
            partition_graphs=[{"node": [{"name": n, "op": "Op"} for n in nodes]}] if has_graph else []
        )
        records = [{"node_name": n, "all_start_micros": 1, "op_end_rel_micros": micros} for n in nodes]
        message.step_stats.dev_stats.add(device="/cpu:0", node_stats=records)
        (tmp_path / name).write_bytes(message.SerializeToString())

    train, evaluate = ["mm", "grad", "_retval_loss_0_0"], ["mm", "_retval_accuracy_0_0"]
    write("0", train, 900, True), write("1", evaluate, 5, True)
    write("2", evaluate, 7, False), write("3", train, 800, False), write("4", ["mm", "other"], 30, False)
    manager = CostModelManager()
    manager.add(*load(*sorted(tmp_path.iterdir())))
    assert [(model["mm"].count, model["mm"].compute_cost_micros) for model in manager] == [(2, 900), (2, 7), (1, 30)]


def test_statistics_and_sources():
    model = CostModel()
    model.add(*load(*inputs("gpu_names")[:3]))

    looped = model["net/looped"]
    assert (looped.count, looped.time.samples, looped.source, looped.op) == (10, 3, "stream:all", "Square")
    assert (looped.time.min_ns, looped.time.max_ns, looped.time.mean_ns) == (180_000, 240_000, 200_000)
    assert looped.times["host"].max_ns < 50_000
    assert model["net/no_kernel"].source == model["net/numbered_stream_only"].source == "host"
    assert model["net/skips_step1"].time.samples == 2
    assert model["net/in_place"].outputs[0].alias_of_input == 0
    assert model["net/three_kernels"].memory["GPU_0_bfc"].peak_bytes >= 3072
    # Q3: a node that ran on two devices keeps both.
    assert {cost.device[-5:]: cost.compute_cost_micros for cost in model if cost.name == "net/two_devices"} == {
        "CPU:0": 14,
        "GPU:0": 13,
    }


def test_the_host_cost_of_a_loop_is_its_slowest_turn_but_its_time_is_the_whole():
    with StepStatsCollector() as stats, stats.step():
        for micros in (5, 9, 2):
            stats.save("/cpu:0", NodeExecStats(node_name="body", all_start_micros=1, op_end_rel_micros=micros))
    cost = stats.build_cost_model()["body"]
    assert (cost.compute_cost_micros, cost.time.max_ns) == (9, 16_000)


def test_a_model_with_a_graph_covers_only_its_nodes():
    graph = GraphDef(node=[{"name": "a", "op": "A"}, {"name": "never_ran", "op": "B", "input": ["a:1"]}])
    with StepStatsCollector() as stats, stats.node("a"), stats.node("other"):
        pass
    model = stats.build_cost_model(graph)

    assert [(cost.name, cost.op) for cost in model] == [("a", "A")]
    _, sink, first, second = model.cost_graph().node
    assert (second.compute_cost, len(first.output_info), list(sink.control_input)) == (0, 2, [0, second.id])


def test_an_input_is_that_of_the_consumers_own_rank():
    model = CostModel()
    for rank in range(3):
        with StepStatsCollector(rank=rank, level="steps") as stats, stats.step():
            for name, inputs in [("b", ("a",))] if rank == 1 else [("a", ()), ("b", ("a",))]:
                with stats.node(name, inputs=inputs):
                    pass
        model.add(stats.trace())
    nodes = model.cost_graph().node
    producers = [nodes[node.input_info[0].preceding_node].device for node in nodes if node.name == "b"]
    assert [device.split("/")[3] for device in producers] == ["task:0", "task:0", "task:2"]
