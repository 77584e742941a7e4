"""Short jobs for the tests that run in this process."""

import torch

from stepstats import StepStatsCollector, summarize
from tests import nullgpu
from tests.nullgpu.layers import WIDTH, measure_layers, stack_of_blocks

BATCH = 8


def batch(width=WIDTH):
    return torch.empty(BATCH, width, device="cuda")


def trainer(model):
    optimizer, inputs = torch.optim.SGD(model.parameters()), batch()

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def record(step, steps, **options):
    with StepStatsCollector(**options) as stats:
        for _ in range(steps):
            with stats.step():
                step()
                torch.cuda.synchronize()
    return stats


def capture(work, **options):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        work()
    return graph


def true_times():
    """The forward and backward time of each module of stack_of_blocks()."""
    return measure_layers(stack_of_blocks(), batch(), nullgpu.busy_ns)


def reported_times(trace):
    """The same, from a trace."""
    modules = {name.replace(".", "/") for name, _ in stack_of_blocks().named_modules()}
    return {node.name: node.gpu_ns_by_phase for node in summarize(trace).nodes if node.name in modules}
