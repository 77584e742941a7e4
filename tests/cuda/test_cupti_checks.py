"""The checks of each traced step, against CUPTI's known faults and against what only looks like one."""

import struct
import threading
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepstats import StepStatsCollector, load, summarize
from stepstats.cuda import cupti
from stepstats.trace.model import GpuSource, Level
from tests.standins.gpu import (
    BEGIN_CAPTURE,
    CORRUPT_AFTER_NEW_CLOCK,
    END_CAPTURE,
    LAUNCH_COPY,
    LAUNCH_GRAPH,
    LAUNCH_KERNEL,
    OUT_OF_DEVICE_BUFFERS,
    WRONG_GRAPH_CORRELATION,
    OtherProfiler,
)
from tests.support.helpers import MS, kernel_owners

UNWATCHED_CALL = 1


def starting_in(gpu, delay, duration=1000):
    start = time.monotonic_ns() + delay
    gpu.kernel("odd", times=(start, start + duration))


def longer_than_the_step(gpu):
    """The stream is never busy with it, so the events do not wait for it."""
    gpu.kernel("odd", times=(1, 900 * MS))


def use_api_records(gpu, monkeypatch):
    monkeypatch.setattr("stepstats.cuda.other_profilers.TorchProfilerWatch.may_hold_slot_idly", lambda self: True)
    earlier = OtherProfiler(gpu)
    earlier.start()
    earlier.stop()


FAULTS = {
    "a record has no launch": lambda gpu: gpu.launch(UNWATCHED_CALL, gpu.kernel_record("odd")),
    "no record came": lambda gpu: gpu.launch(LAUNCH_KERNEL),
    "a record has no times": lambda gpu: gpu.kernel("odd", times=(0, 0)),
    "starts before its launch": lambda gpu: starting_in(gpu, -50 * MS),
    "from another clock": lambda gpu: starting_in(gpu, -2000 * MS),
    "span more time than the CUDA events": longer_than_the_step,
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_step_that_fails_a_check_is_marked_and_left_out_with_one_message(gpu, cupy, caplog, reason):
    with StepStatsCollector(level="kernels") as stats:
        for is_faulty in (False, True, False, True):
            with stats.step(), stats.node("work"):
                gpu.kernel("k", 9000 if is_faulty else 4000)
                if is_faulty:
                    FAULTS[reason](gpu)
            gpu.synchronize()

    [message] = caplog.messages
    assert "step 1 failed a check" in message and reason in message
    assert stats.trace().steps["incomplete"].tolist() == [False, True, False, True]
    timing = stats.build_cost_model()["work"].time
    assert (timing.samples, timing.max_ns) == (2, 4000)


@pytest.mark.parametrize("level", ["kernels", "auto"])
def test_when_the_first_steps_all_fail_the_run_goes_on_at_level_steps(gpu, cupy, caplog, tmp_path, level):
    with StepStatsCollector(tmp_path, level=level, budget=1) as stats:
        for _ in range(30):
            with stats.step(), stats.node("work"):
                gpu.kernel("k", times=(1, 1001))
                gpu.launch(LAUNCH_KERNEL)
            gpu.synchronize()
        assert not gpu.cupti.standin_is_recording() and not gpu.cupti.standin_has_subscriber()

    [trace] = load(tmp_path)
    assert ["at level `steps`" in message for message in caplog.messages] == [False, True]
    assert (trace.steps["level"] > Level.STEPS).sum() == trace.steps["incomplete"].sum() == 3
    assert (trace.steps["gpu_source"] == GpuSource.NONE).all() and (trace.steps["gpu_ns"] > 0).all()
    assert len(trace.device_events) == 0 and summarize(trace).nodes[0].gpu_ns is None
    assert stats.build_cost_model()["work"].source == "host"


@pytest.mark.parametrize(("failures", "goes_on"), [(19, True), (20, False)])
def test_after_a_good_step_only_a_long_run_of_failures_ends_tracing(gpu, failures, goes_on):
    with StepStatsCollector(level="kernels") as stats:
        for number in range(1 + failures):
            with stats.step():
                gpu.launch(LAUNCH_KERNEL) if number else gpu.kernel(times=(1, 2))
        assert gpu.cupti.standin_is_recording() == goes_on


def capture(gpu):
    for call in (BEGIN_CAPTURE, LAUNCH_KERNEL, LAUNCH_KERNEL, END_CAPTURE):
        gpu.launch(call)


def caught_in_mid_launch(gpu):
    thread = threading.Thread(target=gpu.launch, args=[LAUNCH_KERNEL])
    thread.start()
    thread.join()


def launched_before_tracing(gpu):
    gpu.cupti.standin_set_correlation(5)
    gpu.launch(UNWATCHED_CALL, gpu.kernel_record("old"))


@pytest.mark.parametrize(
    ("work", "is_whole"),
    [
        (capture, False),
        (caught_in_mid_launch, False),
        (launched_before_tracing, True),
        (lambda gpu: gpu.launch(LAUNCH_COPY), True),
        (lambda gpu: gpu.kernel("side", 30 * MS, stream=9), True),
    ],
    ids=["capture", "other thread", "before tracing", "empty copy", "side stream"],
)
def test_what_only_looks_like_a_fault_gives_no_message_and_tracing_goes_on(gpu, cupy, caplog, work, is_whole):
    with StepStatsCollector(level="steps") as stats:
        for number in range(1, 6):
            gpu.cupti.standin_set_correlation(1000 * number)
            with stats.step("kernels"):
                gpu.kernel()
                work(gpu)
            gpu.synchronize()
    steps = stats.trace().steps
    assert caplog.messages == []
    assert (steps["gpu_source"] == GpuSource.CUPTI).all() and (steps["incomplete"] != is_whole).all()


def test_a_little_skew_between_the_clocks_is_no_fault(gpu, caplog):
    gpu.cupti.standin_set_skew(-2 * MS)
    with StepStatsCollector(level="kernels") as stats, stats.step():
        gpu.kernel(times=(1, 1001))
    summary = summarize(stats.trace())
    assert (summary.early_events, summary.incomplete_steps, caplog.messages) == (1, 0, [])


# Each version's known faults


@pytest.mark.parametrize(("version", "is_faulty"), [(26, True), (130001, True), (130501, False)])
def test_graph_kernels_with_the_wrong_launch_id_are_never_used(gpu, version, is_faulty):
    gpu.reset(version)
    gpu.cupti.standin_provoke(WRONG_GRAPH_CORRELATION)
    with StepStatsCollector(level="steps") as stats:
        for _ in range(3):
            with stats.step("kernels"), stats.node("replay"):
                gpu.graph([("k", 1000)] * 5)
    timing = stats.build_cost_model()["replay"].time
    assert stats.trace().steps["incomplete"].tolist() == [False, is_faulty, is_faulty]
    assert (timing.min_ns, timing.max_ns) == (5000, 5000)


def test_a_cupti_without_device_memory_ends_in_level_steps(gpu, caplog):
    gpu.cupti.standin_provoke(OUT_OF_DEVICE_BUFFERS)
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):
            with stats.step():
                gpu.kernel(times=(1, 2))
    assert stats.trace().steps["level"].tolist() == [Level.KERNELS] * 3 + [Level.STEPS] * 2
    assert "a record has no times" in caplog.messages[0]


def test_the_clock_is_registered_once_for_all_steps_and_collectors(gpu, caplog):
    gpu.cupti.standin_provoke(CORRUPT_AFTER_NEW_CLOCK)
    for _ in range(2):
        with StepStatsCollector(level="steps") as stats:
            for _ in range(10):
                with stats.step("kernels"):
                    gpu.kernel()
    assert (gpu.cupti.standin_clock_registrations(), caplog.messages) == (1, [])


def test_a_clock_that_was_replaced_between_steps_is_put_back_and_the_damage_is_noticed(gpu):
    gpu.cupti.standin_provoke(CORRUPT_AFTER_NEW_CLOCK)
    with StepStatsCollector(level="steps") as stats:
        for number in range(6):
            if number == 2:
                gpu.cupti.standin_use_cycle_counter()
            with stats.step("kernels"), stats.node("work"):
                gpu.kernel("k", 8000)
            gpu.synchronize()
            stats.trace()
    assert stats.trace().steps["incomplete"].tolist() == [False, False, True, False, False, False]
    assert stats.build_cost_model()["work"].time.max_ns == 8000
    assert gpu.cupti.standin_clock_registrations() == 2


def test_a_clock_that_is_replaced_while_tracing_never_stops_is_put_back(gpu):
    with StepStatsCollector(level="kernels") as stats:
        for number in range(4):
            if number == 1:
                gpu.cupti.standin_use_cycle_counter()
            with stats.step(), stats.node("work"):
                gpu.kernel("k", times=(1, 8001))
    assert stats.trace().steps["incomplete"].tolist() == [False, True, False, False]
    assert stats.build_cost_model()["work"].time.max_ns == 8000


@pytest.mark.parametrize("version", [26, 130001])
def test_full_buffers_lose_a_known_count_and_an_old_cupti_is_never_declined(gpu, caplog, version):
    gpu.reset(version)  # Version 26 aborts the process if it is declined.
    burst = gpu.burst(1000)
    with StepStatsCollector(level="kernels", gpu_buffer_bytes=512 << 10) as stats:
        for count in (1, 30, 1):
            with stats.step():
                for _ in range(count):
                    burst()
                assert gpu.cupti.standin_buffers_held() <= 2

    summary = summarize(stats.trace())
    assert stats.trace().steps["incomplete"].tolist() == [False, True, False]
    assert 25_000 < summary.dropped_records == 32_000 - summary.device_events
    assert caplog.messages == []


# Buffer boundaries


@pytest.mark.parametrize("level", ["kernels", "auto"])
def test_a_graph_that_straddles_buffers_keeps_its_launch(gpu, caplog, level):
    with StepStatsCollector(level=level, budget=0) as stats:
        for _ in range(5):
            with stats.step(), stats.node("replay"):
                gpu.graph([("k", 20_000)] * 3000)
                time.sleep(0.03)  # So the first buffer comes back, and the last does not.
            gpu.synchronize()
    timing = stats.build_cost_model()["replay"].time
    assert (timing.min_ns, timing.max_ns, caplog.messages) == (60 * MS, 60 * MS, [])


launches = st.tuples(
    st.integers(1, 12),  # Its kernels. More than one make a graph.
    st.sampled_from([1000, 100_000, 600_000]),  # The duration of each, by which the GPU falls behind.
    st.sampled_from([7, 9]),
    st.sampled_from(["go on", "go on", "sleep", "poll", "other thread"]),
)


@pytest.mark.parametrize("launches_come_from", ["callbacks", "api_records"])
@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    steps=st.lists(st.lists(launches, max_size=4), min_size=1, max_size=5),
    buffer_bytes=st.integers(248, 2000),
    version=st.sampled_from([26, 130001, 130501]),
    level=st.sampled_from(["kernels", "steps"]),
)
@pytest.mark.slow
def test_every_kernel_keeps_its_node_wherever_buffers_end_and_however_late_the_gpu_is(
    gpu, cupy, caplog, monkeypatch, launches_come_from, steps, buffer_bytes, version, level
):
    gpu.reset(version)
    cupti.load.cache_clear()
    if launches_come_from == "api_records":
        use_api_records(gpu, monkeypatch)
    gpu.cupti.standin_limit_buffers(buffer_bytes)
    expected = []

    def launch(name, count, duration, stream):
        records = [gpu.kernel_record(name, duration, stream=stream) for _ in range(count)]
        for node, record in enumerate(records if count > 1 else ()):
            struct.pack_into("<Q", record, 144, 2 << 32 | node)
        with stats.node(name):
            gpu.launch(LAUNCH_GRAPH if count > 1 else LAUNCH_KERNEL, *records)

    with StepStatsCollector(level=level) as stats:
        for number, step in enumerate(steps):
            with stats.step("kernels"):
                for index, (*work, then) in enumerate(step):
                    expected += [(name := f"n{number}.{index}", name, number)] * work[0]
                    if then == "other thread":
                        thread = threading.Thread(target=launch, args=[name, *work])
                        thread.start()
                        thread.join()
                    else:
                        launch(name, *work)
                    if then != "go on":
                        time.sleep(work[0] * work[1] / 2e9)
                    if then == "poll":
                        stats.trace()

    trace = stats.trace()
    assert kernel_owners(trace) == sorted(expected)
    assert not trace.steps["incomplete"].any() and caplog.messages == []
