"""Starts a process of ours beside the job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_SOURCE_ROOT = str(Path(__file__).parents[2])


def start_python(*arguments: str, descriptors: Sequence[int] = ()) -> int:
    """Returns its id. Nothing waits for it: it is no child of the job's, and lacks its streams. Raises OSError."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _SOURCE_ROOT)))
    shell = subprocess.run(
        ["/bin/sh", "-c", '"$@" >/dev/null & echo $!', "sh", sys.executable, "-P", *arguments],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
        check=False,
    )
    if not shell.stdout.strip().isdigit():
        raise OSError("the shell could not start a process")
    return int(shell.stdout)
