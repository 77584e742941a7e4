"""`stepstats trace`."""

import os
from pathlib import Path

import click

from stepstats.errors import InputError
from stepstats.formats.runlog import board


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--steps", type=click.IntRange(1, board.MAX_TRACED_STEPS), default=3, show_default=True)
@click.option("--level", type=click.Choice(["kernels", "ops"]), help="[default: ops, and then kernels with a GPU]")
def trace(folder: Path, steps: int, level: str | None) -> None:
    """Ask each running job of a run to raise its next steps, whatever they cost."""
    from stepstats.formats.runlog.frames import SUFFIX

    running = [log for log in folder.glob(f"*{SUFFIX}") if board.is_locked(log) is not False]
    if not running:
        raise InputError(f"{folder}: no job is running there")
    draft = folder / f"{board.TRACE_REQUEST}.{os.getpid()}"
    try:
        draft.write_text(f"{steps} {level or 'auto'}\n")
        draft.replace(folder / board.TRACE_REQUEST)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    click.echo(f"stepstats: asked {len(running)} running {'job' if len(running) == 1 else 'jobs'}", err=True)
