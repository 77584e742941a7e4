"""Splits a torch.fx or torch.export program into stages that run. This module imports PyTorch."""

import copy
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stepstats.errors import InputError
from stepstats.graph import fx
from stepstats.graph.model import Graph
from stepstats.graph.node import FreshNames, Node

_EVERYWHERE = ("placeholder", "get_attr", "output")  # These kinds of node belong to no stage.


class Stage(NamedTuple):
    device: Any
    module: Any  # A GraphModule that takes `inputs` and returns a tuple of `outputs`. It holds only its own weights.
    inputs: tuple[str, ...]  # The names of the program's inputs, or of earlier stages' outputs.
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Stages:
    stages: tuple[Stage, ...]
    module: Any  # Runs them in turn, and is called as the original is.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def split(source: Any, devices: Mapping[str, Any], split_points: Sequence[str]) -> Stages:
    graph = Graph.of(source)
    if graph.origin is None:
        raise TypeError("only a graph from torch.fx or torch.export splits into stages: use partition")
    assigned = {node.name: node.device for node in graph if node.device}
    program = graph.to_fx() if isinstance(source, Graph) else source
    # As a module, an exported program holds its weights, and writes its changed buffers back.
    module = program.module() if isinstance(program, torch.export.ExportedProgram) else program
    graph = Graph.from_fx(module)
    calls = [node for node in graph if node.call.kind not in _EVERYWHERE]
    chosen = _by_split_points(calls, split_points) if split_points else _by_devices(calls, {**assigned, **devices})

    # The program's order is kept, since no edge shows what an in-place or a random op has to follow.
    runs = [
        (device, [node for node, _ in pairs])
        for device, pairs in itertools.groupby(zip(calls, chosen, strict=True), key=lambda pair: pair[1])
    ]
    consumers = graph.consumers()
    stages = tuple(_stage(graph, module, device, nodes, consumers) for device, nodes in runs)
    return Stages(stages, _chained(module, copy.deepcopy(module.graph) if module is program else module.graph, stages))


def _enclosing(node: Node) -> list[str]:
    """The paths of the modules around it, innermost first."""
    parts = fx.module_path(node).split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts), -1, -1)]


def _by_split_points(calls: list[Node], split_points: Sequence[str]) -> list[Any]:
    pending, stage, stages = set(split_points), 0, []
    for index, node in enumerate(calls):
        if reached := pending.intersection(_enclosing(node)):
            pending -= reached
            stage += index > 0
        stages.append(stage)
    if pending:
        raise InputError(f"no module named {min(pending)} runs in this graph")
    return stages


def _by_devices(calls: list[Node], devices: Mapping[str, Any]) -> list[Any]:
    """A node that is not named, itself or by a module, stays with the one before."""
    named = [next((devices[key] for key in (node.name, *_enclosing(node)) if key in devices), None) for node in calls]
    if (current := next((device for device in named if device is not None), None)) is None:
        raise InputError("no node has a device: name nodes or modules of this graph, or give split points")
    return [current := current if device is None else device for device in named]


def _stage(graph: Graph, root: Any, device: Any, nodes: list[Node], consumers: Mapping[str, list[str]]) -> Stage:
    inside, fx_graph, values = {node.name for node in nodes}, torch.fx.Graph(), {}
    needed = dict.fromkeys(name for node in nodes for name in node.producers() if name not in inside)
    inputs = tuple(name for name in needed if graph[name].call.kind != "get_attr")
    for name in inputs:
        values[name] = fx_graph.placeholder(name)
        values[name].meta = dict(graph[name].call.meta)
    for node in (*(graph[name] for name in needed if name not in values), *nodes):
        values[node.name] = fx.emit(fx_graph, node, values)
    outputs = tuple(node.name for node in nodes if not inside.issuperset(consumers.get(node.name, ())))
    fx_graph.output(tuple(values[name] for name in outputs))
    return Stage(device, torch.fx.GraphModule(root, fx_graph), inputs, outputs)


def _chained(root: Any, fx_graph: Any, stages: tuple[Stage, ...]) -> Any:
    """Rewrites the original's graph, which knows how the inputs and outputs are packed."""
    values = {node.name: node for node in fx_graph.nodes}
    originals, names = list(values.values()), FreshNames(dir(root))
    end = originals[-1]
    attributes = {node.target: operator.attrgetter(node.target)(root) for node in originals if node.op == "get_attr"}
    with fx_graph.inserting_before(end):
        for stage in stages:
            attributes[name := names.numbered("stage")] = stage.module
            results = fx_graph.create_node("call_module", name, tuple(values[each] for each in stage.inputs))
            for index, output in enumerate(stage.outputs):
                values[output] = fx_graph.call_function(operator.getitem, (results, index))
    end.args = torch.fx.node.map_arg(end.args, lambda node: values[node.name])
    for node in reversed(originals[:-1]):
        if node.op != "placeholder" and not node.users:
            fx_graph.erase_node(node)
    return torch.fx.GraphModule(attributes, fx_graph)
