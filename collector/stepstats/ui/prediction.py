"""A Prediction in the terminal."""

import functools
import re
from collections import Counter
from collections.abc import Callable

from rich.console import Console

from stepstats.analysis.figures import Unit
from stepstats.analysis.prediction import Prediction
from stepstats.analysis.prediction.critical_path import CriticalPath
from stepstats.ui.tables import Column, Table
from stepstats.ui.terminal import print_notes, print_table, print_tables

_KINDS = {
    "input": "input wait",
    "launch": "launch delay",
    "queue": "between kernels",
    "stall": "GPU stalled",
    "earlier": "earlier step or rank",
}
_TIME_AND_SHARE = Column("Time", Unit.TIME), Column("Share", Unit.PERCENT)
# Nodes are merged into their modules, and at last numbered ones with each other, until the rows hold this much.
_SHARE_SHOWN = 0.7
_SHORTENINGS: list[Callable[[str], str]] = [
    *(functools.partial(lambda depth, name: "/".join(name.split("/")[:depth]), depth) for depth in range(6, 0, -1)),
    lambda name: re.sub(r"_\d+$", "", name.partition("/")[0]),
]


def print_prediction(prediction: Prediction, console: Console, *, rows: int) -> None:
    measured = prediction.measured_ns
    combined = {"all of these": prediction.predicted_ns} if len(prediction.changes) > 1 else {}
    times: list[tuple[str, int, float | None]] = [("as measured", measured, None)]
    for label, ns in (prediction.changes | combined | prediction.options).items():
        times.append((f"with {label}", ns, ns / measured - 1 if measured else None))
    columns = Column("Case"), Column("Time", Unit.TIME), Column("Change", Unit.SHARE_CHANGE)
    print_table(Table("times", "Step", columns, times), console)

    if (path := prediction.critical_path) and (whole := prediction.predicted_ns):
        title = f"Critical path of step {path.step}"
        if prediction.changes:
            title += ", changed"
        kinds = [(_KINDS.get(kind, kind), ns, 100 * ns / whole) for kind, ns in path.by_kind.items()]
        by_kind = Table("kinds", title, (Column("Kind"), *_TIME_AND_SHARE), kinds)
        print_tables([by_kind, _parts_table(path, prediction, rows)], console)
    print_notes(prediction.remarks, console)


def _parts_table(path: CriticalPath, prediction: Prediction, rows: int) -> Table:
    """The heaviest, in the order in which they first come up."""
    totals: Counter[tuple[str, str, str]] = Counter()
    for part in path.parts:
        name = part.node or part.kernel or ("(in no node)" if part.kind == "host" else "-")
        rank = f"rank {part.rank}: " if len(prediction.ranks) > 1 else ""
        totals[rank + name, _KINDS.get(part.kind, part.kind), part.phase or ""] += part.ns
    for shorten in _SHORTENINGS:
        if sum(ns for _, ns in totals.most_common(rows)) >= _SHARE_SHOWN * totals.total():
            break
        merged: Counter[tuple[str, str, str]] = Counter()
        for (name, kind, phase), ns in totals.items():
            merged[shorten(name), kind, phase] += ns
        totals = merged if len(merged) > 1 else totals
    shown = dict(totals.most_common(rows))
    parts = [(key[0], key[1], key[2] or None, ns) for key, ns in totals.items() if key in shown]
    if len(shown) < len(totals):
        parts.append((f"({len(totals) - len(shown):,} more)", "", None, totals.total() - sum(shown.values())))
    columns = Column("Part"), Column("Kind"), Column("Phase"), *_TIME_AND_SHARE
    values = [(*part, 100 * part[-1] / prediction.predicted_ns) for part in parts]
    return Table("parts", "On that path, in order", columns, values)
