"""`stepstats export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from stepstats.cli.options import INPUT_HELP, echo_remarks, graph_option, inputs_argument, launch_option, op_log_option
from stepstats.trace.launches import LaunchChoice

FORMATS = "perfetto chrome pprof tensorboard parquet profile run-metadata cost-graph graph op-log".split()  # noqa: SIM905


def _steps(context: click.Context, parameter: click.Parameter, value: str | None) -> int | slice | None:
    if value is None:
        return None
    first, colon, end = value.partition(":")
    try:
        return slice(*(int(bound) if bound else None for bound in (first, end))) if colon else int(value)
    except ValueError:
        raise click.BadParameter(f"{value!r} is neither a number nor a range such as 10:20") from None


@click.command(epilog=INPUT_HELP)
@inputs_argument
@launch_option
@click.option("--format", "format_name", type=click.Choice(FORMATS), required=True, help="The format to write.")
@click.option(
    "-o", "--output", type=Path, required=True, help="The file to write, or the folder for tensorboard and parquet."
)
@click.option(
    "--step",
    metavar="N|FIRST:END",
    callback=_steps,
    help="Export step N, or steps FIRST to before END. A negative number counts from the end, and : means all.",
)
@click.option("--rank", type=click.IntRange(0), help="Export only this rank.")
@graph_option
@op_log_option
def export(
    inputs: Sequence[Path],
    format_name: str,
    output: Path,
    step: int | slice | None,
    rank: int | None,
    launch: LaunchChoice,
    graph: Path | None,
    op_log: Path | None,
) -> None:
    """Write a run for another tool: a timeline, a flame graph, TensorBoard, SQL, or TensorFlow's messages.

    The output is gzipped if its name ends in .gz. TensorFlow's messages are written as text if it ends in .pbtxt.
    """
    from stepstats import exports
    from stepstats.ui.progress import progress_line

    with progress_line("Exporting") as progress:
        remarks = exports.export(
            inputs,
            format_name,
            output,
            step=step,
            rank=rank,
            launch=launch,
            graph=graph,
            op_log=op_log,
            progress=progress,
        )
    echo_remarks(remarks)
