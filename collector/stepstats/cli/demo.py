"""`stepstats demo`."""

import contextlib
import importlib.util
import tempfile
from pathlib import Path

import click

from stepstats import text
from stepstats.cli.summary import show_summary
from stepstats.errors import InputError


@click.command()
@click.option("-o", "--output", type=Path, help="Keep the run in this folder.")
@click.option("--steps", type=click.IntRange(1), default=150, show_default=True, help="How many steps to train for.")
def demo(output: Path | None, steps: int) -> None:
    """Train a small network under the profiler, and show the result.

    It runs on a GPU if CuPy can reach one, and else on NumPy.
    """
    from stepstats import StepStatsCollector
    from stepstats.cli import demo_network

    with contextlib.ExitStack() as cleanup:
        folder = output or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        arrays, hardware = demo_network.choose_array_module()
        network = demo_network.Network(arrays)
        click.echo(f"Training a {network.parameter_count:,}-parameter network on three spirals with {hardware}.")
        loss_before, _ = network.evaluate()
        with StepStatsCollector(folder, model=network) as stats:
            if stats.log_path is None:
                raise InputError(f"{folder}: cannot write a run there")
            network.train(stats, steps)
        loss, accuracy = network.evaluate()
        click.echo(f"Loss fell from {loss_before:.3f} to {loss:.3f}; {accuracy:.0%} of unseen points are right.\n")
        show_summary([stats.log_path])
    if importlib.util.find_spec("stepstats.cuda._native") is None:
        click.echo(
            "\nstepstats was installed without a C compiler, so it cannot trace a GPU's kernels. "
            "To have those, install it again where there is one."
        )
    if output:
        click.echo(f"\nThe run is in {text.printable(str(output))}. Try `stepstats summary` or `export` on it.")
