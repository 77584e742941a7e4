"""A Comparison in the terminal."""

from rich.console import Console
from rich.text import Text

from stepstats import text
from stepstats.analysis.comparison import Change, Comparison
from stepstats.analysis.figures import Unit
from stepstats.ui.tables import Column, Table
from stepstats.ui.terminal import print_notes, print_table

_COLUMNS = (
    Column("Name"),
    Column("Before", Unit.TIME),
    Column("After", Unit.TIME),
    Column("Change", Unit.TIME_CHANGE),
    Column("Noise", Unit.TIME, "?"),
)


def print_comparison(comparison: Comparison, console: Console, *, rows: int) -> None:
    step = comparison.step
    outcome = "no change beyond noise"
    if comparison.is_significant:
        ratio = max(step.before_ns, step.after_ns) / max(min(step.before_ns, step.after_ns), 1)
        amount = f"{ratio:.1f} times" if ratio >= 2 else f"{abs(comparison.change):.1%}"
        outcome = f"{amount} {'slower' if step.change_ns > 0 else 'faster'}"
    noise = "" if step.noise_ns is None else f", noise {text.duration(step.noise_ns)}"
    times = f"{text.duration(step.before_ns)} to {text.duration(step.after_ns)}{noise}"
    style = _color(step) if comparison.is_significant else ""
    console.print(Text.assemble((f"{step.name.capitalize()}  ", "bold"), (outcome, style), f": {times}"))
    for heading, changes in (
        ("Phase, on the host", comparison.host_phases),
        ("Phase, on the GPU", comparison.gpu_phases),
        ("Module or node, own ops and Python", comparison.host_modules),
        ("Module or node, own GPU time", comparison.gpu_modules),
        ("Kernel", comparison.kernels),
    ):
        if changes:
            shown = changes[:rows]
            values = [
                (each.name.removeprefix("void "), each.before_ns, each.after_ns, each.change_ns, each.noise_ns)
                for each in shown
            ]
            table = Table("changes", heading, _COLUMNS, values, has_long_names=changes is comparison.kernels)
            if len(changes) > rows:
                table.notes.append(f"{len(changes) - rows:,} more: see --rows.")
            if any(each.noise_ns is None for each in shown):
                table.notes.append("A change with no noise beside it was timed in a single step, so it may be chance.")
            console.print()
            print_table(table, console, styles=list(map(_color, shown)))
    print_notes(comparison.notes, console)


def _color(change: Change) -> str:
    return "red" if change.change_ns > 0 else "green"
