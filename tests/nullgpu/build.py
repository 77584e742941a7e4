"""Builds the null GPU and the stand-in CUPTI, with a C compiler and the headers in NVIDIA's wheels."""

import fcntl
import functools
import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from scripts.native_build import ensure_built

DRIVER, CUPTI = "libcuda.so.1", "libstandin.so"
SOURCES = Path(__file__).with_name("library")
CUPTI_SOURCE = Path(__file__).parents[1] / "standins" / "libcupti.c"
NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
HEADERS = NVIDIA / "cu13" / "include"
REPLACED_LIBRARIES = (
    *(f"cu13/lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")),
    "cudnn/lib/libcudnn.so.9",
)


@functools.cache
def libraries():
    """The folder that holds both libraries. It is named after their sources, so that checkouts can share a cache."""
    if not (HEADERS / "crt" / "host_defines.h").exists():
        sys.exit("The null GPU needs the CUDA 13 build of PyTorch and NVIDIA's headers: pip install '.[test-nullgpu]'")
    ensure_built()
    digest = hashlib.sha256((HEADERS / "cuda.h").read_bytes())
    for source in (Path(__file__), *sorted(SOURCES.iterdir()), *sorted(CUPTI_SOURCE.parent.glob("*.[ch]"))):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "stepstats-nullgpu" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _build(folder)
            (folder / "complete").touch()
    return folder


def _build(folder):
    # One function under many names compiles much faster than thousands of functions.
    stubs = ["static int succeed(void) { return 0; }"]
    stubs += [f'int {name}(void) __attribute__((weak, alias("succeed")));' for name in sorted(_replaced_functions())]
    (folder / "stubs.c").write_text("\n".join(stubs) + "\n")
    compiler = ["cc", "-shared", "-fPIC", "-O1", "-fno-strict-aliasing", "-pthread"]
    flags = [
        "-Wall",
        "-isystem",
        HEADERS,
        "-isystem",
        NVIDIA / "cudnn" / "include",
        f"-Wl,-soname,{DRIVER}",
        "-Wl,-Bsymbolic",
    ]
    subprocess.run([*compiler, *flags, "-o", folder / DRIVER, *SOURCES.glob("*.c"), folder / "stubs.c"], check=True)
    subprocess.run([*compiler, "-o", folder / CUPTI, CUPTI_SOURCE], check=True)
    link = folder / "libcuda.so"  # The linker looks for this name when Triton builds its launchers.
    link.unlink(missing_ok=True)
    link.symlink_to(DRIVER)


def _replaced_functions():
    """Every function of the driver and of the replaced libraries. None may reach the real ones, which need a GPU."""
    command = ["nm", "--dynamic", "--defined-only", *(NVIDIA / library for library in REPLACED_LIBRARIES)]
    symbols = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    driver = re.findall(r"CUDAAPI (cu\w+)", (HEADERS / "cuda.h").read_text())
    return {*re.findall(r" ((?:__)?cu(?:da|blas|dnn)\w+)", symbols), *driver, *(f"{name}_v2" for name in driver)}
