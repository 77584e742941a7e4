import functools
from collections import Counter, defaultdict

import torch
from torch import nn
from torch.nn import functional

from stepstats import StepStatsCollector
from stepstats.trace.model import SOURCE_OPS, Phase


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    """Each matrix product has a size of its own, so its FLOPs say whose it is."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(16, 24), Block(16, 56)])
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


BATCH = 8
PRODUCTS = {  # The FLOPs of each layer's forward.
    f"{layer}": 2 * BATCH * 16 * size
    for layer, size in {
        "blocks/0/up": 24,
        "blocks/0/down": 24,
        "blocks/1/up": 56,
        "blocks/1/down": 56,
        "head": 5,
    }.items()
}


def trainer(model, call=None, **options):
    optimizer, inputs = torch.optim.Adam(model.parameters(), **options), torch.randn(BATCH, 16)

    def step():
        optimizer.zero_grad()
        loss = (model if call is None else call)(inputs).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def record(step, steps=4, **options):
    with StepStatsCollector(**options) as stats:
        for _ in range(steps):
            with stats.step():
                step()
    return stats


def ops_of(trace):
    """(NodeInfo, time, FLOPs or None) of each op that ran."""
    rows = (
        (trace.names.nodes[node], time, flops) for node, time, flops in trace.spans.rows("node", "self_ns", "flops")
    )
    return [
        (op, time, None if flops < 0 else flops) for op, time, flops in rows if op.is_op and op.op not in SOURCE_OPS
    ]


def flops_by_module(trace):
    """By phase, and then by module."""
    totals = defaultdict(Counter)
    for op, _, flops in ops_of(trace):
        if flops:
            totals[Phase(op.phase).name.lower()]["+".join(op.modules)] += flops
    return {phase: dict(modules) for phase, modules in totals.items()}


def scaled(flops, factor):
    return {module: count * factor for module, count in flops.items()}


def seeded(function):
    @functools.wraps(function)
    def run(*args, **kwargs):
        torch.manual_seed(0)
        return function(*args, **kwargs)

    return run
