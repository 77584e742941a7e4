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


class Settings(ctypes.Structure):
    """library/nullgpu.h explains them and gives their defaults."""

    NAMES = "kernel_ns", "flop_ns", "devices", "memory_bytes", "queue_length", "graph_copies_as_kernels", "spin_factor"
    _fields_ = tuple((name, ctypes.c_int64) for name in NAMES)


def environment(**settings):
    """This process's environment, changed so that a subprocess runs on the null GPU with this checkout's stepstats."""
    if unknown := settings.keys() - Settings.NAMES:
        raise TypeError(f"the null GPU has no setting named {', '.join(unknown)}")
    folder = build.libraries()
    return {
        **os.environ,
        **_torch_variables(folder),
        **{f"NULLGPU_{name.upper()}": str(int(value)) for name, value in settings.items() if value is not None},
        "LD_PRELOAD": f"{folder / build.DRIVER} {folder / build.CUPTI}",
        "STEPSTATS_CUPTI": str(folder / build.CUPTI),
        "LD_LIBRARY_PATH": _put_first("LD_LIBRARY_PATH", folder),
        "PATH": _put_first("PATH", Path(sys.executable).parent),
        "PYTHONPATH": _put_first("PYTHONPATH", PROJECT / "collector", PROJECT),
    }


def _torch_variables(folder):
    return {
        "TRITON_LIBCUDA_PATH": str(folder),
        "LIBRARY_PATH": _put_first("LIBRARY_PATH", folder),
        # The null GPU has only cuDNN's older interface, which has convolutions and batch norm but no attention.
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
    }


def _put_first(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def load():
    """Put this process on the null GPU, with PyTorch not yet imported. Returns the path of the stand-in CUPTI."""
    folder = build.libraries()
    os.environ.update(_torch_variables(folder))
    for library in (build.CUPTI, build.DRIVER):
        ctypes.CDLL(str(folder / library), ctypes.RTLD_GLOBAL)
    return folder / build.CUPTI


def live_settings():
    """Inside a job: its settings. All but `queue_length` and `devices` can be changed while it runs."""
    return Settings.in_dll(ctypes.CDLL(None), "nullgpu_settings")


def launch_kernel(name, stream=0):
    """Inside a job: launch a kernel of this name straight through the driver, as a library such as NCCL does."""
    driver, function = ctypes.CDLL(None), ctypes.c_void_p()
    driver.cuModuleGetFunction(ctypes.byref(function), None, name.encode())
    driver.cuLaunchKernel(function, *[1] * 6, 0, ctypes.c_void_p(stream), None, None)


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
