"""The driver calls that `stepstats doctor` makes, added to the stand-in CUPTI."""

import subprocess
from pathlib import Path

from tests.support import helpers

HERE = Path(__file__).parent
STANDINS = HERE.parent / "standins"


def _compile(output, *inputs):
    flags = ["-shared", "-fPIC", "-O1", "-fno-strict-aliasing", "-Wl,--no-as-needed"]
    subprocess.run(["cc", *flags, "-o", output, *inputs], check=True)
    return output


def without_cupy(folder, environment):
    """CuPy has CUDA's runtime built in, and that refuses these drivers."""
    (folder / "cupy.py").write_text("raise ImportError('the tests have hidden CuPy')")
    return environment | {"PYTHONPATH": f"{folder}:{environment['PYTHONPATH']}"}


def faulty_gpu(folder):
    """The variables for a process with one simulated GPU. FAULT chooses how that misbehaves: see faulty_gpu.c."""
    below = [_compile(folder / f"standin-{name}.so", STANDINS / f"lib{name}.c") for name in ("cuda", "cupti")]
    library = _compile(folder / "libcuda.so.1", HERE / "faulty_gpu.c", "-Wl,-soname,libcuda.so.1", *below)
    variables = {"LD_LIBRARY_PATH": str(folder), "STEPSTATS_CUPTI": str(library)}
    return without_cupy(folder, variables | {"PYTHONPATH": helpers.environment()["PYTHONPATH"]})
