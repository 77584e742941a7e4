"""The kernels of a replayed CUDA graph get the modules of its capture."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config

from stepstats import StepStatsCollector, load, summarize
from tests import nullgpu
from tests.nullgpu.jobs import batch, capture, reported_times, trainer, true_times
from tests.nullgpu.layers import WIDTH, stack_of_blocks
from tests.support.helpers import node_names, run_code, run_python

pytestmark = pytest.mark.usefixtures("sized_products")

DEVICE_TO_DEVICE = 3  # In cudaMemcpyKind.


def replay(stats, graph, steps, level=None):
    for _ in range(steps):
        with stats.step(level):
            graph.replay()
            torch.cuda.synchronize()


def names_in_graphs(trace):
    events = trace.device_events
    return node_names(trace, events.take(events["graph_node"] > 0))


def modules_in_graphs(trace):
    return [name.rpartition("/")[0] for name in names_in_graphs(trace)]


@pytest.mark.parametrize("captured_in", ["no step", "steps", "ops"])
def test_replayed_kernels_keep_the_modules_of_their_capture(tmp_path, captured_in):
    step = trainer(stack_of_blocks())
    with StepStatsCollector(tmp_path, budget=0) as stats:
        if captured_in == "no step":
            graph = capture(step)
        else:
            with stats.step(captured_in):
                graph = capture(step)
        replay(stats, graph, 8)
    [trace] = load(tmp_path)
    assert reported_times(trace) == true_times()
    assert trace.device_events["learned"][trace.device_events["graph_node"] > 0].all()


def test_a_replay_in_the_ops_step_that_captured_it_is_named():
    model = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 4)).cuda()
    with StepStatsCollector() as stats, stats.step("ops"):
        graph = capture(lambda: model(batch()))
        graph.replay()
        torch.cuda.synchronize()
    assert names_in_graphs(stats.trace()) == ["0/aten.addmm", "1/aten.addmm"]


def test_graphs_with_the_same_kernels_are_told_apart():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).cuda()
    with StepStatsCollector(model=model, level="kernels") as stats:
        graphs = [capture(functools.partial(layer, batch())) for layer in model]
        with stats.step():
            for index in (1, 0, 1):
                graphs[index].replay()
            torch.cuda.synchronize()
    assert names_in_graphs(stats.trace()) == ["1/aten.addmm", "0/aten.addmm", "1/aten.addmm"]


# Copies and memsets


class Copy(nn.Module):
    def forward(self, x):
        return x.clone()


class DirectCall(nn.Module):
    """Sets or copies this many bytes through CUDA itself, as a library does."""

    def __init__(self, function, size):
        super().__init__()
        self.function, self.size = function, ctypes.c_size_t(size)

    def forward(self, x):
        result, cuda = torch.empty_like(x), ctypes.CDLL(None)
        to, source = ctypes.c_void_p(result.data_ptr()), ctypes.c_void_p(x.data_ptr())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if self.function == "memset":
            cuda.cudaMemsetAsync(to, 0, self.size, stream)
        else:
            cuda.cudaMemcpyAsync(to, source, self.size, DEVICE_TO_DEVICE, stream)
        return result.view_as(x)


def with_products_between(*layers):
    products = (nn.Linear(WIDTH, WIDTH) for _ in layers)
    return nn.Sequential(*(each for pair in zip(layers, products, strict=True) for each in pair)).cuda()


@pytest.mark.parametrize("as_kernels", [False, True])
def test_copies_and_memsets_keep_their_modules_however_the_driver_runs_them(configure, as_kernels):
    configure(graph_copies_as_kernels=as_kernels)
    model = with_products_between(Copy(), DirectCall("memset", 8), Copy())
    with StepStatsCollector() as stats:
        replay(stats, capture(lambda: model(batch())), 1, "kernels")
    assert modules_in_graphs(stats.trace()) == ["0", "1", "2", "3", "4", "5"]


@pytest.mark.parametrize("as_kernels", [False, True])
def test_empty_copies_and_memsets_leave_the_rest_named(configure, as_kernels):
    configure(graph_copies_as_kernels=as_kernels)
    model = with_products_between(DirectCall("copy", 0), Copy(), DirectCall("memset", 0))
    with StepStatsCollector() as stats:
        replay(stats, capture(lambda: model(batch())), 1, "kernels")
    assert modules_in_graphs(stats.trace()) == ["1", "2", "3", "5"]


def test_another_threads_work_during_a_capture_is_not_taken_for_the_graphs():
    model, other = with_products_between(Copy(), Copy()), batch()

    def work():
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: other.copy_(other.neg_().flip(0))).result()
        model(batch())

    with StepStatsCollector() as stats:
        replay(stats, capture(work, capture_error_mode="thread_local"), 1, "kernels")
    assert modules_in_graphs(stats.trace()) == ["0", "1", "2", "3"]


def test_a_graph_from_before_the_collector_is_named_by_an_eager_step_even_with_copies_as_kernels(configure):
    configure(graph_copies_as_kernels=True)
    model = with_products_between(*(Copy() for _ in range(4)))
    graph = capture(lambda: model(batch()))
    with StepStatsCollector() as stats:
        with stats.step("ops"):
            model(batch())
            torch.cuda.synchronize()
        replay(stats, graph, 1, "kernels")
    assert modules_in_graphs(stats.trace()) == list("01234567")


# Inductor's graphs


@pytest.fixture
def compiler():
    with inductor_config.patch(compile_threads=1):
        yield
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty", "ignore:TensorFloat32")  # Both are Inductor's own.
@pytest.mark.parametrize("first_backward", [0, 3])
def test_reduce_overhead_keeps_the_modules_of_backward_whenever_that_is_captured(compiler, first_backward):
    model = stack_of_blocks()
    compiled, inputs = torch.compile(model, mode="reduce-overhead"), batch()
    with StepStatsCollector(model=model, budget=0) as stats:
        for number in range(10):
            with stats.step("steps" if number < 8 else "kernels"):
                torch.compiler.cudagraph_mark_step_begin()
                model.zero_grad()
                loss = compiled(inputs).square().mean()
                if number >= first_backward:
                    loss.backward()
                torch.cuda.synchronize()
    assert reported_times(stats.trace()) == true_times()


# Whole processes


def test_level_steps_leaves_cupti_alone_even_in_a_capture_and_a_capture_rules_out_detaching():
    code = """
        import ctypes, torch
        from stepstats import StepStatsCollector
        cupti, x = ctypes.CDLL(None), torch.ones(4, device="cuda")
        with StepStatsCollector(level="steps", detach=True) as stats:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                x.neg_()
            assert cupti.standin_calls() == 0
            with stats.step("kernels"):
                x.neg_()
                torch.cuda.synchronize()
        assert cupti.standin_calls() > 0 and cupti.standin_finalized() == 0
    """
    run_code(code, **nullgpu.environment())


def test_run_takes_each_replay_for_a_step_when_there_is_no_loader(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "from tests.nullgpu.jobs import capture, stack_of_blocks, trainer\n"
        "graph = capture(trainer(stack_of_blocks()))\n"
        "for _ in range(5):\n"
        "    graph.replay()\n"
    )
    run_python("-m", "stepstats", "run", "-o", tmp_path / "run", script, **nullgpu.environment())
    summary = summarize(load(tmp_path / "run"))
    assert (summary.steps, summary.input_wait) == (1 + 5, None)  # The capture is a step too.
