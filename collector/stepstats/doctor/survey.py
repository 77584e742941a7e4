"""What this machine has. Each probe runs in a child process, and returns a `text` for people beside its facts."""

import ctypes
import importlib.metadata
import importlib.util
import platform
import shutil
from collections.abc import Callable
from typing import Any

from stepstats.cuda import cupti, native
from stepstats.cuda.other_profilers import other_client
from stepstats.doctor.checking import Skipped
from stepstats.doctor.spinner import NO_DEVICE, Cuda, CudaError

Facts = dict[str, Any]

_FRAMEWORKS = "torch", "cupy", "jax", "triton", "tensorflow"
_PROFILER_COMMANDS = "nsys", "ncu", "compute-sanitizer", "dcgmi", "dyno"
_CAPABILITY_ATTRIBUTES = 75, 76
_STUB_LIBRARY = 34  # A toolkit's placeholder for the driver.
_NEWEST_CUDA = 13
_EVERY_VERSION = range(1 << 32)
# By API version: 26 is CUDA 12.8, 27 is 12.9, and from 13.0 on they read 130000.
_CUPTI_FAULTS = [
    (range(27), "it can crash when its client declines to give it a buffer (Kineto's CuptiActivityApi.cpp)"),
    (_EVERY_VERSION, "registering a clock again can corrupt the times of records (pytorch/pytorch#192021)"),
    (_EVERY_VERSION, "a copy inside a CUDA graph can be reported as a kernel (pytorch/pytorch#191284)"),
    (_EVERY_VERSION, "unloading it can destroy the context of a job that replays CUDA graphs (seen with 13.0)"),
    (range(130500, 1 << 32), "it cannot read saved buffers without a driver (seen with 13.5)"),
]


def system() -> Facts:
    try:
        version = importlib.metadata.version("stepstats")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"
    facts = {"stepstats": version, "python": platform.python_version(), "platform": platform.platform()}
    return facts | {"text": "stepstats {stepstats}, Python {python}, {platform}".format_map(facts)}


def driver() -> Facts:
    try:
        cuda = Cuda()
    except OSError as error:
        raise Skipped("there is no NVIDIA driver (libcuda.so.1)") from error
    except CudaError as error:
        if error.status in (NO_DEVICE, _STUB_LIBRARY):
            raise Skipped(f"the driver sees no GPU: {error}") from error
        raise
    version = cuda.number("cuDriverGetVersion")
    gpus = [_gpu(cuda, cuda.number("cuDeviceGet", index)) for index in range(cuda.number("cuDeviceGetCount"))]
    if not gpus:
        raise Skipped("the driver sees no GPU")
    described = ", ".join(f"{gpu['name']} (compute capability {gpu['capability']})" for gpu in gpus)
    return {
        "cuda_version": version,
        "gpus": gpus,
        "text": f"CUDA {version // 1000}.{version % 1000 // 10}: {described}",
    }


def _gpu(cuda: Cuda, device: int) -> Facts:
    name = ctypes.create_string_buffer(256)
    cuda.call("cuDeviceGetName", name, len(name), device)
    major, minor = (cuda.number("cuDeviceGetAttribute", attribute, device) for attribute in _CAPABILITY_ATTRIBUTES)
    return {"name": name.value.decode(errors="replace"), "capability": f"{major}.{minor}"}


def cupti_library() -> Facts:
    try:
        major = Cuda().number("cuDriverGetVersion") // 1000
    except (OSError, CudaError):
        major = _NEWEST_CUDA
    try:
        version = cupti.load(major).version
    except cupti.CuptiError as error:
        raise Skipped(str(error)) from error
    faults = [fault for versions, fault in _CUPTI_FAULTS if version in versions]
    lines = [f"API version {version}", *(f"known fault: {fault}" for fault in faults)]
    return {"api_version": version, "known_faults": faults, "text": "\n".join(lines)}


def nvml() -> Facts:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise Skipped(f"{error}; the daemon will not sample GPUs") from error
    version, count = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    return {"driver_version": version, "gpu_count": count, "text": f"driver {version}; GPUs: {count}"}


def c_library() -> Facts:
    if native.load() is None:
        raise Skipped("it was not built, so kernels cannot be traced; install stepstats again with a C compiler")
    return {"text": "built, and it loads"}


def frameworks() -> Facts:
    """Importing them takes seconds, so that is left to their checks."""
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    versions = {}
    for name in filter(importlib.util.find_spec, _FRAMEWORKS):
        # The distribution can have a suffix, as in cupy-cuda13x.
        variants = (version for each, version in installed.items() if each.replace("_", "-").startswith(f"{name}-c"))
        versions[name] = installed.get(name) or next(variants, "(unknown version)")
    return {"versions": versions, "text": ", ".join(map(" ".join, versions.items())) or "none"}


def other_profilers() -> Facts:
    attached, installed = other_client(), list(filter(shutil.which, _PROFILER_COMMANDS))
    lines = [f"{attached} is attached, and will hold CUPTI" if attached else "none is attached"]
    if installed:
        lines.append(f"installed: {', '.join(installed)}")
    return {"attached": attached, "installed": installed, "text": "; ".join(lines)}


PROBES: dict[str, Callable[[], Facts]] = {
    "system": system,
    "driver": driver,
    "cupti": cupti_library,
    "nvml": nvml,
    "c_library": c_library,
    "frameworks": frameworks,
    "other_profilers": other_profilers,
}
