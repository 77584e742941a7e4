"""`stepstats run` in front of the launchers that people use."""

import os
import re
import socket
import sys

import pytest

from stepstats import summarize_files
from tests.support.helpers import ROOT, stepstats

TRAIN = str(ROOT / "examples/train.py")
TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
LAUNCHERS = {  # The command, and its ranks.
    "python": ("python", 1),
    "torchrun": (TORCHRUN, 2),
    "accelerate": ("accelerate launch --cpu --num_processes 1", 1),
    "deepspeed": ("deepspeed --num_gpus 1 --master_addr 127.0.0.1 --master_port {port} --no_local_rank", 1),
    "shell": ("./launch.sh", 2),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_rank_is_recorded_and_there_is_one_summary(tmp_path, monkeypatch, launcher):
    if launcher == "deepspeed":
        pytest.importorskip("deepspeed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "launch.sh").write_text(f'#!/bin/sh\npython -c pass\n{TORCHRUN.format(port=port)} "$@"\necho done\n')
    (tmp_path / "launch.sh").chmod(0o755)
    command, ranks = LAUNCHERS[launcher]

    result = stepstats("run", *command.format(port=port).split(), TRAIN, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")

    [folder] = (tmp_path / "runs").iterdir()
    assert folder.name.startswith("launch-" if launcher == "shell" else "train-")
    processes = summarize_files(folder).processes
    assert [(each.rank, each.steps) for each in processes] == [(rank, 20) for rank in range(ranks)]
    assert len(re.findall(r"^Step time", result.stderr, re.MULTILINE)) == 1
