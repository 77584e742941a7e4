"""Traces that the installed torch.profiler writes, against its own tables and PyTorch's count of FLOPs."""

import pytest
import torch
from torch import nn, profiler
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from stepstats import load, summarize
from stepstats.trace.model import Phase
from tests.support.helpers import MS, spin

pytestmark = pytest.mark.filterwarnings("ignore:.*(Profiler|with_modules)")
EVERYTHING = dict.fromkeys(("with_stack", "with_modules", "record_shapes", "profile_memory", "with_flops"), True)


class Net(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.small, self.large = nn.Linear(8, 16), nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 4))
        self.is_reentrant = is_reentrant

    def forward(self, x):
        return checkpoint(self.large, self.small(x), use_reentrant=self.is_reentrant)


def traced(tmp_path, work, **options):
    with profiler.profile(**options) as session:
        work()
    session.export_chrome_trace(str(tmp_path / "trace.json"))
    return load(tmp_path / "trace.json")[0], session


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_scheduled_training_run_in_tensorboard_s_folder(tmp_path, is_reentrant):
    model = Net(is_reentrant)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = profiler.schedule(wait=1, warmup=1, active=2, repeat=2)
    handler = profiler.tensorboard_trace_handler(str(tmp_path), use_gzip=is_reentrant)
    with profiler.profile(schedule=schedule, on_trace_ready=handler, **EVERYTHING) as session:
        for batch in DataLoader(torch.randn(320, 8), batch_size=32):
            optimizer.zero_grad()
            with profiler.record_function('a "b"'):
                loss = model(batch).sum()
            loss.backward()
            optimizer.step()
            session.step()

    traces = load(tmp_path)
    assert [trace.steps["number"].tolist() for trace in traces] == [[2, 3], [6, 7]]
    summary = summarize(traces)
    assert [phase.name for phase in summary.phases] == ["input", "forward", "backward", "optimizer"]
    assert 0 < summary.input_wait.mean_ns < sum(phase.host_ns for phase in summary.phases) <= summary.step_time.mean_ns
    flops = {node.name.removeprefix('a "b"/Net_0/'): node.flops for node in summary.nodes}
    assert flops["Linear_0"] == 2 * (2 * 32 * 8 * 16)  # Its input needs no gradient.
    assert flops["Sequential_0/Linear_1"] == 4 * (2 * 32 * 16 * 256)
    assert flops["Sequential_0/Linear_1/aten.addmm/recompute"] == 2 * 32 * 16 * 256
    [peak] = summary.memory_at_peak
    assert peak["allocator"] == "cpu_torch" and sum(peak["by_kind"].values()) == peak["bytes"] > 32 * 256 * 4
    functions = {line.function for stack in traces[0].names.stacks.values() for line in stack if "test_" in line.file}
    assert "forward" in functions


def test_calls_and_own_times_equal_the_profiler_s_table(tmp_path):
    model = Net(False)
    trace, session = traced(tmp_path, lambda: model(torch.randn(4, 8)).sum().backward())
    ours = {op.op: op for op in summarize(trace).ops}
    theirs = {row.key.replace("::", "."): row for row in session.key_averages()}
    for op in ("aten.addmm", "aten.mm", "aten.tanh", "aten.linear", "aten.tanh_backward"):
        assert ours[op].calls == theirs[op].count
        assert ours[op].host_ns == pytest.approx(1000 * theirs[op].self_cpu_time_total, abs=20)
    assert [info.op for info in trace.names.nodes if info.phase == Phase.RECOMPUTE].count("aten.tanh") == 1


def test_a_second_derivative_is_no_recompute_and_a_function_holds_its_ops(tmp_path):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + x)
        backward = staticmethod(lambda _, gradient: gradient * 2)

    x = torch.randn(4, requires_grad=True)
    trace, _ = traced(tmp_path, lambda: torch.autograd.grad(Twice.apply(x).sin().sum(), x, create_graph=True))
    phases = {info.name: info.phase for info in trace.names.nodes}
    assert Phase.RECOMPUTE not in phases.values()
    assert (phases["Twice/aten.add"], phases["Twice/aten.mul"]) == (Phase.FORWARD, Phase.BACKWARD)
    assert phases["aten.sin/aten.cos"] == Phase.BACKWARD


@pytest.mark.parametrize("backward_ns", [0, 50 * MS])
def test_a_closure_is_forward_and_backward_and_not_the_optimizer(tmp_path, backward_ns):
    model = nn.Linear(8, 8)
    model.weight.register_hook(lambda _: spin(backward_ns))
    optimizer = torch.optim.SGD(model.parameters())
    trace, _ = traced(tmp_path, lambda: optimizer.step(lambda: model(torch.ones(8)).sum().backward()), with_stack=True)
    assert trace.phases["phase"].tolist() == [Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER]
    assert {info.op for info in trace.names.nodes if info.phase == Phase.OPTIMIZER} >= {"aten.add_"}
    assert "aten.sum" not in {info.op for info in trace.names.nodes if info.phase == Phase.OPTIMIZER}


def test_flops_equal_those_of_pytorch_s_counter(tmp_path):
    layers = nn.Sequential(
        nn.Conv2d(4, 8, (3, 2), stride=2, padding=(1, 0), dilation=2), nn.ConvTranspose2d(8, 6, 3, 2), nn.Linear(11, 5)
    )

    def work():
        y = layers(torch.randn(2, 4, 12, 12)).flatten(0, 1)
        torch.baddbmm(torch.ones(()), y, y.mT).sum().backward()

    with FlopCounterMode(display=False) as counter:
        work()
    trace, _ = traced(tmp_path, work, record_shapes=True)
    ours = {op.op: op.flops for op in summarize(trace).ops if op.flops}
    assert ours == {str(op): flops for op, flops in counter.get_flop_counts()["Global"].items()}

    query = torch.randn(2, 3, 16, 8, requires_grad=True)
    attend = functional.scaled_dot_product_attention
    trace, _ = traced(tmp_path, lambda: attend(query, query, query).sum().backward(), record_shapes=True)
    assert summarize(trace).flops == (2 + 5) * (2 * 2 * 3 * 16 * 16 * 8)
