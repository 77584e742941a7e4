"""The passes on torch.fx and torch.export graphs."""

import copy
import operator
import random
from collections import Counter

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

from stepstats import StepStatsCollector
from stepstats.graph import Graph, optimize, pass_names


def optimized(module, *args, **options):
    """Traced, or with arguments exported."""
    program = torch.export.export(module, args) if args else fx.symbolic_trace(module)
    return optimize(program, fail_on_errors=True, min_graph_nodes=0, **options)


def ops(result):
    return Counter(node.op for node in result.graph if node.op not in ("placeholder", "output"))


class Of(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


def test_programs_convert_back_with_their_weights_and_their_packing():
    model = Of(
        lambda m, x: {"y": m.norm(m.linear(x))[:, :2]},
        linear=nn.Linear(3, 3),
        norm=nn.BatchNorm1d(3),
        spare=nn.Linear(1, 1),
    )
    x, exported = torch.randn(4, 3), torch.export.export(model, (torch.randn(4, 3),))
    for program in (fx.symbolic_trace(model), exported.module(), exported):
        again = Graph.of(program).to_fx()
        assert isinstance(again, torch.export.ExportedProgram) == (program is exported)
        assert torch.equal((again.module() if program is exported else again)(x)["y"], model(x)["y"])
        ours, theirs = (
            each.state_dict if program is exported else each.state_dict(keep_vars=True) for each in (again, program)
        )
        assert ours.keys() == theirs.keys() and all(ours[name] is theirs[name] for name in ours)
    with pytest.raises(TypeError, match="trace or export it first"):
        Graph.of(model)


def wasteful(m, x):
    hidden = m.linear(x) + m.linear(x)
    torch.exp(hidden)
    hidden = m.same(-torch.neg(hidden * 1) + 0).transpose(0, 1).transpose(1, 0)
    return torch.relu(torch.relu(hidden)) @ torch.tril(torch.ones(3, 3) * 2)


def test_waste_goes_and_outputs_and_gradients_stay():
    model, x = Of(wasteful, linear=nn.Linear(3, 3), same=nn.Identity()), torch.randn(2, 3)
    traced, exported = optimized(model), optimized(model, x)
    assert ops(traced) == Counter(["nn.Linear", "operator.add", "torch.relu", "get_attr", "operator.matmul"])
    assert ops(exported) == Counter(["aten.linear", "aten.add", "aten.relu", "constant", "aten.matmul"])
    expected = torch.autograd.grad(model(x).sum(), model.linear.weight)
    for module in (traced.to_fx(), exported.to_fx().module()):
        assert torch.equal(module(x), model(x))
        assert torch.equal(*expected, *torch.autograd.grad(module(x).sum(), model.linear.weight))


def test_an_exported_program_with_new_constants_can_be_saved(tmp_path):
    model, x = Of(wasteful, linear=nn.Linear(3, 3), same=nn.Identity()), torch.randn(2, 3)
    torch.export.save(optimized(model, x).to_fx(), tmp_path / "model.pt2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *args, **kwargs: None)  # About PyTorch's own read-only buffer.
        assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def written_between(m, x):
    hidden = x.sin()
    first = hidden + 1
    hidden.view(-1).mul_(2)
    return first * (hidden + 1)


def written_copy(m, x):
    hidden = x.sin()
    return m.relu(hidden * 1) + hidden.clone().add_(1) + hidden


def without_gradients(m, x):
    first = m.linear(x)
    with torch.no_grad():
        second = m.linear(x) * 1
    return first * second


DELICATE = {
    "written between": written_between,
    "written copy": written_copy,
    "written constant": lambda m, x: torch.zeros(3, 4, device=x.device).add_(x) + 1,
    "random": lambda m, x: [torch.rand_like(x), torch.rand_like(x) - torch.rand_like(x)][1],
    "dropout": lambda m, x: m.drop(x) + m.drop(x) + functional.dropout(x) + functional.dropout(x),
    "running statistics": lambda m, x: [m.norm(x), m.norm(x) + m.norm(x) + m.norm.running_mean][1],
    "two results": lambda m, x: (x.sin(), x.sin(), x * 1, x.clone(), torch.ones(2, device=x.device) * 2),
    "promotion": lambda m, x: torch.cat(
        [((x > 0) * 1).sum(0) + (x > 0) * 1, x.long() / 1, x.long() * 1.0, x.long() * 1]
    ),
    "strides": lambda m, x: (x.sin()[:, :2] * 1).view(-1),
    "signed zero": lambda m, x: 1 / (x.sin() * -0.0 + 0),
    "no_grad": without_gradients,
}


def observe(module, x):
    """Two calls, with all that they change, and a write to each result to show what shares memory."""
    torch.manual_seed(0)
    seen, x = [], x.clone()
    for _ in range(2):
        results = module(x)
        results = list(results) if isinstance(results, tuple) else [results]
        needing = [each.sum() for each in results if each.requires_grad]
        try:
            seen += torch.autograd.grad(needing, list(module.parameters()), materialize_grads=True) if needing else ()
        except RuntimeError:  # A tensor that the backward pass needs was written to.
            seen.append(None)
        seen += [torch.tensor(each.requires_grad) for each in results]
        for each in results:
            seen += [other.detach().clone() for other in (x, *results)]
            each.detach().add_(1)
    return [
        *seen,
        *(buffer.clone() for name, buffer in sorted(module.named_buffers()) if "running" in name),
        torch.rand(1),
    ]


def assert_same_behaviour(program, x, **options):
    def runnable(each):
        return copy.deepcopy(each.module() if isinstance(each, torch.export.ExportedProgram) else each)

    result = optimize(program, fail_on_errors=True, **options)
    expected = observe(runnable(program), x)
    if not any(each is None for each in expected):
        for want, got in zip(expected, observe(runnable(result.to_fx()), x), strict=True):
            torch.testing.assert_close(got, want, equal_nan=True)
    return len(result.original) - len(result.graph)


def layers():
    return {
        "linear": nn.Linear(4, 4),
        "relu": nn.ReLU(True),
        "drop": nn.Dropout(),
        "norm": nn.BatchNorm1d(4),
        "same": nn.Identity(),
    }


@pytest.mark.filterwarnings("ignore:.*treespec:FutureWarning")  # From copying an exported module.
@pytest.mark.parametrize("name", DELICATE)
def test_effects_and_aliases_are_kept(name):
    model, x = Of(DELICATE[name], **layers()), torch.randn(3, 4)
    assert_same_behaviour(torch.export.export(model, (x,)), x)
    if name != "written constant":
        assert_same_behaviour(fx.symbolic_trace(model), x)


def test_a_clone_that_shields_the_backward_pass_from_the_caller_stays():
    model = Of(lambda m, x: (x.clone() * m.linear.bias).clone().sigmoid().clone(), linear=nn.Linear(4, 4))
    result, x = optimized(model), torch.ones(4)
    assert ops(result)["Tensor.clone"] == 2
    found = result.to_fx()(x).add_(1)
    x.zero_()
    [expected] = torch.autograd.grad(model(torch.ones(4)).sum(), model.linear.bias)
    assert torch.equal(expected, *torch.autograd.grad(found.sum(), model.linear.bias))


def test_a_module_in_eval_mode_can_still_be_trained_afterwards():
    result = optimized(
        Of(lambda m, x: m.drop(x) - m.drop(x) + functional.dropout(x, 0.5, False).sin(), drop=nn.Dropout()).eval()
    )
    assert ops(result) == Counter(["nn.Dropout", "nn.Dropout", "operator.sub", "Tensor.sin", "operator.add"])


def test_a_module_with_a_hook_runs_as_often_as_before():
    model, calls = Of(lambda m, x: [m.linear(x), m.linear(x) + m.linear(x)][1], linear=nn.Linear(2, 2)), []
    model.linear.register_forward_hook(lambda *arguments: calls.append(1))
    optimized(model).to_fx()(torch.ones(2))
    assert len(calls) == 3


def test_large_constants_and_weights_are_not_folded():
    model = Of(lambda m, x: x + torch.ones(2000, 2000).cumsum(0)[0, :2] + m.linear.weight * 2, linear=nn.Linear(2, 2))
    assert "constant" not in ops(optimized(model, torch.ones(2)))


def test_a_traced_submodule_is_inlined_in_its_place():
    def inner(m, x):
        return m.linear(x.add_(1)), x.sin()

    graph, root = fx.Graph(), nn.ModuleDict({"inner": fx.symbolic_trace(Of(inner, linear=nn.Linear(4, 4)))})
    x = graph.placeholder("x")
    before, call = graph.call_method("sin", (x,)), graph.call_module("inner", (x,))
    parts = [graph.call_function(operator.getitem, (call, index)) for index in (0, 1)]
    graph.output(graph.call_function(torch.stack, ([before, *parts, graph.call_method("sin", (x,))],)))
    program = fx.GraphModule(root, graph)
    assert ops(optimize(program)) == Counter(["Tensor.sin", "Tensor.add_", "nn.Linear", "Tensor.sin", "torch.stack"])
    assert_same_behaviour(program, torch.randn(3, 4))


def test_a_recorded_run_gives_a_graph_and_predicts_what_merging_saves():
    model, x = Of(lambda m, x: m.linear(x) + m.linear(x), linear=nn.Linear(64, 64)), torch.randn(64, 64)
    with StepStatsCollector(model=model, level="ops") as stats:
        for _ in range(3):
            with stats.step():
                model(x)
    recorded, costs = Graph.of(stats.trace()), stats.build_cost_model()
    assert recorded["aten.add"].inputs == (("linear/aten.addmm", 0), ("linear/aten.addmm_1", 0))
    linear = sum(cost.time.p50_ns for cost in costs if cost.name.startswith("linear/aten."))
    for result in (optimized(model, costs=costs), optimized(model, x, costs=costs)):
        before, after = result.graphs[0].before, result.graphs[0].after
        assert before.predicted_ns - after.predicted_ns == pytest.approx(linear / 2, abs=1) and not after.unmeasured
    assert len(optimize(stats.trace()).graph) == len(recorded)


STEPS = [
    *[lambda m, a, b, op=op: op(a, b) for op in (operator.add, operator.mul, operator.sub, torch.add, torch.maximum)],
    *[
        lambda m, a, b, op=op: op(a)
        for op in (torch.tanh, torch.relu, operator.neg, torch.clone, torch.abs, functional.gelu)
    ],
    *[lambda m, a, b, name=name: getattr(m, name)(a) for name in ("linear", "linear", "relu", "drop", "norm", "same")],
    lambda m, a, b: a * 1,
    lambda m, a, b: 0 + a / 1,
    lambda m, a, b: -a.neg(),
    lambda m, a, b: a.t().t(),
    lambda m, a, b: a.permute(1, 0),
    lambda m, a, b: a.reshape(-1).view(4, 4),
    lambda m, a, b: a.contiguous().contiguous(),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a @ b,
    lambda m, a, b: a.add_(1),
    lambda m, a, b: [a[1:].mul_(0.5), b][1],
    lambda m, a, b: functional.relu(a, inplace=True),
    lambda m, a, b: functional.dropout(a, 0.5, training=False),
    lambda m, a, b: a + torch.rand_like(a),
    lambda m, a, b: torch.cat(a.split(2)[::-1]),
    lambda m, a, b: (a > b) * 1 + a,
    lambda m, a, b: torch.ones(4, 4).tril() * 2 + a * 0,
    lambda m, a, b: (torch.arange(4) / 2).expand(4, 4) * a,
    lambda m, a, b: a + m.norm.running_mean,
]


def random_model(seed):
    chance, program = random.Random(seed), []
    for count in range(2, 20):
        fresh = chance.choice(STEPS), chance.choice([count - 1, chance.randrange(count)]), chance.randrange(count)
        program.append(chance.choice(program) if program and chance.random() < 0.25 else fresh)
    results = [-1, *chance.sample(range(20), 2)]

    def forward(m, x):
        values = [x, m.linear(x)]
        for step, first, second in program:
            values.append(step(m, values[first], values[second]))
        return tuple(values[index] for index in results)

    torch.manual_seed(seed)
    return Of(forward, **layers()).train(seed % 3 > 0)


def check_random_model(seed):
    model, x = random_model(seed), torch.randn(4, 4)
    try:
        copy.deepcopy(model)(x.clone())
    except RuntimeError:  # Such as a view that does not fit the strides.
        return 0
    program = fx.symbolic_trace(model) if seed % 4 else torch.export.export(model, (x.clone(),))
    assert_same_behaviour(program, x, passes=random.Random(seed).choices(pass_names(), k=2))
    return assert_same_behaviour(program, x)


@pytest.mark.filterwarnings("ignore:.*treespec:FutureWarning")
def test_random_models_keep_their_outputs_gradients_and_effects():
    assert sum(map(check_random_model, range(40))) > 200
