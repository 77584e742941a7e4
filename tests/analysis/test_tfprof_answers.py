"""Our views and profiles beside those that TensorFlow made from the same records."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest

from stepstats import load
from stepstats.analysis.profile import Profile, to_profile_proto
from stepstats.formats.tensorflow.files import read_graph
from stepstats.protos import ProfileProto, RunMetadata
from tests.support.helpers import DATA, ROOT, run_python

CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{kind}:0" for kind in ("cpu", "gpu"))
PHANTOMS = "edge_3_input", "MemcpyH2D", "net/metadata_without_op#id=1#", "net/at_at_in_name@@square_kernel"
PHANTOMS += ("ExecutorState",)


class Case(NamedTuple):
    steps: tuple[Path, ...]
    graph: Path
    op_log: Path
    answers: Path

    def load(self):
        return load(*self.steps, graph=self.graph, op_log=self.op_log)


def recorded(name):
    if name == "public":
        folder = ROOT.parent / "shared/data/public/tfprof_testdata"
        if not folder.exists():
            pytest.skip("the public recordings are not here")
        return Case((folder / "run_meta",), folder / "graph.pbtxt", folder / "tfprof_log", folder / "expected")
    folder = DATA / "tensorflow" / name
    return Case(tuple(sorted(folder.glob("run_metadata_?.pb"))), folder / "graph.pb", folder / "op_log.pb", folder)


def as_tfprof_reads_it(case, folder):
    """gpu_names without the record that Q3 loses, and with the nodes that Q4 and Q11 make up."""
    graph = read_graph(case.graph)
    for name in PHANTOMS:
        graph.node.add(name=name, op=name)
    (folder / "graph.pb").write_bytes(graph.SerializeToString())
    for path in case.steps:
        metadata = RunMetadata.FromString(path.read_bytes())
        [records] = [entry.node_stats for entry in metadata.step_stats.dev_stats if entry.device.lower() == GPU]
        records.remove(next(record for record in records if record.node_name == "net/two_devices"))
        (folder / path.name).write_bytes(metadata.SerializeToString())
    return case._replace(steps=tuple(folder / path.name for path in case.steps), graph=folder / "graph.pb")


@pytest.fixture(
    params=["convnet", "foldable", "function_library", "gpu_names", "mlp_train", "multi_device", "while_rnn", "public"]
)
def case(request, tmp_path):
    found = recorded(request.param)
    return as_tfprof_reads_it(found, tmp_path) if request.param == "gpu_names" else found


def answers(traces, folder):
    profiles = functools.cache(lambda step: Profile(traces, step=None if step < 0 else step))
    for name, query in json.loads((folder / "tfprof/queries.json").read_text()).items():
        options = {key: value for key, value in query["options"].items() if key not in ("select", "step")}
        yield name, profiles(query["options"]["step"]).view(query["view"], **options).to_proto()


def count_twice(message):
    """Q13: a node that two type patterns match."""
    for entry in (message, *message.children):
        for field, value in entry.ListFields():
            if isinstance(value, int):
                setattr(entry, field.name, 2 * value)


def test_views_equal_tensorflows(case):
    for name, ours in answers(case.load(), case.answers):
        if name == "op_two_regexes":
            count_twice(ours)
        assert ours == type(ours).FromString((case.answers / f"tfprof/{name}.pb").read_bytes()), name


def test_profiles_equal_tensorflows(case):
    ours = to_profile_proto(case.load())
    for node in ours.nodes.values():
        node.src_output_index.update(dict.fromkeys(node.src_output_index, 0))  # Q12
    assert ours == ProfileProto.FromString((case.answers / "profile.pb").read_bytes())


@pytest.mark.parametrize("name", ["convnet", "gpu_names", "mlp_train", "multi_device", "while_rnn", "public"])
def test_tensorflows_profile_gives_the_views_that_its_records_give(name, tmp_path):
    case = recorded(name)
    if name == "gpu_names":  # Q3: the profile has lost a record. It has Q4's and Q11's nodes, which we see through.
        case = as_tfprof_reads_it(case, tmp_path)._replace(graph=case.graph)
    from_profile = dict(answers(load(case.answers / "profile.pb"), case.answers))
    assert from_profile == dict(answers(case.load(), case.answers))


@pytest.mark.parametrize("name", ["mlp_train", "while_rnn"])
def test_a_profile_that_is_read_and_written_is_unchanged(name):
    path = recorded(name).answers / "profile.pb"
    assert to_profile_proto(load(path)) == ProfileProto.FromString(path.read_bytes())


@pytest.fixture(scope="module")
def gpu_names():
    return Profile(recorded("gpu_names").load(), step=0)


def test_q3_a_node_keeps_both_of_its_devices(gpu_names):
    node = gpu_names["net/two_devices"]
    assert (node.devices, node.figures.run_count, node.figures.cpu_exec_micros) == ((CPU, GPU), 2, 14 + 13)
    assert node in gpu_names.matching(".*gpu:0") and node in gpu_names.matching(".*cpu:0")


def test_q4_decorated_kernels_belong_to_their_nodes(gpu_names):
    assert gpu_names["net/metadata_without_op"].figures.accelerator_exec_micros == 43
    assert gpu_names["net/at_at_in_name"].figures.accelerator_exec_micros == 44
    assert not any(name in gpu_names for name in PHANTOMS)


def test_q11_transfers_are_counted(gpu_names):
    assert gpu_names.view("scope").root.total.transfer_ns == 3 * 25_000


def test_q11_a_transfer_belongs_to_the_node_that_its_label_names():
    profile = Profile(recorded("public").load())
    assert (profile["Conv2D"].figures.transfer_ns, profile.view("op").root.total.transfer_ns) == (2000, 6000)


def test_q12_an_input_has_the_shape_of_its_port():
    node = Profile(recorded("mlp_train").load())["gradients/sub_grad/Sum_1"]
    assert node.inputs[1] == ("gradients/sub_grad/BroadcastGradientArgs", 1)


def test_q13_a_node_that_two_patterns_match_counts_once():
    profile = Profile(recorded("mlp_train").load())
    assert profile.total("MatMul", "Mat.*") == profile.total("MatMul")
    assert profile.total("MatMul").exec_micros == 12_047


def test_q8_q9_and_q10_keep_their_fields_beside_sound_ones():
    root = Profile(recorded("mlp_train").load()).view("scope").root
    assert (root.total.parameters, root.total.trainable_parameters) == (283, 259)
    assert 768 < root.peak.bytes < root.total.peak_bytes and not root.peak.is_lower_bound

    dead = [node.figures for node in Profile(recorded("foldable").load()) if not node.runs]
    assert any(each.float_ops for each in dead) and not any(each.executed_flops for each in dead)

    profile = Profile(recorded("gpu_names").load())
    rare, kernel_only = profile["net/skips_step1"].figures, profile["net/kernel_only"].figures
    assert rare.gpu_ns == pytest.approx(rare.accelerator_exec_micros * 1000 * 2 / 3, abs=700)
    assert (kernel_only.float_ops, kernel_only.executed_flops) == (0, 128)


def test_a_node_has_every_detail(gpu_names):
    node, start = gpu_names["net/three_kernels"], 1_700_000_000_000_000
    assert (node.op, node.op_types, node.host_device) == ("Conv2D", [GPU, "Conv2D"], CPU)
    assert node.inputs == [("input", 0), ("net/filter", 0)]
    assert (node.input_shapes[1], node.output_shapes) == ((3, 3, 4, 4), {0: (1, 8, 4, 4)})
    assert node.attrs["padding"].s == b"SAME" and node.call_stack[0].function == "<module>"
    assert (node.figures.accelerator_temp_bytes, node.figures.host_temp_bytes) == (4096, 0)
    assert gpu_names["net/filter"].figures.accelerator_persistent_bytes == 768

    [runs] = node.runs
    times = runs.all_start_micros, runs.latest_schedule_end_micros, runs.latest_end_micros
    assert [time - start for time in times] == [85, 115, 966]
    assert runs.cpu_execs == {GPU: [(start + 85, 30)]}
    assert [micros for _, micros in runs.accelerator_execs["/device:gpu:0/stream:all"]] == [100, 20, 5]
    assert runs.memory_execs[GPU][0].bytes_in_use["GPU_0_bfc"] == 12288
    assert (start + 85, 1024, "GPU_0_bfc") in runs.allocations


@pytest.mark.extras
def test_tensorflows_profiler_reads_our_profiles(tmp_path):
    run_python("-c", "import torch._dynamo, tests.support.with_tfprof as checks; checks.main()", tmp_path)
