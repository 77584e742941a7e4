"""The figures of a few steps as a flat dict of floats, under names that every experiment tracker accepts."""

import re

from stepstats.analysis.steps.selection import choose_steps
from stepstats.analysis.steps.table import HOST_PARTS, step_table
from stepstats.analysis.totals.kinds import kind_summaries, kind_totals
from stepstats.analysis.totals.steps import StepTotals
from stepstats.trace.activities import TRAIN
from stepstats.trace.model import UNKNOWN, Trace

PREFIX = "stepstats/"

_LONGEST_KIND = 100


def flat_metrics(trace: Trace) -> dict[str, float]:
    """What was not measured is left out. Each kind of step but training has its name in its keys."""
    steps, figures = step_table(trace), dict[str, float | None]()
    for kind, summary in kind_summaries(kind_totals(trace, steps)).items():
        group = "" if kind == TRAIN else re.sub(r"[^A-Za-z0-9_-]", "_", kind[:_LONGEST_KIND]) + "/"
        figures[f"{group}step_seconds"] = summary.step_period.mean_ns / 1e9 if summary.step_period else None
        figures[f"{group}samples_per_second"] = summary.samples_per_second
        figures[f"{group}tokens_per_second"] = summary.tokens_per_second
    if len(steps):
        figures["step"] = steps["number"].max()
        for column in ("host_peak_bytes", "device_peak_bytes"):
            figures[column] = None if (peak := steps[column].max()) == UNKNOWN else peak
    if len(steps := steps.take(steps["kind"] == 0)):
        measured = choose_steps(steps)
        totals, turns = StepTotals.of(steps, measured), steps.take(measured.turns.includes(steps["number"]))
        for name, spread in (("step", totals.step_period()), ("gpu", totals.gpu_time.spread())):
            if spread:
                figures[f"{name}_seconds"] = spread.mean_ns / 1e9
        for column in HOST_PARTS.values():
            if (turns[column] != UNKNOWN).any():
                figures[column.removesuffix("ns") + "seconds"] = turns[column].clip(0).mean() / 1e9
    return {PREFIX + name: float(value) for name, value in figures.items() if value is not None}
