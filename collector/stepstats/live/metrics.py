"""The status, for Prometheus. Labels are ranks, GPUs, phases and kinds of alert, and never names from the program."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stepstats.analysis.alerts import KINDS

# Name, help, the key in the status, and the factor to base units.
_OF_RANKS = (
    ("steps_total", "Finished steps.", "steps", 1),
    ("step_seconds_total", "Time in finished steps, with the wait for their input.", "total_ns", 1e-9),
    ("dropped_records_total", "GPU records that found no room.", "dropped_records", 1),
    ("median_step_seconds", "The median of the latest steps.", "step_ns", 1e-9),
    ("last_step_timestamp_seconds", "When the latest step ended.", "last_step_at", 1e-9),
    ("overhead_seconds", "stepstats' own work at the boundaries of a median step.", "overhead_ns", 1e-9),
    ("host_peak_bytes", "Resident memory at the peak of the latest step.", "host_peak_bytes", 1),
    ("device_peak_bytes", "The framework's GPU memory at the peak of the latest step.", "device_peak_bytes", 1),
    ("running", "1 until the process ends.", "is_running", 1),
    ("cpu_cores", "CPU in use by the process and its workers.", "cpu_percent", 0.01),
    ("workers_resident_bytes", "Resident memory of the process's workers.", "workers_resident_bytes", 1),
    ("process_gpu_memory_bytes", "GPU memory of the process, as the driver counts it.", "gpu_bytes", 1),
)
_OF_GPUS = (
    ("gpu_utilization_ratio", "The share of time in which a kernel ran.", "utilization", 0.01),
    ("gpu_memory_used_bytes", "Memory in use by all processes.", "used_bytes", 1),
    ("gpu_power_watts", "Power drawn.", "milliwatts", 1e-3),
    ("gpu_temperature_celsius", "Temperature of the die.", "celsius", 1),
    ("gpu_clock_hertz", "Clock of the multiprocessors.", "megahertz", 1e6),
    ("gpu_throttled", "1 while heat or a power brake lowers the clock.", "is_throttled", 1),
    ("gpu_uncorrected_ecc_errors_total", "Since the driver was loaded.", "ecc_errors", 1),
)


class _Collector:
    def __init__(self, status: dict[str, Any], alerts: Counter[str]) -> None:
        self._status, self._alerts = status, alerts

    def collect(self) -> Iterator[Metric]:
        """A figure that is not known has no sample."""
        ranks = [rank["host"] | rank | {"is_running": rank["state"] == "running"} for rank in self._status["ranks"]]
        gpus = [
            gpu | {"is_throttled": None if gpu.get("throttle") is None else bool(gpu["throttled_by"])}
            for gpu in self._status["gpus"]
        ]
        for definitions, label, rows in ((_OF_RANKS, "rank", ranks), (_OF_GPUS, "uuid", gpus)):
            for name, description, key, factor in definitions:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"stepstats_{name}", description, labels=[label])
                for row in rows:
                    if row.get(key) is not None:
                        family.add_metric([str(row[label])], row[key] * factor)
                yield family

        phases = GaugeMetricFamily("stepstats_phase_seconds", "Parts of a recent mean step.", labels=["rank", "phase"])
        for rank in ranks:
            for phase, time in rank["split"].items():
                phases.add_metric([str(rank["rank"]), phase], time / 1e9)
        alerts = CounterMetricFamily("stepstats_alerts_total", "Alerts raised.", labels=["kind"])
        for kind_name in KINDS:
            alerts.add_metric([kind_name], self._alerts[kind_name])
        yield from (phases, alerts)


def metrics_text(status: dict[str, Any], alerts: Counter[str]) -> bytes:
    return generate_latest(_Collector(status, alerts))
