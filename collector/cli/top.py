"""`stepstats top`."""

import contextlib
import time
from pathlib import Path

import click

from collector.errors import InputError

_REFRESH_SECONDS = 0.5
_PIPED_SECONDS = 2


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--once", is_flag=True, help="Show the run as it stands, and exit.")
def top(folder: Path, once: bool) -> None:
    """Watch a run. Piped, it prints plain lines until the run ends."""
    from rich.console import Console
    from rich.live import Live

    from collector.live.run import Run
    from collector.live.status import status
    from collector.ui.top import alert_line, progress_line, screen

    if not folder.is_dir():
        raise InputError(f"{folder}: {'not a folder' if folder.exists() else 'No such file or directory'}")
    run, console = Run(folder), Console(highlight=False)

    def catch_up() -> None:
        run.poll()
        while run.is_behind:
            run.poll()
        run.poll()  # Only a log that has stopped growing shows whether its job is alive.

    with contextlib.suppress(KeyboardInterrupt):
        if once:
            catch_up()
            console.print(screen(status(run), console.width, console.height if console.is_terminal else 50))
        elif console.is_terminal:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                while True:
                    catch_up()
                    live.update(screen(status(run), console.width, console.height), refresh=True)
                    time.sleep(_REFRESH_SECONDS)
        else:
            printed: set[str] = set()
            while True:
                catch_up()
                current = status(run)
                for line in (*map(alert_line, current["alerts"]), progress_line(current)):
                    if line not in printed:
                        click.echo(line)
                printed = {*map(alert_line, current["alerts"]), progress_line(current)}
                if run.jobs and all(job.state != "running" for job in run.jobs.values()):
                    return
                time.sleep(_PIPED_SECONDS)
