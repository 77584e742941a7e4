"""Which launch this process belongs to, from its environment alone. docs/run-log.md describes the fields."""

import hashlib
import multiprocessing
import os
import sys
from typing import Any

from stepstats.trace.model import Process

_MPI_JOB_VARIABLES = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID"
_RUN = "stepstats run"
_RANDOM_KEY_BYTES = 32
_OWN_TOKEN = os.urandom(16)


def with_launch(process: Process) -> Process:
    return process._replace(
        launcher=_digest(_launcher()),
        peers=_digest(_peers()),
        job=_digest(_job()),
        requeue=_count("SLURM_RESTART_COUNT"),
        restart=_count("TORCHELASTIC_RESTART_COUNT"),
    )


def launcher_of_run(token: str) -> str:
    """The `launcher` of the processes to which `stepstats run` gave this token."""
    return _digest((_RUN, token))


def _launcher() -> tuple[object, ...]:
    """What no other launch has. Process ids would not do, since they repeat in each new container."""
    if folder := _torchrun_folder():
        return "torchrun", folder
    if token := os.environ.get("STEPSTATS_LAUNCH"):  # `stepstats run` gives it a random value.
        return _RUN, token
    # Python draws this key at random, and hands it down to the processes that multiprocessing starts.
    # A key of another length was set by the program, and may be a password.
    key = bytes(multiprocessing.current_process().authkey)
    return "python", key if len(key) == _RANDOM_KEY_BYTES else _OWN_TOKEN, _notebook_cell()


def _torchrun_folder() -> str:
    """Each torchrun makes a folder with a random name, and keeps it for all of its restarts."""
    return os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]


def _notebook_cell() -> object:
    """Running a cell again is a notebook's way to run a command again."""
    return getattr(notebook_shell(), "execution_count", None)


def notebook_shell() -> Any:
    """IPython's, or None if this process is no notebook."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell and get_shell()


def _peers() -> tuple[object, ...]:
    """What ranks that start together have in common on every machine. A later launch may have it too."""
    get = os.environ.get
    if run_id := get("TORCHELASTIC_RUN_ID"):
        return "torchrun", run_id, get("MASTER_PORT"), get("WORLD_SIZE")
    if mpi_job := next(filter(None, map(get, _MPI_JOB_VARIABLES)), None):
        return "mpi", mpi_job
    if get("SLURM_STEP_ID") and (_count("SLURM_STEP_NUM_TASKS") or _count("SLURM_NTASKS")) > 1:
        return "srun", get("SLURM_JOB_ID"), get("SLURM_STEP_ID")
    return ()


def _job() -> tuple[object, ...]:
    """What a restart has in common with the start before it, where the launcher itself is new or unknown."""
    get = os.environ.get
    # One batch script can run several programs. Their arguments may hold secrets, and change when they resume.
    program = os.path.basename(str(next(iter(getattr(sys, "argv", None) or ()), "")))
    if job_id := get("SLURM_JOB_ID"):
        return "slurm", get("SLURM_CLUSTER_NAME"), job_id, program
    if (run_id := get("TORCHELASTIC_RUN_ID")) and not _torchrun_folder():
        return "torchrun", run_id, program
    return ()


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() and len(value) < 10 else 0


def _digest(identifiers: tuple[object, ...]) -> str:
    return hashlib.blake2b(ascii(identifiers).encode(), digest_size=8).hexdigest() if identifiers else ""
