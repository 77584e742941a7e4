"""Replaces pynvml's functions, and keeps its errors. The second GPU is the stand-in driver's device 0."""

import time
from types import SimpleNamespace

import pynvml

CUDA_UUID = "a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf"
WATTS, GIB = 300, 1 << 30


def install(put=setattr, *, mig=False):
    """Returns the state, which tests change."""
    state = SimpleNamespace(throttle=0, lost=False, pids={}, energy_calls=0)
    uuids = {"other": "GPU-11111111-2222", "whole": "GPU-33333333-4444" if mig else f"GPU-{CUDA_UUID}"}
    uuids["slice"] = f"MIG-{CUDA_UUID}"

    def fail(code):
        raise pynvml.NVMLError(code)

    def energy(_):
        state.energy_calls += 1
        return round(time.monotonic() * WATTS * 1000)

    def utilization(handle):
        if handle == "slice" or state.lost:
            fail(pynvml.NVML_ERROR_GPU_IS_LOST if state.lost else pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=5 if handle == "other" else 93)

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda i: ["other", "whole"][i] if i < 2 else fail(pynvml.NVML_ERROR_NO_PERMISSION),
        "DeviceGetUUID": uuids.get,
        "DeviceGetName": lambda _: "NVIDIA H100",
        "DeviceGetMigMode": lambda h: [1, 1] if mig and h == "whole" else fail(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetMaxMigDeviceCount": lambda _: 3,
        "DeviceGetMigDeviceHandleByIndex": lambda _, i: "slice" if i == 1 else fail(pynvml.NVML_ERROR_NOT_FOUND),
        "DeviceGetMemoryInfo": lambda h: SimpleNamespace(used=7 * GIB, total=(10 if h == "slice" else 80) * GIB),
        "DeviceGetUtilizationRates": utilization,
        "DeviceGetTotalEnergyConsumption": energy,
        "DeviceGetPowerUsage": lambda _: WATTS * 1000,
        "DeviceGetCurrentClocksThrottleReasons": lambda h: 0x4 | (state.throttle if h == "whole" else 0),
        "DeviceGetTotalEccErrors": lambda *_: fail(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetClockInfo": lambda *_: 900 if state.throttle else 1980,
        "DeviceGetTemperature": lambda *_: 61,
        "DeviceGetComputeRunningProcesses": lambda h: [
            SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in state.pids.items() if h != "other"
        ],
    }
    for name, function in functions.items():
        put(pynvml, f"nvml{name}", function)
    return state
