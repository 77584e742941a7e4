"""The whole run's time and the kinds of step, for the terminal and for the report alike."""

from collections.abc import Iterator

from stepstats import text
from stepstats.analysis.figures import Unit
from stepstats.analysis.summary.build import Summary
from stepstats.analysis.totals.kinds import KindSummary
from stepstats.trace.activities import TRAIN
from stepstats.ui.tables import Column, Table, figure_columns, figure_values

WALL_LABELS = {
    "startup": "start-up",
    "compile": "compiling",
    "reward": "rewards",
    "checkpoint": "checkpoints",
    "downtime": "down between restarts",
    "redone": "work done again",
}
_LEAST_SHARE_SHOWN = 0.005


def wall_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    if not (summary.wall and (total := summary.wall_ns)):
        return
    shown = {part: time for part, time in summary.wall.items() if time and time >= _LEAST_SHARE_SHOWN * total}
    parts = ", ".join(f"{WALL_LABELS.get(part, part)} {text.duration(time)}" for part, time in shown.items())
    whole = text.duration(total)
    if summary.useful_share is None:
        whole += " from the first step to the last"
    else:
        whole += f", {summary.useful_share:.0%} of it useful"
    yield "Wall time", f"{whole}: {parts}{_unknown_parts(summary.wall)}"


def _unknown_parts(wall: dict[str, int | None]) -> str:
    unknown = [WALL_LABELS.get(part, part) for part, time in wall.items() if time is None]
    return f". Unknown: {', '.join(unknown)}" if unknown else ""


def kind_table(summary: Summary) -> Table:
    """A run that only trains has no rows."""
    kinds = summary.step_kinds if summary.step_kinds.keys() - {TRAIN} else {}
    steps, *sizes = (
        each._replace(is_spare=each.label in ("Samples", "Tokens")) for each in figure_columns(KindSummary)
    )
    columns = [Column("Kind"), steps, Column("Median", Unit.TIME), Column("p99", Unit.TIME, is_spare=True), *sizes]
    columns.append(Column("Models", is_spare=True))
    rows = []
    for name, kind in kinds.items():
        count, *values = figure_values(kind)
        times = (kind.step_period.p50_ns, kind.step_period.p99_ns) if kind.step_period else (None, None)
        models = sorted(kind.ns_by_model, key=kind.ns_by_model.__getitem__, reverse=True)
        rows.append((name, count, *times, *values, ", ".join(models[:2]) or None))
    return Table("kinds", "Kinds of step", columns, rows)
