"""A Comparison in the terminal."""

from rich.console import Console
from rich.text import Text

from stepstats import text
from stepstats.analysis.comparison import Change, Comparison
from stepstats.ui.summary import figure_table, kernel_label

_FIGURES_WIDTH = 40


def print_comparison(comparison: Comparison, console: Console, *, rows: int) -> None:
    step = comparison.step
    outcome = "no change beyond noise"
    if comparison.is_significant:
        ratio = max(step.before_ns, step.after_ns) / max(min(step.before_ns, step.after_ns), 1)
        amount = f"{ratio:.1f} times" if ratio >= 2 else f"{abs(comparison.change):.1%}"
        outcome = f"{amount} {'slower' if step.change_ns > 0 else 'faster'}"
    noise = "" if step.noise_ns is None else f", noise {text.duration(step.noise_ns)}"
    times = f"{text.duration(step.before_ns)} to {text.duration(step.after_ns)}{noise}"
    console.print(
        Text.assemble(
            (f"{step.name.capitalize()}  ", "bold"), (outcome, _color(step) * comparison.is_significant), f": {times}"
        )
    )
    for heading, changes in (
        ("Phase, on the host", comparison.host_phases),
        ("Phase, on the GPU", comparison.gpu_phases),
        ("Module or node, own ops and Python", comparison.host_modules),
        ("Module or node, own GPU time", comparison.gpu_modules),
        ("Kernel", comparison.kernels),
    ):
        if changes:
            table = figure_table(heading, "Before", "After", "Change", "Noise")
            for each in changes[:rows]:
                name = Text(text.printable(each.name))
                if changes is comparison.kernels:
                    name = kernel_label(each.name, console.width - _FIGURES_WIDTH)
                change = Text("+" * (each.change_ns > 0) + text.duration(each.change_ns), _color(each))
                noise = "?" if each.noise_ns is None else text.duration(each.noise_ns)
                table.add_row(name, text.duration(each.before_ns), text.duration(each.after_ns), change, noise)
            notes = [f"{len(changes) - rows:,} more: see --rows."] * (len(changes) > rows)
            if any(each.noise_ns is None for each in changes[:rows]):
                notes.append("?: timed in a single step, so it may be chance.")
            table.caption = " ".join(notes)
            console.print()
            console.print(table)
    for note in comparison.notes:
        console.print(Text(f"Note: {note}", "yellow"))


def _color(change: Change) -> str:
    return "red" if change.change_ns > 0 else "green"
