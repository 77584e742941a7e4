"""What every step records."""

import copy
import gc
import io
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from stepstats import StepStatsCollector, summarize
from stepstats.trace.model import Phase
from tests.frameworks.models import BATCH, Net, record, trainer
from tests.support.helpers import MS, spin


class Slow(nn.Module):
    """Takes 10 ms in forward and 20 ms in backward."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(2, 2))

    def forward(self, x):
        spin(10 * MS)
        result = self.inner(x)
        if result.requires_grad:
            result.register_hook(lambda _: spin(20 * MS))
        return result.sum()


class SlowOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        if closure:
            closure()
        spin(30 * MS)


class SlowData(Dataset):
    def __init__(self, length=3):
        self.length, self.transform = length, nn.Identity()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        spin(40 * MS)
        return self.transform(torch.ones(2))


def phase_times(trace):
    """For each step."""
    steps = [{} for _ in range(len(trace.steps))]
    for step, phase, own_ns in trace.phases.rows("step", "phase", "own_ns"):
        if phase != Phase.GARBAGE_COLLECTION:
            name = Phase(phase).name.lower()
            steps[step][name] = steps[step].get(name, 0) + own_ns
    return steps


def expect_phases(trace, unaccounted_ms=0, **milliseconds):
    """Each is at least what was planted, and together they leave room for the rest. So none has another's time."""
    for step, duration in zip(phase_times(trace), trace.steps["end"] - trace.steps["start"], strict=True):
        assert step.keys() == milliseconds.keys()
        assert all(step[name] >= least * MS for name, least in milliseconds.items()), step
        assert sum(step.values()) <= duration - unaccounted_ms * MS


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("level", ["steps", "auto"])
def test_phases_and_input_wait(level, is_given):
    model = Slow()
    optimizer = SlowOptimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with StepStatsCollector(level=level, model=model if is_given else None) as stats:
        for batch in DataLoader(SlowData(5)):
            with stats.step():
                spin(15 * MS)
                model(batch).backward()
                optimizer.step()
                scheduler.step()

    expect_phases(stats.trace(), 15, forward=10, backward=20, optimizer=30)
    assert (stats.trace().steps["input_wait_ns"] >= 40 * MS).all()


def test_a_closure_is_not_the_optimizers_time_and_a_loader_in_the_step_is_input():
    model = Slow()
    optimizer, batches = SlowOptimizer(model.parameters()), iter(DataLoader(SlowData()))

    def closure():
        spin(5 * MS)
        loss = model(next(batches))
        spin(5 * MS)
        loss.backward()

    trace = record(lambda: optimizer.step(closure), 3, level="steps").trace()
    expect_phases(trace, 10, input=40, forward=10, backward=20, optimizer=30)


def test_iterate_counts_a_loader_once_and_evaluation_counts_for_no_step():
    model, waits = Slow(), []
    with StepStatsCollector(level="steps") as stats:
        for wrap in (stats.iterate, iter, iter):
            started = time.monotonic_ns()
            for batch in wrap(DataLoader(SlowData(1))):
                waits.append(time.monotonic_ns() - started)
                with stats.step():
                    model(batch)
            with torch.no_grad():
                model(next(iter(DataLoader(SlowData()))))
    assert all(40 * MS <= wait <= most for wait, most in zip(stats.trace().steps["input_wait_ns"], waits, strict=True))


def test_a_model_that_comes_later_is_found():
    first, second = trainer(Net()), Slow()
    with StepStatsCollector(level="steps") as stats:
        for step in [first] * 4 + [lambda: second(torch.ones(2)).backward()] * 3:
            with stats.step():
                step()
    assert ["forward" in step for step in phase_times(stats.trace())] == [True] * 4 + [False, True, True]


def test_garbage_collection_pauses():
    with StepStatsCollector(level="steps") as stats, stats.step():
        started = time.monotonic_ns()
        gc.collect()
        took = time.monotonic_ns() - started
    [pause] = summarize(stats.trace()).phases
    assert pause.name == "garbage_collection" and pause.host_ns == pytest.approx(took, rel=0.2)


def test_copies_of_the_model_are_untouched_and_closing_puts_everything_back():
    owners = nn.Module, Net, torch.autograd, torch.cuda.CUDAGraph, DataLoader, torch.autograd.profiler.record_function
    model = Net()
    step = trainer(model)
    step()
    before, compile_before, callbacks = [dict(vars(owner)) for owner in owners], torch.compile, list(gc.callbacks)
    with StepStatsCollector(model=model) as first, StepStatsCollector() as second:
        with first.step(), second.step():
            step()
            torch.save(model, saved := io.BytesIO())
            twin = copy.deepcopy(model)
            nn.init.zeros_(twin.head.weight), nn.init.zeros_(twin.head.bias)
            assert not twin(torch.ones(BATCH, 16)).any()
    assert b"stepstats" not in saved.getvalue()
    assert all("forward" in phase_times(each.trace())[0] for each in (first, second))
    for owner, attributes in zip(owners, before, strict=True):
        assert {name: value for name, value in vars(owner).items() if name != "__slotnames__"} == {
            name: value for name, value in attributes.items() if name != "__slotnames__"
        }
    assert (torch.compile, gc.callbacks) == (compile_before, callbacks)


@pytest.mark.filterwarnings("ignore:os.fork")  # From JAX, if its tests have run.
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_started_in_an_ops_step_record_nothing(tmp_path, context):
    model = Slow()
    with StepStatsCollector(tmp_path, level="ops") as stats, stats.step():
        for batch in DataLoader(SlowData(2), num_workers=1, multiprocessing_context=context):
            model(batch).backward()
    assert len(list(tmp_path.iterdir())) == 1
    assert {op.op: op.calls for op in stats.op_table()}["aten.addmm"] == 2


def test_the_peak_on_the_gpu_is_read_without_resetting_pytorchs(monkeypatch):
    allocated = {"current": 0, "peak": 0}

    def use(size):
        allocated.update(current=size, peak=max(allocated["peak"], size))

    monkeypatch.setattr(torch._C, "_cuda_memoryStats", lambda _: {"allocated_bytes": {"all": allocated}}, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    model = nn.Linear(2, 2)
    with StepStatsCollector(level="steps") as stats:
        for spike, held in ((900, 500), (0, 300), (2000, 400)):
            with stats.step():
                use(spike), use(held)
                model(torch.ones(2)).sum().backward()
                use(100)
    assert stats.trace().steps["device_peak_bytes"].tolist() == [900, 300, 2000]


@pytest.mark.filterwarnings("ignore:os.fork")
def test_each_number_of_a_loaders_workers_is_noted_once():
    early = iter(DataLoader(range(2), num_workers=1))  # As under `stepstats run`, it starts before the collector.
    with StepStatsCollector(level="steps") as stats:
        for loader in (early, DataLoader(range(2)), stats.iterate(DataLoader(range(2)))):
            assert len(list(loader)) == 2
    assert stats.trace().bodies("loader_workers") == [1, 0]


def test_an_allocator_without_figures_costs_only_the_peak(monkeypatch):
    def refuse(_):
        raise RuntimeError("no statistics")

    monkeypatch.setattr(torch._C, "_cuda_memoryStats", refuse, raising=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    model = nn.Linear(2, 2)
    with StepStatsCollector(level="steps") as stats:
        for _ in range(2):
            with stats.step():
                model(torch.ones(2)).sum().backward()
    trace = stats.trace()
    assert trace.phases["phase"].tolist().count(Phase.BACKWARD) == 2 and max(trace.steps["device_peak_bytes"]) == -1
    [message] = trace.bodies("message")
    assert "reading its memory on the GPU is off" in message
