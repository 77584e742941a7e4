"""Computes once what depends on no input, parameter or buffer: masks, position tables and the like."""

import operator
import re
from typing import Any

import torch

from stepstats.graph import fx
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep
from stepstats.graph.pytorch.effects import Effects, function_name

# The names that tracing gives to a tensor that `forward` made from literals, and that we give to ours.
_LITERAL = re.compile(r"(_tensor_constant|folded_constant_|lifted_tensor_)\d+")
_UNDER_AUTOCAST = ("mm", "matmul", "linear", "conv", "einsum")  # A caller's autocast changes the dtypes of these.
_MAX_SWEEP_BYTES = 512 << 20


def fold(graph: Graph, context: Context, max_bytes: int, max_growth_bytes: int) -> Graph:
    sweep, effects = Sweep(graph, context.check_deadline), Effects(graph, context.keep)
    values, room = _literals(graph, effects), _MAX_SWEEP_BYTES
    for node in sweep:
        is_call = node.call.kind in ("call_function", "call_method") and effects.is_free(node) and not node.controls
        if not is_call or effects.modes_before[node.name] or effects.is_written(node.name):
            continue
        if room < 0 or not all(name in values for name, _ in node.inputs):
            continue
        if any(part in function_name(node) for part in _UNDER_AUTOCAST):
            continue
        inputs = [values[name] for name, _ in node.inputs]
        limit = min(max_bytes, sum(map(_bytes, inputs)) + max_growth_bytes)
        try:
            if _bytes(_call(node, inputs, dry=True)) > limit:
                continue
            values[node.name] = value = _call(node, inputs, dry=False)
        except Exception:  # Its size depends on the values, or it will fail when the graph runs too.
            continue
        room -= _bytes(value)
        # A caller may write to what it is handed, so that must be made anew each time.
        if isinstance(value, torch.Tensor) and not value.requires_grad and not effects.escapes(node.name):
            meta = {key: node.call.meta[key] for key in ("val", "tensor_meta") if key in node.call.meta}
            sweep.put(Node(node.name, fx.CONSTANT, device=node.device, call=fx.Call(fx.CONSTANT, value, (), {}, meta)))
    return sweep.finish(effects.is_free)


def _literals(graph: Graph, effects: Effects) -> dict[str, Any]:
    values = {node.name: node.call.target for node in graph if node.call.kind == fx.CONSTANT}
    if isinstance(graph.origin, torch.export.ExportedProgram):
        lifted = graph.origin.graph_signature.inputs_to_lifted_tensor_constants.items()
        found = {name: graph.origin.constants[target] for name, target in lifted if _LITERAL.fullmatch(target)}
    else:
        attributes = (node for node in graph if node.call.kind == "get_attr" and _LITERAL.fullmatch(node.call.target))
        found = {node.name: operator.attrgetter(node.call.target)(graph.origin) for node in attributes}
    return values | {name: value for name, value in found.items() if name in graph and not effects.is_written(name)}


def _call(node: Node, inputs: list[Any], dry: bool) -> Any:
    """A dry run is on the meta device, which gives the result's size and takes no memory."""

    def without_data(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return value.to("meta") if is_tensor else torch.device("meta") if isinstance(value, torch.device) else value

    args, kwargs = node.call.arguments(inputs.__getitem__)
    if dry:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), without_data)
        kwargs = {**kwargs, **({"device": "meta"} if "device" in kwargs else {})}
    # A tensor from inference mode could not be saved for a backward pass.
    with torch.inference_mode(False), torch.device("meta" if dry else torch.get_default_device()):
        if node.call.kind == "call_method":
            return getattr(args[0], node.call.target)(*args[1:], **kwargs)
        return node.call.target(*args, **kwargs)


def _bytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return int(value.numel() * value.element_size()) if isinstance(value, torch.Tensor) else 0
