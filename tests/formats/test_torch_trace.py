"""PyTorch's traces, from small files whose right answers can be read off tests/support/kineto_traces.py."""

import json
import pickle
import random

import numpy as np
import pytest

from stepstats import InputError, export, load, summarize
from stepstats.trace.model import COPY_KINDS, IMPORTED, NO_STEP, UNKNOWN, DeviceKind, Operand, Phase
from tests.support.helpers import kernel_owners, node_names
from tests.support.kineto_traces import AUTOGRAD, BASE_NS, MAIN, ORIGIN, Kineto, training

US = 1000


@pytest.fixture
def read(tmp_path):
    return lambda kineto: load(kineto.write(tmp_path / "trace.json"))[0]


def nodes_of(trace):
    return {node.name: node for node in summarize(trace).nodes}


def test_steps_phases_and_the_process(read):
    trace = read(training(rank=1))
    assert (trace.process.rank, trace.process.pid, trace.process.level) == (1, MAIN, IMPORTED)
    assert (trace.bodies("world_size"), trace.bodies("gpu_name")) == ([2], ["NVIDIA H100 80GB HBM3"])
    start = BASE_NS + (ORIGIN + 4000) * US
    first, _ = trace.steps.rows("number", "start", "end", "input_wait_ns")
    assert first == (4, start, start + 1000 * US, 100 * US)
    assert {phase.name: (phase.host_ns, phase.gpu_ns) for phase in summarize(trace).phases} == {
        "input": (100 * US, None),
        "forward": (200 * US, 50 * US),
        "backward": (310 * US, 170 * US),
        "optimizer": (80 * US, 5 * US),
    }


def test_kernels_go_to_their_ops_and_backward_goes_under_forward(read):
    trace = read(training(numbers=[4]))
    assert [owner[:2] for owner in kernel_owners(trace)] == [
        ("Memcpy HtoD (Pageable -> Device)", "(outside model)/aten.copy_"),
        ("multi_tensor_apply", "optimizer/aten._foreach_add_"),
        ("ncclDevKernel_AllReduce", "communication/nccl.all_reduce"),
        ("sgemm", "Net_0/Linear_0/aten.addmm"),
        ("sgemm", "Net_0/Linear_0/aten.addmm/aten.mm"),
        ("sgemm", "Net_0/Linear_1/aten.addmm"),
        ("sgemm", "Net_0/Linear_1/aten.addmm/aten.mm"),
    ]
    nodes = nodes_of(trace)
    assert nodes["Net_0/Linear_0"].gpu_ns_by_phase == {"forward": 10 * US, "backward": 20 * US}
    assert nodes["Net_0/Linear_1"].gpu_ns_by_phase == {"forward": 40 * US, "backward": 80 * US}
    assert nodes["Net_0/Linear_1"].host_ns_by_phase == {"forward": 70 * US, "backward": 100 * US}
    assert nodes["Net_0/Linear_1/aten.addmm/AddmmBackward0"].calls == 1
    assert nodes["input/aten.stack"].host_ns == 40 * US

    infos = {info.name: (node, info) for node, info in enumerate(trace.names.nodes)}
    _, backward = infos["Net_0/Linear_1/aten.addmm/aten.mm"]
    assert (backward.op, backward.phase, backward.modules) == ("aten.mm", Phase.BACKWARD, ("Net_0/Linear_1",))
    assert [line[:3] for line in trace.names.stacks[backward.stack]] == [("train.py", 12, "step")]
    assert trace.names.operands[infos["Net_0/Linear_1/aten.addmm"][0]][2] == Operand("float32", (8, 512))
    assert nodes["Net_0"].flops == 2 * 4 * 8 * (32 + 512)
    assert sorted(trace.outputs["bytes"].tolist()) == [4 * 32 * 4, 4 * 512 * 4]


def test_copies_waits_and_collectives(read):
    kineto = training(numbers=[4])
    kineto.op("aten::item", 4900, 4990)
    kineto.call("cudaMemcpyAsync", 4905, 4950)
    kineto.on_gpu("Memcpy DtoH (Device -> Pageable)", 4940, 4945, "gpu_memcpy", bytes=4)
    kineto.call("hipMemcpyWithStream", 4955, 4960)
    kineto.call("cudaEventSynchronize", 4965, 4980)
    kineto.call("cuEventSynchronize", 4966, 4979)
    kineto.call("cudaStreamWaitEvent", 4981, 4985)
    trace = read(kineto)
    events = trace.device_events
    copies = events.take(events["kind"] == DeviceKind.COPY)
    assert [(COPY_KINDS[kind], size) for kind, size in copies.rows("copy_kind", "bytes")] == [
        ("HtoD", 4096),
        ("DtoH", 4),
    ]
    assert (events["grid"][1].tolist(), events["block"][1].tolist()) == ([4, 2, 1], [128, 1, 1])
    ops = [trace.names.nodes[trace.spans["node"][span]].op for span in trace.waits["span"]]
    assert list(zip((trace.names.strings[name] for name in trace.waits["name"]), ops, strict=True)) == [
        ("cudaStreamSynchronize", "aten.copy_"),
        ("cudaMemcpyAsync", "aten.item"),
        ("hipMemcpyWithStream", "aten.item"),
        ("cudaEventSynchronize", "aten.item"),
    ]
    [[collective]] = trace.bodies("collectives")
    assert [collective[key] for key in ("op", "group", "ranks", "bytes")] == ["nccl.all_reduce", "0", [0, 1], 200]


def test_memory_has_its_peak_and_a_free_has_the_owner_of_its_block(read):
    trace = read(training())
    assert trace.steps["device_peak_bytes"].tolist() == [8000, 8000]
    owners = [trace.names.nodes[node].name for node in trace.spans["node"][trace.allocations["span"][:4]]]
    assert owners == [f"Net_0/Linear_{layer}/aten.addmm" for layer in (0, 1, 1, 0)]
    [peak] = summarize(trace).memory_at_peak
    assert (peak["allocator"], peak["by_kind"]) == ("GPU_1_torch", {"activations": 3000, "other": 5000})
    assert peak["by_module"]["Net_0/Linear_1"] == {"activations": 2000}


def test_memory_without_totals_has_no_peak_and_says_so(read):
    trace = read(training().as_of_2021())
    assert node_names(trace, trace.spans.take(trace.allocations["span"][1:3])) == ["aten.addmm_1"] * 2
    assert trace.allocations["in_use_bytes"].tolist() == [1000, 3000, 1000, 0] * 2
    assert not trace.spans["persistent_bytes"].any()
    assert summarize(trace).device_peak_bytes is None and "by size" in trace.bodies("message")[0]


def test_the_format_of_2021_gives_the_same_and_forward_is_found_without_modules(read):
    new, old = read(training(with_modules=False)), read(training(with_modules=False).as_of_2021())
    assert kernel_owners(old) == kernel_owners(new)
    assert ("sgemm", "aten.addmm_1/aten.mm", 5) in kernel_owners(old)
    for column in ("start", "end", "launch", "stream", "device", "phase"):
        assert old.device_events[column].tolist() == new.device_events[column].tolist()
    assert old.phases["own_ns"][old.phases["phase"] == Phase.FORWARD].tolist() == [160 * US] * 2


def test_arrows_link_backward_where_sequence_numbers_are_missing(read):
    kineto = Kineto()
    kineto.op("aten::mul", 0, 10)
    kineto.op("aten::sin", 20, 30)
    kineto.backward("MulBackward0", 50, 90)
    for phase, tid, time in (("s", MAIN, 0), ("f", AUTOGRAD, 51)):
        kineto.add("fwdbwd", "fwdbwd", time, time, tid).update(ph=phase, id=1)
    assert "aten.mul/MulBackward0" in nodes_of(read(kineto))


def test_nested_annotations_around_a_collective_add_up_and_are_no_gpu_time(read):
    kineto = training(numbers=[4])
    kineto.annotation("epoch", 3000, 9000)
    kineto.annotation("train", 4005, 4995)
    kineto.annotation("grad", 4440, 4790)
    trace = read(kineto)
    summary, nodes = summarize(trace), nodes_of(trace)
    assert (summary.device_events, summary.busy_ns) == (7, 235 * US)
    assert sum(node.self_gpu_ns for node in summary.nodes) == 235 * US
    assert sum(node.self_host_ns for node in summary.nodes) == 990 * US
    assert nodes["train/grad"].self_host_ns == (350 - 260) * US  # The rest is autograd's.
    assert [node.name for node in summary.nodes_outside_steps] == ["epoch"]


def test_kernels_that_are_early_untimed_overlapping_or_unlinked(read):
    for origin in (ORIGIN, 1_000_000):
        kineto = Kineto(origin=origin)
        kineto.annotation("ProfilerStep#1", 0, 1000)
        kineto.op("aten::mm", 100, 200)
        kineto.kernel("early", 110, 105, 300)
        kineto.kernel("overlapping", 120, 250, 400)
        kineto.kernel("untimed", 130, 0, 0)["ts"] = 0
        kineto.kernel("started at 0", 135, 0, 5)["ts"] = 0
        kineto.kernel("backwards", 140, 500, 450)
        kineto.on_gpu("from before", 10, 20, correlation=3)
        kineto.on_gpu("lost launch", 600, 630, correlation=999)
        trace = read(kineto)
        summary = summarize(trace)
        assert (summary.device_events, summary.untimed_events, summary.early_events) == (7, 3, 1)
        assert (summary.span_ns, summary.busy_ns, summary.unattributed_ns) == (620 * US, 335 * US, 40 * US)
        owners = {kernel: (node, step) for kernel, node, step in kernel_owners(trace)}
        assert (owners.pop("from before"), owners.pop("lost launch")) == (("", NO_STEP), ("", 1))
        assert set(owners.values()) == {("aten.mm", 1)} and summary.incomplete_steps == 1


def test_a_graph_and_work_that_outlasts_its_step_belong_to_the_launch(read):
    kineto = training()
    kineto.annotation("replay", 4900, 4950)
    kineto.call("cudaGraphLaunch", 4910, 4920)
    for start in (4990, 5010, 5030):
        kineto.on_gpu("captured", start, start + 10, stream=9)
    trace = read(kineto)
    replayed = trace.device_events.take(trace.device_events["graph_node"] > 0)
    assert (node_names(trace, replayed), replayed["step"].tolist()) == (["replay"] * 3, [4] * 3)


def test_a_kernel_that_no_op_launched_goes_to_its_module_and_a_stray_thread_id_to_its_op(read):
    kineto = Kineto()
    kineto.module("Norm_0", 0, 100)
    kineto.kernel("triton_norm", 10, 20, 30)
    kineto.op("aten::add", 200, 300, External_id=7)
    kineto.call("cudaLaunchKernel", 210, 220, tid=-1234)["args"]["External id"] = 7
    kineto.on_gpu("add", 230, 240)
    assert kernel_owners(read(kineto)) == [
        ("add", "(outside model)/aten.add", 0),
        ("triton_norm", "Norm_0/(other kernels)", 0),
    ]


def test_the_empty_step_that_the_profiler_ends_with_is_not_timed(read):
    kineto = training()
    kineto.annotation("ProfilerStep#6", 6000, 6010)
    summary = summarize(read(kineto))
    assert (summary.steps, summary.step_time.mean_ns, summary.input_wait.mean_ns) == (3, 1000 * US, 100 * US)


def test_a_trace_without_markers_is_one_step_even_if_it_starts_at_0(read):
    kineto = Kineto(origin=0)
    del kineto.document["baseTimeNanoseconds"]
    kineto.on_gpu("first", 0, 10)
    kineto.kernel("second", 5, 20, 50)
    trace = read(kineto)
    assert (summarize(trace).busy_ns, summarize(trace).step_time.mean_ns) == (40 * US, 50 * US)
    assert trace.steps["input_wait_ns"].tolist() == [UNKNOWN] and trace.device_events["step"].tolist() == [0, 0]


def test_no_nanosecond_of_an_absolute_time_is_lost(tmp_path):
    event = '{"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1712867402348628.%s, "dur": 0.004}'
    (tmp_path / "bare.json").write_text(f"[{event % '001'}, {event % '117'}]")
    events = load(tmp_path / "bare.json")[0].device_events
    assert (events["start"].tolist(), events["end"][1]) == (
        [1712867402348628001, 1712867402348628117],
        1712867402348628121,
    )


def test_names_that_kineto_left_unescaped_and_rates_that_are_no_number(tmp_path):
    kineto = Kineto()
    kineto.annotation("FIRST", 0, 100)
    kineto.kernel("SECOND", 10, 20, 30, rate="THIRD")
    text = kineto.text().encode().replace(b"FIRST", b'a"b\\c: \x1b[2J</script>').replace(b"SECOND", b"k\xff\\n\\ud800")
    (tmp_path / "trace.json").write_bytes(text.replace(b'"THIRD"', b"inf"))
    assert kernel_owners(*load(tmp_path / "trace.json")) == [("k\ufffd\n\\ud800", 'a"b\\c: \x1b[2J</script>', 0)]


def test_nothing_of_the_machine_or_the_command_line_is_kept(read):
    kineto = training()
    kineto.document |= {"host_name": "SECRET", "traceName": "/home/SECRET", "INFO": ["SECRET"], "env": {"A": "SECRET"}}
    kineto.events.append({"ph": "M", "name": "process_name", "pid": MAIN, "args": {"name": "python --token SECRET"}})
    assert b"SECRET" not in pickle.dumps(read(kineto))


def test_the_order_of_events_does_not_matter(read):
    kineto = training(with_modules=False)
    expected = summarize(read(kineto))
    random.Random(1).shuffle(kineto.events)
    assert summarize(read(kineto)) == expected


def test_annotations_that_nest_without_end_are_refused(read):
    kineto = Kineto()
    for depth in range(600):
        kineto.annotation("again", depth, 2000 - depth)
    with pytest.raises(InputError, match=r"trace\.json: .*nest more than 500 deep"):
        read(kineto)


@pytest.mark.parametrize("seed", range(40))
def test_a_mangled_trace_is_read_soundly_or_refused(tmp_path, seed):
    chance, kineto = random.Random(seed), training(numbers=[4])
    kineto.events[:] = chance.sample(kineto.events, chance.choice([1, 3, 20, 45]))
    odd = [
        0,
        -1,
        1 << 62,
        -(1 << 70),
        1e300,
        "",
        "ProfilerStep#0",
        "nn.Module: /",
        None,
        [[-1]],
        AUTOGRAD,
        ORIGIN + 4500,
    ]
    for event in chance.choices(kineto.events, k=chance.choice([0, 1, 4])):
        holder = chance.choice([event, event["args"] or event]) if isinstance(event["args"], dict) else event
        holder[chance.choice(list(holder))] = chance.choice(odd)
    (tmp_path / "trace.json").write_text(json.dumps(kineto.document))
    try:
        [trace] = load(tmp_path / "trace.json")
    except InputError as error:
        assert "trace.json: " in str(error) and "\n" not in str(error)
    else:
        for table in (trace.steps, trace.spans, trace.device_events, trace.phases):
            assert np.all(table["end"] >= table["start"]) and np.all(table["start"] >= 0)
        assert summarize(trace).busy_ns <= summarize(trace).span_ns


def test_a_loaders_workers_are_noted_and_long_thread_ids_can_be_exported(tmp_path):
    kineto = training()
    kineto.op("aten::zeros", 4950, 4960, tid=0x7F00_1234_5678)
    (tmp_path / "many.json").write_text(kineto.text().replace("_SingleProcess", "_MultiProcessing"))
    [alone], [many] = load(kineto.write(tmp_path / "alone.json")), load(tmp_path / "many.json")
    assert (alone.bodies("loader_workers"), many.bodies("loader_workers")) == ([0], [8])
    export(alone, "run-metadata", tmp_path / "step.pb", step=4)
    assert 0x1234_5678 in [thread.native_id for thread in load(tmp_path / "step.pb")[0].names.threads]


def test_an_annotation_that_outlives_its_parent_holds_no_later_work(read):
    kineto = Kineto()
    kineto.annotation("ProfilerStep#1", 0, 1000)
    kineto.annotation("prefetch", 10, 50)
    kineto.annotation("fetch", 20, 900)
    kineto.kernel("gather", 30, 40, 45)
    kineto.annotation("model", 100, 950)
    kineto.op("aten::mm", 110, 800)
    nodes = nodes_of(read(kineto))
    times = {name: node.host_ns / US for name, node in nodes.items()}
    assert times == {"prefetch": 40, "prefetch/fetch": 30, "model": 850, "model/aten.mm": 690}
    assert nodes["prefetch/fetch"].gpu_ns == 5 * US


def test_a_collective_that_ends_during_a_later_scope_does_not_cut_it_short(read):
    kineto = Kineto()
    kineto.annotation("hccl:all_to_all", 10, 500)
    kineto.annotation("model", 100, 950)
    kineto.op("aten::mm", 600, 800)
    times = {name: node.host_ns / US for name, node in nodes_of(read(kineto)).items()}
    assert times == {"hccl:all_to_all": 90, "model": 850, "model/aten.mm": 200}


@pytest.mark.parametrize("records_gradients", [True, False])
def test_work_between_two_backwards_is_not_backward(read, records_gradients):
    kineto = Kineto()
    kineto.annotation("ProfilerStep#1", 0, 1000)
    kineto.backward("MmBackward0", 10, 50, 1)
    kineto.op("aten::linear", 100, 700, sequence=7 if records_gradients else None)
    kineto.op("aten::t", 110, 120, sequence=7 if records_gradients else None)
    kineto.op("aten::mm", 130, 690, sequence=8 if records_gradients else None)
    kineto.backward("MmBackward0", 800, 850, 3)
    kineto.backward("TBackward0", 860, 900, 2)
    phases = {phase.name: phase.host_ns / US for phase in summarize(read(kineto)).phases}
    assert phases == {"backward": 140} | ({"forward": 600} if records_gradients else {})


def test_events_of_another_accelerator_are_named_and_the_job_is_not_judged_by_its_host(read):
    kineto = Kineto()
    kineto.op("aten::mm", 0, 1000)
    kineto.on_gpu("fc", 30, 900, "mtia_ccp_events")
    summary = summarize(read(kineto))
    assert summary.bound == "unknown"
    assert ["1 of mtia_ccp_events" in message for message in summary.messages] == [True]
    assert not read(training()).bodies("message")
