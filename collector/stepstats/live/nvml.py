"""Reads the GPUs through NVML. A figure that it refuses is UNKNOWN, and never 0."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from stepstats.trace.model import UNKNOWN

# NVML 14 drops these, and older drivers lack what takes their place.
_SUCCESSORS = {
    "nvmlDeviceGetCurrentClocksThrottleReasons": "nvmlDeviceGetCurrentClocksEventReasons",
    "nvmlDeviceGetTemperature": "nvmlDeviceGetTemperatureV",
}
_LASTING_ERRORS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)
_MAX_ECC_ERRORS = (1 << 31) - 1  # What a row holds.


class Gpu(NamedTuple):
    """A whole GPU, or a MIG slice, which shares all but its memory with the whole."""

    uuid: str
    name: str
    handle: Any
    whole: Any


class Nvml:
    def __init__(self, report: Callable[[str], None]) -> None:
        self.gpus: list[Gpu] = []
        self._report = report
        self._unsupported: set[tuple[str, str]] = set()
        self._is_open = False
        try:
            pynvml.nvmlInit()
            self._is_open = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            report(f"NVML is not available ({error}), so only the host is sampled")
            return
        for index in range(count):
            try:
                self._add(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:
                report(f"GPU {index} of NVML cannot be sampled: {error}")

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            try:
                pynvml.nvmlShutdown()
            except pynvml.NVMLError as error:
                self._report(f"NVML did not shut down: {error}")

    def sample(self, gpu: Gpu, *, with_energy: bool) -> tuple[int, ...]:
        """The fields of a GPU_SAMPLES row between `time` and `gpu`. The energy takes 2.4 ms; the rest, microseconds."""
        memory = self._ask(gpu, "nvmlDeviceGetMemoryInfo", gpu.handle)
        rates = self._ask(gpu, "nvmlDeviceGetUtilizationRates", gpu.handle)
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        errors = self._ask(gpu, "nvmlDeviceGetTotalEccErrors", gpu.whole, *uncorrected)
        figures = (
            memory and memory.used,
            self._ask(gpu, "nvmlDeviceGetTotalEnergyConsumption", gpu.whole) if with_energy else None,
            self._ask(gpu, "nvmlDeviceGetPowerUsage", gpu.whole),
            self._ask(gpu, "nvmlDeviceGetCurrentClocksThrottleReasons", gpu.whole),
            errors and min(errors, _MAX_ECC_ERRORS),
            self._ask(gpu, "nvmlDeviceGetClockInfo", gpu.whole, pynvml.NVML_CLOCK_SM),
            self._ask(gpu, "nvmlDeviceGetTemperature", gpu.whole, pynvml.NVML_TEMPERATURE_GPU),
            rates and rates.gpu,
        )
        return tuple(UNKNOWN if figure is None else figure for figure in figures)

    def total_memory(self, gpu: Gpu) -> int | None:
        memory = self._ask(gpu, "nvmlDeviceGetMemoryInfo", gpu.handle)
        return int(memory.total) if memory else None

    def memory_by_process(self, gpu: Gpu) -> dict[int, int]:
        """By the host's process ids, which a container does not share."""
        processes = self._ask(gpu, "nvmlDeviceGetComputeRunningProcesses", gpu.handle) or ()
        return {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory is not None}

    def _add(self, whole: Any) -> None:
        gpu = Gpu(_uuid(whole), _name(whole), whole, whole)
        mode = self._ask(gpu, "nvmlDeviceGetMigMode", whole)
        if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            self.gpus.append(gpu)
            return
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(whole)):
            try:
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, index)
            except pynvml.NVMLError_NotFound:
                continue
            self.gpus.append(Gpu(_uuid(handle), _name(handle), handle, whole))

    def _ask(self, gpu: Gpu, function: str, *arguments: Any) -> Any:
        if (gpu.uuid, function) not in self._unsupported:
            try:
                return getattr(pynvml, function)(*arguments)
            except pynvml.NVMLError as error:
                if error.value not in _LASTING_ERRORS:
                    self._report(f"{gpu.uuid}: {error}")
                    return None
            except Exception:  # This pynvml lacks the function, or says in its own way that the driver does.
                pass
            self._unsupported.add((gpu.uuid, function))
        return self._ask(gpu, _SUCCESSORS[function], *arguments) if function in _SUCCESSORS else None


def _name(handle: Any) -> str:
    try:
        name: str = pynvml.nvmlDeviceGetName(handle)
    except UnicodeDecodeError:  # As under WSL with some drivers.
        return "GPU"
    return name


def _uuid(handle: Any) -> str:
    """As CUDA has it, without the "GPU-" or "MIG-"."""
    uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    return uuid.partition("-")[2]
