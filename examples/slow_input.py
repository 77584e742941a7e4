"""A training job that spends most of its time waiting for data. docs/getting-started.md finds and fixes that."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE, STEPS = 32, 40


class RemoteImages(Dataset):
    def __len__(self):
        return BATCH_SIZE * STEPS

    def __getitem__(self, index):
        time.sleep(0.004)  # This stands for reading one file from network storage.
        return torch.randn(784), index % 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0, help="how many processes load the data")
    loader = DataLoader(RemoteImages(), batch_size=BATCH_SIZE, num_workers=parser.parse_args().workers)

    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
