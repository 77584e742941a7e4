import copy

import pytest
import torch
from torch import nn

from stepstats.errors import InputError
from stepstats.graph.model import Graph
from stepstats.graph.partition import split_stages


class Skipping(nn.Module):
    """With a skip over a whole stage, a shared weight, state, dropout and an in-place op."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout())
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x, shift):
        early = self.first(x) * self.scale
        left, right = self.norm(self.middle(early)).chunk(2, dim=1)
        y = self.last(torch.cat([right, left], 1)) + early
        y.add_(shift)
        return {"y": y * self.scale, "early": early, "same": x}


def exported(model):
    batch = torch.export.Dim("batch", min=2)
    shapes = {"x": {0: batch}, "shift": None}
    return torch.export.export(model, (torch.randn(4, 8),), {"shift": torch.randn(8)}, dynamic_shapes=shapes)


def assert_same(model, stages, twin):
    x, shift = torch.randn(6, 8), torch.randn(8)
    outputs = []
    for run in (twin, stages):
        torch.manual_seed(0)
        outputs.append(run(x, shift=shift))
        outputs[-1]["y"].sum().backward()
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (model, twin)))


@pytest.mark.parametrize("capture", [torch.fx.symbolic_trace, exported])
@pytest.mark.parametrize(
    ("options", "devices"),
    [
        ({"split_points": ["middle", "last"]}, [0, 1, 2]),
        ({"devices": {"first": "a", "middle.1": "b", "last": "a"}}, ["a", "b", "a"]),
    ],
)
def test_stages_give_the_original_s_outputs_state_and_gradients(capture, options, devices):
    model = Skipping()
    twin = copy.deepcopy(model)
    stages = split_stages(capture(model), **options)
    assert [stage.device for stage in stages.stages] == devices
    assert {name for name, _ in stages.stages[2].module.named_parameters()} == {"last.weight", "last.bias", "scale"}
    assert_same(model, stages, twin)


@pytest.mark.parametrize("capture", [torch.fx.symbolic_trace, exported])
def test_any_assignment_of_a_graph_s_nodes(capture):
    model = Skipping()
    twin, graph = copy.deepcopy(model), Graph.of(capture(model))
    for index, node in enumerate(graph.copy()):
        graph.nodes[node.name] = node._replace(device=f"cuda:{index % 3}")
    stages = split_stages(graph)
    assert len(stages.stages) > 10
    assert_same(model, stages, twin)


def test_stages_run_one_by_one():
    model = Skipping().eval()
    values = {"x": torch.randn(3, 8), "shift": torch.randn(8)}
    expected = model(**values)["y"]
    for stage in split_stages(torch.fx.symbolic_trace(model), split_points=["norm"]).stages:
        values.update(zip(stage.outputs, stage.module(*(values[name] for name in stage.inputs)), strict=True))
    assert torch.equal(values[stage.outputs[-1]], expected)


def test_an_unknown_module():
    with pytest.raises(InputError, match="no module named muddle"):
        split_stages(torch.fx.symbolic_trace(Skipping()), split_points=["muddle"])
