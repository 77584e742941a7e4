"""Sends the figures of a plain loop to TensorBoard, MLflow and Weights & Biases, all in the current folder."""

import os
import time

import mlflow
import wandb
from torch.utils.tensorboard import SummaryWriter

from stepstats import StepStatsCollector

os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
mlflow.set_tracking_uri("mlruns")

with (
    StepStatsCollector() as stats,
    SummaryWriter("board") as board,
    mlflow.start_run(),
    wandb.init(mode="offline") as run,
):
    for step in range(1, 31):
        with stats.step(samples=8, tokens=512):
            time.sleep(0.01)
        if step % 10 == 0:
            figures = stats.metrics(10)
            for name, value in figures.items():
                board.add_scalar(name, value, step)
            mlflow.log_metrics(figures, step=step)
            run.log(figures, commit=False)  # They join your next entry, so they do not move the run's step.
        run.log({"loss": 1 / step})
