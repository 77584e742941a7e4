"""Graphs from torch.fx and torch.export, and back. This module imports PyTorch.

Each fx node becomes a Node of the same name with one output. The nodes' order is the program's, and it matters:
in-place and random ops leave no edge to say so.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from stepstats.graph.node import FreshNames, Node

CONSTANT = "constant"  # A kind of our own, for a tensor that the optimizer has computed. The target is the tensor.


@dataclasses.dataclass(frozen=True)
class Input:
    """Stands for `node.inputs[index]` among a call's arguments."""

    index: int


class Call(NamedTuple):
    """What fx knows about a node."""

    kind: str  # "placeholder", "get_attr", "call_function", "call_method", "call_module", "output" or CONSTANT.
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    meta: Mapping[str, Any]
    type: Any = None

    def arguments(self, value_of: Callable[[int], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the call's arguments, with `value_of(index)` in the place of each Input."""
        args, kwargs = torch.fx.node.map_aggregate(
            (self.args, self.kwargs), lambda each: value_of(each.index) if isinstance(each, Input) else each
        )
        return tuple(args), dict(kwargs)


def nodes_of(program: Any) -> list[Node]:
    if not isinstance(program, torch.fx.GraphModule | torch.export.ExportedProgram):
        raise TypeError(f"expected a GraphModule or an ExportedProgram, not {type(program)}: trace or export it first")
    module = module_of(program)
    return [_to_node(node, module) for node in module.graph.nodes]


def to_program(nodes: list[Node], origin: Any) -> Any:
    """`nodes` have their producers first. `origin` is the program that they came from, which holds the weights."""
    original = module_of(origin)
    is_exported = isinstance(origin, torch.export.ExportedProgram)
    constants = [node for node in nodes if node.call.kind == CONSTANT]
    # An exported program takes its constants as inputs, before the user's.
    leading = [node for node in nodes if node.call.kind == "placeholder"]
    place = _first_user_input(origin) if is_exported else len(leading)
    leading[place:place] = constants
    rest = [node for node in nodes if node.call.kind not in ("placeholder", CONSTANT)]
    rest.sort(key=lambda node: node.call.kind == "output")

    fx_graph = torch.fx.Graph()
    fx_graph.set_codegen(original.graph._codegen)  # How inputs and outputs are packed. It has no public getter.
    values: dict[str, Any] = {}
    attributes: dict[str, str] = {}
    names = FreshNames({*dir(original), *(origin.constants if is_exported else ())})
    for node in (*leading, *rest):
        if node.call.kind == CONSTANT:
            attributes[node.name] = names.numbered("folded_constant")
            kind, target = ("placeholder", node.name) if is_exported else ("get_attr", attributes[node.name])
            node = node._replace(call=node.call._replace(kind=kind, target=target))
        values[node.name] = emit(fx_graph, node, values)
        values[node.name].name = node.name

    module = _same_state(original)
    tensors = {attributes[node.name]: node.call.target for node in constants}
    if not is_exported:
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor, persistent=False)
    module.graph = fx_graph
    return _exported(origin, module, attributes, tensors) if is_exported else module


def module_of(program: Any) -> Any:
    """The GraphModule whose graph it is. That of an exported program takes its weights as inputs."""
    return program.graph_module if isinstance(program, torch.export.ExportedProgram) else program


def emit(fx_graph: Any, node: Node, values: Mapping[str, Any]) -> Any:
    """Append a node to a torch.fx.Graph. `values` gives the fx node of each of its producers."""
    args, kwargs = node.call.arguments(lambda index: values[node.inputs[index][0]])
    created = fx_graph.create_node(node.call.kind, node.call.target, args, kwargs, node.name, node.call.type)
    created.meta = dict(node.call.meta)
    return created


def module_path(node: Node) -> str:
    """The innermost module that it belongs to, such as "layers.0.attn", or "" for the root."""
    if node.call.kind == "call_module":
        return str(node.call.target)
    return str(next(reversed(node.call.meta.get("nn_module_stack", {}).values()), ("",))[0])


def _to_node(node: Any, module: Any) -> Node:
    inputs: list[tuple[str, int]] = []

    def mark(producer: Any) -> Input:
        inputs.append((producer.name, 0))
        return Input(len(inputs) - 1)

    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), mark)
    call = Call(node.op, node.target, args, kwargs, dict(node.meta), node.type)
    return Node(node.name, _op_name(node, module), tuple(inputs), call=call)


def _op_name(node: Any, module: Any) -> str:
    """Never one of TensorFlow's: those start with a capital or an underscore, and hold no dot."""
    if node.op == "call_module":
        return f"nn.{type(module.get_submodule(node.target)).__name__}"
    if node.op == "call_method":
        return f"Tensor.{node.target}"
    if node.op != "call_function":
        return str(node.op)
    if hasattr(node.target, "overloadpacket"):
        return str(node.target.overloadpacket)  # "aten.addmm", as in a recorded step.
    home = (getattr(node.target, "__module__", None) or "function").lstrip("_")
    return f"{home}.{getattr(node.target, '__name__', type(node.target).__name__)}"


def _same_state(original: Any) -> Any:
    """Return an empty module with all the original's modules, parameters and buffers.

    Unused ones are kept too, so that checkpoints still load.
    """
    module = torch.fx.GraphModule(original, torch.fx.Graph(), type(original).__name__)
    saved = original.state_dict(keep_vars=True)
    for name, child in original.named_modules(remove_duplicate=False):
        if name and "." not in name:
            setattr(module, name, child)
    for name, parameter in original.named_parameters(recurse=False, remove_duplicate=False):
        module.register_parameter(name, parameter)
    for name, buffer in original.named_buffers(recurse=False, remove_duplicate=False):
        module.register_buffer(name, buffer, persistent=name in saved)
    for node in original.graph.nodes:
        if node.op == "get_attr" and not hasattr(module, name := node.target.partition(".")[0]):
            setattr(module, name, getattr(original, name))
    module.meta = dict(original.meta)
    return module


def _first_user_input(program: Any) -> int:
    kinds = [spec.kind for spec in program.graph_signature.input_specs]
    user = torch.export.graph_signature.InputKind.USER_INPUT
    return kinds.index(user) if user in kinds else len(kinds)


def _exported(original: Any, module: Any, attributes: Mapping[str, str], tensors: Mapping[str, Any]) -> Any:
    specs = torch.export.graph_signature
    inputs, place = copy.deepcopy(original.graph_signature.input_specs), _first_user_input(original)
    inputs[place:place] = [
        specs.InputSpec(specs.InputKind.CONSTANT_TENSOR, specs.TensorArgument(name), attribute)
        for name, attribute in attributes.items()
    ]
    outputs = copy.deepcopy(original.graph_signature.output_specs)
    results = next(iter(reversed(module.graph.nodes))).args[0]
    for spec, result in zip(outputs, results, strict=True):
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return torch.export.ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=specs.ExportGraphSignature(inputs, outputs),
        state_dict=dict(original.state_dict),
        range_constraints=copy.copy(original.range_constraints),
        module_call_graph=list(original.module_call_graph),
        example_inputs=original.example_inputs,
        constants={**original.constants, **tensors},
        verifiers=original.verifiers,
    )
