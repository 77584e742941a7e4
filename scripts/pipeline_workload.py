"""A model with uneven layers, for benchmark_placement: `record FOLDER`, or `time FOLDER SPLIT_POINT...`."""

import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

from stepstats import StepStatsCollector

WIDTH, BATCH, MICROBATCHES, ROUNDS = 256, 2048, 8, 10
HIDDEN = 2048, 2048, 2048, 2048, 108, 108, 108, 108
EVEN_SPLIT = f"blocks.{len(HIDDEN) // 2}"


class Block(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, hidden), torch.nn.Linear(hidden, WIDTH)

    def forward(self, x: Any) -> Any:
        return x + self.down(self.up(x).relu())


class Uneven(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.blocks = torch.nn.Sequential(*map(Block, HIDDEN))

    def forward(self, x: Any) -> Any:
        return self.blocks(x)


def record(folder: str) -> None:
    torch.set_num_threads(1)
    model, (x, y) = Uneven(), torch.randn(2, BATCH, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with StepStatsCollector(folder, model=model) as stats:
        for _ in range(8):
            with stats.step():
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()


def time_splits(rank: int, folder: str, points: Sequence[str]) -> None:
    """Prints each split's median step in ms, and its busier process's CPU time. The splits take turns."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    x, y = torch.randn(2, BATCH, WIDTH)
    contenders = []
    for point in points:
        pipe = pipeline(Uneven(), (x[: BATCH // MICROBATCHES],), split_spec={point: SplitPoint.BEGINNING})
        stage = pipe.build_stage(rank, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
        contenders.append((schedule, torch.optim.SGD(stage.submod.parameters(), 1e-4), list[tuple[float, float]]()))
    for _ in range(ROUNDS):
        for schedule, optimizer, times in contenders:
            dist.barrier()
            start, cpu_start = time.perf_counter(), time.thread_time()
            schedule.step(target=y) if rank else schedule.step(x)
            optimizer.step()
            optimizer.zero_grad()
            busiest = torch.tensor(time.thread_time() - cpu_start)
            dist.all_reduce(busiest, dist.ReduceOp.MAX)
            times.append((1000 * (time.perf_counter() - start), 1000 * busiest.item()))
    if rank == 0:
        print(json.dumps([np.median(times[2:], 0).tolist() for _, _, times in contenders]))
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record(sys.argv[2])
    else:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.multiprocessing.spawn(time_splits, (sys.argv[2], sys.argv[3:]), nprocs=2)
