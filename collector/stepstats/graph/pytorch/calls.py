"""Calls in a PyTorch graph: inlining traced submodules, choosing implementations, and finding their measured times."""

import inspect
import operator
import re
from collections import Counter, defaultdict
from typing import Any

import torch

from stepstats.analysis.costs.model import CostModel
from stepstats.graph import fx
from stepstats.graph.implementations.interface import Interface
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep
from stepstats.graph.pytorch.effects import function_name

_HOOKS = re.compile(r"_(forward|backward)(_pre)?_hooks")
_RECORDED_OP = re.compile(r"(?P<scope>(?:[^/]+/)*?)aten\.(?P<op>\w+?)(?:_\d+)?(?:/|$)")


def inline(graph: Graph, context: Context, max_added_nodes: int) -> Graph:
    """A submodule that is itself a GraphModule gives way to its nodes. Each round takes one level."""
    root, limit = fx.module_of(graph.origin), len(graph) + max_added_nodes
    while True:
        sweep, consumers = Sweep(graph, context.check_deadline), graph.consumers()
        order: list[str] = []  # The body takes the call's place: its effects must stay in their order.
        taken_apart: set[str] = set()
        for node in sweep:
            module = root.get_submodule(node.call.target) if node.call.kind == "call_module" else None
            if node.name in taken_apart:
                continue
            is_plain = isinstance(module, torch.fx.GraphModule) and node.name not in context.keep and not node.controls
            users = [graph[name] for name in consumers[node.name]]
            if is_plain and len(sweep.nodes) < limit and (added := _expand(sweep, node, module, users, context)):
                order += added[0]
                taken_apart.update(added[1])
            else:
                order.append(node.name)
        if order == list(graph.nodes):
            return graph
        graph = Graph({name: sweep.nodes[name] for name in order}, graph.header, graph.origin)


def _expand(
    sweep: Sweep, call: Node, module: Any, users: list[Node], context: Context
) -> tuple[list[str], list[str]] | None:
    """The new nodes, and the users that only picked one of its results. None if it cannot be done."""
    body = Graph.from_fx(module)
    parameters = [node for node in body if node.call.kind == "placeholder"]
    signature = inspect.signature(module.forward)
    # torch.export's modules pack their arguments and results in ways of their own.
    is_packed = "pytree" in module.code or [node.call.target for node in parameters] != list(signature.parameters)
    if is_packed or any(hooks for key, hooks in vars(module).items() if _HOOKS.fullmatch(key)):
        return None
    try:
        bound = signature.bind(*call.call.args, **call.call.kwargs)
    except TypeError:
        return None
    bound.apply_defaults()

    output = next(node for node in body if node.call.kind == "output")
    returned, picks = output.call.args[0], {call.name: output.call.args[0]}
    if isinstance(returned, list | tuple):
        keys: list[Any] = [user.call.args[1] if user.call.target is operator.getitem else None for user in users]
        if not all(type(key) is int and -len(returned) <= key < len(returned) for key in keys):
            return None
        picks = {user.name: returned[key] for user, key in zip(users, keys, strict=True)}
    values: dict[str, Any] = {
        node.name: _with_references(bound.arguments[node.call.target], call) for node in parameters
    }
    for name, result in picks.items():
        source = output.inputs[result.index][0] if isinstance(result, fx.Input) else None
        if source is None or name in context.keep or not isinstance(values.get(source, _Ref("")), _Ref):
            return None

    added = []
    for node in body:
        if node.call.kind not in ("placeholder", "output"):
            name = sweep.names.like(f"{call.name}_{node.name}")
            added.append(sweep.put(_moved(node, name, call, values)).name)
            values[node.name] = _Ref(name)
    for name, result in picks.items():
        sweep.moved_outputs[name, 0] = values[output.inputs[result.index][0]].name, 0
    return added, list(picks)


class _Ref:
    """A node of the outer graph, among arguments."""

    def __init__(self, name: str) -> None:
        self.name = name


def _with_references(value: Any, owner: Node) -> Any:
    return torch.fx.node.map_aggregate(
        value, lambda each: _Ref(owner.inputs[each.index][0]) if isinstance(each, fx.Input) else each
    )


def _moved(node: Node, name: str, call: Node, values: dict[str, Any]) -> Node:
    inputs: list[tuple[str, int]] = []

    def mark(each: Any) -> Any:
        if isinstance(each, _Ref):
            inputs.append((each.name, 0))
            return fx.Input(len(inputs) - 1)
        return each

    args, kwargs = torch.fx.node.map_aggregate(node.call.arguments(lambda index: values[node.inputs[index][0]]), mark)
    is_attribute = node.call.kind in ("call_module", "get_attr")
    target = f"{call.call.target}.{node.call.target}" if is_attribute else node.call.target
    return Node(
        name, node.op, tuple(inputs), (), call.device, call=node.call._replace(target=target, args=args, kwargs=kwargs)
    )


def select(graph: Graph, context: Context) -> Graph:
    """A call to an interface goes straight to the candidate that was chosen for the example values in `meta`.

    With no such choice it stays, and chooses when it runs, unless it has a device that a candidate prefers.
    """
    sweep = Sweep(graph, context.check_deadline)
    for node in sweep:
        if isinstance(interface := node.call.target, Interface):
            examples = [graph[name].call.meta.get("val") for name, _ in node.inputs]
            chosen = None
            if all(example is not None for example in examples):
                args, kwargs = node.call.arguments(examples.__getitem__)
                chosen = interface.known_choice(*args, **kwargs)
            if (chosen := chosen or interface.preferring(node.device)) is not None:
                call = node.call._replace(target=chosen.function)
                sweep.put(node._replace(op=f"{interface.name}.{chosen.name}", call=call))
    return sweep.finish(lambda node: False)


def node_times(graph: Graph, costs: CostModel) -> dict[str, float]:
    """A recorded run knows modules and ops, not fx's names. The nodes of one module and op share its time.

    That includes the backward pass, which is recorded under its forward op.
    """
    own: defaultdict[str, Counter[str]] = defaultdict(Counter)  # By module, then by op.
    nested = Counter[str]()
    for cost in costs:
        if match := _RECORDED_OP.match(cost.name):
            scopes = match["scope"].split("/")[:-1]
            own[".".join(scopes)][match["op"]] += cost.time.p50_ns
            nested.update({".".join(scopes[: depth + 1]): cost.time.p50_ns for depth in range(len(scopes))})
    calls: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in graph:
        if node.call.kind.startswith("call_"):
            calls[fx.module_path(node)]["" if node.call.kind == "call_module" else function_name(node)].append(
                node.name
            )

    times: dict[str, float] = {name: costs[name].time.p50_ns for name in graph.nodes if name in costs}
    for module, by_op in calls.items():
        totals = {"": nested.get(module), **own[module]}
        # `linear` is recorded as its parts. If it alone is unaccounted for, they must be its.
        if len(unmatched := by_op.keys() - totals.keys()) == 1:
            totals[unmatched.pop()] = sum(time for op, time in own[module].items() if op not in by_op)
        for op, names in by_op.items():
            if total := totals.get(op):
                times |= {name: total / len(names) for name in names if name not in times}
    return times
