"""`stepstats diff`."""

import re
import sys
from pathlib import Path

import click

from stepstats.cli.options import json_option, launch_choice
from stepstats.errors import InputError
from stepstats.trace.launches import LaunchChoice

FAILED_GATE = 1


@click.command()
@click.argument("before", metavar="A", type=Path)
@click.argument("after", metavar="B", type=Path)
@click.option(
    "--fail-over",
    metavar="PERCENT",
    help="Exit with status 1 if B's step is slower than A's by more than this, such as 5%.",
)
@click.option(
    "--launch",
    "launches",
    type=launch_choice,
    multiple=True,
    metavar="N|all",
    help="Which launch of each run folder to use. Give it twice for A's and then B's.  [default: the latest]",
)
@json_option
@click.option(
    "--rows", type=click.IntRange(1), default=8, show_default=True, help="How many changes to list in each table."
)
def diff(
    before: Path, after: Path, fail_over: str | None, launches: tuple[LaunchChoice, ...], as_json: bool, rows: int
) -> None:
    """Compare two runs, by step time, phase, module and kernel.

    A is the run before a change, and B is the run after it. Each is a run folder or a trace.
    """
    if len(launches) > 2:
        raise click.UsageError("give --launch once for both runs, or twice for A and B")
    launch = (launches[0], launches[-1]) if launches else None
    limit = None if fail_over is None else _share(fail_over)
    from stepstats.analysis.comparison import compare
    from stepstats.ui.progress import progress_line

    with progress_line("Reading") as progress:
        comparison = compare(before, after, launch=launch, progress=progress)
    if as_json:
        import json

        click.echo(json.dumps(comparison, default=vars))
    else:
        from rich.console import Console

        from stepstats.ui.comparison import print_comparison

        print_comparison(comparison, Console(highlight=False), rows=rows)
    if limit is not None and comparison.is_slower_by(limit):
        click.echo(f"stepstats: the step is {comparison.change:.1%} slower, which is over {fail_over}", err=True)
        sys.exit(FAILED_GATE)


def _share(percent: str) -> float:
    """Without its sign, 0.05 could mean either of two limits."""
    if not (match := re.fullmatch(r"([0-9]*\.?[0-9]+) ?%|([1-9][0-9]*(?:\.[0-9]+)?|0)", percent)):
        raise InputError(f"--fail-over {percent}: give a percentage, such as 5% or 0.5%")
    return float(match[1] or match[2]) / 100
