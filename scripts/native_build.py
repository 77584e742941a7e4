"""Builds the C library in place, so that tests and scripts run from a bare checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def ensure_built() -> None:
    library = ROOT / "collector/stepstats/cuda/_native.abi3.so"
    if library.exists() and library.stat().st_mtime >= (ROOT / "cuda/cupti_bridge.c").stat().st_mtime:
        return
    library.unlink(missing_ok=True)
    command = [sys.executable, "setup.py", "build_ext", "--inplace", "--force"]
    build = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if not library.exists():  # The extension is optional, so a failed build still exits with 0.
        raise RuntimeError(f"could not build {library.name}:\n{build.stdout}{build.stderr}")
