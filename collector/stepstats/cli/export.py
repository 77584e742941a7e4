"""`stepstats export`."""

import gc
from collections.abc import Sequence
from pathlib import Path

import click

from stepstats import text

FORMATS = "perfetto chrome pprof tensorboard parquet profile run-metadata cost-graph graph op-log".split()  # noqa: SIM905


def _steps(context: click.Context, parameter: click.Parameter, value: str | None) -> int | slice | None:
    if value is None:
        return None
    first, colon, end = value.partition(":")
    try:
        return slice(*(int(bound) if bound else None for bound in (first, end))) if colon else int(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is neither a number nor a range such as 10:20") from None


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option("--format", "format_name", type=click.Choice(FORMATS), required=True)
@click.option("-o", "--output", type=Path, required=True, help="A file, or for tensorboard and parquet a folder.")
@click.option(
    "--step",
    metavar="N|FIRST:END",
    callback=_steps,
    help="One step, or those from FIRST to before END. Negative counts from the end, and : is all.",
)
@click.option("--rank", type=click.IntRange(0), help="Only this rank.")
@click.option("--graph", type=Path, help="The GraphDef that was run.")
@click.option("--op-log", type=Path, help="Its OpLogProto: FLOPs, types and call stacks.")
def export(
    inputs: Sequence[Path],
    format_name: str,
    output: Path,
    step: int | slice | None,
    rank: int | None,
    graph: Path | None,
    op_log: Path | None,
) -> None:
    """Write a run for another tool: a timeline, a flame graph, TensorBoard, SQL, or TensorFlow's messages.

    INPUT is a run folder, TensorFlow's files, or PyTorch traces. A file whose name ends in .gz is gzipped,
    and TensorFlow's messages are text if it ends in .pbtxt.
    """
    from stepstats import exports
    from stepstats.ui.progress import progress_line

    gc.set_threshold(1_000_000)  # Names are many and live to the end, so looking through them is wasted.
    with progress_line("Exporting") as progress:
        remarks = exports.export(
            inputs, format_name, output, step=step, rank=rank, graph=graph, op_log=op_log, progress=progress
        )
    for remark in remarks:
        click.echo(f"stepstats: {text.printable(remark)}", err=True)
