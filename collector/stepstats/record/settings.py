"""A recorder's options."""

import os
from typing import NamedTuple

from stepstats.torch_private import imported_torch
from stepstats.trace.model import Level

# The ranks of an mpirun inside a SLURM job inherit one SLURM_PROCID, so it comes last.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Settings(NamedTuple):
    level: Level | None = Level.STEPS  # None for `auto`.
    budget: float = 0
    rank: int | None = 0  # None for the launcher's, or torch.distributed's once there is one.
    window: int = 1
    gpu_buffer_bytes: int = 1
    detach: bool = False
    frameworks: bool = False
    daemon: bool = False


def current_rank() -> int:
    """It names the log, so it is asked before any framework is watched."""
    distributed = getattr(imported_torch(), "distributed", None)
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    ranks = (os.environ.get(variable, "") for variable in _RANK_VARIABLES)
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0)
