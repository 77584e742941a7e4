"""TensorFlow's messages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from collector.analysis.cost_model import CostModel, CostModelManager
from collector.analysis.exports.request import Request
from collector.errors import InputError
from collector.formats.op_graph import to_graph, to_op_log
from collector.formats.run_metadata import step_with_graph, to_run_metadata
from collector.formats.tensorflow_files import read_graph, write_message
from collector.trace.model import Trace

if TYPE_CHECKING:
    from collector.protos import CostGraphDef

_MAX_DEFAULT_RECORDS = 100_000  # A ProfileProto has several messages for each.


def write_profile(request: Request) -> None:
    from collector.analysis.profile import to_profile_proto

    traces = list(request.chosen_to_fit(_MAX_DEFAULT_RECORDS, spares_imported=True))
    write_message(to_profile_proto(traces), request.output)


def write_run_metadata(request: Request) -> None:
    traces = request.with_nodes()
    recorded = cost_model_of(traces)
    cost_graph = _cost_graph(request, traces, recorded)
    write_message(to_run_metadata(request.one_step(traces), recorded.gpus, cost_graph), request.output)


def write_cost_graph(request: Request) -> None:
    traces = request.with_nodes() if request.step is None else list(request.chosen())
    write_message(_cost_graph(request, traces, cost_model_of(traces)), request.output)


def write_graph(request: Request) -> None:
    trace, step = _step_with_graph(request)
    write_message(to_graph(step, cost_model_of([trace]).gpus(trace.process.rank)), request.output)


def write_op_log(request: Request) -> None:
    write_message(to_op_log(_step_with_graph(request)[1]), request.output)


def cost_model_of(traces: Sequence[Trace]) -> CostModel:
    model = CostModel()
    for trace in traces:
        model.add(trace)
    return model


def _step_with_graph(request: Request) -> tuple[Trace, Trace]:
    """One process, and one step of it."""
    traces = request.with_nodes()
    if len({trace.process.rank for trace in traces}) > 1:
        raise InputError(f"{request.name}: each rank has a graph of its own: choose one with --rank")
    trace = next((each for each in reversed(traces) if len(each.spans)), traces[-1])
    try:
        return trace, step_with_graph(trace, request.single_step())
    except IndexError as error:
        raise InputError(f"{request.name}: {error}") from error


def _cost_graph(request: Request, traces: Sequence[Trace], recorded: CostModel) -> "CostGraphDef":
    graph = read_graph(request.graph) if request.graph else None
    if graph is None and not any(trace.graphs for trace in traces):
        return recorded.cost_graph()
    if graph is not None and not any(node.name in recorded for node in graph.node):
        raise InputError(f"{request.graph}: none of its nodes was recorded")
    if graph is not None and len({trace.process.rank for trace in traces}) > 1:
        raise InputError(f"{request.graph}: one graph cannot hold the costs of several ranks: choose one with --rank")
    manager = CostModelManager()
    for trace in traces:
        manager.add(trace, graph)
    cost_graph = manager.cost_graph()
    if graph is not None and (left_out := {cost.name for cost in recorded} - {node.name for node in cost_graph.node}):
        request.remarks.append(f"{len(left_out):,} recorded nodes are not in {request.graph}, such as {min(left_out)}")
    return cost_graph
