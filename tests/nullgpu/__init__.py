"""The null GPU runs the real CUDA build of PyTorch on a machine with no GPU.

It is a library that is preloaded in place of CUDA's driver, its runtime and its math libraries. The caching allocator,
streams, events, CUDA graphs, Inductor and Triton all run as they are. A kernel computes nothing, but it takes a fixed
time on its stream and is reported to the stand-in CUPTI. So the true GPU time of a job is known by counting.

A CUDA call that `library/` does not define returns success and does nothing. When a result is a surprise, look there
first. The null GPU says nothing about what the real CUPTI does or costs, and no figure from it is a GPU figure.

Run a command on it with `python -m tests.nullgpu COMMAND...`, or pass `environment()` to a subprocess.
"""

import ctypes
import os
import sys
from pathlib import Path

from tests.nullgpu import build

KERNEL_NS = 10_000
PROJECT = Path(__file__).resolve().parents[2]


def environment(*, kernel_ns=None, devices=None, memory_bytes=None, queue_length=None, graph_copies_as_kernels=None):
    """This process's environment, changed so that a subprocess runs on the null GPU with this checkout's stepstats.

    Each option sets the variable of the same name, such as NULLGPU_KERNEL_NS. library/nullgpu.h gives the defaults.
    """
    folder = build.libraries()
    options = {
        "NULLGPU_KERNEL_NS": kernel_ns,
        "NULLGPU_DEVICES": devices,
        "NULLGPU_MEMORY_BYTES": memory_bytes,
        "NULLGPU_QUEUE_LENGTH": queue_length,
        "NULLGPU_GRAPH_COPIES_AS_KERNELS": graph_copies_as_kernels,
    }
    return {
        **os.environ,
        **{name: str(int(value)) for name, value in options.items() if value is not None},
        "LD_PRELOAD": f"{folder / build.DRIVER} {folder / build.CUPTI}",
        "STEPSTATS_CUPTI": str(folder / build.CUPTI),
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": _put_first("LD_LIBRARY_PATH", folder),
        "LIBRARY_PATH": _put_first("LIBRARY_PATH", folder),
        "PATH": _put_first("PATH", Path(sys.executable).parent),
        "PYTHONPATH": _put_first("PYTHONPATH", PROJECT / "collector", PROJECT),
    }


def _put_first(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def kernels_launched():
    """Inside a job: how many kernels it has put on the GPU so far, with those of replayed graphs."""
    return _counter("nullgpu_kernels_launched")


def kernels_captured():
    """Inside a job: how many kernels it has captured into graphs so far."""
    return _counter("nullgpu_kernels_captured")


def busy_ns():
    """Inside a job: the total duration of the kernels, copies and memsets that it has put on the GPU so far."""
    return _counter("nullgpu_busy_ns")


def _counter(name):
    return ctypes.c_int64.in_dll(ctypes.CDLL(None), name).value
