"""`stepstats doctor`."""

import sys
from pathlib import Path

import click

from stepstats.errors import InputError

FOUND_A_PROBLEM = 1

_SECONDS = click.FloatRange(0, 86400, min_open=True)


@click.command()
@click.argument("names", metavar="[CHECK]...", nargs=-1)
@click.option("--all", "with_slow", is_flag=True, help="Also run the checks that take minutes.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, and the progress on standard error.")
@click.option("--save", metavar="DIR", type=Path, help="Keep the report, CUPTI's buffers and the run logs there.")
@click.option("--timeout", metavar="SECONDS", type=_SECONDS, help="The time limit of each check.  [default: 30 to 150]")
@click.option("--deadline", metavar="SECONDS", type=_SECONDS, help="The time limit of all checks together.")
def doctor(
    names: tuple[str, ...],
    with_slow: bool,
    as_json: bool,
    save: Path | None,
    timeout: float | None,
    deadline: float | None,
) -> None:
    """Show what this machine has, and check that recording gives known answers on it."""
    from stepstats.doctor.examination import Examination, choose_checks
    from stepstats.doctor.processes import exit_in_order_on_signals

    checks = choose_checks(names, with_slow=with_slow)
    examination = Examination(checks, save and _empty_folder(save.expanduser()), timeout, deadline)
    exit_in_order_on_signals()
    for result in examination.run():
        if result.name == checks[0].name:
            click.echo(err=as_json)
        click.echo("\n".join(result.lines()), err=as_json)
    click.echo(f"\n{examination.conclusion()}", err=as_json)
    if as_json:
        click.echo(examination.to_json())
    if not examination.is_healthy:
        sys.exit(FOUND_A_PROBLEM)


def _empty_folder(folder: Path) -> Path:
    """It is meant to be sent to others, so it must not mix with files that are already there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"{folder}: --save needs a new or empty folder")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from error
    return folder
