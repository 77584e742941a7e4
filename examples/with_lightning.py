"""Run this, and then `stepstats summary runs/lightning`."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from stepstats.integrations.lightning import StepStatsCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 784))

    def training_step(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.decoder(self.encoder(images)), images)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(max_epochs=1, callbacks=[StepStatsCallback("runs/lightning")])
trainer.fit(Autoencoder(), DataLoader(torch.rand(1280, 784), batch_size=64))
