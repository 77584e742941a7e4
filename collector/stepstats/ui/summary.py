"""A Summary in the terminal."""

import os
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from stepstats import text
from stepstats.analysis.advice.registry import Advice
from stepstats.analysis.summary.build import Summary
from stepstats.trace.memory_report import MemoryReport
from stepstats.trace.own_code import StackFrame
from stepstats.ui.summary_facts import labelled_split, summary_caveats, summary_facts
from stepstats.ui.summary_tables import summary_tables
from stepstats.ui.summary_wall import wall_facts
from stepstats.ui.terminal import empty_table, plain, print_facts, print_notes, print_tables

_ROWS = 8  # Of each table but the nodes, and of alerts.
_LEAST_SHARE_SHOWN = 0.005
_FRAMES_SHOWN = 3


def print_summary(summary: Summary, console: Console, *, node_rows: int) -> None:
    print_facts([*headline_facts(summary), *summary_facts(summary)], console)
    if summary.advice:
        _print_advice(summary.advice, console)
    print_tables(summary_tables(summary, rows=_ROWS, rank_rows=_ROWS, node_rows=node_rows, as_tree=True), console)
    for report in summary.memory_reports[-1:]:
        console.print(Text(f"\nMemory when step {report['step']} of rank {report['rank']} ran out of it", "bold red"))
        console.print(Text(str(MemoryReport.from_json(dict(report)))))
    for alert in summary.alerts[-_ROWS:]:
        console.print(
            plain(f"Alert, {alert['kind']}: {alert['message']}", "green" if alert["kind"] == "recovery" else "red")
        )
    print_notes(summary_caveats(summary), console)


def headline_facts(summary: Summary) -> list[tuple[str, str]]:
    return [*wall_facts(summary), ("Verdict", summary.verdict), *_split_line(summary)]


def _split_line(summary: Summary) -> Iterator[tuple[str, str]]:
    """There is none if all the time is "other"."""
    split = labelled_split(summary.split)
    total = sum(split.values())
    shares = {part: time / total for part, time in split.items() if time >= _LEAST_SHARE_SHOWN * total}
    if shares.keys() - {"other"}:
        parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items())
        yield "Split, GPU" if summary.split_of == "gpu" else "Split, host", f"{text.duration(total)}: {parts}"


def _print_advice(advice: list[Advice], console: Console) -> None:
    table = empty_table("Advice, most to gain first")
    table.add_column("Saves a step", justify="right", no_wrap=True)
    for each in advice:
        lines = Text.assemble((each.title, "bold"), plain(f": {each.evidence}. "), plain(each.remedy, "cyan"))
        for depth, frame in enumerate(each.stack[:_FRAMES_SHOWN]):
            lines.append("\n  called from " if depth else "\n  at ", "dim").append(plain(_place(frame)))
        table.add_row(lines, "?" if each.saving_ns is None else f"~{text.duration(each.saving_ns)}")
    console.print()
    console.print(table)


def _place(frame: StackFrame) -> str:
    """A file under the working directory gets the short path that an editor there can open."""
    return str(frame).removeprefix(os.getcwd() + os.sep)
