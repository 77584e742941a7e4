"""Starts a process of ours beside the job."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_SOURCE_ROOT = str(Path(__file__).parents[2])


def python_environment() -> dict[str, str]:
    """The variables with which another Python imports this copy of stepstats."""
    # Our root is usually site-packages. Old backports there, such as `enum` or `pathlib`, must not hide Python's own.
    paths = os.environ.get("PYTHONPATH"), os.path.dirname(os.__file__), _SOURCE_ROOT
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def start_python(*arguments: str, descriptors: Sequence[int] = ()) -> int:
    """Returns its id. Nothing waits for it: it is no child of the job's, and lacks its streams. Raises OSError."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to start")
    shell = subprocess.run(
        ["/bin/sh", "-c", '"$@" >/dev/null & echo $!', "sh", sys.executable, "-P", *arguments],
        env=python_environment(),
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
