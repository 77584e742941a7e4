"""Other people's models: training is unchanged, and nearly all of it is named."""

import contextlib

import pytest
import torch
import transformers
from torch.utils import flop_counter

from stepstats import StepStatsCollector, summarize
from stepstats.trace.model import Phase
from tests.frameworks.models import ops_of, seeded


def torchvision_resnet():
    model, images = pytest.importorskip("torchvision").models.resnet18(num_classes=10), torch.randn(2, 3, 64, 64)
    return model, lambda: torch.nn.functional.cross_entropy(model(images), torch.tensor([1, 7]))


def transformers_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], num_labels=10)
    model, images = transformers.ResNetForImageClassification(config), torch.randn(2, 3, 32, 32)
    return model, lambda: model(images, labels=torch.tensor([1, 7])).loss


def language_model(model):
    tokens = torch.randint(100, (2, 24))
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


def gpt2():
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return language_model(transformers.GPT2LMHeadModel(config))


def llama(use_reentrant=False):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return language_model(model)


def reentrant_llama():
    return llama(use_reentrant=True)


MODELS = [torchvision_resnet, transformers_resnet, gpt2, llama, reentrant_llama]


@seeded
def train(build, stats):
    model, loss_of = build()
    optimizer, results = torch.optim.AdamW(model.train().parameters()), []
    for _ in range(4):
        with stats.step() if stats else contextlib.nullcontext():
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
        results += [loss.detach(), *(parameter.grad.clone() for parameter in model.parameters())]
    return model, results


@pytest.mark.parametrize("level", ["auto", "ops"])
@pytest.mark.parametrize("build", MODELS)
def test_losses_and_gradients_are_bit_identical_and_ops_have_modules(build, level):
    _, plain = train(build, None)
    with StepStatsCollector(level=level) as stats:
        model, observed = train(build, stats)
    assert all(a.numpy().tobytes() == b.numpy().tobytes() for a, b in zip(plain, observed, strict=True))

    paths = {name.replace(".", "/") for name, _ in model.named_modules()}
    phases = Phase.FORWARD, Phase.BACKWARD, Phase.RECOMPUTE
    ops = [(op, time) for op, time, _ in ops_of(stats.trace()) if op.phase in phases]
    assert all(op.modules[0] in paths if op.modules else op.name.startswith("(outside model)/") for op, _ in ops)
    assert sum(time for op, time in ops if op.modules) > 0.9 * sum(time for _, time in ops)
    if "llama" in build.__name__:
        first, second = (
            {op.name.replace(layer, "") for op, _ in ops if layer in op.name} for layer in ("s/0/", "s/1/")
        )
        assert {name for name in first ^ second if "aten.add" not in name} == set()
    assert any(op.phase == Phase.RECOMPUTE for op, _ in ops) == ("llama" in build.__name__)
    summary = summarize(stats.trace())
    assert summary.trainable_parameters[""] == sum(parameter.numel() for parameter in model.parameters())
    assert summary.processes[0].model == type(model).__name__


def gpu_formula(formula):
    """FlopCounterMode has no formula for attention on the CPU, so it is given the one for the GPU."""

    def count(*shapes, **_):
        tensors = [shape for shape in shapes if isinstance(shape, torch.Size)][: formula.__code__.co_argcount]
        return formula(*((shape[0], tensors[0][1], *shape[2:]) for shape in tensors))

    return count


@pytest.mark.parametrize("build", MODELS)
def test_flops_equal_flop_counter_modes(build):
    model, loss_of = build()
    model.train()
    attention = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: gpu_formula(flop_counter.sdpa_flop_count),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: gpu_formula(
            flop_counter.sdpa_backward_flop_count
        ),
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=attention) as counter:
        loss_of().backward()
    with StepStatsCollector(level="ops") as stats, stats.step():
        loss_of().backward()

    summary = summarize(stats.trace())
    assert summary.flops == counter.get_total_flops() > 0
    assert {op.op: op.flops for op in summary.ops if op.flops} == {
        str(op): flops for op, flops in counter.get_flop_counts()["Global"].items() if flops
    }
    assert "aten._log_softmax" in summary.ops_without_flops
