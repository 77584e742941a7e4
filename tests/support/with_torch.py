"""The real torch.profiler beside us, on the simulated GPU. test_real_libraries.py runs this."""

import os
import sys

import torch
from torch.autograd import profiler as backend

from stepstats import StepStatsCollector
from stepstats.torch_private_gpu import Profiler
from stepstats.trace.model import GpuSource
from tests.standins.cupy import make_cupy
from tests.standins.gpu import Gpu, OtherProfiler

CUPTI, EVENTS = GpuSource.CUPTI, GpuSource.CUDA_EVENTS

gpu = Gpu()
sys.modules["cupy"] = make_cupy(gpu)
kineto = OtherProfiler(gpu)


def also_on_the_gpu(name, action):
    """A CPU build of PyTorch leaves CUPTI alone, so this does at the same points what a CUDA build does."""
    original = getattr(backend, name)
    setattr(backend, name, lambda *args, **kwargs: (action(), original(*args, **kwargs))[1])


def step(stats, during=lambda: None):
    with stats.step(), stats.node("work") as node:
        gpu.kernel("k", 3_000_000)
        during()
        gpu.kernel("k", 3_000_000)
        node.output(torch.ones(4, 2, dtype=torch.bfloat16))


def check(stats, sources, incomplete, kineto_kernels):
    trace = stats.trace()
    assert trace.steps["gpu_source"].tolist() == sources, trace.steps.columns
    assert trace.steps["incomplete"].tolist() == incomplete
    cost = stats.build_cost_model()["work"]
    assert cost.time.min_ns == cost.time.max_ns == 6_000_000
    assert cost.outputs[0][:3] == (16, 14, (4, 2))
    assert (kineto.kernels, kineto.foreign_buffers) == (kineto_kernels, 0)
    assert (backend._prepare_profiler, backend._disable_profiler) == unobserved
    kineto.kernels = 0


also_on_the_gpu("_prepare_profiler", kineto.start)
also_on_the_gpu("_disable_profiler", kineto.stop)
unobserved = backend._prepare_profiler, backend._disable_profiler

# During: it starts in the middle of one of our steps, with a kernel in flight. Then after.
with StepStatsCollector(level="kernels") as stats:
    step(stats)
    profile = torch.profiler.profile()
    step(stats, profile.start)
    step(stats)
    profile.stop()
    step(stats)
with torch.profiler.profile():
    gpu.kernel()
check(stats, [CUPTI, CUPTI, EVENTS, CUPTI], [False, True, False, False], 4)

# Before: it has stopped, but kept the subscriber slot and changed the clock.
with StepStatsCollector(level="kernels") as stats:
    step(stats)
check(stats, [CUPTI], [False], 0)

# It is warming up when we arrive, and does not yet say that it is enabled.
schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
with torch.profiler.profile(schedule=schedule) as profile, StepStatsCollector(level="kernels") as stats:
    for _ in range(3):
        step(stats)
        profile.step()
check(stats, [EVENTS, EVENTS, CUPTI], [False] * 3, 4)

# With no steps, nothing but its stopping tells us to resume.
with StepStatsCollector(level="kernels") as stats:
    with torch.profiler.profile():
        pass
    with stats.node("work"):
        gpu.kernel("k", 5000)
assert stats.build_cost_model()["work"].times["stream:all"].max_ns == 5000

# Its other backend, which needs cupti-python, takes CUPTI by itself.
if monitor := Profiler.monitor():
    monitor.CuptiMonitor.start, monitor.CuptiMonitor.stop = (lambda _: kineto.start()), (lambda _: kineto.stop())
    with StepStatsCollector(level="kernels") as stats:
        step(stats)
        monitor.CuptiMonitor.start(None)
        step(stats)
        monitor.CuptiMonitor.stop(None)
        step(stats)
    check(stats, [CUPTI, EVENTS, CUPTI], [False] * 3, 2)

# It will unload CUPTI from a thread of its own, at a moment that we cannot know.
os.environ["TEARDOWN_CUPTI"] = "1"
with StepStatsCollector(level="kernels") as stats:
    step(stats)
    with torch.profiler.profile():
        pass
    step(stats)
check(stats, [CUPTI, EVENTS], [False] * 2, 0)
