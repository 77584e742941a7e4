"""The small programs that the checks record. As a script, this is an unchanged PyTorch training loop.

The checks run a copy, because stepstats does not take lines inside its own package for the user's.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], object]


def torch_training(device: str = "cuda", compile_mode: str | None = None, **adamw: bool) -> Step:
    import torch
    from torch import nn

    # On a GPU, the tensors must outweigh the workspaces that cuBLAS keeps in PyTorch's memory.
    batch, classes = (16, 8192) if device == "cuda" else (1, 512)

    class Block(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)

        def forward(self, x: Any) -> Any:
            query, key, value = self.qkv(self.norm(x)).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            return x + self.out(attended.transpose(1, 2).flatten(2))

    class Model(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.head = nn.Embedding(512, 128), nn.Linear(128, classes)
            self.blocks = nn.Sequential(Block(), Block())

        def forward(self, tokens: Any) -> Any:
            return self.head(self.blocks(self.embed(tokens))).flatten(0, 1)

    model, tokens = Model().to(device), torch.randint(512, (batch, 256), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), **adamw)
    if compile_mode:
        model.compile(mode=compile_mode, fullgraph=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            loss = nn.functional.cross_entropy(model(tokens), tokens.flatten())
        loss.backward()
        optimizer.step()

    return step


def torch_graph() -> Step:
    import torch

    step = torch_training(capturable=True, fused=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def replay(_keeps_the_tensors_alive: Step = step) -> None:
        graph.replay()

    return replay


def cupy_stencil() -> Step:
    import cupy

    grid = cupy.ones((512, 512), cupy.float32)

    def step() -> None:
        for _ in range(10):
            grid[1:-1, 1:-1] = 0.25 * (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])

    return step


def jax_gradient() -> Step:
    import jax

    def loss(weights: list[Any], x: Any) -> Any:
        for index, layer in enumerate(weights):
            with jax.named_scope(f"layer{index}"):
                x = jax.numpy.tanh(x @ layer)
        return x.sum()

    gradient, x = jax.jit(jax.grad(loss)), jax.numpy.ones((1024, 1024))
    return lambda: jax.block_until_ready(gradient([x] * 3, x))


def main() -> None:
    """Prints the median turn of the loop by its own clock, in nanoseconds."""
    import torch

    step, turns = torch_training("cuda" if torch.cuda.is_available() else "cpu"), []
    for _ in range(30):
        start = time.monotonic_ns()
        step()
        time.sleep(0.1)  # As logging would, after the optimizer's step.
        turns.append(time.monotonic_ns() - start)
    # The summary leaves out the same ones: warm-up, the first detailed step, and the last.
    print(statistics.median_low(turns[3:-1]))


if __name__ == "__main__":
    main()
