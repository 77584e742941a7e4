"""Each kind of step has its own baseline, and so its own alerts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stepstats.analysis.alerts import Alert, StepAlerts
from stepstats.analysis.steps.records import StepRecord
from stepstats.analysis.totals.kinds import passes_by_kind
from stepstats.trace.activities import TRAIN, Role
from stepstats.trace.model import UNKNOWN, WARM_UP_STEPS, Trace

_MOST_KINDS = 16


class KindAlerts:
    """For one process."""

    def __init__(self) -> None:
        self._by_kind: dict[str, StepAlerts] = {}

    def add(self, steps: Iterable[StepRecord], batch: Trace) -> Iterator[Alert]:
        """`steps` are those whose periods have become known, and `batch` has the new passes of inference."""
        for step in (*steps, *_pass_records(batch)):
            kind = step.stated_kind
            if step.is_sampled or (kind not in self._by_kind and len(self._by_kind) == _MOST_KINDS):
                continue
            if kind not in self._by_kind:
                self._by_kind[kind] = StepAlerts()
            for alert in self._by_kind[kind].add(step):
                if kind == TRAIN:
                    yield alert
                else:
                    yield replace(alert, subject=f"{kind} {alert.subject}".rstrip(), message=f"{kind}: {alert.message}")


def _pass_records(batch: Trace) -> Iterator[StepRecord]:
    """One for each group of passes, with their mean time. A pass has no number, so it takes that of the latest step."""
    for kind, rows in passes_by_kind(batch) if len(batch.activities) else ():
        for start, end, passes, step in rows.take(rows["role"] == Role.PASSES).rows("start", "end", "passes", "step"):
            time = (end - start) // passes
            yield StepRecord(
                rank=batch.process.rank,
                number=max(step, WARM_UP_STEPS),
                start=start,
                end=end,
                level="steps",
                time_ns=time,
                parts={},
                lead_ns=UNKNOWN,
                host_peak_bytes=UNKNOWN,
                device_peak_bytes=UNKNOWN,
                overhead_ns=0,
                has_failed=False,
                period_ns=time,
                stated_kind=kind,
            )
