"""Marks give each kernel its module and its phase, however a step differs from the one whose ops were observed."""

import itertools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepstats import StepStatsCollector, summarize
from stepstats.trace.model import Phase
from tests.nullgpu.layers import WIDTH

pytestmark = pytest.mark.usefixtures("sized_products")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 96, bias=False), nn.Linear(96, WIDTH, bias=False)
        self.mix = nn.Parameter(torch.empty(96, 96))

    def forward(self, x):
        return x + self.down(self.up(x) @ self.mix).tanh()


class Router(nn.Module):
    """Its layers are alike and launch the same kernels. Each call has rows of its own, so its time says whose it is."""

    def __init__(self, run):
        super().__init__()
        self.layers, self.run = nn.ModuleList(Layer() for _ in range(4)), run

    def forward(self, x, plan):
        for layer, rows in plan:
            x = self.run(self.layers[layer], x[:rows])
        return x


PLANS = {
    "skipped": [(0, 32), (2, 24), (3, 16)],
    "repeated": [(0, 40), (1, 32), (1, 24), (1, 16), (2, 8)],
    "reordered": [(2, 32), (0, 24), (1, 16)],
    "an expert that was never observed": [(3, 17)],
    "other shapes": [(0, 5), (1, 3), (2, 2)],
}
RUNS = {
    "plainly": lambda layer, x: layer(x),
    "checkpointed": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}


@pytest.mark.parametrize("run", RUNS)
def test_every_product_has_its_module_its_phase_and_its_op(run):
    model, x = Router(RUNS[run]).cuda(), torch.empty(64, WIDTH, device="cuda", requires_grad=True)
    with StepStatsCollector(model=model) as stats:
        plans = zip(
            itertools.chain(["ops"], itertools.repeat("kernels")),
            [[(0, 32), (1, 24), (2, 16)], *PLANS.values()],
            strict=False,
        )
        for level, plan in plans:
            with stats.step(level):
                model.zero_grad()
                model(x, plan).sum().backward()
                torch.cuda.synchronize()

    trace, phases = stats.trace(), {Phase.FORWARD: 1, Phase.BACKWARD: 2, Phase.RECOMPUTE: int(run != "plainly")}
    for number, (name, plan) in enumerate(PLANS.items(), 1):
        expected, found, with_op = Counter(), Counter(), 0
        for (layer, rows), (part, width), (phase, count) in itertools.product(
            plan, {"/up": WIDTH, "/down": WIDTH, "": 96}.items(), phases.items()
        ):
            expected[f"layers/{layer}{part}", phase] += count * 2 * rows * 96 * width
        events = trace.device_events.take(trace.device_events["step"] == number)
        for node, phase, start, end in events.rows("node", "phase", "start", "end"):
            info = trace.names.nodes[node]
            with_op += (end - start) * info.op.startswith("aten.")
            if info.op == "aten.mm":
                found[info.modules[0], phase] += end - start
        assert found == +expected, name
        if name != "repeated":  # Adding to a gradient that exists is an op that the observed step did not have.
            assert with_op >= 0.95 * (events["end"] - events["start"]).sum(), name


def test_memory_at_the_peak_is_the_allocators_own():
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Tanh(), nn.Linear(256, 256, bias=False)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters(), momentum=0.9), torch.empty(4096, 256, device="cuda")
    with StepStatsCollector() as stats:
        for level in ("steps", "steps", "ops"):
            torch.cuda.reset_peak_memory_stats()
            with stats.step(level):
                optimizer.zero_grad()
                model(x).backward(x)
                optimizer.step()
    peak, weight = summarize(stats.trace()).memory_at_peak[0], 4 * 256 * 256
    assert (peak["allocator"], peak["bytes"]) == ("GPU_0_torch", torch.cuda.max_memory_allocated())
    assert peak["by_module"]["1"] == {"activations": x.nbytes, "temporaries": x.nbytes}
    assert peak["by_module"]["0"] == {"parameters": weight, "optimizer_state": weight}
    assert peak["by_kind"]["gradients"] == weight
