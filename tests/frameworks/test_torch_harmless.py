"""Whatever the level, a job computes, allocates and prints what it would without us."""

import contextlib
import copy
import gc
import io
import os
import pickle
import sys
import threading
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from stepstats import StepStatsCollector, summarize
from stepstats.frameworks.pytorch import calls
from tests.frameworks.models import BATCH, PRODUCTS, Net, flops_by_module, ops_of, record, trainer
from tests.support.helpers import run_code

LEVELS = "steps", "kernels", "ops"
PLAIN_CALL = nn.Module.__call__.__code__


@pytest.fixture(autouse=True)
def pytorch_is_left_as_it_was():
    yield
    assert nn.Module.__call__.__code__ is PLAIN_CALL and not torch.autograd._profiler_enabled()


def bits(values):
    """All that can differ between two results."""
    found = []
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor):
            kind, value = (type(value), value.dtype, value.layout, value.requires_grad), value.detach()
            for part in value.unbind() if value.is_nested else [value.to_dense()]:
                flat = part.as_subclass(torch.Tensor).resolve_conj().resolve_neg().flatten().clone()
                flat = flat.clone(memory_format=torch.contiguous_format) if flat.numel() != 1 else flat.repeat(2)
                found.append((kind, part.shape, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""))
        else:
            found.append(repr(value))
    return found


def outcome(work, stats=None, level=None):
    torch.manual_seed(0)
    with stats.step(level) if stats else contextlib.nullcontext():
        result = work()
    return bits((result, torch.get_rng_state()))


class Calling(nn.Module):
    def forward(self, function, *args, **kwargs):
        return function(*args, **kwargs)


@torch.library.custom_op("stepstats_test::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight)


def force(x):
    with torch.enable_grad():
        y = x.detach().requires_grad_()
        return torch.autograd.grad(y.sin().sum(), y)[0]


LIBRARY = torch.library.Library("stepstats_harmless", "DEF")
for name, kernel in {"act": lambda x: x.sin() * 2, "force": force}.items():
    LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    LIBRARY.impl(name, kernel, "CPU")


class Image(torch.Tensor):
    pass


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        context.save_for_backward(noise := torch.rand_like(x))
        return x * noise, x.cos()

    @staticmethod
    def backward(context, first, second):
        assert first is None
        return second * context.saved_tensors[0]


def trained(loss_of):
    def work():
        model = Net()
        (loss := loss_of(model, torch.randn(BATCH, 16, requires_grad=True))).sum().backward()
        return loss, [each.grad for each in model.parameters()]

    return work


def checkpointed(is_reentrant):
    return trained(lambda model, x: checkpoint(nn.Sequential(nn.Dropout(), model), x, use_reentrant=is_reentrant))


def penalised(model, x):
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square()


def twice(model, x):
    (loss := model(x).sum()).backward(retain_graph=True)
    return loss


def mixed_dtypes():
    x = torch.randn(4, 5, 16).bfloat16().transpose(0, 1)
    return functional.linear(x, torch.eye(16).bfloat16(), torch.zeros(16))


def under_autocast():
    x, half = torch.randn(3, 8), torch.randn(3, 8).bfloat16()
    with torch.autocast("cpu"):
        results = [trained(nn.Module.__call__)(), project(half, x), torch.linalg.pinv(x), torch.cdist(x, x)]
        with torch.inference_mode():
            return results, nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()(x[None])


def transforms():
    model = Net()
    weights, x = dict(model.named_parameters()), torch.randn(3, 16)
    loss = torch.func.grad(lambda weights, x: torch.func.functional_call(model, weights, x).sum())
    return torch.vmap(loss, (None, 0))(weights, x), torch.func.jacrev(model)(x), torch.func.jvp(model, (x,), (x,))


def sparse():
    table = nn.Embedding(5, 2, sparse=True)
    torch.sparse.mm(torch.eye(2).to_sparse(), table(torch.tensor([1, 3]))).sum().backward()
    return table.weight.grad


def nested(layout):
    def work():
        layer = nn.Linear(3, 4)
        result = layer(torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=layout))
        result.to_padded_tensor(0).sum().backward()
        return result, layer.weight.grad

    return work


def compiled(backend, **options):
    def loss_of(model, x):
        torch._dynamo.reset()
        return torch.compile(model, backend=backend, **options)(x)

    return trained(loss_of)


CASES = {
    "product": trained(lambda model, x: model(x).prod()),
    "library op": trained(lambda model, x: torch.ops.stepstats_harmless.act(model(x))),
    "library op with autograd": trained(lambda model, x: model(x - torch.ops.stepstats_harmless.force(x.detach()))),
    "subclass": trained(lambda model, x: model(Image(x * 2))),
    "custom function": trained(lambda model, x: Noisy.apply(model(x))[1]),
    "second derivative": trained(penalised),
    "retained graph": trained(twice),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "mixed dtypes": mixed_dtypes,
    "autocast": under_autocast,
    "torch.func": transforms,
    "sparse": sparse,
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "script": trained(lambda model, x: torch.jit.script(model)(x)),
    "trace": trained(lambda model, x: torch.jit.trace(model, x)(x)),
    "fx": trained(lambda model, x: torch.fx.symbolic_trace(model)(x)),
    "export": trained(lambda model, x: torch.export.export(model, (x,)).module()(x)),
    "aot, dynamic": compiled("aot_eager", dynamic=True),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_results_gradients_and_random_state_are_the_same_and_nothing_is_printed(name, capfd):
    plain = outcome(CASES[name])
    capfd.readouterr()
    for level in LEVELS:
        with StepStatsCollector(level=level) as stats:
            assert [outcome(CASES[name], stats) for _ in range(2)] == [plain] * 2, level
        assert not summarize(stats.trace()).messages
    assert ops_of(stats.trace()) and capfd.readouterr() == ("", "")


def sample_outcomes(info, samples, stats, level=None):
    def fresh(value):
        return value.detach().clone().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value

    def run(sample):
        sample = sample.transform(fresh)
        results = tree_leaves(Calling()(info.op, sample.input, *sample.args, **sample.kwargs))
        inputs = [each for each in tree_leaves((sample.input, sample.args)) if getattr(each, "requires_grad", False)]
        outputs = [each for each in results if getattr(each, "requires_grad", False) and each.layout == torch.strided]
        ones = list(map(torch.ones_like, outputs))
        return results, torch.autograd.grad(outputs, inputs, ones, allow_unused=True) if inputs and outputs else ()

    return outcome(lambda: list(map(run, samples)), stats, level)


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_samples_of_every_op_give_the_same_bits():
    """STEPSTATS_OPINFO_SAMPLES says how many of each op's samples to take."""
    from torch.testing._internal.common_methods_invocations import op_db

    count, compared, different = int(os.environ.get("STEPSTATS_OPINFO_SAMPLES", 3)), 0, []
    stats = StepStatsCollector(level="steps")
    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu") or "empty" in info.name:  # Those have no set contents.
            continue
        every = list(info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd))
        samples = every[:: max(len(every) // count, 1)][:count]
        try:
            plain = sample_outcomes(info, samples, None)
        except (RuntimeError, TypeError, AssertionError):  # It needs a GPU, or has no backward.
            continue
        if plain != sample_outcomes(info, samples, None):  # It depends on where its memory happens to lie.
            continue
        compared += 1
        for level in LEVELS[1:]:
            if all(sample_outcomes(info, samples, stats, level) != plain for _ in range(3)):
                different.append((info.full_name, level))
    stats.close()
    assert not different and compared > 550


def test_the_peak_of_memory_is_the_same():
    code = """
        import contextlib, re, torch
        from stepstats import StepStatsCollector

        def mebibytes(field):
            return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

        head, stats = torch.nn.Linear(8, 20_000), StepStatsCollector()
        for level in ("ops", None, "steps", "kernels", "ops"):
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
            before = mebibytes("VmRSS")
            with stats.step(level) if level else contextlib.nullcontext():
                head(torch.randn(1000, 8)).gather(1, torch.randint(20_000, (1000, 1))).mean().backward()
            print(mebibytes("VmHWM") - before)
    """
    _, plain, *peaks = map(float, run_code(code).stdout.split())
    assert plain > 140 and peaks == pytest.approx([plain] * 3, abs=8)  # The logits take 76 MiB.


@pytest.mark.parametrize("level", LEVELS)
def test_a_gradient_is_still_taken_over_and_not_copied(level):
    class Known(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.sum())

        @staticmethod
        def backward(_, __):
            addresses.append((gradient := torch.ones(4)).data_ptr())
            return gradient

    weight, addresses = torch.ones(4, requires_grad=True), []
    record(lambda: Calling()(Known.apply, Calling()(torch.add, weight, 1)).backward(), 1, level=level)
    assert [weight.grad.data_ptr()] == addresses


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("most_work", [3, 1000])
def test_a_tensor_that_passed_through_a_module_can_be_swapped(level, most_work, monkeypatch, caplog):
    """Module.to() and load_state_dict() swap tensors, and a parametrization passes a weight through a module."""
    monkeypatch.setattr(calls, "MAX_WORK", most_work)
    layer, x = nn.Tanh(), torch.ones(2)
    with StepStatsCollector() as stats, stats.step(level):
        for _ in range(5):
            layer(x)
        torch.utils.swap_tensors(x, torch.zeros(3))
        assert layer(x).tolist() == [0, 0, 0]
    assert "internal error" not in caplog.text


@pytest.mark.parametrize("level", LEVELS)
def test_no_tensor_lives_longer(level):
    def work():
        batch = torch.ones(BATCH, 16)
        hidden = model(batch)
        references = [weakref.ref(each.untyped_storage()) for each in (batch, hidden)]
        hidden.sum().backward()
        references.append(weakref.ref(model.head.weight.grad.untyped_storage()))
        model.zero_grad()
        del batch, hidden
        assert [each() for each in references] == [None] * 3
        torch.utils.swap_tensors(model.head.weight, nn.Parameter(torch.ones(5, 16)))  # It refuses weak references.

    model = Net()
    gc.disable()
    try:
        record(work, 3, level=level, model=model)
    finally:
        gc.enable()


@pytest.mark.parametrize("level", LEVELS[1:])
def test_a_model_is_copied_and_pickled_in_the_middle_of_a_call_as_it_would_be_otherwise(level):
    def save():
        torch.save(model, file := io.BytesIO())
        return len(pickle.dumps(model)), b"stepstats" in file.getvalue(), vars(copy.deepcopy(model)).keys()

    model, saved = Net(), []
    record(lambda: (model(torch.ones(16)), saved.append(Calling()(save))), 1, level=level)
    assert saved == [save()]


@pytest.mark.parametrize("level", LEVELS[1:])
def test_a_recursive_module_has_no_more_frames_for_each_call(level):
    class Tree(nn.Module):
        def forward(self, x, depth):
            if depth:
                return self(x, depth - 1) + x
            frames.append(sum(1 for _ in traceback.walk_stack(sys._getframe())))
            return x

    frames, model, x = [], Tree(), torch.ones(1, requires_grad=True)
    record(lambda: [model(x, depth).backward() for depth in (20, 220)], 3, level=level)
    assert {deep - shallow for shallow, deep in zip(frames[::2], frames[1::2], strict=True)} == {3 * 200}


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_an_interrupt_leaves_the_step_and_the_next_step_is_whole(level, place):
    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    model = Net()
    layer, step = model.blocks[1].up, trainer(model)
    handle = layer.register_forward_hook(interrupt) if place == "forward" else layer.weight.register_hook(interrupt)
    with StepStatsCollector(level=level) as stats:
        with pytest.raises(KeyboardInterrupt), stats.step():
            step()
        assert nn.Module.__call__.__code__ is PLAIN_CALL and not torch.autograd._profiler_enabled()
        with stats.step("ops"):
            step()
    assert flops_by_module(stats.trace().select_steps(stats.trace().steps["number"][1:]))["forward"] == PRODUCTS


@pytest.mark.filterwarnings("ignore:.*Profiler")
@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize("begins", ["before the step", "in the step", "in a module", "in a range"])
def test_the_programs_profiler_counts_what_it_would_without_us(level, begins, capfd):
    def profile(stats):
        profiler = torch.profiler.profile(with_stack=True)
        if begins == "before the step":
            profiler.start()
        with stats.step() if stats else contextlib.nullcontext():
            step()
            if begins != "before the step":
                with torch.profiler.record_function("range") if begins == "in a range" else contextlib.nullcontext():
                    Calling()(profiler.start) if begins == "in a module" else profiler.start()
            step()
        profiler.stop()
        return {each.key: each.count for each in profiler.key_averages() if each.key.startswith("aten::")}

    step = trainer(Net())
    step()
    with StepStatsCollector(level=level) as stats:
        assert profile(stats) == profile(None)
        with stats.step("ops"):
            step()
    assert flops_by_module(stats.trace())["forward"] == PRODUCTS
    assert "RecordFunction" not in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_a_profiler_can_run_inside_backward_and_a_range_can_outlast_one(capfd):
    def profile(_):
        with torch.profiler.profile() as profiler:
            torch.ones(1)
        counts.append(sum(each.name == "aten::ones" for each in profiler.events()))

    counts, model, outlasting = [], Net(), torch.profiler.record_function("outlasting")
    model.head.weight.register_hook(profile)
    with StepStatsCollector(level="ops") as stats:
        with stats.step():
            trainer(model)()
        with torch.profiler.profile():
            outlasting.__enter__()
        with stats.step():
            outlasting.__exit__(None, None, None)
            model(torch.ones(BATCH, 16))
    assert counts == [1] and flops_by_module(stats.trace()) == {"forward": PRODUCTS}
    assert "RecordFunction" not in capfd.readouterr().err


def test_a_worker_that_is_forked_in_a_step_is_not_observed():
    class States(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield torch.autograd._profiler_enabled(), nn.Module.__call__.__code__ is PLAIN_CALL

    states = []
    with warnings.catch_warnings(action="ignore"):
        loader = torch.utils.data.DataLoader(States(), batch_size=None, num_workers=1, multiprocessing_context="fork")
        record(lambda: states.extend(loader), 1, level="ops")
    assert states == [[False, True]]


def test_a_step_that_another_thread_ends_leaves_no_observer_behind():
    with StepStatsCollector(level="ops") as stats:
        step = stats.step().__enter__()
        (thread := threading.Thread(target=step.__exit__, args=(None, None, None))).start()
        thread.join()
        torch.ones(1, requires_grad=True).backward()
        assert not torch.autograd._profiler_enabled()


def test_a_model_that_is_first_compiled_in_a_traced_step_is_compiled_once():
    code = """
        import sys, torch
        from stepstats import StepStatsCollector

        model, graphs = torch.nn.Sequential(torch.nn.Linear(2, 2)), []
        model[0].register_forward_hook(lambda module, inputs, output: output + 1)
        with StepStatsCollector() as stats:
            for level in ("ops", "steps", "kernels", "ops"):
                with stats.step(level):
                    if not graphs:
                        assert "torch._dynamo" not in sys.modules
                        compiled = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(1) or graph)
                    compiled(torch.ones(2))
        assert graphs == [1]
    """
    assert not run_code(code).stderr
