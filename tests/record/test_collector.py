"""Steps and nodes on the host."""

import _thread
import asyncio
import contextlib
import copy
import pickle
import shutil
import signal
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

from stepstats import Output, StepStatsCollector, load, summarize
from stepstats.formats.runlog import journal
from stepstats.protos import NodeExecStats
from stepstats.record import store
from stepstats.trace.model import Level
from tests.support.helpers import MS, in_threads, node_names, records_by_device, records_by_name, span_counts, spin


def test_nested_nodes_have_paths_and_self_times_that_add_up():
    before = time.time_ns()
    with StepStatsCollector() as stats, stats.step(), stats.node("outer"):
        spin(2 * MS)
        for _ in range(2):
            with stats.node("inner", "Spin"):
                spin(3 * MS)

    [records] = records_by_device(stats.finalize()).values()
    outer, *inner = records
    assert [record.node_name for record in records] == ["outer", "outer/inner", "outer/inner"]
    assert inner[0].timeline_label == "outer/inner = Spin()"
    assert outer.op_end_rel_nanos >= 2 * MS
    assert all(record.op_end_rel_micros >= 3000 for record in inner)
    assert sum(record.op_end_rel_nanos for record in records) == outer.all_end_rel_nanos
    assert before - MS < outer.all_start_nanos < time.time_ns()


def test_a_node_decorates_functions_and_coroutines():
    stats = StepStatsCollector()

    @stats.node("fact", flops=1)
    def factorial(n):
        """Kept."""
        return n * factorial(n - 1) if n > 1 else 1

    @stats.node("wait")
    async def wait():
        await asyncio.sleep(0.005)
        return "done"

    assert (factorial(3), asyncio.run(wait()), factorial.__doc__) == (6, "done", "Kept.")
    model = stats.build_cost_model()
    assert {cost.name: cost.flops for cost in model} == {"fact": 1, "fact/fact": 1, "fact/fact/fact": 1, "wait": None}
    assert model["wait"].time.min_ns >= 4 * MS


def test_one_node_object_can_be_reused_recursively_and_by_many_threads():
    with StepStatsCollector() as stats:
        node = stats.node("n")

        def work(_):
            for _ in range(200):
                with node, node:
                    time.sleep(0)

        in_threads(4, work)
    assert span_counts(stats.trace()) == {"n": 800, "n/n": 800}


@pytest.mark.slow
def test_8_threads_with_100000_nodes_each_lose_none(tmp_path):
    def work(index):
        for _ in range(50_000):
            with stats.node(f"t{index}"), stats.node("inner"):
                pass

    with StepStatsCollector(tmp_path) as stats, stats.step():
        in_threads(8, work)

    expected = {name: 50_000 for i in range(8) for name in (f"t{i}", f"t{i}/inner")}
    [trace] = load(tmp_path)
    assert span_counts(trace) == expected
    assert set(trace.spans["step"]) == {0}
    assert {cost.name: cost.count for cost in stats.build_cost_model()} == expected


def test_threads_keep_their_names_even_when_an_ident_is_reused():
    with StepStatsCollector() as stats, stats.step():
        for name in ("loader", "augmenter"):
            thread = threading.Thread(target=stats.node(name)(int), name=name)
            thread.start()
            thread.join()

    [entry] = stats.finalize().dev_stats
    assert {entry.thread_names[record.thread_id]: record.node_name for record in entry.node_stats} == {
        "loader": "loader",
        "augmenter": "augmenter",
    }


def test_threads_with_steps_of_their_own_keep_their_nodes():
    expected = {}

    def work(index):
        for turn in range(50):
            with stats.step() as step, stats.node(f"{index}.{turn}"):
                expected[f"{index}.{turn}"] = step.number
                time.sleep(0)

    with StepStatsCollector(level="steps") as stats:
        in_threads(4, work)

    trace = stats.trace()
    assert dict(zip(node_names(trace, trace.spans), trace.spans["step"], strict=True)) == expected
    assert trace.steps["number"].tolist() == list(range(200))


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_each_task_has_its_own_nesting(library):
    async def task(name, sleep):
        with stats.node(name):
            await sleep(0.01)
            with stats.node("inner"):
                await sleep(0.01)

    async def with_asyncio():
        await asyncio.gather(*(task(name, asyncio.sleep) for name in "abc"))

    async def with_trio():
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(task, name, trio.sleep)

    with StepStatsCollector() as stats, stats.step(), stats.node("all"):
        spin(2 * MS)
        asyncio.run(with_asyncio()) if library == "asyncio" else trio.run(with_trio)

    records = records_by_name(stats.finalize())
    assert set(records) == {"all", *(f"all/{name}{inner}" for name in "abc" for inner in ("", "/inner"))}
    # The children overlap, and count once against their parent.
    assert 2 * MS <= records["all"].op_end_rel_nanos <= records["all"].all_end_rel_nanos - 19 * MS


def test_a_task_that_outlives_its_step_records_into_the_current_one():
    async def main():
        go = asyncio.Event()

        async def background():
            await go.wait()
            with stats.node("late"):
                pass

        with stats.step(), stats.node("spawner"):
            task = asyncio.create_task(background())
        with stats.step():
            go.set()
            await task

    with StepStatsCollector() as stats:
        asyncio.run(main())
    assert list(records_by_name(stats.run_metadata(1).step_stats)) == ["late"]


def test_generators_that_end_out_of_order_leave_the_nesting_intact():
    def generator(name):
        with stats.node(name):
            yield

    with StepStatsCollector() as stats:
        first, second, third = map(generator, "abc")
        next(first), next(second), next(third)
        first.close(), second.close()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(third.close).result()
        with stats.node("after"):
            pass
    assert set(span_counts(stats.trace())) == {"a", "a/b", "a/b/c", "after"}


def test_nodes_carry_ops_inputs_outputs_and_flops():
    with StepStatsCollector() as stats, stats.step(), stats.node("net"):
        with stats.node("split", "Split", outputs=[Output("bfloat16", (2, 3)), Output(np.int8, (), 512, 77)]):
            pass
        with stats.node("mm", "MatMul", inputs=["split:1", "^split", "feed"], flops=40) as producer:
            product = producer.output(np.ones((4, 5), np.float32))
            producer.add_flops(2)
        with stats.node("view", inputs=[producer]) as node:
            node.output(product[1:].T)

    records = records_by_name(stats.finalize())
    assert records["net/mm"].timeline_label == "net/mm = MatMul(net/split:1, ^net/split, feed)"
    tensors = [output.tensor_description for output in records["net/split"].output]
    assert [(t.dtype, [d.size for d in t.shape.dim], t.allocation_description.allocated_bytes) for t in tensors] == [
        (14, [2, 3], 12),
        (6, [], 512),
    ]
    assert tensors[1].HasField("shape")
    assert tensors[1].allocation_description.allocation_id == 77

    model = stats.build_cost_model()
    view = model["net/view"].outputs[0]
    assert (model["net/mm"].flops, view.shape, view.bytes, view.alias_of_input) == (42, (5, 3), 60, 0)
    graph = model.cost_graph()
    nodes = {node.name: node for node in graph.node}
    edges = [(graph.node[edge.preceding_node].name, edge.preceding_port) for edge in nodes["net/mm"].input_info]
    assert edges == [("net/split", 1), ("feed", 0)]
    assert list(nodes["net/mm"].control_input) == [nodes["net/split"].id]
    assert [nodes[name].output_info[0].alias_input_port for name in ("net/mm", "net/view")] == [-1, 0]


def test_an_output_is_not_kept_alive():
    with StepStatsCollector() as stats, stats.node("n") as node:
        reference = weakref.ref(node.output(np.ones(3)))
        assert reference() is None


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda stats: stats.node(3).__enter__(), TypeError, "name must be a string"),
        (lambda stats: stats.node(("a", "b")).__enter__(), TypeError, "name must be a string"),
        (lambda stats: stats.node(["a"]).__enter__(), TypeError, "name must be a string"),
        (lambda stats: stats.node("").__enter__(), ValueError, "empty"),
        (lambda stats: stats.node("n", flops=-1), ValueError, "FLOPs"),
        (lambda stats: stats.node("n", inputs=[1]), TypeError, "inputs"),
        (lambda stats: stats.node("n").output(None), TypeError, "an output must be"),
        (lambda stats: stats.node("n")(lambda: (yield)), TypeError, "generator"),
        (lambda stats: stats.step("all"), ValueError, "steps, kernels, ops"),
        (lambda stats: stats.save("/cpu:0", {}), TypeError, "NodeExecStats"),
        (lambda stats: stats.save("/cpu:0", NodeExecStats(all_start_micros=time.time_ns())), ValueError, "nanoseconds"),
        (lambda stats: stats.run_metadata(3), IndexError, "no step 3"),
        (lambda _: StepStatsCollector(level="kernel"), ValueError, "auto, steps, kernels, ops"),
        (lambda _: StepStatsCollector(budget=5), ValueError, "budget"),
        (lambda _: StepStatsCollector(window=0), ValueError, "window"),
    ],
)
def test_bad_arguments_are_refused_and_recording_goes_on(call, error, cause):
    with StepStatsCollector() as stats:
        with pytest.raises(error, match=cause):
            call(stats)
        with stats.node("fine"):
            pass
    assert span_counts(stats.trace()) == {"fine": 1}


def test_iterate_times_the_wait_and_behaves_like_the_loader():
    class Loader:
        def __iter__(self):
            for wait in (0, 8):
                spin(wait * MS)
                yield wait

        def __len__(self):
            return 2

    with StepStatsCollector() as stats:
        batches, seen = stats.iterate(Loader()), []
        for _ in range(len(batches)):
            for batch in batches:
                with stats.step():
                    seen.append(batch)
        for _ in range(2):
            with stats.step():
                seen.append(next(batches))
        with stats.step():
            pass

    waits = stats.trace().steps["input_wait_ns"]
    assert seen == [0, 8] * 3
    assert (waits[1:6:2] >= 8 * MS).all()
    assert 0 <= waits[0:6:2].min() < 8 * MS
    assert waits[6] == -1


def executed(name, start, micros, **fields):
    return NodeExecStats(node_name=name, all_start_micros=start, op_end_rel_micros=micros, **fields)


def test_saved_records_come_back_unchanged_and_hardware_times_win(tmp_path):
    device = "/job:a/replica:0/task:0/device:GPU:0"
    launch = executed("conv", 10, 5, scheduled_micros=9, thread_id=4, memory_stats={"temp_memory_size": 64})
    kernels = [executed("conv:Conv2D", start, 100, memory_stats={"temp_memory_size": 999}) for start in (20, 200)]
    with StepStatsCollector(tmp_path) as stats:
        for kernel in kernels:
            stats.save("/device:GPU:0/stream:all", kernel)
        stats.save(device, launch)
        stats.save(device, executed("shape", 30, 2))
        stats.save_thread_name(device, 4, "executor")

    assert records_by_device(stats.finalize()) == {
        "/device:GPU:0/stream:all": kernels,
        device: [launch, executed("shape", 30, 2)],
    }
    assert stats.finalize().dev_stats[1].thread_names == {4: "executor"}
    assert stats.run_metadata().step_stats == stats.finalize()
    costs = [(n.name, n.device, n.compute_cost, n.temporary_memory_size) for n in stats.run_metadata().cost_graph.node]
    assert costs == [("conv", device, 200, 64), ("shape", device, 2, 0)]
    assert summarize(load(tmp_path)).busy_ns == 200_000


def test_a_saved_kernel_can_belong_to_a_live_node():
    with StepStatsCollector() as stats:
        for micros in (50, 70):
            with stats.step(), stats.node("a:b"):
                stats.save("/device:GPU:1/stream:all", executed("a:b:Op", 5, micros))
    cost = stats.build_cost_model()["a:b"]
    assert (cost.time.samples, cost.compute_cost_micros, cost.device[-5:]) == (2, 70, "GPU:1")


def test_finalize_is_idempotent_and_what_comes_after_it_is_counted(caplog):
    stats = StepStatsCollector()
    with stats.step(), stats.node("open"):
        with stats.node("done"):
            pass
        result = stats.finalize()
    with stats.step(), stats.node("late"):
        stats.save("/cpu:0", executed("saved", 1, 1))

    assert stats.finalize() is result
    assert list(records_by_name(result)) == ["open/done"]
    assert stats.trace().steps["incomplete"].tolist() == [True]
    assert stats.late_records == 4
    assert ["after finalize" in message for message in caplog.messages] == [True]


def test_no_node_is_lost_uncounted_in_a_race_with_finalize():
    def work(index):
        for turn in range(5000):
            with stats.node("n"):
                if (index, turn) == (0, 2500):
                    stats.close()

    stats = StepStatsCollector()
    in_threads(4, work)
    assert len(stats.trace().spans) + stats.late_records == 20_000


def test_results_are_available_in_mid_run():
    with StepStatsCollector() as stats:
        for number in range(3):
            with stats.step(), stats.node(f"n{number}"):
                pass
            assert len(stats.trace().steps) == number + 1
            assert list(records_by_name(stats.run_metadata().step_stats)) == [f"n{number}"]
            assert len(stats.run_metadata(0).cost_graph.node) == number + 1
    assert stats.late_records == 0
    assert copy.deepcopy(stats) is stats


@pytest.mark.parametrize("has_folder", [False, True])
def test_totals_cover_the_run_though_the_window_is_bounded(tmp_path, has_folder, caplog):
    with StepStatsCollector(tmp_path if has_folder else None, level="steps", window=10) as stats:
        for number in range(3000):
            with stats.step(), stats.node("a"), stats.node("b"):
                pass
            if number == 1500:
                assert stats.run_metadata().cost_graph.node[0].name == "a"

    assert [(cost.count, cost.time.samples) for cost in stats.build_cost_model()] == [(3000, 3000)] * 2
    kept = range(0 if has_folder else 2990, 3000)
    assert stats.trace().steps["number"].tolist() == list(kept)
    assert not stats.trace().steps["incomplete"].any()
    assert len(stats.finalize().dev_stats[0].node_stats) == 2 * len(kept)
    assert len(caplog.messages) == (not has_folder)
    if has_folder:
        assert len(stats.run_metadata(7).step_stats.dev_stats[0].node_stats) == 2
    else:
        with pytest.raises(IndexError, match="steps 2990 to 2999"):
            stats.run_metadata(7)


def test_a_step_larger_than_the_window_is_marked_and_still_counted_whole(monkeypatch):
    monkeypatch.setattr(store, "_WINDOW_BYTES", 200_000)
    with StepStatsCollector() as stats, stats.step():
        for _ in range(60_000):
            with stats.node("n"):
                pass

    cost = stats.build_cost_model()["n"]
    assert (cost.count, cost.time.samples) == (60_000, 1)
    assert stats.trace().steps["incomplete"].tolist() == [True]


def test_names_past_the_limit_share_one_entry(monkeypatch, caplog):
    monkeypatch.setattr(journal, "MAX_NAMES", 10)
    with StepStatsCollector() as stats:
        for i in range(20):
            with stats.node(f"batch{i}"):
                pass
    assert span_counts(stats.trace()) == {f"batch{i}": 1 for i in range(8)} | {"(too many names)": 12}
    assert len(caplog.messages) == 1


def test_ops_steps_stay_out_of_host_times():
    with StepStatsCollector() as stats:
        for _ in range(10):
            with stats.step() as step, stats.node("n"):
                spin(200 * MS if step.level == "ops" else 0)

    trace, cost = stats.trace(), stats.build_cost_model()["n"]
    assert np.flatnonzero(trace.steps["level"] == Level.OPS).tolist() == [2]
    assert (cost.count, cost.time.samples, cost.times["host, inflated"].samples) == (10, 9, 1)
    assert max(cost.compute_cost_micros * 1000, summarize(trace).step_time.max_ns) < 200 * MS


def interrupted_in_c():
    """Ctrl-C that comes during an operator. Python raises it on entry to the next function, which is __exit__."""

    class Operand:
        __neg__ = staticmethod(_thread.interrupt_main)

    return Operand()


def test_ctrl_c_at_the_end_of_a_block_closes_its_frames():
    operand = interrupted_in_c()
    with StepStatsCollector() as stats:
        with pytest.raises(KeyboardInterrupt), stats.step("ops"):
            _ = -operand
        assert not tracemalloc.is_tracing()
        with pytest.raises(KeyboardInterrupt), stats.step(), stats.node("outer"), stats.node("inner"):
            _ = -operand
        with pytest.raises(KeyboardInterrupt), stats.node("top"):
            _ = -operand
        with stats.node("after"):
            pass

    trace = stats.trace()
    assert span_counts(trace) == {"outer": 1, "outer/inner": 1, "top": 1, "after": 1}
    assert summarize(trace).steps_by_error == {"Interrupted": 1, "KeyboardInterrupt": 1}


def test_an_interrupted_write_costs_later_steps_no_names(tmp_path, monkeypatch):
    with StepStatsCollector(tmp_path) as stats:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), stats.step(), stats.node("n"):
            patch.setattr("zlib.crc32", lambda *_: signal.default_int_handler(2, None))
        with stats.step(), stats.node("n"):
            pass
    assert set(span_counts(load(tmp_path)[0])) == {"n"}


def test_exit_stack_works_with_steps_and_nodes():
    with StepStatsCollector() as stats, contextlib.ExitStack() as stack:
        for context in (stats.node("epoch"), stats.step(), stats.node("n")):
            stack.enter_context(context)
    assert set(span_counts(stats.trace())) == {"epoch", "epoch/n"}
    assert stats.trace().steps["error"].tolist() == [0]


@pytest.mark.parametrize("is_closed", [False, True])
def test_results_survive_the_removal_of_the_folder(tmp_path, caplog, is_closed):
    with StepStatsCollector(tmp_path / "run", window=4) as stats:
        for _ in range(20):
            with stats.step(), stats.node("n"):
                pass
        if not is_closed:
            shutil.rmtree(tmp_path / "run")
            assert len(stats.trace().steps) == 20
    shutil.rmtree(tmp_path / "run", ignore_errors=True)

    assert stats.build_cost_model()["n"].count == (4 if is_closed else 20)
    assert len(stats.trace().steps) == 4
    assert ["moved or removed" in message for message in caplog.messages] == [True]


def test_what_holds_a_node_or_a_loader_can_be_copied_and_pickled():
    with StepStatsCollector() as stats:
        held = stats.node("n"), stats.iterate([1, 2])
        for node, batches in (copy.deepcopy(held), pickle.loads(pickle.dumps(held))):
            with node:
                assert list(batches) == [1, 2]
    assert span_counts(stats.trace()) == {"n": 1}


def test_a_new_array_at_a_freed_ones_address_is_no_alias():
    with StepStatsCollector() as stats:
        with stats.node("a") as node:
            node.output(np.ones(10))
        with stats.node("b", inputs=[node]) as node:
            node.output(np.ones(10))
    assert stats.build_cost_model()["b"].outputs[0].alias_of_input is None


def test_the_wait_of_a_pass_without_steps_goes_to_no_step():
    with StepStatsCollector() as stats:
        list(stats.iterate(map(spin, [MS])))
        with stats.step():
            pass
    assert stats.trace().steps["input_wait_ns"].tolist() == [-1]


def test_a_thread_for_each_step_does_not_grow_the_names(monkeypatch):
    monkeypatch.setattr(journal, "_DISTINCT_THREADS", 5)
    with StepStatsCollector() as stats:
        for _ in range(200):
            thread = threading.Thread(target=stats.node("n")(int))
            thread.start()
            thread.join()
    assert len(stats.trace().names.threads) < 50


def test_an_exception_passes_unchanged_and_marks_its_step(tmp_path):
    error = KeyError("hunter2")
    with pytest.raises(KeyError) as raised, StepStatsCollector(tmp_path, window=100) as stats:
        for number in range(5000):
            with stats.step(), stats.node("n"):
                if number == 4999:
                    raise error

    [trace] = load(tmp_path)
    assert raised.value is error
    assert error.__context__ is None
    assert np.flatnonzero(trace.steps["error"]).tolist() == [4999]
    assert summarize(trace).steps_by_error == {"KeyError": 1}
    assert len(trace.spans) == 5000
    assert b"hunter2" not in stats.log_path.read_bytes()


def test_a_fault_of_our_own_does_not_reach_the_user(monkeypatch, caplog):
    with StepStatsCollector() as stats:
        monkeypatch.setattr("os.pread", lambda *_: 1 / 0)
        for _ in range(3):
            with stats.step(), stats.node("n"):
                pass

    assert ["internal error" in message for message in caplog.messages] == [True]
    assert (len(stats.trace().steps), span_counts(stats.trace())) == (3, {"n": 3})
    caplog.clear()
