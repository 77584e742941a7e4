"""Runs a list of passes over one graph until nothing changes."""

import copy
import dataclasses
import time
from collections.abc import Sequence

from stepstats.errors import InputError
from stepstats.graph.functions import FunctionLibrary
from stepstats.graph.graphdef.bodies import Body, why_left_alone
from stepstats.graph.graphdef.facts import Facts
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.builtin import BuiltIn
from stepstats.graph.optimizer.config import OptimizerConfig
from stepstats.graph.optimizer.passes import Context, DeadlineExceeded, Pass
from stepstats.graph.optimizer.results import GraphResult, PassResult, Predictor, Size, does_the_same
from stepstats.graph.partition.signatures import Signatures
from stepstats.protos import AttrValue

TIMED_OUT = "stopped at the deadline"
_COLOCATION = b"loc:@"


class PassError(RuntimeError):
    """Raised when a pass fails, if `fail_on_errors` is set."""


def run_passes(
    graph: Graph, context: Context, passes: Sequence[tuple[str, Pass]], config: OptimizerConfig
) -> tuple[Graph, GraphResult]:
    """The graph must have its producers first, and so has the result."""
    predictor = Predictor(graph, context.costs)
    size = predictor.size(graph)
    result = GraphResult(context.function, size, size, ending=f"stopped after iteration {config.max_iterations}")
    finished: dict[str, Graph] = {}  # The graph on which each pass last failed or found nothing to do.
    for iteration in range(1, config.max_iterations + 1):
        if len(graph) < config.min_graph_nodes:
            result.ending = f"under the minimum of {config.min_graph_nodes} nodes"
            break
        at_start = graph
        for name, each in passes:
            if finished.get(name) is graph:
                continue
            record = PassResult(name, iteration, result.after, result.after, 0)
            context.notes, start = record.notes, time.perf_counter_ns()
            try:
                context.check_deadline()
                result.passes.append(record)
                new = _apply(each, graph, context)
            except DeadlineExceeded:
                if config.fail_on_errors:
                    raise
                record.notes.append("ran out of time, and was undone")
                new, result.ending = graph, TIMED_OUT
            except Exception as error:
                record.error = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                if config.fail_on_errors:
                    raise PassError(f"{name} failed: {record.error}") from error
                new = graph
            if new is not graph and _note_changes(record, graph, new):
                graph = new
                result.after = record.after = predictor.size(graph)
                if not isinstance(each, BuiltIn):
                    context.facts.signatures = Signatures(graph)  # It may have changed the library.
            else:
                finished[name] = graph
            record.time_ns = time.perf_counter_ns() - start
            if result.ending == TIMED_OUT:
                break
        if result.ending == TIMED_OUT:
            break
        if graph is at_start:
            result.ending = f"nothing changed in iteration {iteration}"
            break
    return (_with_whole_colocations(graph) if graph is not context.original else graph), result


def run_on_functions(
    graph: Graph,
    outer: Context,
    passes: Sequence[tuple[str, Pass]],
    config: OptimizerConfig,
    results: list[GraphResult],
) -> Graph:
    """Each function of the library has one turn, and so has any that a pass adds to it."""
    graph, library = graph.copy(), FunctionLibrary(graph.library)
    # It differentiates a body as that is written, so even a StopGradient there must stay.
    ops = {node.op for node in graph} | {node.op for each in library.functions.values() for node in each.node_def}
    is_differentiated = "SymbolicGradient" in ops
    signatures, names = outer.facts.signatures, list(library.functions)
    for name in names:  # It may grow on the way.
        function = library.functions[name]
        size = Size(len(function.node_def), sum(len(node.input) for node in function.node_def))
        result = GraphResult(name, size, size)
        try:
            outer.check_deadline()
            if reason := "the graph has a SymbolicGradient" if is_differentiated else why_left_alone(function):
                raise InputError(reason)
            body = Body(function, graph, signatures)
            context = Context(body.graph, body.keep, function=name, deadline=outer.deadline)
            context.facts = Facts(signatures, body.keep, ())
            optimized, record = run_passes(body.graph, context, passes, config)
            theirs = optimized.library.function if optimized.header is not graph.header else ()
            if added := [each for each in theirs if each.signature.name not in library.functions]:
                library.functions |= {each.signature.name: each for each in added}
                names += (each.signature.name for each in added)
                graph.set_library(library.to_message())
                body.signatures = signatures = Signatures(graph)
            if optimized is not body.graph:
                library.functions[name] = body.to_function(optimized)
            result = record
        except InputError as error:
            result.ending = f"left as it is: {error}"
        except DeadlineExceeded:
            if config.fail_on_errors:
                raise
            result.ending = TIMED_OUT
        results.append(result)
    graph.set_library(library.to_message())
    return graph


def _apply(each: Pass, graph: Graph, context: Context) -> Graph:
    if isinstance(each, BuiltIn):
        return each.run(graph, context) or graph
    # Its own copy of every message, so that the graph survives whatever it does.
    own = {node.name: node._replace(source=copy.deepcopy(node.source)) for node in graph}
    given = dataclasses.replace(graph, nodes=own, header=copy.deepcopy(graph.header))
    new = each.run(given, context)
    new = given if new is None else new
    if not isinstance(new, Graph):
        raise TypeError(f"a pass must return a Graph or None, not {type(new).__name__}")
    if lost := (context.keep | context.feeds) - new.nodes.keys():
        raise InputError(f"it removed {min(lost)}, which must be kept")
    if misfiled := [name for name, node in new.nodes.items() if not isinstance(node, Node) or node.name != name]:
        raise InputError(f"what it filed under {misfiled[0]} is no node of that name")
    new.check_edges()
    new.sort()
    if graph.origin is not None:
        new.to_fx()
    return new


def _note_changes(record: PassResult, old: Graph, new: Graph) -> bool:
    written, is_rewired, before = set(), False, old.nodes
    for name, node in new.nodes.items():
        if (previous := before.get(name)) is not node:
            if previous is None or not does_the_same(node, previous):
                written.add(name)
            elif (node.inputs, node.controls) != (previous.inputs, previous.controls):
                is_rewired = True
    record.written = frozenset(written)
    record.erased = frozenset((before.keys() - new.nodes.keys()) | (written & before.keys()))
    has_new_header = new.header is not old.header and new.header != old.header
    record.changed = bool(written or record.erased or is_rewired or has_new_header)
    return record.changed


def _with_whole_colocations(graph: Graph) -> Graph:
    """TensorFlow refuses a `_class` that names no node. Those that named a removed one now name one of themselves."""
    heirs: dict[bytes, bytes] = {}
    graph = graph.copy()
    for node in list(graph):
        if "_class" not in node.attr:
            continue
        groups, own = list(node.attr["_class"].list.s), _COLOCATION + node.name.encode()
        repaired = [
            heirs.setdefault(each, own)
            if each.startswith(_COLOCATION) and each.removeprefix(_COLOCATION).decode(errors="replace") not in graph
            else each
            for each in groups
        ]
        if repaired != groups:
            others = [each for each in dict.fromkeys(repaired) if each != own]
            value = AttrValue(list=AttrValue.ListValue(s=others)) if others else None
            graph.nodes[node.name] = node.with_attrs(_class=value)
    return graph
