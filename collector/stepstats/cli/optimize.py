"""`stepstats optimize`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepstats import text
from stepstats.cli.options import echo_remarks, json_option, launch_option
from stepstats.errors import InputError
from stepstats.trace.launches import LaunchChoice

if TYPE_CHECKING:
    from stepstats.analysis.costs.model import CostModel
    from stepstats.graph.optimizer.meta import MetaOptimizer
    from stepstats.protos import GraphDef


def _listed(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]


def _parameters(context: click.Context, parameter: click.Parameter, settings: Sequence[str]) -> dict[str, Any]:
    by_pass: dict[str, dict[str, Any]] = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        name, dot, key = key.rpartition(".")
        if not (dot and equals):
            raise click.BadParameter(f"{setting!r} is not like constant_folding.max_bytes=1000")
        try:
            by_pass.setdefault(name, {})[key] = json.loads(value)
        except (ValueError, RecursionError):
            by_pass[name][key] = value
    return by_pass


@click.command()
@click.argument("graph", type=Path)
@click.option(
    "--keep",
    multiple=True,
    required=True,
    metavar="NAME",
    help="A node that you fetch or run, and that must stay. May be repeated.",
)
@click.option(
    "-o", "--output", type=Path, required=True, help="The GraphDef to write. It is text if the name ends in .pbtxt."
)
@click.option(
    "--feed",
    "feeds",
    multiple=True,
    metavar="NAME",
    help="A node that you feed, other than a placeholder. May be repeated.",
)
@click.option(
    "--pass",
    "--passes",
    "passes",
    multiple=True,
    metavar="NAME",
    callback=_listed,
    help="Run only these passes, in this order.",
)
@click.option("--disable", multiple=True, metavar="NAME", callback=_listed, help="Do not run these passes.")
@click.option(
    "--set",
    "parameters",
    multiple=True,
    metavar="PASS.KEY=VALUE",
    callback=_parameters,
    help="Set a parameter of a pass. May be repeated.",
)
@click.option(
    "--costs",
    multiple=True,
    type=Path,
    metavar="INPUT",
    help="A recorded run of this graph, for the passes that use measured times. May be repeated.",
)
@click.option(
    "--iterations",
    "max_iterations",
    type=click.IntRange(1),
    default=10,
    help="Repeat the passes at most this many times.",
    show_default=True,
)
@click.option(
    "--min-nodes",
    "min_graph_nodes",
    type=int,
    default=4,
    help="Leave a graph or function unchanged if it has fewer nodes than this.",
    show_default=True,
)
@click.option(
    "--timeout",
    "timeout_s",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Stop after this long, and write the graph as it is by then.",
)
@click.option("--strict", is_flag=True, help="If a pass fails or time runs out, write nothing and exit with status 1.")
@json_option
@launch_option
def optimize(
    graph: Path,
    output: Path,
    keep: Sequence[str],
    feeds: Sequence[str],
    costs: Sequence[Path],
    launch: LaunchChoice,
    strict: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Rewrite a GraphDef so that it gives the same results with less work.

    NAME may be `node` or `node:0`. What the kept nodes do not need is removed, so keep the initializer too.

    The passes are pruning, implementation_selection, function_inlining, common_subexpressions, constant_folding,
    arithmetic and dependency. Grappler's names for them work too.
    """

    from stepstats.formats.inputs import sources
    from stepstats.formats.outputs import spare_inputs
    from stepstats.formats.tensorflow.files import read_graph

    optimizer = _optimizer(**options)
    spare_inputs(output, [graph, *sources(*costs)])
    message = read_graph(graph)
    model = _cost_model(costs, launch, {node.name for node in message.node}, graph) if costs else None
    try:
        result = optimizer.optimize(message, keep, feeds=feeds, costs=model)
    except InputError as error:
        raise InputError(f"{graph}: {error}") from error

    troubles = [*result.errors, *(["time ran out before all passes had run"] if result.timed_out else [])]
    if not (strict and troubles):
        _write(result.to_graph_def(), output)
    click.echo(json.dumps(result.to_json(), indent=1) if as_json else str(result))
    for trouble in troubles:
        click.echo(f"stepstats: {text.printable(trouble)}", err=True)
    if strict and troubles:
        raise SystemExit(1)


def _optimizer(passes: list[str], disable: list[str], **options: Any) -> "MetaOptimizer":
    from stepstats.graph.optimizer.builtin import BUILT_IN
    from stepstats.graph.optimizer.config import full_name
    from stepstats.graph.optimizer.meta import MetaOptimizer

    disabled = set(map(full_name, disable))
    return MetaOptimizer(passes=[name for name in passes or BUILT_IN if full_name(name) not in disabled], **options)


def _write(message: "GraphDef", output: Path) -> None:
    from stepstats.formats.files import format_suffix
    from stepstats.formats.tensorflow.files import write_message
    from stepstats.formats.tensorflow.messages import TEXT_SUFFIXES

    if format_suffix(output) in TEXT_SUFFIXES:
        size = len(serialized := message.SerializeToString())
        message = type(message).FromString(serialized)  # Protobuf's pure-Python form would keep the old size.
        message.DiscardUnknownFields()
        if len(message.SerializeToString()) != size:
            raise InputError(f"{output}: the graph has unknown fields, which text cannot hold: write a .pb file")
    write_message(message, output)


def _cost_model(inputs: Sequence[Path], launch: LaunchChoice, names: set[str], graph: Path) -> "CostModel":
    from stepstats.analysis.costs.model import CostModel
    from stepstats.analysis.prediction.excerpt import read_excerpts
    from stepstats.formats.reading import Reading

    model, reading = CostModel(), Reading(inputs, launch=launch, with_samples=False)
    for trace in read_excerpts(reading):
        model.add(trace)
    echo_remarks(reading.remarks())
    if not any(cost.name in names for cost in model):
        raise InputError(f"{inputs[0]}: measures no node of {graph}")
    return model
