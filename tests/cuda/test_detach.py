"""`detach=True`. The stand-in aborts the process if cuptiFinalize comes after a graph or outside the protocol."""

import ctypes
import sys
import threading
import time
import types

import pytest

from stepstats import StepStatsCollector, summarize
from tests.standins.gpu import BEGIN_CAPTURE, LAUNCH_COPY, LAUNCH_KERNEL, OtherProfiler
from tests.support.helpers import MS, kernel_owners


def cycle(stats, gpu, during=lambda: None, between=lambda: None):
    """A traced step whose kernel outlasts it, and two plain ones."""
    with stats.step("kernels"), stats.node("work"):
        gpu.kernel("traced", 2 * MS)
        during()
    between()
    for _ in range(2):
        with stats.step():
            gpu.kernel("plain")
            gpu.synchronize()


def test_cupti_is_unloaded_after_each_traced_step_once_its_records_are_in(gpu):
    with StepStatsCollector(level="steps", detach=True) as stats:
        for count in range(3):
            cycle(stats, gpu, between=lambda count=count: _expect_finalized_while_busy(gpu, count))
            _expect_finalized(gpu, count + 1)
            assert not gpu.cupti.standin_has_subscriber()
    assert kernel_owners(stats.trace()) == [("traced", "work", step) for step in (0, 3, 6)]
    assert not stats.trace().steps["incomplete"].any() and not summarize(stats.trace()).messages


def _expect_finalized_while_busy(gpu, count):
    assert gpu.cupti.standin_finalized() == count or time.monotonic_ns() > max(gpu.busy_until.values())


def _expect_finalized(gpu, count):
    assert gpu.cupti.standin_finalized() == count


def test_it_is_off_by_default_and_a_later_collector_cannot_turn_it_on(gpu, caplog):
    for detach in (False, True):
        with StepStatsCollector(level="steps", detach=detach) as stats:
            cycle(stats, gpu)
    _expect_finalized(gpu, 0)
    assert "attached before, with no watch for CUDA graphs" in caplog.text


@pytest.mark.parametrize("when", ["during", "between"])
@pytest.mark.parametrize("what", ["replay", "capture"])
def test_a_graph_ends_detaching_for_good(gpu, caplog, when, what):
    action = {"replay": lambda: gpu.graph([("a", 10)]), "capture": lambda: gpu.launch(BEGIN_CAPTURE)}[what]
    with StepStatsCollector(level="steps", detach=True) as stats:
        cycle(stats, gpu, **{when: action})
        cycle(stats, gpu)
        assert not gpu.cupti.standin_has_subscriber()
    _expect_finalized(gpu, 0)
    assert caplog.text.count("because the program uses CUDA graphs") == 1
    assert [step for name, _, step in kernel_owners(stats.trace()) if name == "traced"] == [0, 3]


@pytest.mark.parametrize("other", ["jax", "triton.profiler", "CUDA_INJECTION64_PATH", "subscriber"])
def test_it_never_detaches_beside_another_client_or_a_framework_that_makes_graphs(gpu, monkeypatch, other):
    if other == "subscriber":
        OtherProfiler(gpu).start()
    elif other.isupper():
        monkeypatch.setenv(other, "tool.so")
    else:
        monkeypatch.setitem(sys.modules, other, types.ModuleType(other))
    with StepStatsCollector(level="steps", detach=True) as stats:
        cycle(stats, gpu)
    _expect_finalized(gpu, 0)


def test_a_name_that_comes_back_at_an_old_address_is_read_again(gpu):
    name = ctypes.create_string_buffer(b"first", 16)
    with StepStatsCollector(level="steps", detach=True) as stats:
        for text in (b"first", b"second"):
            name.value, record = text, gpu.kernel_record("", times=(1, 2))
            record[104:112] = ctypes.addressof(name).to_bytes(8, "little")
            with stats.step("kernels"):
                gpu.launch(LAUNCH_KERNEL, record)
    assert [kernel for kernel, _, _ in kernel_owners(stats.trace())] == ["first", "second"]


def test_a_correlation_that_comes_back_is_not_taken_for_an_old_launch(gpu):
    with StepStatsCollector(level="steps", detach=True) as stats:
        with stats.step("kernels"), stats.node("old"):
            gpu.launch(LAUNCH_COPY)  # Of no bytes, so its launch waits in vain for a record.
        with stats.step("kernels"), stats.node("new"):
            gpu.kernel(times=(1, 2))
    assert kernel_owners(stats.trace()) == [("kernel", "new", 1)]


def test_a_refusal_is_reported_and_tracing_goes_on(gpu, caplog):
    gpu.cupti.standin_fail(b"cuptiFinalize", 999)
    with StepStatsCollector(level="steps", detach=True) as stats:
        cycle(stats, gpu), cycle(stats, gpu)
    assert caplog.text.count("cuptiFinalize failed") == 1
    assert len(kernel_owners(stats.trace())) == 2


def test_many_cycles_beside_a_thread_that_keeps_copying(gpu):
    is_done = threading.Event()

    def pin_and_copy():
        while not is_done.wait(0.0001):
            gpu.kernel("upload", times=(1, 2), stream=9)

    loader = threading.Thread(target=pin_and_copy)
    loader.start()
    try:
        with StepStatsCollector(level="steps", detach=True) as stats:
            for number in range(2000):
                with stats.step("kernels" if number % 4 == 0 else None), stats.node("work"):
                    gpu.kernel("train", times=(1, 2))
    finally:
        is_done.set()
        loader.join()
    trained = [step for name, node, step in kernel_owners(stats.trace()) if (name, node) == ("train", "work")]
    assert trained == list(range(0, 2000, 4))
    assert gpu.cupti.standin_finalized() == 500
