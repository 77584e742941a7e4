"""torch.compile is left as it is, and its kernels are named."""

from collections import Counter

import pytest
import torch
from torch._dynamo import convert_frame
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from stepstats import StepStatsCollector, summarize
from stepstats.trace.model import Phase
from tests.frameworks.models import PRODUCTS, Net, flops_by_module, ops_of, record, scaled, seeded, trainer


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


def whole_model(model, compile):
    return trainer(model, compile(model, fullgraph=True))


def in_place(model, compile):
    model._compiled_call_impl = compile(model._call_impl, fullgraph=True)
    return trainer(model)


def function(model, compile):
    return trainer(model, compile(lambda x: model(x) * 2, fullgraph=True))


def hooked(model, compile):
    for module in (model, model.head):
        module.register_forward_hook(lambda module, inputs, output: output + 1)
    return function(model, compile)


def blocks(model, compile):
    model.blocks = torch.nn.ModuleList(compile(block, fullgraph=True) for block in model.blocks)
    return trainer(model)


def whole_step(model, compile):
    return compile(trainer(model))


@seeded
def train(traced, arrange, attach_at, level):
    """Returns the losses, how much was compiled, and how often compiled code ran."""
    torch._dynamo.reset()
    counters.clear()
    traced.clear()
    runs, compiler = [], CompileCounterWithBackend("aot_eager")

    def backend(graph, inputs):
        compiled = compiler(graph, inputs)
        return lambda *args: (runs.append(1), compiled(*args))[1]

    model, stats, losses = Net(), None, []
    if attach_at == -1:
        stats = StepStatsCollector(model=model, level=level)
    step = arrange(model, lambda target, **options: torch.compile(target, backend=backend, **options))
    for number in range(9):
        if number == attach_at:
            stats = StepStatsCollector(level=level)
        if stats and number < 7:
            with stats.step():
                losses.append(step().item())
        else:
            stats and stats.close()
            losses.append(step().item())
    return losses, compiler.frame_count, Counter(traced), len(counters["graph_break"]), len(runs)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("arrange", [whole_model, in_place, function, hooked, blocks, whole_step])
def test_no_graph_break_no_recompile_and_still_compiled(arrange, monkeypatch):
    traced, trace = [], convert_frame._compile
    monkeypatch.setattr(
        convert_frame, "_compile", lambda code, *a, **k: traced.append(code.co_name) or trace(code, *a, **k)
    )
    plain = train(traced, arrange, None, None)
    assert plain[-1] >= 9 and plain[2]
    for attach_at, level in ((-1, "auto"), (0, "ops"), (2, "auto"), (2, "ops")):
        assert train(traced, arrange, attach_at, level) == plain, (attach_at, level)


def test_nodes_inside_compiled_code_change_nothing():
    compiler, stats = CompileCounterWithBackend("eager"), StepStatsCollector()

    @stats.node("decorated")
    def double(x):
        return x * 2

    @torch.compile(backend=compiler, fullgraph=True)
    def work(x):
        with stats.node("inside", flops=3) as node:
            return node.output(double(x).sin())

    with stats:
        for _ in range(5):
            with stats.step(), stats.node("around"):
                assert torch.equal(work(torch.ones(2)), torch.full((2,), 2.0).sin())
    work(torch.ones(2))
    assert compiler.frame_count == 1
    assert stats.build_cost_model()["around"].count == 5


@pytest.mark.parametrize("arrange", [whole_model, function, blocks])
@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_inductors_kernels_have_the_modules_of_eager_steps(arrange, is_compiled_first):
    @seeded
    def build():
        return arrange(Net(), torch.compile)

    step = build()
    losses = [step().item()] if is_compiled_first else []
    trace = record(lambda: losses.append(step().item())).trace()
    plain = build()
    assert losses == [plain().item() for _ in losses]

    assert flops_by_module(trace) == {"forward": PRODUCTS, "backward": scaled(PRODUCTS, 2)}
    fused = [op for op, _, _ in ops_of(trace) if op.op.startswith("cpp_fused")]
    for phase in (Phase.FORWARD, Phase.BACKWARD):
        norms = [op for op in fused if "layer_norm" in op.op and op.phase == phase]
        assert {"blocks/0/norm", "blocks/1/norm"} <= {module for op in norms for module in op.modules}
    assert {"forward", "backward", "optimizer"} <= {phase.name for phase in summarize(trace).phases}
    inputs = next(op.inputs for op, _, _ in ops_of(trace) if op.name == "blocks/0/up/aten.addmm")
    assert "cpp_fused" in inputs[1] and inputs[2] == "blocks/0/up/weight"


def test_two_like_models_in_one_graph_and_a_graph_called_twice():
    models = {name: torch.nn.Sequential(torch.nn.Linear(8, size)) for name, size in (("first", 8), ("second", 2))}
    first, second = models.values()
    compiled = torch.compile(lambda x: second(first(x).tanh()), fullgraph=True)
    inputs = torch.ones(4, 8, requires_grad=True)
    trace = record(lambda: (compiled(inputs) + compiled(inputs)).sum().backward(), model=models).trace()
    forward = {"first/0": 2 * 512, "second/0": 2 * 128}
    assert flops_by_module(trace) == {"forward": forward, "backward": scaled(forward, 2)}
    assert not [op.name for op, _, _ in ops_of(trace) if "aten.addmm/" in op.name]


def test_changing_shapes_get_advice_about_recompiling():
    model = torch.compile(torch.nn.Linear(4, 4), backend="eager", dynamic=False)
    with StepStatsCollector(level="steps") as stats:
        for size in (2, 2, 2, 3, 3, 4, 4):
            with stats.step():
                model(torch.ones(size, 4)).sum().backward()
    assert [note.step for note in stats.trace().notes if note.kind == "compiling"] == [0, 3, 5]
    assert "recompiles" in [each.kind for each in summarize(stats.trace()).advice]
