"""`stepstats top`."""

import contextlib
import time
from pathlib import Path

import click

from stepstats.cli.options import echo_remarks, launch_option
from stepstats.errors import InputError
from stepstats.trace.launches import LaunchChoice

_REFRESH_SECONDS = 0.5
_PIPED_SECONDS = 2


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--once", is_flag=True, help="Show the run as it stands, and exit.")
@launch_option
def top(folder: Path, once: bool, launch: LaunchChoice) -> None:
    """Watch a run while it trains.

    DIR is the run folder. If the output is not a terminal, plain lines are printed until the run ends.
    """
    from rich.console import Console
    from rich.live import Live

    from stepstats.live.viewer import Viewer
    from stepstats.ui.top import alert_line, progress_line, screen

    if not folder.is_dir():
        raise InputError(f"{folder}: {'not a folder' if folder.exists() else 'No such file or directory'}")
    viewer, console = Viewer(folder, launch), Console(highlight=False)
    with contextlib.suppress(KeyboardInterrupt):
        if once:
            console.print(screen(viewer.status(), console.width, console.height if console.is_terminal else 50))
        elif console.is_terminal:
            with Live(console=console, screen=True, auto_refresh=False) as live:
                while True:
                    current = viewer.status(within_seconds=_REFRESH_SECONDS)
                    live.update(screen(current, console.width, console.height), refresh=True)
                    time.sleep(0 if current.is_behind else _REFRESH_SECONDS)
        else:
            printed: set[str] = set()
            while True:
                current = viewer.status()
                lines = [*map(alert_line, current.alerts), progress_line(current)]
                for line in lines:
                    if line not in printed:
                        click.echo(line)
                echo_remarks(message for message in current.messages if message not in printed)
                printed = {*lines, *current.messages}
                if viewer.has_ended(current):
                    return
                time.sleep(_PIPED_SECONDS)
