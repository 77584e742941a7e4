"""A plain training script, with nothing of stepstats in it:

stepstats run examples/train.py
stepstats run -m torch.distributed.run --nproc-per-node 2 examples/train.py
"""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model: nn.Module = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(2560, 256), torch.randint(10, (2560,))), batch_size=128)

for inputs, labels in loader:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()

if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
