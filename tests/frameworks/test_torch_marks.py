"""The host times of modules, which come from the marks of traced steps."""

import contextlib
import gc
import json
import sys
import time

import pytest
import torch
from torch import nn

from stepstats import StepStatsCollector, compare, load, summarize
from stepstats.analysis.profile import Profile
from stepstats.frameworks.pytorch import calls, marks, observation
from stepstats.frameworks.pytorch.ops import Op
from stepstats.trace.model import Level, Phase
from tests.frameworks.models import Net, ops_of, record, trainer
from tests.support.helpers import MS, stepstats

PAUSE_NS = 20 * MS


class Pause(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())

    @staticmethod
    def backward(_, gradient):
        time.sleep(2 * PAUSE_NS / 1e9)
        return gradient


class Sleepy(nn.Linear):
    """Its Python runs after its last op."""

    def forward(self, x):
        result = Pause.apply(super().forward(x))
        time.sleep(PAUSE_NS / 1e9)
        return result


def run(middle, levels=("steps", "steps", "ops", *["kernels"] * 5, "steps"), folder=None):
    step = trainer(nn.Sequential(nn.Linear(16, 16), middle, nn.Linear(16, 16)))
    with StepStatsCollector(folder) as stats:
        for level in levels:
            with stats.step(level), stats.node("train"):
                step()
    return stats.trace()


def test_pythons_time_is_its_modules_in_every_table_and_fits_in_the_step(tmp_path):
    trace = run(Sleepy(16, 16), folder=tmp_path)
    summary = summarize(load(tmp_path))
    nodes = {node.name: node for node in summary.nodes}
    times = nodes["train/1"].host_ns_by_phase
    assert times["backward"] > 1.2 * times["forward"] > 0.6 * PAUSE_NS
    assert nodes["train/0"].host_ns + nodes["train/2"].host_ns < times["forward"]
    is_plain = (trace.steps["level"] != Level.OPS) & (trace.steps["number"] >= 2)
    mean_step = (trace.steps["end"] - trace.steps["start"])[is_plain].mean()
    assert nodes["train"].host_ns + summary.time_in_no_node.host_ns == pytest.approx(mean_step, rel=0.02)
    assert (summary.steps_measured["modules"], summary.steps_measured["ops"]) == (5, 1)
    assert "Modules' host times are from 5 steps" in stepstats("summary", tmp_path).stdout
    assert Profile(trace).view("scope")["train/1"].total.host_ns == pytest.approx(nodes["train/1"].host_ns, abs=50)
    assert {each.name for each in compare([run(nn.Linear(16, 16))], [trace]).host_modules[:2]} == {"train", "1"}


def test_top_says_how_many_steps_the_times_of_modules_rest_on(tmp_path):
    run(nn.Linear(16, 16), folder=tmp_path)
    assert "Heaviest nodes (5 steps)" in stepstats("top", tmp_path, "--once").stdout


def test_an_ops_step_that_was_slow_does_not_show_in_a_modules_time():
    layer, pauses = nn.Linear(16, 16), iter([0, 0, 0.3])
    layer.weight.register_hook(lambda gradient: gradient + torch.ones(()) * bool(time.sleep(next(pauses, 0))))
    summary = summarize(run(layer))
    assert next(node.host_ns for node in summary.nodes if node.name == "train/1") < 100 * MS


def test_by_default_steps_are_marked_without_a_gpu():
    trace = record(trainer(Net()), 8).trace()
    assert len(set(trace.marks["step"]) - set(trace.steps["number"][trace.steps["level"] == Level.OPS])) >= 2
    owners = {(trace.names.nodes[node].modules[0], trace.names.nodes[node].phase) for node in trace.marks["node"]}
    assert {("blocks/1/up", Phase.FORWARD), ("blocks/1/up", Phase.BACKWARD), ("blocks/1", Phase.BACKWARD)} <= owners


def test_a_garbage_collection_is_not_a_modules_time():
    layer = nn.Linear(16, 16)
    layer.register_forward_hook(lambda *_: (gc.collect(), None)[1])
    summary = summarize(run(layer, ["kernels"]))
    pause = next(phase.host_ns for phase in summary.phases if phase.name == "garbage_collection")
    assert next(node.host_ns for node in summary.nodes if node.name == "train/1") < pause / 2


def test_the_observer_stops_in_a_long_step_and_marks_go_on(monkeypatch, caplog):
    monkeypatch.setattr(calls, "MAX_WORK", 100)
    cell, x, is_observed = nn.Linear(2, 2), torch.ones(2), []
    cell.register_forward_hook(lambda *_: is_observed.append(torch.autograd._profiler_enabled()))
    trace = record(lambda: [cell(x) for _ in range(500)], 1, level="ops").trace()
    assert 10 < sum(is_observed) < 50 and len(ops_of(trace)) < 200 and len(trace.marks) >= 500
    assert "only the first of them are named" in caplog.text


def test_a_step_with_too_many_marks_has_none_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(marks, "MAX_MARKS", 100)
    cell, x = nn.Linear(2, 2), torch.ones(2)
    assert not len(record(lambda: [cell(x) for _ in range(500)], 1, level="kernels").trace().marks)
    assert "too many modules" in caplog.text


def test_a_depthwise_convolution_has_the_same_flops_in_a_run_and_in_a_trace(tmp_path):
    layer, x = nn.Conv2d(8, 8, 3, stride=2, groups=8), torch.ones(2, 8, 9, 9, requires_grad=True)
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profiler:
        layer(x).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    live = record(lambda: layer(x).sum().backward(), 1, level="ops").trace()
    assert summarize(live).flops == summarize(load(tmp_path / "trace.json")).flops == 3 * 2 * (2 * 8 * 4 * 4) * 9


def test_a_long_loop_that_calls_no_module_is_not_observed(monkeypatch, caplog):
    def work():
        is_observed.append(torch.autograd._profiler_enabled())
        sum(x.sin() for _ in range(100)).backward()

    monkeypatch.setattr(observation, "_RUNAWAY_NODES", 150)
    x, is_observed = torch.ones((), requires_grad=True), []
    assert Level.OPS in record(work).trace().steps["level"]
    assert not any(is_observed) and "too many ops between calls of modules" in caplog.text


def test_a_slow_loop_without_gradients_or_modules_is_not_observed(monkeypatch, caplog):
    def work():
        is_observed.append(torch.autograd._profiler_enabled())
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            x.sin()

    monkeypatch.setattr(observation, "_MOST_CPU_NS_FOR_A_MODULE", 10 * MS)
    x, is_observed = torch.ones(()), []
    assert Level.OPS in record(work).trace().steps["level"]
    assert not any(is_observed) and "too many ops between calls of modules" in caplog.text


def test_after_a_step_has_run_away_its_like_is_not_observed_but_other_steps_are(monkeypatch):
    monkeypatch.setattr(observation, "RUNAWAY_EVENTS", 1000)
    monkeypatch.setattr(observation, "_MOST_SLOWDOWN", 1 << 40)  # So that the machine's load decides nothing.
    x, layer, is_observed = torch.ones(2), nn.Tanh(), []
    with StepStatsCollector() as stats:
        for function, count in [(torch.sin, 1000)] * 3 + [(layer, 10)] * 2:
            with stats.step("ops"):
                is_observed.append(torch.autograd._profiler_enabled())
                for _ in range(count):
                    function(x)
    assert is_observed == [True, False, False, False, True]


def test_memory_is_given_back_only_once_the_ops_are_freed(monkeypatch):
    def count_ops():
        return sum(type(each) is Op for each in gc.get_objects())

    before, alive, x = count_ops(), [], torch.ones(2)
    monkeypatch.setattr(observation, "_MANY_EVENTS", 100)
    monkeypatch.setattr(observation, "give_memory_back", lambda: alive.append(count_ops()))
    record(lambda: [x.sin() for _ in range(200)], 1, level="ops")
    assert len(alive) == 1 and alive[0] <= before


@pytest.mark.parametrize("function", [marks.Marker.start, marks.Marker.stop])
def test_an_interrupt_at_any_line_of_starting_or_stopping_leaves_later_steps_their_marks(function, caplog):
    def interrupt(frame, event, _):
        if frame.f_code is not function.__code__:
            return None
        if event == "line" and frame.f_lineno == line:
            raise KeyboardInterrupt
        return interrupt

    layer, x, tracer = nn.Linear(2, 2), torch.ones(2), sys.gettrace()
    for line in {line for _, _, line in function.__code__.co_lines()}:
        with StepStatsCollector(level="kernels") as stats:
            sys.settrace(interrupt)
            with contextlib.suppress(KeyboardInterrupt), stats.step():
                layer(x)
            sys.settrace(tracer)
        assert len(record(lambda: layer(x), 1, level="kernels").trace().marks), line
    assert "internal error" not in caplog.text


def test_a_prediction_gives_a_module_its_python(tmp_path):
    run(Sleepy(16, 16), folder=tmp_path)
    body = json.loads(stepstats("predict", tmp_path, "--faster", "train/1=1000", "--json").stdout)
    assert body["predicted_ns"] < body["replayed_ns"] - 2.5 * PAUSE_NS
