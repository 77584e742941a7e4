"""A Prediction in the terminal."""

import functools
import re
from collections import Counter
from collections.abc import Callable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepstats import text
from stepstats.analysis.prediction import Prediction
from stepstats.analysis.prediction.critical_path import CriticalPath

_KINDS = {
    "input": "input wait",
    "launch": "launch delay",
    "queue": "between kernels",
    "stall": "GPU stalled",
    "earlier": "earlier step or rank",
}
# Nodes are merged into their modules, and at last numbered ones with each other, until the rows hold this much.
_SHARE_SHOWN = 0.7
_SHORTENINGS: list[Callable[[str], str]] = [
    *(functools.partial(lambda depth, name: "/".join(name.split("/")[:depth]), depth) for depth in range(6, 0, -1)),
    lambda name: re.sub(r"_\d+$", "", name.partition("/")[0]),
]


def print_prediction(prediction: Prediction, console: Console, *, rows: int) -> None:
    times = _table("Step", "Time", "Change")
    times.add_row("as measured", text.duration(prediction.measured_ns))
    combined = {"all of these": prediction.predicted_ns} if len(prediction.changes) > 1 else {}
    for label, ns in (prediction.changes | combined | prediction.options).items():
        change = f"{ns / prediction.measured_ns - 1:+.1%}" if prediction.measured_ns else ""
        times.add_row(_plain(f"with {label}"), text.duration(ns), change)
    console.print(times)

    if (path := prediction.critical_path) and prediction.predicted_ns:
        heading = f"Critical path of step {path.step}" + ", changed" * bool(prediction.changes)
        kinds = _table(heading, "Time", "Share")
        for kind, ns in path.by_kind.items():
            kinds.add_row(_KINDS.get(kind, kind), text.duration(ns), f"{ns / prediction.predicted_ns:.0%}")
        console.print("", kinds, "", _parts_table(path, prediction, rows), sep="\n")
    for remark in prediction.remarks:
        console.print(_plain(f"Note: {remark}", "yellow"))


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
    table = _table("On that path, in order", "Kind", "Phase", "Time", "Share")

    def add(name: str, kind: str, phase: str, ns: int) -> None:
        table.add_row(_plain(name), kind, phase, text.duration(ns), f"{ns / prediction.predicted_ns:.0%}")

    for key in filter(shown.__contains__, totals):
        add(*key, totals[key])
    if len(shown) < len(totals):
        add(f"({len(totals) - len(shown):,} more)", "", "", totals.total() - sum(shown.values()))
    return table


def _table(heading: str, *columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(heading, overflow="fold")
    for column in columns:
        table.add_column(column, justify="left" if column in ("Kind", "Phase") else "right", no_wrap=True)
    return table


def _plain(value: str, style: str = "") -> Text:
    return Text(text.printable(value), style)
