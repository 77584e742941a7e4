"""Removes nodes that nothing uses, and merges those that compute the same thing."""

from collections.abc import Hashable
from typing import Any

import torch

from stepstats.graph import fx
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep
from stepstats.graph.pytorch.effects import Effects, function_name

_PLAIN = bool, int, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format


def prune(graph: Graph, context: Context) -> Graph:
    """A random op stays although nothing uses it: those after it would draw other numbers."""
    return Sweep(graph, context.check_deadline).finish(Effects(graph, context.keep).is_free, drop_all_unused=True)


def merge(graph: Graph, context: Context) -> Graph:
    sweep, effects = Sweep(graph, context.check_deadline), Effects(graph, context.keep)
    first_by_key: dict[Hashable, Node] = {}
    for node in sweep:
        if not effects.is_pure(node) and node.call.kind != "get_attr":
            continue
        # A module reads its own parameters too.
        reads_written = node.call.kind == "call_module" or any(effects.is_written(name) for name, _ in node.inputs)
        moment = effects.modes_before[node.name], effects.writes_before[node.name] if reads_written else 0
        key = _key(node, graph), node.device, node.controls, moment
        if (first := first_by_key.setdefault(key, node)) is node or node.name in context.keep:
            continue
        if node.call.kind == "get_attr" or effects.share(node.name, first.name):
            sweep.moved_outputs[node.name, 0] = first.name, 0
            sweep.moved_controls[node.name] = (first.name,)
            sweep.skip(node.name)
    return sweep.finish(effects.is_free)


def _key(node: Node, graph: Graph) -> Hashable:
    call = node.call
    if call.kind == fx.CONSTANT:
        return call.kind, id(call.target)
    args = tuple(_frozen(each, node) for each in call.args)
    is_commutative = function_name(node) in ("add", "mul") and not call.kwargs and len(args) == len(node.inputs) == 2
    if is_commutative and _have_one_layout([graph[name] for name, _ in node.inputs]):
        return call.kind, call.target, frozenset(args)
    return call.kind, call.target, args, _frozen(dict(sorted(call.kwargs.items())), node)


def _have_one_layout(operands: list[Node]) -> bool:
    """The result takes its strides from the first operand. And `+` on two lists does not commute at all."""
    values = [node.call.meta.get("val") for node in operands]
    return all(isinstance(value, torch.Tensor) and value.is_contiguous() for value in values)


def _frozen(value: Any, node: Node) -> object:
    """Return a hashable form that includes the type, because 1, 1.0 and True are equal but give different results."""
    if isinstance(value, fx.Input):
        return fx.Input, node.inputs[value.index]
    if isinstance(value, slice):
        return slice, _frozen((value.start, value.stop, value.step), node)
    if isinstance(value, dict):
        return dict, _frozen(tuple(value.items()), node)
    if isinstance(value, list | tuple):
        return isinstance(value, list), tuple(_frozen(each, node) for each in value)
    if isinstance(value, float | complex):
        return type(value), repr(value)
    return type(value), value if isinstance(value, _PLAIN) else id(value)
