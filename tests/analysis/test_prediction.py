"""Predictions: on drawn traces, whose answers can be worked out by hand, and against changes really made."""

import dataclasses
import json
import math
import random
import re
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepstats import InputError, StepStatsCollector, clock, load, summarize
from stepstats.analysis.prediction import excerpt, predict, predict_files
from stepstats.formats.runlog.follower import read_log_in_batches
from stepstats.protos import NodeExecStats, RunMetadata
from stepstats.trace.model import IMPORTED, NO_STEP, DeviceKind, Level, NodeInfo, Note, Phase
from tests.support import prediction_jobs as jobs
from tests.support.drawn_traces import ORIGIN, Drawing
from tests.support.helpers import DATA, ROOT, stepstats

US = 1000
KINETO = ROOT.parent / "shared/data/kineto"


def micros(traces, **what_if):
    return predict(traces, **what_if).predicted_ns / US


def op(name, phase=Phase.FORWARD, within=""):
    return NodeInfo(name, name.rpartition("/")[2], within=within, phase=phase)


def gpu_bound(level="kernels"):
    """`a` and `b` each take 100 to launch and 2,000 to run. The host waits for them, and then logs for 500."""
    drawing = Drawing(level=level)
    drawing.step(0, 4600, level=Level.KERNELS)
    drawing.kernel("gemm", 95, 2095, 90, drawing.span("a", 0, 100))
    drawing.kernel("softmax", 2096, 4096, 190, drawing.span("b", 100, 200))
    drawing.span("log", 4100, 4600)
    if level == IMPORTED:
        drawing.wait("cudaDeviceSynchronize", 200, 4100)
    return drawing.trace


@pytest.mark.parametrize("level", ["kernels", IMPORTED])
def test_a_wait_for_the_gpu_ends_when_the_gpu_does(level):
    trace = gpu_bound(level)
    result = predict(trace)
    assert result.measured_ns == result.predicted_ns == 4600 * US
    assert [(part.kind, part.node, part.ns / US) for part in result.critical_path.parts] == [
        ("host", "a", 90),
        ("launch", "a", 5),
        ("kernel", "a", 2000),
        ("queue", "b", 1),
        ("kernel", "b", 2000),
        ("host", None, 4),
        ("host", "log", 500),
    ]
    assert micros(trace, faster_kernels={"b": 2}) == micros(trace, faster={"softmax": 2}) == 3600
    assert micros(trace, faster={"a": 2}) == 4600 - 45 - 1000
    assert micros(trace, faster={"b": 0.5, "log": math.inf}) == 4600 + 2000 - 500
    # With nothing left to wait for, the host sets the pace.
    assert micros(trace, faster_kernels={"*": math.inf}) == 200 + 4 + 500
    assert micros(trace, no_launch_cost=True) == 1 + 2000 + 1 + 2000 + 500


def test_faster_kernels_do_nothing_for_a_step_that_is_bound_by_launches():
    drawing = Drawing()
    drawing.step(0, 10_000, level=Level.KERNELS)
    for start in range(0, 10_000, 100):
        drawing.kernel("add", start + 55, start + 65, start + 50, drawing.span("layer", start, start + 100))

    assert micros(drawing.trace, faster_kernels={"layer": 10}) == 10_000
    assert micros(drawing.trace, faster={"layer": 2}) == 5000
    assert micros(drawing.trace, no_launch_cost=True) == 100 * (10 + 1)


def test_a_host_that_runs_ahead_is_held_to_the_gpus_pace_and_hides_its_input_behind_it():
    drawing = Drawing(level=IMPORTED)
    for step in range(5):
        start = 400 * step
        drawing.step(start, start + 400, input_wait_ns=300 * US)
        drawing.phase(Phase.INPUT, start, start + 300)
        drawing.kernel("gemm", 355 + 1000 * step, 1354 + 1000 * step, start + 350, node="net")

    assert predict(drawing.trace).measured_ns / US == micros(drawing.trace, no_input_wait=True) == 1000
    assert micros(drawing.trace, faster_kernels={"net": 2}) == pytest.approx(500.5)
    assert micros(drawing.trace, faster_kernels={"net": 10}) == 400


def test_a_full_launch_queue_is_a_wait():
    drawing = Drawing()
    drawing.step(0, 100_015, level=Level.KERNELS)
    for index in range(2000):
        launch = max(index, 10 + 50 * (index - 999) + 2) + 1
        drawing.kernel("gemm", 10 + 50 * index, 60 + 50 * index, launch, node="net")
    assert micros(drawing.trace, faster_kernels={"net": 2}) == pytest.approx(50_000, rel=0.01)


def test_a_blocking_copy_waits_and_a_faster_link_shortens_it():
    drawing = Drawing()
    drawing.step(0, 5000, level=Level.KERNELS)
    drawing.kernel("gemm", 15, 1015, 10, node="net")
    drawing.kernel("", 1016, 2016, 20, kind=DeviceKind.COPY, copy_kind=2)
    assert micros(drawing.trace, faster={"net": 2}) == micros(drawing.trace, faster_links=2) == 4500


def data_parallel(rank, compute, clock_error=0):
    """The all-reduce takes 1,000 once the slowest rank, which computes for 3,000, has come to it."""
    drawing, shift = Drawing(rank, IMPORTED), clock_error
    drawing.step(shift, shift + 4120)
    drawing.kernel("gemm", shift + 10, shift + 10 + compute, shift + 5, node=f"net{rank}")
    drawing.kernel("ncclAllReduce", shift + 11 + compute, shift + 4011, shift + 20, stream=9)
    drawing.kernel("adam", shift + 4012, shift + 4112, shift + 30, phase=Phase.OPTIMIZER)
    drawing.wait("cudaDeviceSynchronize", shift + 40, shift + 4120)
    return drawing.trace


def test_ranks_wait_for_each_other_whatever_their_clocks_say():
    ranks = [data_parallel(0, 2000), data_parallel(1, 3000, clock_error=777_000)]

    assert micros(ranks) == micros(ranks, faster={"net0": 2}) == 4120
    assert micros(ranks, faster={"net1": 2}) == 3120  # Now rank 0 is the last.
    assert micros(ranks, faster_links=2) == 3620  # Only the transfer shrinks, and not rank 0's wait.
    assert {part.rank for part in predict(ranks).critical_path.parts if part.ns >= 2000 * US} == {1}
    assert "wait for other ranks" in predict(ranks[0]).remarks[-1]


def test_hosts_that_wait_for_a_late_rank_gain_when_it_does():
    ranks = [Drawing(rank, "steps") for rank in range(12)]
    for rank, drawing in enumerate(ranks):
        for start in range(0, 20_000, 5000):
            arrival = start + (3000 if rank == 10 else 1000)
            drawing.step(start, start + 3500)
            drawing.span("net", start, start + 1000)
            drawing.span("logging", start + 1000, arrival)
            drawing.span("all_reduce", arrival, start + 3500)
    traces = [drawing.trace for drawing in ranks]

    assert micros(traces) == 3500
    assert micros(traces, faster={"logging": 4}) == 2000
    assert micros(traces, faster={"all_reduce": 2}) == 3250
    assert predict(traces).remarks == ["replayed the 8 of 12 ranks that waited least for the others"]


def test_a_collective_that_was_hidden_shows_once_the_compute_is_faster():
    drawing = Drawing(level=IMPORTED)
    drawing.step(0, 3120)
    drawing.kernel("first", 10, 1010, 5, node="net")
    drawing.kernel("ncclAllReduce", 1011, 2511, 10, stream=9)
    drawing.kernel("second", 1011, 3011, 15, node="net")
    drawing.kernel("adam", 3012, 3112, 20, phase=Phase.OPTIMIZER)
    drawing.wait("cudaDeviceSynchronize", 30, 3120)

    assert micros(drawing.trace, faster_links=2) == 3120
    assert micros(drawing.trace, faster={"net": 2}) == 3120 - 500 - 500


def test_autograds_thread_works_while_the_loop_waits():
    drawing = Drawing(level=IMPORTED)
    drawing.step(0, 4000, level=Level.OPS)
    drawing.span(op("net/mm"), 0, 1000)
    drawing.span(op("net/mm/mm", Phase.BACKWARD), 1100, 2100, thread=2)
    drawing.span(op("head/mm/mm", Phase.BACKWARD), 2100, 2600, thread=2)
    drawing.span(op("optimizer/add", Phase.OPTIMIZER), 3600, 4000)
    assert micros(drawing.trace, faster={"net": 2}) == 4000 - 500 - (100 + 1000) / 2
    assert micros(drawing.trace, faster={"mm": 2}) == 2700


@pytest.mark.parametrize("inputs", ["left, ^right", "left/_1, right/_3"])  # The second are received.
def test_an_executors_nodes_wait_for_their_inputs(tmp_path, inputs):
    metadata = RunMetadata()
    device = metadata.step_stats.dev_stats.add(device="/job:a/replica:0/task:0/device:CPU:0")
    for label, thread, start, end in (
        ("x = Const()", 1, 0, 100),
        ("left = MatMul(x)", 1, 100, 700),
        ("right = MatMul(x:0)", 2, 110, 510),
        (f"sum = Add({inputs})", 3, 710, 810),
    ):
        times = {
            "all_start_micros": 10**15 + start,
            "op_end_rel_micros": end - start,
            "all_end_rel_micros": end - start,
        }
        device.node_stats.add(node_name=label.split()[0], timeline_label=label, thread_id=thread, **times)
    (tmp_path / "step.pb").write_bytes(metadata.SerializeToString())
    trace = load(tmp_path / "step.pb")

    assert micros(trace) == micros(trace, faster={"right": 4}) == 810
    assert micros(trace, faster={"left": 4}) == pytest.approx(620, abs=10)
    assert micros(trace, faster={"MatMul": 2}) == pytest.approx(510, abs=10)
    assert micros(trace, faster={"right": 0.5}) == pytest.approx(1020, abs=10)


def test_the_cost_of_observing_ops_is_taken_out_by_plain_steps():
    """Forward is `many`'s 20 ops of 10, `one`'s op of 800 and `one`'s Python of 1,000. Observing adds 100 an op."""
    drawing = Drawing()
    for step in range(8):
        start, cost = 10_000 * step, 100 * (step == 2)
        forward = 2000 + 21 * cost
        drawing.step(start, start + forward + 500, level=Level.OPS * bool(cost), input_wait_ns=3000 * US * (step % 2))
        drawing.phase(Phase.FORWARD, start, start + forward)
        drawing.phase(Phase.OPTIMIZER, start + forward, start + forward + 500)
        for index in range(20 if cost else 0):
            drawing.span(op("many/add"), start + 110 * index + 100, start + 110 * (index + 1))
        if cost:
            drawing.span(op("one/mm"), start + forward - 800, start + forward)

    waited = 3000 * 3 / 5  # In steps 3 to 7.
    assert predict(drawing.trace).replayed_ns / US == micros(drawing.trace) == 2500 + waited
    assert micros(drawing.trace, faster={"one": 2}) == 1600 + waited
    assert micros(drawing.trace, faster={"many": 2}) == 2400 + waited
    assert micros(drawing.trace, faster={"optimizer": 2}, no_input_wait=True) == 2250
    assert micros(drawing.trace, faster={"input": 2}) == 2500 + waited / 2
    assert micros(drawing.trace, step=2) == 4600


INTERVALS = st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 900), st.integers(0, 2)), max_size=8)


@settings(max_examples=30, deadline=None)
@given(INTERVALS, INTERVALS, INTERVALS, st.integers(-3, 400), st.sampled_from([1, 300]))
@pytest.mark.slow
def test_any_step_replays_as_it_was_and_is_never_slower_for_being_faster(spans, kernels, waits, delay, grain):
    def coarse(intervals):
        return [(start // grain * grain, (start + length) // grain * grain, lane) for start, length, lane in intervals]

    drawing = Drawing(level=IMPORTED)
    drawing.step(0, 3900)
    drawing.span("a", 1, 2)
    for index, (start, end, lane) in enumerate(coarse(spans)):
        drawing.span("ab"[index % 2], start, end, thread=lane)
    for index, (start, end, lane) in enumerate(coarse(kernels)):
        launch = None if index == 3 else start - delay
        drawing.kernel("nccl" if lane else "k", start, end, launch, span=index % (len(spans) + 1), stream=lane)
    for start, end, lane in coarse(waits):
        drawing.wait("sync", start, end, thread=lane)

    assert micros(drawing.trace) == 3900
    result = predict(drawing.trace, faster={"a": 3}, faster_links=2)
    assert 0 <= result.predicted_ns <= 3900 * US <= predict(drawing.trace, faster={"a": 0.5}).predicted_ns
    assert sum(part.ns for part in result.critical_path.parts) == result.predicted_ns
    assert all(part.ns > 0 for part in result.critical_path.parts)


@pytest.mark.parametrize(
    "path", [*DATA.glob("tensorflow/*/run_metadata_1.pb"), *KINETO.glob("tracelens/h100_*")], ids=lambda path: path.stem
)
def test_other_tools_steps_replay_as_they_were(path):
    [trace] = load(path)
    [(number, start, end)] = trace.steps.rows("number", "start", "end")
    assert predict(trace, step=number).replayed_ns == end - start


def test_the_replay_of_a_cuda_graph_from_its_eager_step():
    trace, on_gpu, _ = jobs.gpt_graph()
    result = predict(trace, no_launch_cost=True)
    assert result.measured_ns > 30 * statistics.median(on_gpu)
    assert result.predicted_ns == pytest.approx(statistics.median(on_gpu), rel=0.1)


@pytest.fixture
def sleep(monkeypatch):
    """Moves a clock that nothing else moves by more than a microsecond, however busy the machine is."""
    now = [clock.now()]

    def advance(seconds=1e-6):
        now[0] += round(seconds * 1e9)
        return now[0]

    monkeypatch.setattr(clock, "now", advance)
    monkeypatch.setattr("stepstats.record.node.monotonic_ns", lambda: advance() - clock.EPOCH_OFFSET_NS)
    monkeypatch.setattr(jobs.time, "perf_counter_ns", advance)
    return advance


@pytest.mark.parametrize(
    ("what_if", "change"), [({"faster": {"encoder": 4}}, {"encoder": 0.01}), ({"no_input_wait": True}, {"load": 0})]
)
def test_predictions_come_true_when_the_change_is_made(sleep, what_if, change):
    trace, after = jobs.run(jobs.chain, 12, change, sleep=sleep)
    result = predict(trace, **what_if)
    assert (result.measured_ns, result.predicted_ns) == pytest.approx((70e6, after), rel=0.01)


def test_the_time_between_steps_is_part_of_the_step_and_of_its_critical_path(sleep):
    with StepStatsCollector(level="steps") as stats:
        for _ in jobs.chain(stats, 12, sleep=sleep):
            sleep(0.1)
    result = predict(stats.trace(), faster={"encoder": 4})
    assert result.measured_ns == pytest.approx(summarize(stats.trace()).step_period.mean_ns, rel=0.001)
    assert (result.measured_ns, result.predicted_ns) == pytest.approx((170e6, 140e6), rel=0.01)
    between = sum(part.ns for part in result.critical_path.parts if part.phase == "between steps")
    assert between == pytest.approx(100e6, rel=0.01)


@pytest.mark.parametrize(("gap", "with_faster_kernel", "with_graph"), [(2000, 1100, 2100), (9000, 9100, 9000)])
def test_time_between_steps_shrinks_only_if_it_is_a_wait_for_the_gpu(gap, with_faster_kernel, with_graph):
    """The step launches a kernel of 2 ms at its end. Then the loop either waits for it, or does something longer."""
    drawing = Drawing()
    for start in range(0, 8 * (gap + 100), gap + 100):
        drawing.step(start, start + 100, turn_end=ORIGIN + (start + 100 + gap) * US)
        drawing.kernel("gemm", start + 100, start + 2100, launch=start + 90)
    assert micros(drawing.trace, faster_kernels={"gemm": 2}) == pytest.approx(with_faster_kernel, abs=15)
    assert micros(drawing.trace, no_launch_cost=True) == pytest.approx(with_graph, abs=110)


def test_input_that_is_fetched_inside_the_step_counts_once(sleep):
    with StepStatsCollector(level="steps") as stats:
        batches = stats.iterate(jobs.loader(6, 0.02, sleep))
        for _ in range(6):
            with stats.step():
                next(batches)
                with stats.node("net"):
                    sleep(0.03)
    result = predict(stats.trace(), no_input_wait=True)
    assert (result.measured_ns, result.predicted_ns) == pytest.approx((50e6, 30e6), rel=0.01)


def loaded_job(sleep, work, is_in_background, workers=1, jitter=0.002):
    """A round of the loader's workers takes 30 ms for each batch. Gives the trace, and the real time of a step."""
    chance, start = random.Random(0), sleep()

    def batches():
        for number in range(60):
            ready = start + (number // workers + 1) * workers * 30e6
            sleep(max(ready - sleep(), 0) / 1e9 if is_in_background else 0.01)
            yield

    with StepStatsCollector(level="steps") as stats:
        for _ in stats.iterate(batches()):
            with stats.step(), stats.node("net"):
                sleep(work + chance.uniform(-jitter, jitter))
    return stats.trace(), (sleep() - start) / 60


@pytest.mark.parametrize("is_in_background", [False, True])
@pytest.mark.parametrize("factor", [2, 0.8, 0.5])
@pytest.mark.slow
def test_a_loader_in_the_background_makes_a_faster_step_wait_longer(sleep, is_in_background, factor):
    (trace, _), (_, real) = (loaded_job(sleep, 0.02 / each, is_in_background) for each in (1, factor))
    result = predict(trace, faster={"net": factor})
    assert result.predicted_ns == pytest.approx(real, rel=0.03)
    assert sum(result.critical_path.by_kind.values()) == result.predicted_ns
    assert len(result.remarks) == is_in_background
    assert micros(trace, no_input_wait=True) == pytest.approx(20_000, rel=0.03)
    assert micros(trace, faster={"input": 1.25}) == pytest.approx(24_000 if is_in_background else 28_000, rel=0.03)


def test_where_the_timing_does_not_tell_a_data_loader_s_workers_do(sleep):
    trace, real = loaded_job(sleep, 0.02, True, workers=4, jitter=0)
    assert "it will grow" in predict(trace, faster={"net": 2}).remarks[0]
    trace.notes.append(Note("loader_workers", NO_STEP, 4))
    assert predict(trace, faster={"net": 2}).predicted_ns == pytest.approx(real, rel=0.06)


def test_a_faster_thread_helps_only_until_the_other_is_the_slower():
    """With real threads and sleeps, so the bounds are wide. It saves 20 ms, where alone it would save 45."""
    trace, after = jobs.run(jobs.branches, 7, {"left": 0.015})
    assert predict(trace, faster={"left": 4}).predicted_ns == pytest.approx(after, abs=12e6)


def test_the_command(tmp_path, sleep):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for _ in jobs.chain(stats, 6, sleep=sleep):
            with stats.node("outside steps"):
                pass

    options = "--faster", "model/encoder=2x", "--no-input-wait", "--no-launch-cost"
    result = json.loads(stepstats("predict", tmp_path, *options, "--json").stdout)
    same = predict(load(tmp_path), faster={"model/encoder": 2}, no_input_wait=True, no_launch_cost=True)
    assert result == dataclasses.asdict(same)
    assert [round(ns / 1e6) for ns in (*result["changes"].values(), result["predicted_ns"])] == [50, 50, 70, 30]
    assert result["remarks"] == ["no kernel was recorded"]
    output = stepstats("predict", tmp_path).stdout
    assert re.search(r"with no input wait +50.0 ms +-28.6%", output)
    assert re.search(r"model/encoder +host +40.0 ms +57%", output)

    refused = stepstats("predict", tmp_path, "--faster", "model/encodr=2", check=False)
    assert refused.returncode == 2
    assert re.fullmatch(rf"stepstats: {tmp_path}: no node.*did you mean model/encoder\?\n", refused.stderr)


def test_a_long_log_is_sampled_but_every_wait_for_input_counts(tmp_path, sleep, monkeypatch):
    def batches():
        for number in range(400):
            sleep(4 if number == 123 else 0.001)
            yield

    with StepStatsCollector(tmp_path, level="steps") as stats:
        for number, _ in enumerate(stats.iterate(batches())):
            with stats.step(), stats.node("net") as node:
                node.output(np.zeros(number))
                sleep(0.5 if number == 77 else 0.03)
    for name, value in {"_WHOLE_BYTES": 0, "_MAX_RECORDS": 300}.items():
        monkeypatch.setattr(excerpt, name, value)
    monkeypatch.setattr("stepstats.formats.reading.BATCH_BYTES", 5000)

    result, whole = predict_files(tmp_path, faster={"net": 2}), predict(load(tmp_path), faster={"net": 2})
    assert (result.measured_ns, result.predicted_ns) == pytest.approx((41e6, 26e6), rel=0.005)
    assert result.predicted_ns == pytest.approx(whole.predicted_ns, rel=1e-4)
    assert result.remarks == ["the steps were chosen from an even sample of all 400", *whole.remarks]
    assert predict_files(tmp_path, step=77) == predict(load(tmp_path), step=77)

    [log] = tmp_path.glob("*.steplog")
    held, at_once = (excerpt.excerpt_of(read_log_in_batches(log, size)) for size in (5000, 1 << 20))
    assert 25 < len(held.steps) < 90 and set(held.steps["number"]) <= set(at_once.steps["number"])
    assert held.outputs["dims"][:, 0].tolist() == held.spans["step"][held.outputs["span"]].tolist()


def test_a_sample_keeps_the_names_of_another_executor_s_records(tmp_path):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for number in range(60):
            with stats.step():
                times = {"all_start_micros": clock.now() // US, "op_end_rel_micros": 1}
                stats.save("/cpu:0", NodeExecStats(node_name=f"of_{number}", **times))
    [log] = tmp_path.glob("*.steplog")
    held = excerpt.excerpt_of(read_log_in_batches(log, 1000))
    assert [held.names.nodes[node].name for node in held.spans["node"]] == [f"of_{number}" for number in range(60)]


def test_of_many_ranks_those_that_waited_least_are_replayed():
    def process(rank, steps=1):
        drawing = Drawing(rank)
        for number in range(steps):
            drawing.step(1000 * number, 1000 * number + 900, level=Level.KERNELS)
            drawing.kernel("ncclDevKernel_AllReduce", 1000 * number + 10 * rank + 5, 1000 * number + 800, 1000 * number)
        return drawing.trace

    result = predict([*map(process, range(30)), process(29, steps=2), process(0)])
    assert result.ranks == list(range(22, 30))
    assert [remark[:20] for remark in result.remarks[:2]] == ["a rank has several p", "replayed the 8 of 30"]


@pytest.mark.slow
def test_a_placement_takes_as_long_as_place_said(tmp_path):
    source = DATA / "tensorflow/mlp_train/run_metadata_0.pb"
    (file := tmp_path / "placement.json").write_text(stepstats("place", source, "--devices", 2, "--json").stdout)
    result = json.loads(stepstats("predict", source, "--placement", file, "--json").stdout)
    assert result["changes"] == {"this placement": json.loads(file.read_text())["step_ns"]}
    assert result["predicted_ns"] == result["changes"]["this placement"] != result["measured_ns"]


@pytest.mark.parametrize(
    ("what_if", "cause"),
    [
        ({"faster": {"a": 0}}, "no factor"),
        ({"faster_links": math.nan}, "no factor"),
        ({"faster_kernels": {"log": 2, "absent": 2}}, "is called absent"),
        ({"step": 3}, "no step 3"),
    ],
)
def test_what_cannot_be_answered_is_refused(what_if, cause):
    with pytest.raises(InputError, match=cause):
        predict(gpu_bound(), **what_if)


def test_names_stay_text(capsys):
    from rich.console import Console

    from stepstats.ui.prediction import print_prediction

    drawing, name = Drawing(), "[bold]a[1]\x1b[2J"
    drawing.span(name, 0, 100)
    print_prediction(predict(drawing.trace, faster={name: 2}), Console(), rows=5)
    output = capsys.readouterr().out
    assert output.count(r"[bold]a[1]\x1b[2J") == 2 and "50.0 us" in output


@pytest.mark.parametrize("pieces", [0, 1, 100])
def test_a_cuda_graph_keeps_host_work_that_launches_nothing(pieces):
    """20 ms of preprocessing, in no op, in one or in many short ones, and then ten kernels of 1 ms."""
    drawing = Drawing(level=IMPORTED)
    drawing.step(0, 30_010, level=Level.KERNELS)
    for index in range(pieces):
        drawing.span(op("aten.resize"), 20_000 * index // pieces, 20_000 * (index + 1) // pieces - 10)
    for index in range(10):
        drawing.kernel("gelu", 20_005 + 1000 * index, 21_004 + 1000 * index, launch=20_000 + 20 * index)
    drawing.wait("cudaDeviceSynchronize", 20_200, 30_010)
    assert micros(drawing.trace, no_launch_cost=True) == pytest.approx(30_000, abs=20)


@pytest.mark.parametrize("delay", [8, 300])
@pytest.mark.parametrize("copied", ["edge_2_second", "second"])
def test_tensorflows_fetch_follows_the_kernels(tmp_path, delay, copied):
    metadata, job = RunMetadata(), "/job:localhost/replica:0/task:0/device:"
    kernels = [("first:LRN", "", 30, 100_000), ("second:MatMul", "", 100_032, 20_000)]
    copies = [(f"{copied}:MEMCPYDtoH", "MEMCPYDtoH 256 bytes (Device to Pinned)", 120_032 + delay, 5)]
    for device, records in {
        f"{job}GPU:0": [("first", "first = LRN(x)", 0, 20), ("second", "second = MatMul(first)", 25, 20)],
        f"{job}CPU:0": [("_retval_second_0_1", "_retval_second_0_1 = _Retval(second/_3)", 120_100 + delay, 2)],
        "/device:GPU:0/stream:all": kernels,
        "/device:GPU:0/stream:13": kernels,
        "/device:GPU:0/memcpy": copies,
        "/device:GPU:0/stream:15": copies,
    }.items():
        stats = metadata.step_stats.dev_stats.add(device=device).node_stats
        for name, label, start, length in records:
            times = {"all_start_micros": 10**15 + start, "op_end_rel_micros": length, "all_end_rel_micros": length}
            stats.add(node_name=name, timeline_label=label, **times)
    (tmp_path / "step.pb").write_bytes(metadata.SerializeToString())
    predicted = micros(load(tmp_path / "step.pb"), faster_kernels={"first": math.inf})
    assert predicted == pytest.approx(20_102 + delay, abs=30)
