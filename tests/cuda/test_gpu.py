"""The live CUDA path, against the stand-in libraries."""

import _thread
import asyncio
import builtins
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trio

from stepstats import StepStatsCollector, load, summarize
from stepstats.cuda import cupti, monitor, tracer
from stepstats.trace.model import GpuSource, Level
from tests.standins.cupy import make_cupy
from tests.standins.gpu import COPY, LAUNCH_GRAPH, LAUNCH_KERNEL, MEMSET, PEER_COPY, OtherProfiler, libraries
from tests.support.helpers import MS, in_threads, kernel_owners, records_by_device, run_code

TASK = "/job:localhost/replica:0/task:0"


def test_run_metadata_has_the_rows_that_tensorflow_expects(gpu):
    with StepStatsCollector(level="kernels") as stats, stats.step():
        with stats.node("upload"):
            gpu.transfer(COPY, 4096, 30_000)
        with stats.node("net"):
            with stats.node("matmul", "MatMul"):
                gpu.transfer(MEMSET, 64, 2000)
                gpu.kernel("gemm", 100_000)
                gpu.kernel("reduce", 20_000, stream=9)
            with stats.node("far"):
                gpu.transfer(PEER_COPY, 8, direction=10, device=1)
                gpu.kernel("relu", 5000, device=1)
        with stats.node("log"):
            pass
        gpu.kernel("stray", 7000)

    metadata = stats.run_metadata()
    rows = {
        device: [
            (record.node_name, record.op_end_rel_micros) if "/job" not in device else record.node_name
            for record in records
        ]
        for device, records in records_by_device(metadata.step_stats).items()
    }
    matmul = [("net/matmul:MatMul", 100), ("net/matmul:MatMul", 20)]
    assert sorted(rows.pop("/device:GPU:0/stream:all")) == sorted([*matmul, ("stray", 7)])
    assert rows == {
        f"{TASK}/device:CPU:0": ["net", "log"],
        f"{TASK}/device:GPU:0": ["upload", "net/matmul"],
        f"{TASK}/device:GPU:1": ["net/far"],
        "/device:GPU:0/stream:7": [("upload:MEMCPYHtoD", 30), ("net/matmul:MEMSET", 2), matmul[0], ("stray", 7)],
        "/device:GPU:0/stream:9": [matmul[1]],
        "/device:GPU:0/memcpy": [("upload:MEMCPYHtoD", 30), ("net/matmul:MEMSET", 2)],
        "/device:GPU:1/stream:7": [("net/far:MEMCPYPtoP", 1), ("net/far:Node", 5)],
        "/device:GPU:1/stream:all": [("net/far:Node", 5)],
        "/device:GPU:1/memcpy": [("net/far:MEMCPYPtoP", 1)],
    }
    assert {node.name: node.compute_cost for node in metadata.cost_graph.node}["net/matmul"] == 120
    model = stats.build_cost_model()
    assert (model["upload"].source, model["upload"].transfer_ns) == ("host", 30_000)
    assert summarize(stats.trace()).unattributed_ns == 7000


def test_a_kernel_that_outlives_its_step_is_never_waited_for_and_keeps_its_node(gpu):
    with StepStatsCollector(level="kernels") as stats:
        with stats.step(), stats.node("slow"):
            gpu.kernel("long", 400 * MS)
        with stats.step(), stats.node("next"):
            gpu.kernel("short")
        in_flight = stats.trace()
        assert len(in_flight.device_events) == 0
        assert in_flight.steps["incomplete"].all()

    trace = stats.trace()
    assert kernel_owners(trace) == [("long", "slow", 0), ("short", "next", 1)]
    assert not trace.steps["incomplete"].any()
    assert gpu.cupti.standin_forced_flushes() == 0
    assert stats.build_cost_model()["slow"].time.max_ns == 400 * MS


def test_level_steps_never_touches_cupti_and_times_the_step_with_events(gpu, cupy):
    with StepStatsCollector(level="steps") as stats:
        for _ in range(3):
            with stats.step(), stats.node("work"):
                gpu.kernel("long", 50 * MS)

    assert gpu.cupti.standin_calls() == 0
    assert cupy.standin.events == 6
    assert stats.trace().steps["gpu_ns"] == pytest.approx([50 * MS] * 3, rel=0.3)
    assert stats.build_cost_model()["work"].source == "host"


def test_auto_holds_cupti_only_during_detailed_steps(gpu, cupy):
    with StepStatsCollector(budget=0) as stats:
        for _ in range(10):
            with stats.step() as step, stats.node("work"):
                assert gpu.cupti.standin_has_subscriber() == (step.level != "steps")
                gpu.kernel("k", 40_000)
            assert not gpu.cupti.standin_has_subscriber()
            assert not gpu.cupti.standin_is_recording()

    assert stats.trace().steps["level"].tolist() == [0, 0, Level.OPS, Level.KERNELS, Level.KERNELS, 0, 0, 0, 0, 0]
    cost = stats.build_cost_model()["work"]
    assert (cost.source, cost.count, cost.time.samples, cost.time.mean_ns) == ("stream:all", 10, 3, 40_000)
    # A node stays on one device in every step's export, or tfprof would drop some of its records.
    assert list(records_by_device(stats.run_metadata(9).step_stats)) == [f"{TASK}/device:GPU:0"]


def test_threads_with_steps_of_their_own_keep_their_kernels(gpu):
    numbers = {}

    def work(index):
        for turn in range(20):
            with stats.step() as step, stats.node(f"n{index}"):
                numbers[f"k{index}.{turn}"] = f"n{index}", step.number
                gpu.kernel(f"k{index}.{turn}", stream=index)
                time.sleep(0.0002)

    with StepStatsCollector(level="kernels") as stats:
        in_threads(4, work)

    assert kernel_owners(stats.trace()) == sorted((kernel, *owner) for kernel, owner in numbers.items())
    assert not stats.trace().steps["incomplete"].any()


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_tasks_that_interleave_on_one_thread_keep_their_kernels(gpu, library):
    async def task(name, sleep):
        with stats.node(name):
            for _ in range(3):
                await sleep(0)
                gpu.kernel(f"by_{name}")

    async def with_asyncio():
        await asyncio.gather(task("a", asyncio.sleep), task("b", asyncio.sleep))

    async def with_trio():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(task, "a", trio.sleep)
            nursery.start_soon(task, "b", trio.sleep)

    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("loop"):
        asyncio.run(with_asyncio()) if library == "asyncio" else trio.run(with_trio)
        gpu.kernel("after")

    assert kernel_owners(stats.trace()) == [
        ("after", "loop", 0),
        *[("by_a", "loop/a", 0)] * 3,
        *[("by_b", "loop/b", 0)] * 3,
    ]


def test_a_framework_thread_works_for_the_waiting_node_but_a_python_thread_does_not(gpu):
    go, done = threading.Event(), threading.Event()
    prefetcher = threading.Thread(target=lambda: (go.wait(), gpu.kernel("prefetch")))
    prefetcher.start()
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("backward"):
        _thread.start_new_thread(lambda: (gpu.kernel("gradient", 9000), done.set()), ())
        done.wait()
        go.set()
        prefetcher.join()

    assert kernel_owners(stats.trace()) == [("gradient", "backward", 0), ("prefetch", "", 0)]
    assert summarize(stats.trace()).inferred_ns == 9000


def test_a_framework_thread_stays_a_helper_when_it_opens_a_node(gpu):
    def autograd():
        with stats.node("recompute"):
            gpu.kernel("again")
        gpu.kernel("gradient")
        done.set()

    done = threading.Event()
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("backward"):
        _thread.start_new_thread(autograd, ())
        done.wait()
    assert kernel_owners(stats.trace()) == [("again", "recompute", 0), ("gradient", "backward", 0)]


def test_a_node_around_steps_owns_only_what_it_launches_between_them(gpu):
    with StepStatsCollector(level="kernels", window=5) as stats:
        with stats.node("epoch"):
            for _ in range(1500):
                with stats.step():
                    gpu.kernel("in_step")
        with stats.node("evaluate"):
            for _ in range(30):
                gpu.burst(1000)()
                stats.trace()

    model = stats.build_cost_model()
    assert model["epoch"].source == "host"
    assert (model["evaluate"].time.samples, model["evaluate"].time.total_ns) == (1, 30 * MS)


@pytest.mark.parametrize(
    ("level", "steps", "source"),
    [
        ("kernels", 50, "stream:all"),
        ("kernels", 2500, "stream:all, incomplete"),
        ("auto", 50, "stream:all, incomplete"),
    ],
)
def test_a_node_that_spans_steps_has_all_its_kernels_or_says_that_it_may_not(gpu, level, steps, source):
    with StepStatsCollector(level=level, budget=0) as stats, ThreadPoolExecutor(1) as background:
        node = stats.node("prefetch")
        background.submit(node.__enter__).result()
        for _ in range(steps):
            with stats.step():
                background.submit(gpu.kernel, "k", 1000).result()
        background.submit(node.__exit__, None, None, None).result()

    cost = stats.build_cost_model()["prefetch"]
    assert cost.source == source
    assert (cost.time.total_ns == steps * 1000) == (source == "stream:all")


def test_a_plain_step_beside_a_traced_one_gives_no_full_gpu_time(gpu):
    def traced():
        with stats.step("kernels"), stats.node("work"):
            gpu.kernel("k", 9000)
            elsewhere.submit(gpu.kernel, "k", 1000).result()

    with StepStatsCollector(level="steps") as stats, ThreadPoolExecutor(1) as elsewhere:
        step, node = stats.step(), stats.node("work")
        for context in (step, node):
            elsewhere.submit(context.__enter__).result()
        traced()
        for context in (node, step):
            elsewhere.submit(context.__exit__, None, None, None).result()
    assert stats.build_cost_model()["work"].time[:2] == (1, 9000)


def test_a_node_that_was_never_traced_is_not_said_to_have_no_gpu_time(gpu):
    with StepStatsCollector(level="steps") as stats:
        for level, name in (("kernels", "train"), ("steps", "evaluate")):
            with stats.step(level), stats.node(name):
                gpu.kernel("k", 5000)

    assert {node.name: node.gpu_ns for node in summarize(stats.trace()).nodes} == {"train": 5000, "evaluate": None}
    assert [node.inaccurate for node in stats.build_cost_model().cost_graph().node] == [False, True]


def test_nodes_outside_any_step_get_their_kernels(gpu):
    with StepStatsCollector(level="kernels") as stats:
        for duration in (10_000, 30_000):
            with stats.node("work"):
                gpu.kernel("k", duration)

    timing = stats.build_cost_model()["work"].time
    assert (timing.samples, timing.min_ns, timing.max_ns) == (2, 10_000, 30_000)


def test_correlation_ids_may_wrap(gpu):
    gpu.cupti.standin_set_correlation(2**32 - 20)
    with StepStatsCollector(level="kernels") as stats, stats.step():
        for i in range(6):
            with stats.node(f"n{i}"):
                gpu.kernel(f"k{i}")

    assert kernel_owners(stats.trace()) == [(f"k{i}", f"n{i}", 0) for i in range(6)]


def test_totals_cover_the_steps_that_left_the_window_with_their_late_kernels(gpu):
    with StepStatsCollector(level="kernels", window=5) as stats:
        for _ in range(3000):
            with stats.step(), stats.node("work"):
                gpu.kernel("a", 3000)
                gpu.kernel("b", 4000)

    timing = stats.build_cost_model()["work"].time
    assert (timing.samples, timing.min_ns, timing.max_ns) == (3000, 7000, 7000)
    assert kernel_owners(stats.trace()) == [(kernel, "work", step) for kernel in "ab" for step in range(2995, 3000)]


def assert_timed_by_events(gpu, cupy, caplog, reason):
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(2):
            with stats.step(), stats.node("outer"):
                gpu.kernel("k", 60 * MS)
                with stats.node("inner"):
                    gpu.kernel("k", 20 * MS)

    [message] = caplog.messages
    assert reason in message
    assert "CUDA events" in message
    model = stats.build_cost_model()
    assert model["outer/inner"].source == "cuda_events"
    assert model["outer/inner"].time.min_ns == pytest.approx(20 * MS, rel=0.1)
    assert model["outer"].time.min_ns == pytest.approx(60 * MS, rel=0.1)
    assert all(node.inaccurate for node in model.cost_graph().node)
    summary = summarize(stats.trace())
    assert (summary.steps_by_gpu_source, summary.incomplete_steps) == ({"cuda_events": 2}, 0)
    assert summary.messages == [message.removeprefix("stepstats: ")]
    return stats


def test_another_tool_holds_cupti(gpu, cupy, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "nsight")
    other = OtherProfiler(gpu)
    other.start()
    assert_timed_by_events(gpu, cupy, caplog, "another tool has CUPTI")
    other.stop()
    assert other.kernels == 4


def test_events_take_over_without_libcupti(gpu, cupy, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv(cupti.LIBRARY_VARIABLE, str(tmp_path / "missing.so"))
    stats = assert_timed_by_events(gpu, cupy, caplog, "libcupti was not found")

    (tmp_path / "step.pb").write_bytes(stats.run_metadata().SerializeToString())
    assert summarize(load(tmp_path / "step.pb")).steps_by_gpu_source == {"cuda_events": 1}


@pytest.mark.parametrize(
    "function",
    [
        "cuptiGetVersion",
        "cuptiSubscribe",
        "cuptiActivityRegisterTimestampCallback",
        "cuptiActivityRegisterCallbacks",
        "cuptiActivityEnable",
    ],
)
def test_events_take_over_when_cupti_refuses_to_attach(gpu, cupy, caplog, function):
    gpu.cupti.standin_fail(function.encode(), 35)
    assert_timed_by_events(gpu, cupy, caplog, f"{function} failed with CUPTI_ERROR_INSUFFICIENT_PRIVILEGES (35)")
    assert not gpu.cupti.standin_has_subscriber()


def test_a_second_collector_uses_events_while_the_first_has_cupti(gpu, cupy, caplog):
    with StepStatsCollector(level="kernels") as first, first.step():
        assert_timed_by_events(gpu, cupy, caplog, "another StepStatsCollector")
    assert len(first.trace().device_events) == 4


def test_without_cupti_or_cupy_nodes_keep_their_host_times(gpu, caplog):
    gpu.cupti.standin_fail(b"cuptiSubscribe", 15)
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
        gpu.kernel()

    assert ["no GPU times" in message for message in caplog.messages] == [True]
    assert summarize(stats.trace()).nodes[0].gpu_ns is None


@pytest.mark.parametrize("function", ["cuptiActivityFlushAll", "cuptiActivityGetNumDroppedRecords"])
def test_cupti_failing_in_mid_run_costs_only_gpu_times(gpu, caplog, function):
    with StepStatsCollector(level="kernels") as stats:
        for number in range(4):
            with stats.step(), stats.node("work"):
                if number == 1:
                    gpu.cupti.standin_fail(function.encode(), 999)

    assert len(caplog.messages) == 1
    assert stats.build_cost_model()["work"].count == 4
    assert stats.trace().steps["incomplete"].tolist() == [False, True, False, False]
    assert not gpu.cupti.standin_is_recording()


def test_a_cuda_error_in_our_events_does_not_reach_the_user_or_stop_cupti(gpu, cupy, caplog):
    with StepStatsCollector(level="kernels") as stats:
        for number in range(3):
            cupy.standin.is_broken = number == 1
            with stats.step(), stats.node("work"):
                gpu.kernel()

    assert len(caplog.messages) == 1
    assert len(stats.trace().device_events) == 3


def test_a_profiler_that_takes_the_buffers_unannounced_leaves_the_step_incomplete(gpu):
    other = OtherProfiler(gpu)
    with StepStatsCollector(budget=0) as stats:
        with stats.step("kernels"), stats.node("robbed"):
            other.start()
            gpu.kernel("theirs")
            other.stop()
        with stats.step("kernels"), stats.node("next"):
            gpu.kernel("ours", 8000)

    assert stats.trace().steps["incomplete"].tolist() == [True, False]
    assert stats.build_cost_model()["next"].time.max_ns == 8000  # Not doubled by the other's clock.


def test_a_graph_capture_is_left_intact(gpu, cupy):
    with StepStatsCollector(level="kernels") as stats:
        with stats.step():
            gpu.kernel("running", 30 * MS)
        with cupy.cuda.Stream() as stream:
            cupy.standin.capturing = stream
            with stats.step(), stats.node("captured"):
                gpu.launch(LAUNCH_KERNEL)
        with stats.step():  # On the default stream, while the capture goes on.
            pass
        cupy.standin.capturing = None

    assert not cupy.standin.capture_is_ruined
    assert gpu.driver.standin_capture_mode() == 0
    assert (stats.trace().steps["gpu_ns"] > 0).tolist() == [True, False, False]


def test_plain_steps_share_a_few_events_and_each_timed_one_gets_its_own_time(gpu, cupy):
    with StepStatsCollector(level="steps") as stats:
        for number in range(64):  # Later ones are timed only four times a second.
            with stats.step():
                gpu.kernel("k", 30 * MS if number % 32 == 31 else 1000)
            gpu.synchronize()
    times = stats.trace().steps["gpu_ns"]
    assert len(cupy.standin.live_events) <= 20
    assert min(times) > 0 and min(times[31], times[63]) >= 30 * MS


@pytest.mark.parametrize("level", ["auto", "kernels"])
@pytest.mark.slow
def test_work_on_a_stream_that_the_events_miss_gives_no_gpu_step_time(gpu, cupy, caplog, level):
    with StepStatsCollector(level=level, budget=0) as stats:
        for number in range(7):
            with stats.step():
                gpu.kernel("fusion", 100 * MS, stream=14)
                if number == 2:  # One slow step, whose events do span its kernel, proves nothing about the others.
                    gpu.synchronize()
            gpu.synchronize()
    steps = stats.trace().steps
    assert all(time == -1 or time > 80 * MS for time in steps["gpu_ns"])
    assert not steps["incomplete"].any() and caplog.messages == []


def test_beside_jax_an_idle_cupy_times_nothing(gpu, cupy, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends={"cuda": None}))
    with StepStatsCollector(level="steps") as stats, stats.step():
        gpu.kernel("fusion", 4 * MS, stream=14)
    assert (cupy.standin.events, stats.trace().steps["gpu_ns"].tolist()) == (0, [-1])


@pytest.mark.parametrize("has_cupti", [True, False])
def test_cupy_is_imported_only_to_time_nodes_without_cupti(gpu, monkeypatch, tmp_path, has_cupti):
    (tmp_path / "cupy.py").write_text("import builtins\nglobals().update(vars(builtins.standin_cupy))")
    monkeypatch.setattr(builtins, "standin_cupy", make_cupy(gpu), raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy")
    if not has_cupti:
        gpu.cupti.standin_fail(b"cuptiSubscribe", 35)
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
        gpu.kernel()
    assert ("cupy" in sys.modules) != has_cupti
    assert stats.build_cost_model()["work"].source == ("stream:all" if has_cupti else "cuda_events")


@pytest.mark.parametrize("has_cupti", [True, False])
@pytest.mark.slow
def test_a_forked_child_destroys_none_of_our_events(has_cupti):
    code = """
        import gc, os, sys, threading
        from stepstats import StepStatsCollector
        from tests.standins.cupy import make_cupy
        from tests.standins.gpu import Gpu
        gpu = Gpu()
        if sys.argv[1] == "False":
            gpu.cupti.standin_fail(b"cuptiSubscribe", 35)
        cupy = sys.modules["cupy"] = make_cupy(gpu)
        gc.disable()
        with StepStatsCollector(level="kernels") as garbage, garbage.step():
            pass
        del garbage
        stats = StepStatsCollector(level="kernels")
        for _ in range(3):
            with stats.step(), stats.node("work"):
                gpu.kernel("k", 20_000_000)
        alive = len(cupy.standin.live_events)
        if os.fork() == 0:
            del stats
            gc.collect()
            print(alive, len(cupy.standin.live_events), flush=True)
            os._exit(0)
        os.wait()
    """
    in_parent, in_child = map(int, run_code(code, str(has_cupti)).stdout.split())
    assert in_child == in_parent >= 2


def test_a_thread_without_a_context_is_not_given_one(gpu, cupy):
    gpu.driver.standin_drop_context(1)
    with StepStatsCollector(level="steps") as stats, stats.step():
        pass
    assert cupy.standin.events == 0


def test_cuda_may_be_initialised_after_the_collector(gpu):
    gpu.unplug()
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(2):
            with stats.step():
                gpu.driver.standin_set_initialized(1)
                gpu.kernel()
    assert stats.trace().steps["gpu_source"].tolist() == [GpuSource.NONE, GpuSource.CUPTI]


def test_stop_with_work_in_flight_and_train_on():
    result = run_code("""
        from stepstats import StepStatsCollector
        from tests.standins.gpu import Gpu, LAUNCH_GRAPH
        gpu = Gpu()
        def replay():
            gpu.launch(LAUNCH_GRAPH, *(gpu.kernel_record("node", 20_000_000) for _ in range(3)))
        with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("graph"):
            replay()
        for _ in range(3):
            replay()
        print(stats.build_cost_model()["graph"].time.max_ns)
        print(gpu.cupti.standin_is_recording(), gpu.cupti.standin_buffers_held())
        unfinished = StepStatsCollector(level="kernels")
        replay()
    """)
    assert result.stdout.split() == ["60000000", "0", "0"]


def test_closing_does_not_hang_on_a_hung_kernel(gpu, cupy, monkeypatch):
    monkeypatch.setattr(tracer, "_DRAIN_TIMEOUT_NS", 20 * MS)
    monkeypatch.setattr(monitor, "_CLOSE_TIMEOUT_NS", 20 * MS)
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
        gpu.kernel("fine", 5000)
        gpu.kernel("hung", 10**15)

    summary = summarize(stats.trace())
    assert (summary.device_events, summary.untimed_events, summary.incomplete_steps, summary.busy_ns) == (2, 1, 1, 5000)
    assert stats.build_cost_model()["work"].source == "stream:all, incomplete"


def test_early_and_untimed_kernels_keep_their_links(gpu):
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
        before = time.monotonic_ns() - 50 * MS
        gpu.kernel("early", times=(before, before + 4000))
        gpu.kernel("no_times", times=(0, 0))
        gpu.kernel("no_end", times=(before, 0))
        gpu.kernel("backwards", times=(before, before - 1000))

    trace = stats.trace()
    summary = summarize(trace)
    assert {owner for _, owner, _ in kernel_owners(trace)} == {"work"}
    assert (summary.device_events, summary.early_events, summary.untimed_events) == (4, 1, 3)
    assert summary.span_ns == summary.busy_ns == stats.build_cost_model()["work"].time.max_ns == 4000


def test_overlap_on_one_stream_is_busy_once(gpu):
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
        start = time.monotonic_ns()
        for name, begin, end in (("a", 0, 100), ("b", 50, 120), ("ncclDevKernel_AllReduce", 110, 200), ("c", 60, 70)):
            gpu.kernel(name, times=(start + begin * 1000, start + end * 1000))

    summary = summarize(stats.trace())
    assert summary.busy_ns == summary.span_ns == 200_000
    assert (summary.communication_ns, summary.exposed_communication_ns) == (90_000, 80_000)
    assert len(records_by_device(stats.finalize())["/device:GPU:0/stream:7"]) == 4


def test_the_loss_from_full_buffers_is_exact(gpu, tmp_path):
    with StepStatsCollector(tmp_path, level="kernels", gpu_buffer_bytes=512 << 10) as stats:
        for count in (100, 5000, 100):
            with stats.step(), stats.node("work"):
                gpu.burst(count)()

    [trace] = load(tmp_path)
    summary = summarize(trace)
    assert trace.steps["incomplete"].tolist() == [False, True, False]
    assert trace.steps["dropped"].tolist() == [0, summary.dropped_records, 0]
    assert 0 < summary.dropped_records == 5200 - summary.device_events
    assert stats.build_cost_model()["work"].time.samples == 2


def test_every_kernel_of_a_graph_replay_goes_to_the_node_that_launched_it(gpu):
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("replay"):
        gpu.launch(LAUNCH_GRAPH, *(gpu.kernel_record(b"bad\xffname") for _ in range(3000)))
    assert kernel_owners(stats.trace()) == [("bad\\xffname", "replay", 0)] * 3000


def test_libcupti_is_found_in_its_wheel_if_no_copy_is_loaded(tmp_path):
    built, wheel = libraries()[2].name, tmp_path / "nvidia/cu13/lib"
    wheel.mkdir(parents=True)
    shutil.copy(f"{built}/libcupti.so.13", wheel)
    code = """
        import ctypes, sys
        from stepstats.cuda import cupti
        sys.path.insert(0, sys.argv[1])
        print(next(cupti._candidates(13)))
        ctypes.CDLL(sys.argv[2])
        print(*cupti._candidates(13))
    """
    found = run_code(code, tmp_path, f"{built}/libcupti.so.13").stdout.split()
    assert found == [f"{wheel}/libcupti.so.13", f"{built}/libcupti.so.13"]
