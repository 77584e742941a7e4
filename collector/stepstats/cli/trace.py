"""`stepstats trace`."""

import time
from pathlib import Path

import click

from stepstats.errors import InputError
from stepstats.formats.runlog import coordination
from stepstats.formats.runlog.spool import REQUEST_COUNT

_PATIENCE_SECONDS = 2


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.option(
    "--steps",
    type=click.IntRange(1, coordination.MAX_TRACED_STEPS),
    default=3,
    show_default=True,
    help="How many steps to record in detail.",
)
@click.option(
    "--level",
    type=click.Choice(["kernels", "ops"]),
    help="What to record in those steps. By default the first has ops, and the others have kernels if there is a GPU.",
)
def trace(folder: Path, steps: int, level: str | None) -> None:
    """Record the next steps of a running job in detail.

    DIR is the job's run folder. These steps do not keep to the overhead budget.
    """
    from stepstats.formats.runlog.frames import SUFFIX

    running = [log for log in folder.glob(f"*{SUFFIX}") if coordination.is_locked(log) is not False]
    if not running:
        raise InputError(f"{folder}: no job is running there")
    try:
        counts = {log: coordination.spool_counter(log, REQUEST_COUNT) for log in running}
        coordination.write_request(folder, steps, level or "auto")
        # The jobs on this machine show when they have heard, so their very next step is then a detailed one.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for log, count in counts.items():
            while (
                count is not None
                and coordination.spool_counter(log, REQUEST_COUNT) == count
                and time.monotonic() < deadline
            ):
                time.sleep(0.02)
    except OSError as error:
        raise InputError(f"{folder}: cannot write {coordination.TRACE_REQUEST} there: {error.strerror}") from error
    click.echo(f"stepstats: asked {len(running)} running {'job' if len(running) == 1 else 'jobs'}", err=True)
