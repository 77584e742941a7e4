"""A Comparison in words and tables, and those in the terminal."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from stepstats import text
from stepstats.analysis.comparison import Change, Comparison
from stepstats.analysis.figures import Unit
from stepstats.ui.summary_wall import WALL_LABELS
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
    step, (outcome, times) = comparison.step, step_outcome(comparison)
    style = _color(step) if comparison.is_significant else ""
    console.print(Text.assemble((f"{step.name.capitalize()}  ", "bold"), (outcome, style), f": {times}"))
    for table, changes in comparison_tables(comparison, rows):
        console.print()
        print_table(table, console, styles=list(map(_color, changes)))
    print_notes(comparison.notes, console)


def step_outcome(comparison: Comparison) -> tuple[str, str]:
    """What became of the step, and its times."""
    step = comparison.step
    outcome = "no change beyond noise"
    if comparison.is_significant:
        ratio = max(step.before_ns, step.after_ns) / max(min(step.before_ns, step.after_ns), 1)
        amount = f"{ratio:.1f} times" if ratio >= 2 else f"{abs(comparison.change):.1%}"
        outcome = f"{amount} {'slower' if step.change_ns > 0 else 'faster'}"
    if comparison.scaled_by:
        outcome += f" by {comparison.scaled_by}"
    noise = "" if step.noise_ns is None else f", noise {text.duration(step.noise_ns)}"
    return outcome, f"{text.duration(step.before_ns)} to {text.duration(step.after_ns)}{noise}"


def comparison_tables(comparison: Comparison, rows: int) -> Iterator[tuple[Table, list[Change]]]:
    """Each table, with the changes that are its rows."""
    for key, heading, changes in (
        ("step_kinds", "Kind of step, median", comparison.step_kinds),
        ("host_phases", "Phase, on the host", comparison.host_phases),
        ("gpu_phases", "Phase, on the GPU", comparison.gpu_phases),
        ("host_modules", "Module or node, own ops and Python", comparison.host_modules),
        ("gpu_modules", "Module or node, own GPU time", comparison.gpu_modules),
        ("kernels", "Kernel", comparison.kernels),
    ):
        if shown := changes[:rows]:
            values = [
                (each.name.removeprefix("void "), each.before_ns, each.after_ns, each.change_ns, each.noise_ns)
                for each in shown
            ]
            table = Table(key, heading, _COLUMNS, values, len(changes) - len(shown), has_long_names=key == "kernels")
            if table.left_out:
                table.notes.append(f"{table.left_out:,} more: see --rows.")
            if any(each.noise_ns is None for each in shown):
                table.notes.append("A change with no noise beside it was timed in a single step, so it may be chance.")
            yield table, shown
    if len(wall := comparison.wall) > 1:
        values = [
            (WALL_LABELS.get(each.name, each.name), each.before_ns, each.after_ns, each.change_ns, None)
            for each in wall
        ]
        yield Table("wall", "The whole run", _COLUMNS, values), wall


def _color(change: Change) -> str:
    return "red" if change.change_ns > 0 else "green"
