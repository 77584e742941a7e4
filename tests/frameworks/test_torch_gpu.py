"""Real PyTorch on the stand-in GPU: a few of its CPU kernels also launch a kernel there."""

import threading
import warnings

import pytest
import torch
from torch import nn

from stepstats import StepStatsCollector, load, summarize
from stepstats.trace.model import Level, Phase
from tests.frameworks.models import BATCH, PRODUCTS, Block, Net, record, trainer
from tests.helpers import node_names
from tests.standins.gpu import LAUNCH_KERNEL


class Device:
    """A matrix product takes a nanosecond for each FLOP."""

    def __init__(self, gpu):
        self.gpu, self.captured = gpu, None

    def launch(self, name, duration):
        if self.captured is None:
            self.gpu.kernel(name, times=(1, 1 + duration))
        else:
            self.captured.append((name, duration))
            self.gpu.launch(LAUNCH_KERNEL)

    def mm(self, a, b):
        self.launch("gemm", 2 * a.numel() * b.shape[1])
        return torch.mm(a, b, out=a.new_empty(0))

    def addmm(self, bias, a, b):
        self.launch("gemm", 2 * a.numel() * b.shape[1])
        return torch.addmm(bias, a, b, out=a.new_empty(0))

    def sqrt(self, x):
        self.launch("root", 1)
        return torch.sqrt(x, out=x.new_empty(0))


@pytest.fixture
def device(gpu):
    device, library = Device(gpu), torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in ("mm", "addmm", "sqrt"):
            library.impl(name, getattr(device, name), "CPU")
    yield device
    library._destroy()


@pytest.fixture
def new_graph(device, monkeypatch):
    kind, graphs = torch.cuda.CUDAGraph, {}

    def capture_begin(self):
        device.launch("seed", 1)
        device.captured = graphs[id(self)] = []

    monkeypatch.setattr(kind, "capture_begin", capture_begin)
    monkeypatch.setattr(kind, "capture_end", lambda self: setattr(device, "captured", None))
    monkeypatch.setattr(kind, "replay", lambda self: device.gpu.graph(graphs[id(self)]))

    def capture(work):
        graph = type("Graph", (), {name: getattr(kind, name) for name in ("capture_begin", "capture_end", "replay")})()
        graph.capture_begin()
        work()
        graph.capture_end()
        return graph

    return capture


def gpu_times(trace):
    """The forward and backward time of each of the layers."""
    nodes = {node.name: node.gpu_ns_by_phase for node in summarize(trace).nodes}
    return {name: nodes.get(name) for name in PRODUCTS}


TIMES = {name: {"forward": flops, "backward": 2 * flops} for name, flops in PRODUCTS.items()}


@pytest.mark.parametrize("level", ["auto", "kernels"])
def test_kernels_steps_get_modules_and_phases_from_one_ops_step(device, tmp_path, level):
    stats = record(trainer(Net()), 7, folder=tmp_path, level=level, budget=0)
    [trace] = load(tmp_path)
    summary = summarize(trace)
    assert (trace.steps["level"] == Level.OPS).tolist() == [False, False, True, *[False] * 4]
    assert gpu_times(trace) == TIMES and summary.unattributed_ns == 0 < summary.learned_ns
    total = sum(PRODUCTS.values())
    gpu = {phase.name: phase.gpu_ns for phase in summary.phases if phase.gpu_ns}
    assert gpu == {"forward": total, "backward": 2 * total, "optimizer": 14}
    cost = stats.build_cost_model()["blocks/1/up/aten.addmm"]
    assert (cost.source, cost.time.samples) == ("stream:all", 3 if level == "auto" else 7)
    assert [(op.op, op.gpu_ns) for op in stats.op_table()[:2]] == [("aten.mm", 2 * total), ("aten.addmm", total)]


def test_a_new_kind_of_step_is_learned_later(device):
    first, other = trainer(Net()), nn.Sequential(nn.Linear(3, 3))
    with StepStatsCollector(level="kernels", budget=1) as stats:
        for number in range(160):
            with stats.step():
                first() if number < 5 else other(torch.ones(2, 3)).sqrt()
                threading.Event().wait(0.001)
    trace = stats.trace()
    assert 2 <= (trace.steps["level"] == Level.OPS).sum() <= 5
    assert node_names(trace, trace.device_events)[-2:] == ["Sequential/0/aten.addmm", "(outside model)/aten.sqrt"]


def test_a_layer_that_is_chosen_among_twins_is_not_named_for_the_one_that_was_seen(device):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.head = nn.ModuleList(Block(16, 24) for _ in range(3)), nn.Linear(16, 5)

        def forward(self, x, choice):
            return self.head(self.experts[choice](x))

    model, choices = Routed(), iter(range(9))
    trace = record(lambda: model(torch.ones(BATCH, 16), next(choices) % 3), 5).trace()
    assert node_names(trace, trace.device_events) == [
        f"{name}/aten.addmm" for expert in "2**" for name in (f"experts/{expert}/up", f"experts/{expert}/down", "head")
    ]


def test_a_kernel_that_no_op_launched_goes_to_the_module_around_it(device):
    class Custom(nn.Module):
        def forward(self, x):
            result = torch.empty_like(x)
            device.launch("triton_kernel", 7)
            return result.zero_()

    model = nn.Sequential(nn.Linear(2, 2), Custom())
    trace = record(lambda: model(torch.ones(1, 2)), 4).trace()
    assert node_names(trace, trace.device_events) == ["0/aten.addmm", "1/(other kernels)"] * 2


@pytest.mark.parametrize("captured_in", ["no step", "steps", "ops"])
def test_replayed_kernels_keep_the_modules_of_their_capture(new_graph, tmp_path, captured_in):
    step = trainer(Net())
    step()
    with StepStatsCollector(tmp_path, budget=0) as stats:
        if captured_in == "no step":
            graph = new_graph(step)
        else:
            with stats.step(captured_in):
                graph = new_graph(step)
        for _ in range(6):
            with stats.step():
                graph.replay()
    [trace] = load(tmp_path)
    assert gpu_times(trace) == TIMES
    assert trace.device_events["learned"][trace.device_events["graph_node"] > 0].all()


def test_graphs_with_the_same_kernels_are_told_apart(new_graph):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with StepStatsCollector(model=model, level="kernels") as stats:
        graphs = [new_graph(lambda layer=layer: layer(torch.ones(1, 4))) for layer in model]
        with stats.step():
            for index in (1, 0, 1):
                graphs[index].replay()
    trace = stats.trace()
    assert node_names(trace, trace.device_events)[-3:] == ["1/aten.addmm", "0/aten.addmm", "1/aten.addmm"]


def test_level_steps_leaves_cupti_alone_even_in_a_capture_and_a_capture_rules_out_detaching(new_graph, gpu):
    with StepStatsCollector(level="steps", detach=True) as stats:
        new_graph(trainer(Net()))
        assert gpu.cupti.standin_calls() == 0
        with stats.step("kernels"):
            gpu.kernel(times=(1, 2))
    assert gpu.cupti.standin_finalized() == 0


def test_backward_on_another_thread_as_on_a_gpu(device):
    model, inputs = Net(), torch.ones(BATCH, 16)

    class OnOwnThread(torch.autograd.Function):
        """Past this depth, the engine hands a nested backward to a thread of its own."""

        @staticmethod
        def forward(context, x, depth):
            context.depth = depth
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            if context.depth:
                with torch.enable_grad():
                    OnOwnThread.apply(gradient.detach().requires_grad_(), context.depth - 1).sum().backward()
            else:
                losses.pop().backward()
            return gradient, None

    def step():
        losses.append(model(inputs).sum())
        OnOwnThread.apply(torch.ones(1, requires_grad=True), 65).sum().backward()

    losses = []
    trace = record(step, 5).trace()
    backward = trace.device_events.take(
        (trace.device_events["phase"] == Phase.BACKWARD) & (trace.device_events["step"] == 2)
    )
    assert {trace.names.threads[thread].name for thread in trace.spans["thread"][backward["span"]]} == {"autograd"}
    assert gpu_times(trace) == TIMES


def test_scenario_11_nested_scopes_around_a_collective(device):
    model = nn.Linear(16, 5)
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):
            with stats.step(), stats.node("outer"), torch.profiler.record_function("annotation"):
                model(torch.ones(BATCH, 16))
                with stats.node("sync"), stats.node("bucket"):
                    device.gpu.kernel("ncclDevKernel_AllReduce", 5000, stream=20)
    summary = summarize(stats.trace())
    assert {node.name: node.self_gpu_ns for node in summary.nodes if node.self_gpu_ns} == {
        "outer/aten.addmm": PRODUCTS["head"],
        "outer/sync/bucket": 5000,
    }
    assert summary.nodes[0].gpu_ns == PRODUCTS["head"] + 5000
    assert summary.communication_ns == 5 * 5000
