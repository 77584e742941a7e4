"""`stepstats predict`."""

from collections.abc import Sequence
from pathlib import Path

import click

from stepstats.cli.options import INPUT_HELP, inputs_argument, json_option, launch_option
from stepstats.trace.launches import LaunchChoice

DEFAULT_ROWS = 15


def _factors(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> dict[str, float]:
    factors: dict[str, float] = {}
    for value in values:
        name, _, number = value.rpartition("=")
        try:
            factor = float(number.removesuffix("x") if name else "")
        except ValueError:
            raise click.BadParameter(f"{value!r} is not a name and a factor, such as encoder=2") from None
        factors[name] = factors.get(name, 1) * factor
    return factors


@click.command(epilog=INPUT_HELP)
@inputs_argument
@launch_option
@click.option(
    "--faster",
    metavar="NAME=FACTOR",
    multiple=True,
    callback=_factors,
    help="Suppose that a node, module, op, phase or kernel is FACTOR times as fast. May be repeated.",
)
@click.option(
    "--faster-kernels",
    metavar="NAME=FACTOR",
    multiple=True,
    callback=_factors,
    help="Suppose that the kernels of NAME are FACTOR times as fast, and its host time is unchanged.",
)
@click.option("--no-input-wait", is_flag=True, help="Suppose that every batch is ready when it is needed.")
@click.option("--no-launch-cost", is_flag=True, help="Suppose that the step is replayed as a CUDA graph.")
@click.option(
    "--faster-links",
    metavar="FACTOR",
    type=float,
    default=1,
    help="Suppose that collectives and copies between devices are FACTOR times as fast.",
)
@click.option("--placement", type=Path, help="Suppose the placement in this file, from `stepstats place --json`.")
@click.option("--step", type=click.IntRange(0), help="Predict for this step, and not for a typical one.")
@json_option
@click.option(
    "--rows",
    type=click.IntRange(1),
    default=DEFAULT_ROWS,
    show_default=True,
    help="How many parts of the critical path to list.",
)
def predict(
    inputs: Sequence[Path],
    faster: dict[str, float],
    faster_kernels: dict[str, float],
    no_input_wait: bool,
    no_launch_cost: bool,
    faster_links: float,
    placement: Path | None,
    step: int | None,
    launch: LaunchChoice,
    as_json: bool,
    rows: int,
) -> None:
    """Predict the step time after a change, and show the step's critical path."""
    from stepstats.analysis.prediction import predict_files

    has_others = faster or faster_kernels or no_input_wait or no_launch_cost or faster_links != 1 or step is not None
    if placement and has_others:
        raise click.UsageError(
            "--placement has a model of its own, and cannot be combined with other changes or --step"
        )
    result = predict_files(
        *inputs,
        faster=faster,
        faster_kernels=faster_kernels,
        no_input_wait=no_input_wait,
        no_launch_cost=no_launch_cost,
        faster_links=faster_links,
        step=step,
        launch=launch,
    )
    if placement:
        from stepstats.graph.placement import load_first_rank, predict_placement

        result = result.instead("this placement", predict_placement(load_first_rank(*inputs, launch=launch), placement))

    if as_json:
        import json

        click.echo(json.dumps(result, default=vars))
    else:
        from rich.console import Console

        from stepstats.ui.prediction import print_prediction

        print_prediction(result, Console(highlight=False), rows=rows)
