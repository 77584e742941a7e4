"""Starts a process of ours beside the job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_SOURCE_ROOT = str(Path(__file__).parents[2])


def start_python(*arguments: str, descriptors: Sequence[int] = ()) -> None:
    """It is no child of the job's, and has none of its streams, so nothing waits for it. Raises OSError."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), _SOURCE_ROOT)))
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", *arguments],
        env=os.environ | {"PYTHONPATH": paths},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
        check=False,
    )
