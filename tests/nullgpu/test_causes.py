"""Causes that need a GPU: waits for it, its allocator, and its memory."""

import sys

import pytest
import torch
from torch import nn

from stepstats import StepStatsCollector, summarize
from tests.nullgpu.jobs import batch, trainer
from tests.nullgpu.layers import WIDTH

MIB = 1 << 20


def small_model():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).cuda()


def recorded(step, steps, **options):
    with StepStatsCollector(**options) as stats:
        for number in range(steps):
            with stats.step():
                step(number)
    torch.cuda.synchronize()
    return stats.trace()


def advice_of(trace, kind):
    return next((each for each in summarize(trace).advice if each.kind == kind), None)


def line_of(function):
    return function.__code__.co_firstlineno


@pytest.fixture
def little_memory(configure):
    torch.cuda.empty_cache()
    configure(memory_bytes=torch.cuda.memory_reserved() + 256 * MIB)
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("call", "wait"),
    [
        ("torch.cuda.synchronize()", lambda _: torch.cuda.synchronize()),
        ("Stream.synchronize()", lambda _: torch.cuda.current_stream().synchronize()),
        (".item()", lambda value: f"{value:.3f}"),
        (".cpu()", lambda value: value.cpu()),
        ("float() of a tensor", lambda value: float(value)),
        ("a tensor as a condition", lambda value: 1 if value > 0 else 0),
    ],
)
def test_a_wait_for_the_gpu_is_noted_with_its_line(configure, call, wait):
    configure(kernel_ns=300_000)
    train, value = trainer(small_model()), batch().sum()
    trace = recorded(lambda _: (train(), wait(value), train()), 8, level="kernels")
    notes = trace.bodies("sync")
    assert len(notes) >= 6 and {each["call"] for each in notes} == {call}
    assert {trace.names.stacks[each["stack"]][-1][:2] for each in notes} == {(__file__, line_of(wait))}
    assert "item" not in vars(torch.Tensor)


def test_a_wait_between_steps_is_advice_and_its_copy_is_not_counted_twice(configure):
    configure(kernel_ns=2_000_000)
    train, value = trainer(small_model()), batch().sum()
    with StepStatsCollector(level="kernels") as stats:
        for _ in range(8):
            with stats.step():
                train()
            value.item(), (line := sys._getframe().f_lineno)
            torch.ones(2000, 2000).sum()  # The GPU has nothing to do meanwhile.
    advice = advice_of(stats.trace(), "sync")
    assert (advice.stack[0].file, advice.stack[0].line) == (__file__, line)
    assert f"in 1 of its calls, longest in .item() at test_causes.py:{line}" in advice.evidence


def test_a_subclass_is_told_of_pytorchs_own_method():
    told, item = [], torch.Tensor.item

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            told.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    train, value = trainer(small_model()), batch().sum().as_subclass(Watching)
    recorded(lambda _: (train(), value.item()), 6, level="kernels")
    assert told == [item] * 6


def test_an_allocator_that_retries_because_of_fragmentation(little_memory):
    class Growing(nn.Linear):
        def forward(self, inputs, number):
            torch.empty((100 + 4 * number) * MIB, dtype=torch.uint8, device="cuda")
            return super().forward(inputs)

    model = Growing(WIDTH, WIDTH).cuda()

    def step(number):
        return model(batch(), number).sum().backward()

    advice = advice_of(recorded(step, 16), "allocator")
    assert "expandable_segments" in advice.remedy and advice.stack[0].line == line_of(step) + 1
    assert advice_of(recorded(lambda _: step(0), 16), "allocator") is None


def test_a_leak_on_the_gpu_names_the_attribute_and_its_line():
    class Tracker:
        def __init__(self):
            self.outputs = []

        def keep(self):
            self.outputs.append(torch.empty(MIB, dtype=torch.uint8, device="cuda"))

    train, tracker = trainer(small_model()), Tracker()
    advice = summarize(recorded(lambda _: (train(), tracker.keep()), 40, level="steps")).advice[0]
    assert advice.kind == "leak" and "GPU's memory grows by 1.00 MiB a step" in advice.evidence
    assert "`outputs`" in advice.evidence and advice.stack[0].line == line_of(Tracker.keep) + 1


def test_running_out_of_memory_is_the_headline_with_the_owners(little_memory):
    model = nn.Linear(2048, 2048, bias=False).cuda()
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.empty(1, 2048, device="cuda")

    def too_much():
        return torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")

    with pytest.raises(torch.OutOfMemoryError), StepStatsCollector() as stats:
        for number in range(5):
            with stats.step():
                model(inputs).sum().backward()
                optimizer.step()
                if number == 4:
                    too_much()
    summary = summarize(stats.trace())
    advice = summary.advice[0]
    assert (summary.bound, advice.kind, advice.stack[0].line) == ("memory", "out_of_memory", line_of(too_much) + 1)
    for words in ("512 MiB more on the GPU", "optimizer state (32.0 MiB)", "gradients (16.0 MiB)", "parameters (16.0"):
        assert words in advice.evidence


def test_launch_blocking_is_named_without_its_value(monkeypatch):
    train = trainer(small_model())
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1-secret")
    trace = recorded(lambda _: train(), 10)
    assert "Unset CUDA_LAUNCH_BLOCKING" in summarize(trace).advice[0].remedy and "secret" not in str(trace.notes)
