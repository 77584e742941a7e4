"""`stepstats export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from collector.errors import InputError


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option("--format", "format_name", type=click.Choice(["run-metadata", "cost-graph"]), required=True)
@click.option("-o", "--output", type=Path, required=True, help="Binary, or text if it ends in .pbtxt.")
@click.option(
    "--step",
    type=int,
    help="The step for run-metadata; negative counts from the end. Default: the last of the most detailed.",
)
@click.option("--graph", type=Path, help="A GraphDef that gives the cost graph its nodes and edges.")
def export(inputs: Sequence[Path], format_name: str, output: Path, step: int | None, graph: Path | None) -> None:
    """Write one step as RunMetadata, or all steps as a CostGraphDef.

    INPUT is a run folder, one of its logs, or a file of TensorFlow's RunMetadata or StepStats.
    """
    from collector import CostModelManager, load
    from collector.formats.run_metadata import select_step, to_run_metadata
    from collector.formats.runlog.frames import SUFFIX
    from collector.formats.tensorflow_files import read_graph, write_message

    traces = load(*inputs)
    graph_def = read_graph(graph) if graph else None
    sources = [*inputs, graph] if graph else inputs
    if output.suffix == SUFFIX or (output.exists() and any(map(output.samefile, sources))):
        raise InputError(f"{output}: refusing to write over an input or a run log")

    manager = CostModelManager()
    for trace in traces:
        manager.add(trace, graph_def)
    if format_name == "cost-graph":
        write_message(manager.cost_graph(), output)
        return
    try:
        ranks = select_step(traces, step)
    except IndexError as error:
        raise InputError(f"{inputs[0]}: {error}") from error
    write_message(to_run_metadata(ranks, manager.gpus, manager.cost_graph()), output)
