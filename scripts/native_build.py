"""Builds the C library in place, so that tests and scripts run from a bare checkout."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def ensure_built() -> None:
    """It calls the compiler itself, because a bare environment may have no setuptools, or too old a one."""
    source, library = ROOT / "cuda/cupti_bridge.c", ROOT / "collector/stepstats/cuda/_native.abi3.so"
    if library.exists() and library.stat().st_mtime >= source.stat().st_mtime:
        return
    library.unlink(missing_ok=True)
    partial = library.with_name(f"partial-{os.getpid()}.so")
    command = ["cc", "-shared", "-fPIC", "-O3", "-pthread", "-o", str(partial), str(source)]
    build = subprocess.run(command, capture_output=True, text=True, check=False)
    if build.returncode:
        raise RuntimeError(f"could not build {library.name}:\n{build.stderr}")
    partial.replace(library)
