"""An ordinary training script: `train.py MODE`. It prints what its own clock and the null GPU's counter say."""

import json
import sys
import time

import torch

from tests import nullgpu
from tests.nullgpu.layers import WIDTH, stack_of_blocks

BATCH, STEPS = 16, 60
LOADING_SECONDS, LOGGING_SECONDS = 0.002, 0.01

sys.modules["cupy"] = None  # It cannot run on the null GPU, and may be installed.


def collate(samples):
    time.sleep(LOADING_SECONDS)
    return torch.stack(samples)


mode = sys.argv[1]
model = stack_of_blocks()
optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=mode == "graph")
if mode in ("compile", "reduce-overhead"):
    model = torch.compile(model, mode="default" if mode == "compile" else mode)
loader = torch.utils.data.DataLoader(torch.randn(BATCH * STEPS, WIDTH), BATCH, collate_fn=collate, pin_memory=True)
inputs = torch.zeros(BATCH, WIDTH, device="cuda")


def update():
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
        loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


if mode == "graph":
    with torch.cuda.stream(torch.cuda.Stream()):
        update()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = update()

times, kernels = [time.monotonic_ns()], [nullgpu.kernels_launched()]
for batch in loader:
    inputs.copy_(batch, non_blocking=True)
    if mode == "graph":
        graph.replay()
    else:
        loss = update()
    loss.item()
    time.sleep(LOGGING_SECONDS)
    kernels.append(nullgpu.kernels_launched())
    times.append(time.monotonic_ns())
print(json.dumps({"times": times, "kernels": kernels}))
