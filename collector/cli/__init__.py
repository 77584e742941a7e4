"""The `stepstats` command. Each command imports what it needs when it runs, which keeps --help quick."""

import sys

import click

from collector import text
from collector.cli.daemon import daemon
from collector.cli.demo import demo
from collector.cli.diff import diff
from collector.cli.export import export
from collector.cli.optimize import optimize
from collector.cli.partition import partition
from collector.cli.place import place
from collector.cli.predict import predict
from collector.cli.report import report
from collector.cli.run import run
from collector.cli.summary import summary
from collector.cli.top import top
from collector.cli.trace import trace
from collector.cli.view import view
from collector.errors import InputError

BAD_INPUT = 2


@click.group(
    commands=[demo, run, top, daemon, trace, summary, view, diff, report, export, optimize, partition, place, predict],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="stepstats")
def stepstats() -> None:
    """See where each training step's time and memory go."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        stepstats(prog_name="stepstats")
    except InputError as error:
        click.echo(f"stepstats: {text.printable(str(error))}", err=True)
        sys.exit(BAD_INPUT)
