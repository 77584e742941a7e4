"""`stepstats report`."""

from collections.abc import Sequence
from pathlib import Path

import click


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option("-o", "--output", metavar="OUT.html", required=True, type=Path, help="The page to write.")
@click.option("--step", "steps", type=click.IntRange(0), multiple=True, help="Draw this step. Can be repeated.")
@click.option("--rank", "ranks", type=click.IntRange(0), multiple=True, help="Draw this rank's steps. Can be repeated.")
@click.option("--title", help="The page's heading. By default, the names of the inputs without their folders.")
@click.option("--graph", type=Path, help="A GraphDef for TensorFlow's files.")
@click.option("--op-log", type=Path, help="An OpLogProto for TensorFlow's files.")
def report(
    inputs: Sequence[Path],
    output: Path,
    steps: Sequence[int],
    ranks: Sequence[int],
    title: str | None,
    graph: Path | None,
    op_log: Path | None,
) -> None:
    """Write one HTML page that opens offline.

    INPUT is a run folder, a PyTorch trace, a file of TensorFlow's, or a folder of those.
    """
    from stepstats.text import printable, size
    from stepstats.ui.progress import progress_line
    from stepstats.ui.report import write_report

    with progress_line("Reading") as progress:
        written = write_report(
            *inputs, output=output, steps=steps, ranks=ranks, title=title, graph=graph, op_log=op_log, progress=progress
        )
    click.echo(f"Wrote {printable(str(output))} ({size(written)})", err=True)
