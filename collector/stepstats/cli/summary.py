"""`stepstats summary`."""

import atexit
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

DEFAULT_ROWS = 40


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
@click.option("--rows", type=click.IntRange(1), default=DEFAULT_ROWS, show_default=True, help="Nodes in the table.")
@click.option("--graph", type=Path, help="A GraphDef for TensorFlow's files.")
@click.option("--op-log", type=Path, help="An OpLogProto, for the FLOPs of TensorFlow's nodes.")
@click.option("--scheduler", metavar="ADDRESS", help="Spread the ranks over this Dask cluster.")
def summary(inputs: Sequence[Path], as_json: bool, rows: int, **options: Any) -> None:
    """Show where the time and memory went, and what to do about it.

    INPUT is a run folder or one of its logs, PyTorch's traces, or TensorFlow's files.
    """
    gc.set_threshold(100_000)  # Looking through modules and names, here and at exit, takes a tenth of a short run.
    atexit.register(gc.freeze)
    show_summary(inputs, as_json=as_json, rows=rows, **options)


def show_summary(inputs: Sequence[Path], *, as_json: bool = False, rows: int = DEFAULT_ROWS, **options: Any) -> None:
    from stepstats.analysis.summary.scan import summarize_files
    from stepstats.ui.progress import progress_line

    with progress_line("Reading") as progress:
        result = summarize_files(*inputs, progress=progress, **options)
    if as_json:
        import json

        click.echo(json.dumps(result, default=vars))
    else:
        from rich.console import Console

        from stepstats.ui.summary import print_summary

        print_summary(result, Console(highlight=False), node_rows=rows)
