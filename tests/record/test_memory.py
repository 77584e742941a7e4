"""Memory by node and allocator, and the report of its owners."""

import itertools
import textwrap
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from stepstats import StepStatsCollector, load, summarize
from stepstats.record.memory import host, tracing
from stepstats.record.memory.gauges import OwnerEstimate
from tests.support.helpers import MIB, in_threads, records_by_name, run_code, stepstats


@pytest.fixture(autouse=True)
def a_fresh_process_would_trace_objects(monkeypatch):
    monkeypatch.setattr(tracing, "_starts", itertools.count())


def mebibytes(*sizes):
    return tuple(round(size / MIB, 1) for size in sizes)


def figures(record):
    [use] = record.memory
    stats = record.memory_stats
    return mebibytes(
        use.total_bytes, use.peak_bytes, use.live_bytes, stats.temp_memory_size, stats.persistent_memory_size
    )


def owners(report, allocator):
    [found] = [each for each in report.allocators if each.name == allocator]
    return {node: round(size / MIB) for node, size in found.owners.items() if size >= MIB / 2}


def test_host_memory_by_node():
    with StepStatsCollector(level="ops") as stats, stats.step():
        with stats.node("state"):
            state = np.ones(3 * MIB, np.uint8)
        with stats.node("forward"):
            activation = np.zeros(2 * MIB, np.uint8)
            with stats.node("scratch"):
                np.ones(8 * MIB, np.uint8).sum()
        with stats.node("objects"):
            rows = [bytes(991) for _ in range(1024)]
        assert owners(stats.memory_report(), "cpu") == {"state": 3, "forward": 2}
        with stats.node("backward"):
            del activation
        assert owners(stats.memory_report(), "cpu") == {"state": 3}

    records = records_by_name(stats.finalize())
    # Total, peak, live, temporary, persistent.
    assert figures(records["state"]) == (3, 3, 3, 0, 3)
    assert figures(records["forward"]) == (2, 2, 2, 0, 0)
    assert figures(records["forward/scratch"]) == pytest.approx((8, 8, 0, 8, 0), abs=0.11)
    assert figures(records["objects"])[:3] == (1, 1, 1)
    assert mebibytes(*(each.alloc_bytes for each in records["forward"].memory[0].allocation_records)) == (2, -2)
    assert mebibytes(records["forward"].memory[0].allocator_bytes_in_use) == (5,)
    assert stats.build_cost_model()["state"].persistent_bytes == state.nbytes
    assert len(rows) == 1024


@pytest.mark.slow
def test_a_peak_belongs_to_the_step_in_which_it_happened():
    code = """
        import numpy as np
        from stepstats import StepStatsCollector
        with StepStatsCollector(level="steps") as stats:
            for inside, between in ((0, 400), (0, 0), (800, 0)):
                with stats.step():
                    np.ones(inside << 20, np.uint8)
                np.ones(between << 20, np.uint8)
        print(*stats.trace().steps["host_peak_bytes"] >> 20)
    """
    # A process starts with the peak of its parent, so it needs a small one.
    launch = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)"
    first, second, third = map(int, run_code(launch, textwrap.dedent(code)).stdout.split())
    assert (second, third) == pytest.approx((first, first + 800), abs=10)


def test_equal_arrays_from_different_lines_keep_their_owners():
    with StepStatsCollector(level="ops") as stats:
        with stats.step(), stats.node("a"):
            first = np.ones(MIB)
        with stats.step(), stats.node("b"):
            second = np.ones(MIB)
        del second
        assert owners(stats.memory_report(), "cpu") == {"a": first.nbytes / MIB}


def test_the_default_level_tracks_memory_in_one_early_step():
    with StepStatsCollector() as stats:
        for number in range(6):
            with stats.step(), stats.node("n"):
                assert tracemalloc.is_tracing() == (number == 2)
                np.ones(MIB, np.uint8)
    assert mebibytes(stats.build_cost_model()["n"].temporary_bytes) == (1,)


def test_host_memory_of_concurrent_nodes_goes_to_neither():
    barrier, kept = threading.Barrier(2), []

    def work(index):
        with stats.node(f"n{index}"):
            barrier.wait()
            kept.append(np.ones(index * MIB))
            barrier.wait()

    with StepStatsCollector(level="ops") as stats, stats.step():
        in_threads(2, work)
    assert not stats.build_cost_model()["n0"].persistent_bytes


def test_sizes_are_still_recorded_when_blocks_are_too_costly_to_list(monkeypatch):
    with StepStatsCollector(level="ops") as stats, stats.step():
        with monkeypatch.context() as patch, stats.node("unlisted"):
            patch.setattr(host, "_MAX_TABLE_BYTES", 0)
            kept = [np.ones(4 * MIB, np.uint8)]
        with stats.node("next"):
            kept.append(np.ones(MIB, np.uint8))
        assert "next" not in owners(stats.memory_report(), "cpu")

    records = records_by_name(stats.finalize())
    assert (figures(records["unlisted"])[:3], figures(records["next"])[:3]) == ((4, 4, 4), (1, 1, 1))


def test_arrays_are_still_traced_once_objects_no_longer_are(monkeypatch):
    monkeypatch.setattr(tracing, "_STARTS_WITH_OBJECTS", 0)
    with StepStatsCollector(level="ops") as stats, stats.step(), stats.node("n"):
        kept = np.ones(MIB, np.uint8), bytes(MIB)
    assert stats.build_cost_model()["n"].memory["cpu"].live_bytes == kept[0].nbytes


def test_the_users_own_tracemalloc_is_left_as_it_was():
    tracemalloc.start()
    try:
        np.ones(16 * MIB, np.uint8)
        with StepStatsCollector(level="ops") as stats, stats.step(), stats.node("n"):
            kept = np.ones(MIB, np.uint8)
        assert tracemalloc.get_traced_memory()[1] >= 16 * MIB
    finally:
        tracemalloc.stop()
    assert stats.build_cost_model()["n"].persistent_bytes == kept.nbytes


def test_tracking_stops_safely_beside_threads_that_allocate_without_the_gil():
    run_code("""
        import os, threading, time, zlib
        from stepstats import StepStatsCollector
        data = zlib.compress(bytes(100_000))
        def inflate():
            while True:
                zlib.decompressobj().decompress(data, 100)
        for _ in range(3):
            threading.Thread(target=inflate, daemon=True).start()
        stats, deadline = StepStatsCollector(), time.monotonic() + 1
        while time.monotonic() < deadline:
            with stats.step("ops"):
                time.sleep(0.0001)
        os._exit(0)
    """)


def test_cupy_device_memory_by_node_and_thread(cupy):
    pool, kept = cupy.get_default_memory_pool(), []
    weights = pool.malloc(10 * MIB)

    def work(index):
        with stats.node(f"lane{index}"):
            kept.append(pool.malloc((index + 1) * MIB))

    with StepStatsCollector(level="ops") as stats, stats.step():
        with stats.node("conv"):
            pool.malloc(4 * MIB), pool.malloc(2 * MIB)
            pool.malloc(MIB)
            output = pool.malloc(MIB - 100)
        in_threads(2, work)
        assert owners(stats.memory_report(), "GPU_0_cupy") == {"conv": 1, "lane0": 1, "lane1": 2}
        del output

    model = stats.build_cost_model()
    assert model["conv"].memory["GPU_0_cupy"] == (8 * MIB, 6 * MIB, MIB, weights.size + MIB)
    kept_and_not = model["conv"].persistent_bytes, model["conv"].temporary_bytes
    assert kept_and_not == (0, pytest.approx(5 * MIB, abs=4096))  # The stand-in's objects take host memory.
    assert (model["lane0"].persistent_bytes, model["lane1"].persistent_bytes) == (MIB, 2 * MIB)
    assert stats.trace().steps["device_peak_bytes"].tolist() == [16 * MIB]


def test_cupy_pinned_memory(cupy):
    block_class = cupy.cuda.pinned_memory.PooledPinnedMemory
    original = block_class.__init__
    with StepStatsCollector(level="ops") as stats, stats.step(), stats.node("upload"):
        block_class(SimpleNamespace(ptr=4096, size=2 * MIB), None)
        kept = block_class(SimpleNamespace(ptr=4096, size=MIB), None)

    assert stats.build_cost_model()["upload"].memory["cupy_pinned"] == (3 * MIB, 2 * MIB, kept.size, MIB)
    assert block_class.__init__ is original


def test_out_of_device_memory_at_the_default_level(cupy, tmp_path):
    pool, cache = cupy.get_default_memory_pool(), []
    pool.limit = 1000 * MIB
    with pytest.raises(MemoryError), StepStatsCollector(tmp_path) as stats:
        while True:
            with stats.step():
                with stats.node("forward"):
                    activations = pool.malloc(300 * MIB)
                with stats.node("metrics"), stats.node("cache"):
                    cache.append(pool.malloc(100 * MIB))
                with stats.node("backward"):
                    del activations

    summary = summarize(load(tmp_path))
    [report] = summary.memory_reports
    [device] = [allocator for allocator in report["allocators"] if allocator["name"] == "GPU_0_cupy"]
    assert (summary.steps, report["step"], report["failed_node"]) == (8, 7, "metrics/cache")
    assert device["owners"] == {"metrics/cache": 700 * MIB, "forward": 300 * MIB}
    assert device["estimated"]


@pytest.mark.parametrize("level", ["auto", "ops"])
@pytest.mark.slow
def test_out_of_host_memory_is_on_disk_before_the_process_dies(tmp_path, level):
    code = """
        import os, sys, numpy as np
        from stepstats import StepStatsCollector
        stats, kept = StepStatsCollector(sys.argv[1], level=sys.argv[2]), []
        try:
            for size in (40 << 20,) * 4 + (1 << 60,):
                with stats.step(), stats.node("replay_buffer"):
                    kept.append(np.ones(size, np.uint8))
        except MemoryError:
            os._exit(0)
    """
    run_code(code, tmp_path, level)
    [report] = summarize(load(tmp_path)).memory_reports
    assert report["allocators"][0]["owners"]["replay_buffer"] == pytest.approx(160 * MIB, rel=0.05)
    assert "Out of memory in node replay_buffer" in stepstats("summary", tmp_path).stdout


@pytest.mark.parametrize(
    ("error", "is_reported"),
    [
        (type("OutOfMemoryError", (RuntimeError,), {})(), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
        (RuntimeError("RESOURCE_EXHAUSTED: while allocating"), True),
        (ExceptionGroup("tasks", [ValueError(), MemoryError()]), True),
        (RuntimeError("shapes differ"), False),
    ],
)
def test_each_frameworks_out_of_memory_error_is_recognised(error, is_reported):
    with pytest.raises(type(error)), StepStatsCollector() as stats, stats.step():
        raise error
    assert bool(summarize(stats.trace()).memory_reports) == is_reported


def test_an_estimate_never_owns_more_than_there_is():
    estimate, level = OwnerEstimate(0), 0
    for node, change in enumerate(np.random.default_rng(0).integers(-20, 30, 3000).tolist()):
        level = max(level + change * MIB, 0)
        estimate.observe(level, node % 7)
    estimate.observe(level // 10, 0)
    assert estimate.owners().total() == pytest.approx(level // 10, abs=100)
