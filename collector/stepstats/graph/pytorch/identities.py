"""Removes calls that give back the value they were given: `x * 1`, `--x`, `clone`, `nn.Identity` and the like."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from stepstats.graph import fx
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.graph.optimizer.passes import Context
from stepstats.graph.optimizer.rewriting import Sweep, feeding
from stepstats.graph.pytorch.effects import DROPOUTS, FLOATING, Effect, Effects, function_name, is_aten

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "truediv": 1, "true_divide": 1}
_DIVISIONS = frozenset({"div", "truediv", "true_divide"})
_RESHAPES = frozenset({"view", "reshape", "expand", "flatten", "squeeze", "_unsafe_view"})
# Their result is floating if their first input is.
_KEEPING_FLOATS = frozenset(
    "abs add addmm bmm clone contiguous flatten linear matmul mm mul neg permute pow relu reshape sub t "  # noqa: SIM905
    "transpose view".split()
)
# Given -0.0 for 0.0, these give an equal result.
_BLIND_TO_SIGNED_ZERO = (_KEEPING_FLOATS - {"pow"}) | frozenset(
    "cat conv2d cos exp gelu getitem layer_norm log_softmax mean sigmoid silu sin softmax stack sum tanh".split()  # noqa: SIM905
)
_STRIDE_READERS = ("view", "stride", "contiguous", "storage")


def simplify_arithmetic(graph: Graph, context: Context) -> Graph:
    return _Remover(graph, context).run(_Remover.arithmetic)


def remove(graph: Graph, context: Context) -> Graph:
    return _Remover(graph, context).run(_Remover.identity)


class _Remover:
    """A rule gives the name of the node that has the same value, or None."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self._sweep, self._effects = Sweep(graph, context.check_deadline), Effects(graph, context.keep)
        self._graph = graph
        # A traced module accepts any shape, whatever its examples had. An exported program checks them.
        self._has_fixed_shapes = isinstance(graph.origin, torch.export.ExportedProgram)

    def run(self, rule: Callable[["_Remover", Node], str | None]) -> Graph:
        sweep, effects = self._sweep, self._effects
        for node in sweep:
            if not node.inputs or node.controls or not effects.is_free(node):
                continue
            if (same := rule(self, node)) is not None and self._can_stand_for(same, node):
                sweep.moved_outputs[node.name, 0] = same, 0
                sweep.skip(node.name)
        return sweep.finish(effects.is_free)

    def identity(self, node: Node) -> str | None:
        name, first = function_name(node), self._operand(node, 0)
        if node.call.kind == "call_module":
            return first if type(self._effects.submodule(node)) is torch.nn.Identity else None
        is_bare = len(node.call.args) == 1 and not node.call.kwargs
        if name in DROPOUTS or (is_bare and name == "alias"):  # A dropout is pure only out of training.
            return first
        if is_bare and name == "clone" and first is not None:
            # It may be there so that the caller can write to one of the two, while backward still needs the other.
            return None if self._effects.escapes(first) or self._effects.escapes(node.name) else first
        if is_bare and name in ("contiguous", "detach") and first is not None:
            inner = self._sweep.nodes[first]
            return (
                first if function_name(inner) == name and not inner.call.kwargs and len(inner.call.args) == 1 else None
            )
        return None

    def arithmetic(self, node: Node) -> str | None:
        name, first = function_name(node), self._operand(node, 0)
        if name in _NEUTRAL and len(node.call.args) == 2 and not node.call.kwargs:
            return self._without_neutral(node, name)
        if first is None:
            return None
        if name in _RESHAPES and is_aten(node) and self._has_fixed_shapes:
            return first if self._has_same_form(node, self._sweep.nodes[first]) else None
        inner = self._sweep.nodes[first]
        if function_name(inner) != name or not self._effects.is_pure(inner) or inner.controls:
            return None
        if name in ("relu", "abs") and len(node.call.args) == 1:
            return first
        is_undone = (name in ("neg", "t") and len(node.call.args) == 1) or _are_inverse(name, inner, node)
        return self._operand(inner, 0) if is_undone and not self._effects.is_written(first) else None

    def _without_neutral(self, node: Node, name: str) -> str | None:
        for side in (1, 0) if name in ("add", "mul") else (1,):
            number, operand = node.call.args[side], self._operand(node, 1 - side)
            if operand is None or type(number) not in (int, float) or number != _NEUTRAL[name]:
                continue
            # Otherwise the result has another dtype: True * 1 is an integer, and 2 / 1 a float.
            kind = self._kinds.get(operand)
            if kind == "float" or (kind == "int" and type(number) is int and name not in _DIVISIONS):
                loses_sign = kind == "float" and not number and (repr(number) == "-0.0") == (name == "sub")
                return None if loses_sign and node.name in self._sign_of_zero_matters else operand
        return None

    def _can_stand_for(self, same: str, node: Node) -> bool:
        effects, other = self._effects, self._sweep.nodes[same]
        is_fresh = effects.of[same] == Effect.ALLOCATES
        if node.call.kind == "call_module":  # nn.Identity gives the very object.
            return True
        # Under no_grad, `weight * 1` has no gradient although the weight has.
        if (modes := effects.modes_before[node.name]) and not (is_fresh and modes == effects.modes_before[same]):
            return False
        # `x[::2] * 1` is dense, and `x[::2]` is not.
        if effects.of[node.name] == Effect.ALLOCATES and not is_fresh and node.name in self._strides_matter:
            return False
        return node.device in ("", other.device) and effects.share(node.name, same)

    def _operand(self, node: Node, index: int) -> str | None:
        argument = node.call.args[index] if index < len(node.call.args) else None
        return node.inputs[argument.index][0] if isinstance(argument, fx.Input) else None

    @staticmethod
    def _has_same_form(first: Node, second: Node) -> bool:
        values = [node.call.meta.get("val") for node in (first, second)]
        if not all(isinstance(value, torch.Tensor) for value in values):
            return False
        return len({(value.dtype, str(value.shape), str(value.stride())) for value in values}) == 1

    @functools.cached_property
    def _kinds(self) -> dict[str, str]:
        """ "float" or "int", for the tensors known to be either."""
        kinds: dict[str, str] = {}
        for node in self._graph:
            name, meta = function_name(node), node.call.meta
            dtype = getattr(meta.get("val", meta.get("tensor_meta")), "dtype", None)
            if isinstance(dtype, torch.dtype):
                if dtype != torch.bool and not dtype.is_complex:
                    kinds[node.name] = "float" if dtype.is_floating_point else "int"
            elif self._effects.is_pure(node) and (self._is_floating(node, name, kinds)):
                kinds[node.name] = "float"
        return kinds

    def _is_floating(self, node: Node, name: str, kinds: dict[str, str]) -> bool:
        if (
            node.call.kind == "call_module"
            and (weight := getattr(self._effects.submodule(node), "weight", None)) is not None
        ):
            return bool(weight.is_floating_point())
        if name in FLOATING and name not in _DIVISIONS and "dtype" not in node.call.kwargs:
            return True
        keeps = name in _KEEPING_FLOATS or name in _DIVISIONS or node.op in ("nn.ReLU", "nn.GELU", "nn.Tanh")
        changes_dtype = any(isinstance(each, torch.dtype) for each in (*node.call.args, *node.call.kwargs.values()))
        return keeps and not changes_dtype and kinds.get(self._operand(node, 0) or "") == "float"

    @functools.cached_property
    def _sign_of_zero_matters(self) -> set[str]:
        def shows_it(node: Node) -> bool:
            is_layer = node.call.kind == "call_module" and self._effects.is_pure(node)
            return not (is_layer or node.op == "output" or function_name(node) in _BLIND_TO_SIGNED_ZERO)

        return feeding(self._graph, shows_it)

    @functools.cached_property
    def _strides_matter(self) -> set[str]:
        """`view` needs them to fit, and random numbers are dealt out in the order of memory."""

        def shows_them(node: Node) -> bool:
            name = function_name(node)
            is_reader = name != "contiguous" and any(part in name for part in _STRIDE_READERS)
            return is_reader or not (self._effects.is_pure(node) or node.op == "output")

        return feeding(self._graph, shows_them)


def _are_inverse(name: str, inner: Node, outer: Node) -> bool:
    """Two transposes of the same axes, or two permutations that cancel."""
    if name not in ("transpose", "permute") or inner.call.kwargs or outer.call.kwargs:
        return False
    first, second = _axes(inner), _axes(outer)
    if len(first) != len(second) or not all(type(axis) is int for axis in (*first, *second)):
        return False
    if name == "transpose":
        return sorted(first) == sorted(second)
    rank = len(first)
    return all(-rank <= axis < rank and first[axis] % rank == index for index, axis in enumerate(second))


def _axes(node: Node) -> list[Any]:
    rest = node.call.args[1:]
    return list(rest[0] if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest)
