"""The checks of scripts/gpu_check.py that need PyTorch or JAX, or name kernels. Each names its package first."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from stepstats import StepStatsCollector, summarize
from stepstats.analysis.summary.build import Summary

DETACH_SECONDS = 60


def record(build: Callable[[], Any], **options: Any) -> Summary:
    with StepStatsCollector(level="kernels", **options) as stats:
        _, step, sync = build()
        for _ in range(10):
            with stats.step():
                step()
                sync()
    trace = stats.trace()
    summary = summarize(trace.select_steps(np.arange(2, 10)))
    unnamed, learned = summary.unattributed_ns / summary.busy_ns, summary.learned_ns / summary.busy_ns
    print(f"    {unnamed:.2%} unnamed, {learned:.0%} learned")
    assert learned and unnamed < 0.01
    assert not summarize(trace).messages
    return summary


def expect_both_phases(summary: Summary, *names: str) -> None:
    nodes = {node.name: node.gpu_ns_by_phase for node in summary.nodes}
    for name in names:
        assert {"forward", "backward"} <= nodes[name].keys(), (name, nodes[name])


def torch_eager_kernels_have_modules() -> None:
    from scripts import workloads

    summary = record(workloads.gpt_tiny)
    expect_both_phases(summary, "blocks/3/qkv", "blocks/11/ln2", "head")
    assert summary.device_peak_bytes and summary.memory_at_peak[0]["allocator"] == "GPU_0_torch"
    assert 0.7 < summary.memory_at_peak[0]["bytes"] / summary.device_peak_bytes <= 1.01


def torch_graph_replays_keep_their_modules() -> None:
    from scripts import workloads

    expect_both_phases(record(workloads.gpt_tiny_graph), "blocks/3/qkv", "blocks/11/ln2", "head")


def _compiled(mode: str) -> None:
    from scripts import workloads

    def build() -> Any:
        model, step, sync = workloads.gpt(4096, 256, 4, 2, 4, 128)
        model.compile(mode=mode, fullgraph=True)
        return model, step, sync

    summary = record(build)
    expect_both_phases(summary, "blocks/0/qkv", "blocks/1/mlp/0", "head")
    assert any(node.name.startswith("blocks/1/") and (node.op or "").startswith("triton") for node in summary.nodes)


def torch_compiled_kernels_have_modules() -> None:
    _compiled("default")


def torch_compiled_graphs_keep_their_modules() -> None:
    _compiled("reduce-overhead")


def torch_detaching_survives_a_long_run_beside_loader_threads() -> None:
    """It makes no CUDA graph, after which detaching would destroy the context."""
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(65536, 256), 64, num_workers=2, pin_memory=True)
    deadline = time.monotonic() + DETACH_SECONDS
    with StepStatsCollector(level="steps", detach=True, window=1 << 20) as stats:
        while time.monotonic() < deadline:
            for number, batch in enumerate(loader):
                with stats.step("kernels" if number % 16 == 0 else None):
                    optimizer.zero_grad()
                    model(batch.cuda(non_blocking=True)).square().mean().backward()
                    optimizer.step()
    torch.cuda.synchronize()
    trace = stats.trace()
    summary, counts = summarize(trace), np.unique(trace.device_events["step"], return_counts=True)[1]
    print(f"    {len(counts):,} cycles in {summary.steps:,} steps; {summary.incomplete_steps} incomplete")
    assert not summary.messages and not summary.incomplete_steps
    assert len(counts) == summary.steps_by_level["kernels"] and len(set(counts[1:].tolist())) == 1


def cupy_kernels_have_lines() -> None:
    from scripts import workloads

    [line] = (node for node in record(workloads.cupy_jacobi).nodes if node.op and node.gpu_ns)
    assert line.name.startswith("cupy_jacobi.step/line ")


def jax_kernels_have_scopes() -> None:
    import jax

    def loss(weights: list[Any], x: Any) -> Any:
        for index, layer in enumerate(weights):
            with jax.named_scope(f"layer{index}"):
                x = jax.numpy.tanh(x @ layer)
        return x.sum()

    def build() -> Any:
        gradient, x = jax.jit(jax.grad(loss)), jax.numpy.ones((1024, 1024))
        return None, lambda: jax.block_until_ready(gradient([x] * 3, x)), int

    expect_both_phases(record(build), "layer0", "layer1", "layer2")


CHECKS = [
    torch_eager_kernels_have_modules,
    torch_graph_replays_keep_their_modules,
    torch_compiled_kernels_have_modules,
    torch_compiled_graphs_keep_their_modules,
    torch_detaching_survives_a_long_run_beside_loader_threads,
    cupy_kernels_have_lines,
    jax_kernels_have_scopes,
]
