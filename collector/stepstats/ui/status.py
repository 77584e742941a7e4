"""What the live views show. `top`, the page and /metrics are all made from one Status."""

from collections.abc import Iterator
from dataclasses import dataclass

from stepstats import text
from stepstats.analysis.advice.registry import Advice
from stepstats.analysis.alerts import Alert
from stepstats.analysis.figures import Figure, Unit, figure, figures_of
from stepstats.analysis.steps.lateness import LateRank
from stepstats.analysis.summary.build import KernelSummary, Summary
from stepstats.analysis.totals.spreads import Spread
from stepstats.trace.launches import Launch
from stepstats.ui.summary_tables import kernel_table
from stepstats.ui.tables import Column, Table, figure_columns, figure_values


@dataclass(kw_only=True)
class RankStatus:
    rank: int
    pid: int
    state: str
    error: str | None = None  # The type of the exception with which it failed.
    gpu: str | None  # The UUID.
    split: dict[str, int]  # Of a recent mean step on the host, by label.
    host: dict[str, int | None]  # The daemon's whole latest sample of the process. Empty if that is too old.
    steps: int = figure("Steps", Unit.COUNT, "that have finished", metric="steps_total")
    step_ns: int | None = figure("Median step", Unit.TIME, "of the latest", metric="median_step_seconds")
    host_peak_bytes: int | None = figure("Host memory", Unit.BYTES, "at the peak of the latest step")
    device_peak_bytes: int | None = figure("GPU memory", Unit.BYTES, "at the peak of the latest step")
    cpu_percent: int | None = figure("CPU", Unit.PERCENT, "of the process and its workers", metric="cpu_cores")
    workers: int | None = figure("Workers", Unit.COUNT, "that the process has started")
    workers_resident_bytes: int | None = figure("Workers' memory", Unit.BYTES, "that is resident")
    read_rate: int | None = figure("Read a second", Unit.BYTES, "from files", metric="read_bytes_per_second")
    total_ns: int = figure("Time", Unit.TIME, "in all finished steps", metric="step_seconds_total", is_listed=False)
    last_step_at: int | None = figure(
        "End", Unit.TIMESTAMP, "of the latest step", metric="last_step_timestamp_seconds", is_listed=False
    )
    overhead_ns: int | None = figure("Profiler overhead", Unit.TIME, "in a median step", is_listed=False)
    dropped_records: int = figure(
        "GPU records", Unit.COUNT, "dropped for lack of buffer space", metric="dropped_records_total", is_listed=False
    )
    gpu_bytes: int | None = figure(
        "GPU memory", Unit.BYTES, "as the driver counts it", metric="process_gpu_memory_bytes", is_listed=False
    )
    is_running: bool = figure("1", Unit.COUNT, "until the process ends", metric="running", is_listed=False)

    @property
    def outcome(self) -> str:
        return f"{self.state} with {self.error}" if self.error else self.state


@dataclass(kw_only=True)
class GpuStatus:
    uuid: str
    name: str | None
    ranks: list[int]
    throttled_by: list[str]
    utilization: int | None = figure("Busy", Unit.PERCENT, "with a kernel", metric="gpu_utilization_ratio")
    used_bytes: int | None = figure("Memory used", Unit.BYTES, "by all processes", metric="gpu_memory_used_bytes")
    total_bytes: int | None = figure("Memory size", Unit.BYTES, metric="gpu_memory_total_bytes")
    milliwatts: int | None = figure("Power", Unit.MILLIWATTS, metric="gpu_power_watts")
    celsius: int | None = figure("Temperature", Unit.CELSIUS, metric="gpu_temperature_celsius")
    megahertz: int | None = figure("Clock", Unit.MEGAHERTZ, "of the multiprocessors", metric="gpu_clock_hertz")
    ecc_errors: int | None = figure(
        "ECC errors", Unit.COUNT, "that were not corrected", metric="gpu_uncorrected_ecc_errors_total"
    )
    is_throttled: bool | None = figure(
        "1", Unit.COUNT, "while heat or a power brake lowers the clock", metric="gpu_throttled", is_listed=False
    )


@dataclass
class Trend:
    """One entry for each of the latest steps."""

    step: list[int]
    time_ns: list[int]  # The period.
    host_peak_bytes: list[int | None]
    device_peak_bytes: list[int | None]


@dataclass
class HeavyNode:
    name: str
    time_ns: int  # Its own, in a mean step.
    on: str  # "GPU" or "host".
    steps: int  # How many the times of its table rest on.


@dataclass(kw_only=True)
class Status:
    """The JSON of /status.json. From `bound` to `kernels`, it is the summary of the latest steps."""

    folder: str
    time: int
    daemon: str | None
    is_behind: bool
    model: str | None
    bound: str
    verdict: str
    split: dict[str, int]  # By label.
    split_of: str | None
    late_rank: LateRank | None
    advice: list[Advice]
    figures: dict[str, int | float | Spread]  # By their keys in a Summary.
    nodes: list[HeavyNode]
    kernels: list[KernelSummary]
    trend: Trend
    ranks: list[RankStatus]
    gpus: list[GpuStatus]
    alerts: list[Alert]
    messages: list[str]
    launches: list[Launch]

    def measured_figures(self) -> Iterator[tuple[Figure, int | float | Spread]]:
        return ((each, self.figures[each.key]) for each in figures_of(Summary) if each.key in self.figures)

    def facts(self) -> list[tuple[str, str]]:
        """The same lines as `stepstats summary` has for these figures."""
        return [(each.label, each.show(value)) for each, value in self.measured_figures() if value and each.is_listed]

    def node_table(self) -> Table:
        own_time = Column(f"Own {self.nodes[0].on if self.nodes else 'host'} time", Unit.TIME)
        rows = [(node.name, node.time_ns) for node in self.nodes]
        title = f"Heaviest nodes ({text.counted(self.nodes[0].steps, 'step')})" if self.nodes else "Heaviest nodes"
        return Table("nodes", title, [Column("Node"), own_time], rows, has_long_names=True)

    def kernel_table(self) -> Table:
        return kernel_table(self.kernels, "Heaviest kernels, in recent steps")

    def tables(self) -> list[Table]:
        ranks = [(each.rank, each.outcome, *figure_values(each)) for each in self.ranks]
        gpus = [
            (
                f"{each.name or 'GPU'} {each.uuid[:8]}",
                ", ".join(map(str, each.ranks)) or None,
                *figure_values(each),
                ", ".join(each.throttled_by) or None,
            )
            for each in self.gpus
        ]
        rank_columns = [Column("Rank", Unit.ID), Column("State"), *figure_columns(RankStatus, unknown="?")]
        gpu_columns = [Column("GPU"), Column("Ranks"), *figure_columns(GpuStatus, unknown="?"), Column("Throttled by")]
        return [
            self.node_table(),
            self.kernel_table(),
            Table("ranks", "Ranks, now", rank_columns, ranks),
            Table("gpus", "GPUs, now", gpu_columns, gpus),
        ]
