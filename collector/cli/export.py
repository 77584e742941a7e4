"""`stepstats export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from collector import text
from collector.errors import InputError

if TYPE_CHECKING:
    from collector import CostModel, Trace
    from collector.protos import CostGraphDef, GraphDef, OpLogProto


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=Path)
@click.option(
    "--format", "format_name", type=click.Choice(["run-metadata", "cost-graph", "graph", "op-log"]), required=True
)
@click.option("-o", "--output", type=Path, required=True, help="Binary, or text if it ends in .pbtxt.")
@click.option("--step", type=int, help="Only this step; negative counts from the end.")
@click.option("--rank", type=click.IntRange(0), help="Only this rank.")
@click.option("--graph", type=Path, help="A GraphDef that gives the cost graph its nodes and edges.")
def export(
    inputs: Sequence[Path], format_name: str, output: Path, step: int | None, rank: int | None, graph: Path | None
) -> None:
    """Write one step as RunMetadata, a GraphDef or an OpLogProto, or the costs of all steps as a CostGraphDef.

    INPUT is a run folder, one of its logs, or a file of TensorFlow's RunMetadata or StepStats.
    """
    from collector import CostModel, load
    from collector.formats.run_metadata import to_run_metadata
    from collector.formats.runlog.frames import SUFFIX
    from collector.formats.tensorflow_files import write_message

    traces = [trace for trace in load(*inputs) if rank in (None, trace.process.rank)]
    if not any(len(trace.spans) or len(trace.device_events) for trace in traces):
        raise InputError(f"{inputs[0]}: no node or kernel was recorded" + ("" if rank is None else f" on rank {rank}"))
    sources = [source for source in (*inputs, graph) if source and source.exists()]
    if output.suffix == SUFFIX or (output.exists() and any(map(output.samefile, sources))):
        raise InputError(f"{output}: refusing to write over an input or a run log")
    for trace in traces:
        if trace.damaged_bytes:
            _tell(trace.notes[-1].body)

    if format_name in ("graph", "op-log"):
        write_message(_graph_or_op_log(traces, format_name, step, inputs[0]), output)
        return
    if format_name == "cost-graph" and step is not None:
        traces = _one_step(traces, step, inputs[0])
    recorded = CostModel()
    for trace in traces:
        recorded.add(trace)
    cost_graph = _cost_graph(traces, recorded, graph)
    if format_name == "cost-graph":
        write_message(cost_graph, output)
    else:
        write_message(to_run_metadata(_one_step(traces, step, inputs[0]), recorded.gpus, cost_graph), output)


def _tell(message: str) -> None:
    click.echo(f"stepstats: {text.printable(message)}", err=True)


def _graph_or_op_log(
    traces: "list[Trace]", format_name: str, step: int | None, source: Path
) -> "GraphDef | OpLogProto":
    from collector import CostModel
    from collector.formats.op_graph import to_graph, to_op_log
    from collector.formats.run_metadata import step_with_graph

    if len({trace.process.rank for trace in traces}) > 1:
        raise InputError(f"{source}: each rank has a graph of its own: choose one with --rank")
    trace = next((each for each in reversed(traces) if len(each.spans)), traces[-1])
    try:
        selected = step_with_graph(trace, step)
    except IndexError as error:
        raise InputError(f"{source}: {error}") from error
    if format_name == "op-log":
        return to_op_log(selected)
    model = CostModel()
    model.add(trace)
    return to_graph(selected, model.gpus(trace.process.rank))


def _cost_graph(traces: "list[Trace]", recorded: "CostModel", graph_path: Path | None) -> "CostGraphDef":
    from collector import CostModelManager
    from collector.formats.tensorflow_files import read_graph

    graph = read_graph(graph_path) if graph_path else None
    if graph is None and not any(trace.graphs for trace in traces):
        return recorded.cost_graph()
    if graph is not None and not any(node.name in recorded for node in graph.node):
        raise InputError(f"{graph_path}: none of its nodes was recorded")
    if graph is not None and len({trace.process.rank for trace in traces}) > 1:
        raise InputError(f"{graph_path}: one graph cannot hold the costs of several ranks: choose one with --rank")
    manager = CostModelManager()
    for trace in traces:
        manager.add(trace, graph)
    cost_graph = manager.cost_graph()
    if graph is not None and (left_out := {cost.name for cost in recorded} - {node.name for node in cost_graph.node}):
        _tell(f"{len(left_out):,} recorded nodes are not in {graph_path}, such as {min(left_out)}")
    return cost_graph


def _one_step(traces: "list[Trace]", step: int | None, source: Path) -> "list[Trace]":
    from collector.formats.run_metadata import select_step
    from collector.trace.model import IMPORTED, Level

    if len({trace.process.level == IMPORTED for trace in traces}) > 1:
        raise InputError(f"{source}: one step cannot come from both a run and TensorFlow's files")
    try:
        selected = select_step(traces, step)
    except IndexError as error:
        raise InputError(f"{source}: {error}") from error

    if missing := {trace.process.rank for trace in traces} - {trace.process.rank for trace in selected}:
        _tell(f"ranks without this step: {', '.join(map(str, sorted(missing)))}")
    for number, level in selected[0].steps.rows("number", "level"):
        ops_steps = traces[0].steps["number"][traces[0].steps["level"] == Level.OPS]
        if level == Level.OPS:
            _tell(f"step {number} was at level ops, which inflates host times")
        elif step is None:
            _tell(
                f"chose step {number}"
                + (f"; --step {ops_steps[-1]} has ops and memory by node" if len(ops_steps) else "")
            )
    return selected
