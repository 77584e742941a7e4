"""Times a Python process from its start to its exit."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from scripts.native_build import ROOT


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # At the peak.
    output: bytes


@functools.cache
def _bytecode_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def measure(*arguments: object, python: str = sys.executable, keeps_bytecode: bool = False) -> Measured:
    """With `keeps_bytecode`, runs after the first find their modules compiled, as they are once installed."""
    cache = {"PYTHONPYCACHEPREFIX": _bytecode_folder().name, "PYTHONDONTWRITEBYTECODE": ""} if keeps_bytecode else {}
    command = [python, *map(str, arguments)]
    with tempfile.TemporaryFile() as errors:
        started = time.monotonic()
        with subprocess.Popen(
            command, cwd=ROOT, env=os.environ | cache, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        if status:
            errors.seek(0)
            sys.exit(f"{errors.read().decode(errors='replace')}\nThis failed: {command}")
    return Measured(seconds, usage.ru_maxrss * 1024 / 1e6, output)
