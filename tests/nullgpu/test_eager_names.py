"""The kernels of eager PyTorch get their modules, whether their ops were observed or learned."""

import time

import pytest
import torch
from torch import nn

from stepstats import StepStatsCollector, load, summarize
from stepstats.analysis.profile import Profile
from stepstats.record.schedule import next_chosen
from stepstats.trace.model import Level, Phase
from tests import nullgpu
from tests.nullgpu.jobs import BATCH, batch, record, reported_times, trainer, true_times
from tests.nullgpu.layers import WIDTH, stack_of_blocks
from tests.support.helpers import node_names

pytestmark = pytest.mark.usefixtures("sized_products")

LINEAR_LAYERS = "0/0", "1/0", "1/2", "2/0", "2/2", "2/4"
HEAD, HEAD_FLOPS = "3", 2 * BATCH * 256 * 8


@pytest.mark.parametrize("level", ["auto", "kernels"])
def test_kernels_steps_get_modules_and_phases_from_one_ops_step(tmp_path, level):
    stats = record(trainer(stack_of_blocks()), 7, folder=tmp_path, level=level, budget=0)
    [trace] = load(tmp_path)
    summary, times = summarize(trace), true_times()
    assert (trace.steps["level"] == Level.OPS).sum() == 1
    assert reported_times(trace) == times and summary.unattributed_ns == 0 < summary.learned_ns

    loss = next(node.gpu_ns_by_phase for node in summary.nodes if node.name == "(outside model)")
    assert {phase.name: phase.gpu_ns for phase in summary.phases if phase.gpu_ns} == {
        "forward": loss["forward"] + sum(times[block]["forward"] for block in "0123"),
        "backward": loss["backward"] + sum(times[block]["backward"] for block in "0123"),
        "optimizer": nullgpu.KERNEL_NS,
    }
    cost = stats.build_cost_model()[f"{HEAD}/aten.mm"]
    assert (cost.source, cost.time.samples) == ("stream:all", (trace.steps["level"] != Level.STEPS).sum())
    products = sum(sum(each.values()) for name, each in times.items() if name in (HEAD, *LINEAR_LAYERS))
    assert (stats.op_table()[0].op, stats.op_table()[0].gpu_ns) == ("aten.mm", products)


def test_a_new_kind_of_step_is_learned_later():
    first, other = trainer(stack_of_blocks()), nn.Sequential(nn.Linear(WIDTH, 3)).cuda()
    with StepStatsCollector(level="kernels", budget=1) as stats:
        for number in range(160):
            with stats.step():
                first() if number < 5 else other(batch()).sqrt()
                torch.cuda.synchronize()
                time.sleep(0.001)
    trace = stats.trace()
    # The schedule may put one `ops` step into every 32, whatever the steps do. The others are for learning.
    observed = trace.steps["number"][trace.steps["level"] == Level.OPS].tolist()
    assert len(observed) >= 2 and len([each for each in observed if each != next_chosen(each, 32)]) <= 3, observed
    assert node_names(trace, trace.device_events)[-2:] == ["Sequential/0/aten.addmm", "(outside model)/aten.sqrt"]


def test_a_layer_that_is_chosen_among_twins_has_its_own_name_though_no_ops_step_ran_it():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 24), nn.Linear(24, 16)) for _ in range(3))
            self.head = nn.Linear(16, 5)

        def forward(self, x, choice):
            return self.head(self.experts[choice](x))

    model, choices = Routed().cuda(), iter(range(9))
    trace = record(lambda: model(batch(), next(choices) % 3), 5).trace()
    assert node_names(trace, trace.device_events) == [
        f"{name}/aten.addmm" for expert in "201" for name in (f"experts/{expert}/0", f"experts/{expert}/1", "head")
    ]


def test_a_kernel_that_no_op_launched_goes_to_the_module_around_it():
    class Custom(nn.Module):
        def forward(self, x):
            result = torch.empty_like(x)
            torch.cuda._sleep(7)  # Like a kernel of Triton's, it does not pass through the dispatcher.
            return result.view(-1)

    model = nn.Sequential(nn.Linear(WIDTH, 2), Custom()).cuda()
    trace = record(lambda: model(batch()), 4).trace()
    assert node_names(trace, trace.device_events) == ["0/aten.addmm", "1/(other kernels)"] * 2


def test_backward_is_followed_into_autograds_thread():
    trace = record(trainer(stack_of_blocks()), 5).trace()
    events = trace.device_events
    observed = events.take((events["phase"] == Phase.BACKWARD) & ~events["learned"])
    threads = [trace.names.threads[thread].name for thread in trace.spans["thread"][observed["span"]]]
    assert set(threads[1:]) == {"autograd"}  # The caller's thread makes the gradient of the loss.
    assert reported_times(trace) == true_times()


def test_nested_scopes_around_work_on_another_stream():
    model, stream = nn.Linear(WIDTH, 5).cuda(), torch.cuda.Stream()
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(5):
            with stats.step(), stats.node("outer"), torch.profiler.record_function("annotation"):
                model(batch())
                with stats.node("sync"), stats.node("bucket"), torch.cuda.stream(stream):
                    nullgpu.launch_kernel("ncclDevKernel_AllReduce", stream.cuda_stream)
                torch.cuda.synchronize()
    summary, product = summarize(stats.trace()), 2 * BATCH * WIDTH * 5
    assert {node.name: node.self_gpu_ns for node in summary.nodes if node.self_gpu_ns} == {
        "outer/aten.addmm": product,
        "outer/sync/bucket": nullgpu.KERNEL_NS,
    }
    assert summary.nodes[0].gpu_ns == product + nullgpu.KERNEL_NS
    assert summary.communication_ns == 5 * nullgpu.KERNEL_NS


# The views


@pytest.fixture
def trace(sized_products):
    step = trainer(stack_of_blocks())
    with StepStatsCollector() as stats:
        for level in ("steps", "steps", "ops", "kernels", "kernels", "steps", "kernels"):
            with stats.step(level=level):
                step()
                torch.cuda.synchronize()
    return stats.trace()


@pytest.mark.parametrize("step", [None, 2, 4])
def test_the_views_have_a_modules_kernels_whether_observed_or_learned(trace, step):
    whole, backward = (Profile(trace, step=step, phase=phase).view("scope") for phase in (None, "backward"))
    for module, times in true_times().items():
        total = whole[module].total
        assert (total.gpu_forward_ns, total.gpu_ns) == (times["forward"], times["forward"] + times["backward"])
        assert backward[module].total.gpu_ns == times["backward"]
    assert whole[HEAD].total.accelerator_exec_micros == 3 * round(HEAD_FLOPS / 1000)


def test_ops_keep_their_flops_shapes_parameters_and_lines(trace):
    profile, times = Profile(trace), true_times()
    head = profile.view("scope")[HEAD].total
    assert (head.float_ops, head.executed_flops) == (3 * HEAD_FLOPS,) * 2
    assert head.trainable_parameters == head.parameters == 256 * 8
    assert profile[f"{HEAD}/aten.mm"].input_shapes == {0: (BATCH, 256), 1: (256, 8)}
    assert profile.view("op")["aten.gelu"].own.run_count == len(LINEAR_LAYERS)
    loss = profile.view("scope")["(outside model)"].total
    lines = [entry for entry in profile.view("code") if "(gradient)" in entry.name]
    in_model = sum(times[block]["backward"] for block in "0123")
    assert sum(entry.total.gpu_ns for entry in lines if "jobs.py" in entry.name) == in_model
    # An op in no module has the line that opened its step.
    in_step = sum(entry.total.gpu_ns for entry in lines if "test_eager_names.py" in entry.name)
    assert in_model < in_step <= in_model + loss.gpu_ns - loss.gpu_forward_ns
