"""The status, for Prometheus. Labels are ranks, GPUs, phases and kinds of alert, and never names from the program."""

import re
from collections import Counter
from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stepstats.analysis.alerts import KINDS
from stepstats.analysis.figures import Figure, figures_of
from stepstats.analysis.totals.spreads import Spread
from stepstats.ui.status import GpuStatus, RankStatus, Status

_UNIT_IN_KEY = re.compile("_?(ns|bytes|share|flops)$")


class _Collector:
    def __init__(self, status: Status, alerts: Counter[str]) -> None:
        self._status, self._alerts = status, alerts

    def collect(self) -> Iterator[Metric]:
        """A figure that is not known has no sample."""
        status = self._status
        for kind, label, records in ((RankStatus, "rank", status.ranks), (GpuStatus, "uuid", status.gpus)):
            for figure in figures_of(kind):
                family = _family(figure, "", [label])
                for record in records:
                    if (value := getattr(record, figure.key)) is not None:
                        family.add_metric([str(getattr(record, label))], figure.unit.in_base_unit(value))
                yield family

        for figure, value in status.measured_figures():
            if isinstance(value, Spread):
                family = _family(figure, "recent_", ["statistic"])
                for statistic in ("mean", "p50", "p90", "p99", "max"):
                    family.add_metric([statistic], figure.unit.in_base_unit(getattr(value, f"{statistic}_ns")))
            else:
                family = _family(figure, "recent_", [])
                family.add_metric([], figure.unit.in_base_unit(value))
            yield family

        phases = GaugeMetricFamily("stepstats_phase_seconds", "Parts of a recent mean step.", labels=["rank", "phase"])
        for rank in status.ranks:
            for phase, time in rank.split.items():
                phases.add_metric([str(rank.rank), phase], time / 1e9)
        alerts = CounterMetricFamily("stepstats_alerts_total", "Alerts so far.", labels=["kind"])
        for alert_kind in KINDS:
            alerts.add_metric([alert_kind], self._alerts[alert_kind])
        yield from (phases, alerts)


def _family(figure: Figure, prefix: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    name = figure.metric or "_".join(filter(None, (_UNIT_IN_KEY.sub("", figure.key), figure.unit.base_unit)))
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"stepstats_{prefix}{name}", f"{figure.label} {figure.note}".strip() + ".", labels=labels)


def metrics_text(status: Status, alerts: Counter[str]) -> bytes:
    return generate_latest(_Collector(status, alerts))
