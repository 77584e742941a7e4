"""`stepstats summary`."""

from collections.abc import Sequence
from pathlib import Path

import click

DEFAULT_ROWS = 40


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
@click.option("--rows", type=click.IntRange(1), default=DEFAULT_ROWS, show_default=True, help="Nodes in the table.")
def summary(inputs: Sequence[Path], as_json: bool, rows: int) -> None:
    """Show where the time and memory went.

    INPUT is a run folder, one of its logs, or a file of TensorFlow's RunMetadata or StepStats.
    """
    show_summary(inputs, as_json=as_json, rows=rows)


def show_summary(inputs: Sequence[Path], *, as_json: bool = False, rows: int = DEFAULT_ROWS) -> None:
    from collector import load, summarize

    result = summarize(load(*inputs))
    if as_json:
        import json

        click.echo(json.dumps(result, default=vars))
    else:
        from rich.console import Console

        from collector.ui.summary import print_summary

        print_summary(result, Console(highlight=False), node_rows=rows)
