"""Training steps for the overhead benchmark. Each builder returns the model or None, the step, and a wait for it."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"

Workload = tuple[Any, Callable[[], object], Callable[[], object]]


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Any) -> Any:
        b, t, w = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).reshape(b, t, w))
        return x + self.mlp(self.ln2(x))


class GPT(nn.Module):  # type: ignore[misc]
    def __init__(self, vocab: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(layers)])
        self.head = nn.Linear(width, vocab, bias=False)

    def forward(self, tokens: Any) -> Any:
        return self.head(self.blocks(self.embed(tokens))).flatten(0, 1)


class Recurrent(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(width, width), nn.Linear(width, 100)

    def forward(self, sequence: Any) -> Any:
        state = None
        for inputs in sequence:
            state = self.cell(inputs, state)
        return self.head(state)


def _sync() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _trainer(model: Any, x: Any, y: Any, *, autocast: bool = True, **adamw: bool) -> Workload:
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False):
            loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    return model, step, _sync


def gpt(vocab: int, width: int, heads: int, layers: int, batch: int, length: int, **adamw: bool) -> Workload:
    tokens = torch.randint(vocab, (batch, length), device=DEVICE)
    return _trainer(GPT(vocab, width, heads, layers).to(DEVICE), tokens, tokens.flatten(), **adamw)


def gpt_tiny(**adamw: bool) -> Workload:
    """Launch-bound: the host's speed sets the step time."""
    return gpt(4096, 256, 4, 12, 4, 128, **adamw)


def gpt_124m() -> Workload:
    """GPU-bound."""
    return gpt(50304, 768, 12, 12, 16, 1024)


def gpt_tiny_graph() -> Workload:
    """The whole step replayed as one CUDA graph: many kernels of a few microseconds."""
    model, step, sync = gpt_tiny(capturable=True, fused=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    sync()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(keep_alive: object = step) -> None:
        graph.replay()

    return model, replay, sync


def resnet50() -> Workload:
    import torchvision

    model = torchvision.models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    x = torch.randn(64, 3, 224, 224, device=DEVICE).contiguous(memory_format=torch.channels_last)
    return _trainer(model, x, torch.randint(1000, (64,), device=DEVICE))


def cupy_jacobi() -> Workload:
    """Launch-bound CuPy: 100 sweeps of a five-point stencil, 500 launches a step."""
    import cupy

    grid = cupy.ones((512, 512), cupy.float32)

    def step() -> None:
        for _ in range(100):
            grid[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])

    return None, step, cupy.cuda.runtime.deviceSynchronize


def recurrent() -> Workload:
    """Many tiny ops and module calls, so that Python sets the step time on any device."""
    x, y = torch.randn(96, 16, 64, device=DEVICE), torch.randint(100, (16,), device=DEVICE)
    return _trainer(Recurrent(64).to(DEVICE), x, y, autocast=False)


def convnet() -> Workload:
    """Few ops, most of them large, with batch norm and in-place ReLU."""
    widths = 3, 16, 32, 64
    stages = [
        layer
        for before, after in itertools.pairwise(widths)
        for layer in (nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    ]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)).to(DEVICE)
    x, y = torch.randn(48, 3, 32, 32, device=DEVICE), torch.randint(10, (48,), device=DEVICE)
    return _trainer(model, x, y, autocast=False)
