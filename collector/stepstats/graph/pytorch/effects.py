"""What each node of a PyTorch graph may do, and which values may share memory.

Only what is listed here counts as harmless. Any other call may write to its arguments and to the model's state,
and may switch gradients or autocast on or off.
"""

import enum
import operator
from collections import Counter
from typing import Any

import torch

from stepstats.graph import fx
from stepstats.graph.model import Graph
from stepstats.graph.node import Node
from stepstats.torch_private import ModuleCalls, written_arguments


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By the name that they have in torch, its functional module, Tensor, operator or ATen.
FLOATING = _names(
    "cos div elu erf exp gelu layer_norm leaky_relu log log1p log_softmax mean reciprocal rsqrt sigmoid silu sin "
    "softmax softplus sqrt tanh true_divide truediv"
)
FACTORIES = _names("arange eye full linspace ones scalar_tensor tensor zeros")
_ALLOCATING = (
    FLOATING
    | FACTORIES
    | _names(
        "abs add addmm adaptive_avg_pool2d all amax amin and_ any argmax argmin avg_pool2d bmm cat ceil clamp clone "
        "conv1d conv2d conv3d convolution cumsum eq floor floordiv full_like gather ge group_norm gt index_select "
        "invert le lift_fresh_copy linear logical_and logical_not logical_or lt masked_fill matmul max_pool2d maximum "
        "minimum mm mod mul ne neg ones_like or_ pow prod relu relu6 repeat rms_norm roll round rsub sign square stack "
        "sub sum tril triu var where zeros_like"
    )
)
_MEASURING = _names("dim numel size sym_numel sym_size")
_VIEWING = _names(
    "alias bool chunk contiguous detach double einsum expand expand_as flatten float getitem half int long max min "
    "narrow permute pos reshape select slice split squeeze t to transpose type_as unbind unflatten unsqueeze view"
)
_RANDOM = _names("bernoulli multinomial normal rand rand_like randint randn randn_like randperm")
DROPOUTS = _names("alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout feature_dropout")
_KNOWN = _ALLOCATING | _VIEWING | _MEASURING | _RANDOM | DROPOUTS
_PLAIN_ATTRIBUTES = _names("T device dtype mT ndim shape")
# Their schemas say nothing of the running statistics that they update, or of the memory that they leave as it was.
_UNDECLARED = ("batch_norm", "instance_norm", "moving_avg", "empty", "record_stream", "resize", "rrelu", "backward")

_PURE_MODULES = _names(
    "AdaptiveAvgPool1d AdaptiveAvgPool2d AvgPool1d AvgPool2d Conv1d Conv2d Conv3d ConvTranspose2d ELU Embedding GELU "
    "GroupNorm LayerNorm LeakyReLU Linear LogSoftmax MaxPool1d MaxPool2d ReLU ReLU6 RMSNorm Sigmoid SiLU Softmax "
    "Softplus Tanh"
)
_VIEWING_MODULES = _names("Flatten Identity Unflatten")
# They count as in training, whatever their mode is now: `train()` may be called at any time.
_DROPOUT_MODULES = _names("AlphaDropout Dropout Dropout1d Dropout2d Dropout3d")
_NORM_MODULES = _names("BatchNorm1d BatchNorm2d BatchNorm3d InstanceNorm1d InstanceNorm2d InstanceNorm3d")


class Effect(enum.Enum):
    SOURCE = enum.auto()  # An input, a parameter or a buffer.
    ALLOCATES = enum.auto()  # Pure, and its result shares memory with nothing.
    MAY_VIEW = enum.auto()  # Pure, but its result may be an input, or a view of one.
    READS = enum.auto()  # Must run, because it draws numbers or checks something, but writes to no tensor.
    UPDATES_STATE = enum.auto()  # A module that writes to its own buffers only.
    WRITES = enum.auto()  # It may write to any of its inputs.
    UNKNOWN = enum.auto()


PURE = Effect.ALLOCATES, Effect.MAY_VIEW
_OUTSIDE = ""  # No node has this name. It stands for the inputs and the state, any of which may share memory.


class Effects:
    """Of one graph as it is now. Values that may share memory form a group."""

    def __init__(self, graph: Graph, keep: frozenset[str]) -> None:
        self._keep, self._root = keep, fx.module_of(graph.origin)
        self._sequences = {node.name for node in graph if function_name(node) in ("split", "chunk", "unbind")}
        self.of = {node.name: self._effect(node) for node in graph}
        self._leaders = {name: name for name in (_OUTSIDE, *graph.nodes)}
        # How many nodes before each one may have written to a tensor, and how many may have changed a mode.
        self.writes_before: dict[str, int] = {}
        self.modes_before: dict[str, int] = {}
        written, escaping, counts = [], [_OUTSIDE], Counter[Effect]()
        for node in graph:
            effect, inputs = self.of[node.name], [name for name, _ in node.inputs]
            self.modes_before[node.name] = counts[Effect.UNKNOWN]
            self.writes_before[node.name] = counts[Effect.WRITES] + counts[Effect.UPDATES_STATE]
            counts[effect] += 1
            if node.call.kind == "output":
                escaping += inputs
                continue
            if node.name in keep and effect != Effect.SOURCE:
                escaping.append(node.name)
            if effect in (Effect.SOURCE, Effect.UNKNOWN):
                inputs.append(_OUTSIDE)
            if effect not in (Effect.ALLOCATES, Effect.UPDATES_STATE):
                for name in inputs:
                    self._leaders[self._find(name)] = self._find(node.name)
            if effect in (Effect.WRITES, Effect.UNKNOWN, Effect.UPDATES_STATE):
                written.append(_OUTSIDE if effect == Effect.UPDATES_STATE else node.name)
        self._written, self._escaping = set(map(self._find, written)), set(map(self._find, escaping))

    def is_pure(self, node: Node) -> bool:
        return self.of.get(node.name, Effect.ALLOCATES) in PURE

    def is_free(self, node: Node) -> bool:
        """It may be removed once nothing uses it."""
        return node.name not in self._keep and (node.call.kind == "get_attr" or self.is_pure(node))

    def is_written(self, name: str) -> bool:
        return self._find(name) in self._written

    def escapes(self, name: str) -> bool:
        """Whether the caller can get at its memory, and so may write to it afterwards."""
        return self._find(name) in self._escaping

    def share(self, name: str, other: str) -> bool:
        """Whether one value can stand for the other with no write to show it. If so, they count as shared from now."""
        first, second = self._find(name), self._find(other)
        if self._written & {first, second} or (first != second and {first, second} <= self._escaping):
            return False
        self._leaders[first] = second
        if first in self._escaping:
            self._escaping.add(second)
        return True

    def submodule(self, node: Node) -> Any:
        return self._root.get_submodule(node.call.target)

    def _find(self, name: str) -> str:
        leaders = self._leaders
        while leaders[name] != name:
            leaders[name] = leaders[leaders[name]]
            name = leaders[name]
        return name

    def _effect(self, node: Node) -> Effect:
        call, name = node.call, function_name(node)
        if call.kind in ("placeholder", "get_attr"):
            return Effect.SOURCE
        if call.kind in ("output", fx.CONSTANT):
            return Effect.READS if call.kind == "output" else Effect.ALLOCATES
        if call.kind == "call_module":
            return _of_module(self.submodule(node))
        if call.target is getattr:
            return Effect.MAY_VIEW if call.args[1] in _PLAIN_ATTRIBUTES else Effect.UNKNOWN
        if is_aten(node):
            return Effect.MAY_VIEW if name in DROPOUTS and not is_training(node) else _of_aten(call.target, name)
        # `inplace` may also come as the last positional argument.
        is_in_place = call.kwargs.get("inplace", False) is not False or call.kwargs.get("out") is not None
        if getattr(call.target, "__module__", "") == "torch.nn.functional":
            is_in_place |= any(each is True for each in call.args[1:])
        if name in _KNOWN and not is_in_place:
            if name in _RANDOM or name in DROPOUTS:
                return Effect.READS if name in _RANDOM or is_training(node) else Effect.MAY_VIEW
            if name in FACTORIES and call.kwargs.get("requires_grad"):
                return Effect.READS
            return Effect.MAY_VIEW if name in _VIEWING or self._may_join_sequences(node) else Effect.ALLOCATES
        is_write = name.removesuffix("_") in _KNOWN or name in ("copy_", "fill_", "zero_", "setitem")
        return Effect.WRITES if is_write or (name[:1] == "i" and name[1:] in _KNOWN) else Effect.UNKNOWN

    def _may_join_sequences(self, node: Node) -> bool:
        """`x.split(2) + (y,)` is a tuple that holds the same tensors."""
        if node.call.target not in (operator.add, operator.mul):
            return False
        is_literal = any(isinstance(each, list | tuple) for each in node.call.args)
        if is_literal or any(name in self._sequences for name, _ in node.inputs):
            self._sequences.add(node.name)
        return node.name in self._sequences


def function_name(node: Node) -> str:
    """Such as "add", if it calls one of PyTorch's or Python's operators, and else ""."""
    kind, target = node.call.kind, node.call.target
    if kind == "call_method":
        return str(target)
    if kind != "call_function":
        return ""
    if is_aten(node):
        return str(target.overloadpacket.__name__)
    name = getattr(target, "__name__", "")
    homes = vars(torch), vars(torch.nn.functional), vars(operator)
    return name if any(home.get(name) is target for home in homes) else ""


def is_aten(node: Node) -> bool:
    return hasattr(node.call.target, "overloadpacket") and node.call.target.namespace == "aten"


def is_training(node: Node) -> bool:
    """Return whether a call to a dropout function may be in training mode."""
    call = node.call
    return (call.args[2] if len(call.args) > 2 else call.kwargs.get("training", call.kwargs.get("train"))) is not False


def has_hooks(module: Any) -> bool:
    return ModuleCalls().is_traced_through(module)


def _of_aten(op: Any, name: str) -> Effect:
    if written_arguments(op) or (any(part in name for part in _UNDECLARED) and "no_training" not in name):
        return Effect.WRITES
    if name in DROPOUTS or torch.Tag.nondeterministic_seeded in op.tags:
        return Effect.READS
    if "assert" in name or "constrain" in name or "print" in name or "check" in name:
        return Effect.READS
    is_fresh = name in _ALLOCATING or name in _MEASURING or name == "embedding"
    return Effect.ALLOCATES if is_fresh else Effect.MAY_VIEW


def _of_module(module: Any) -> Effect:
    name = type(module).__name__
    if type(module) is not getattr(torch.nn, name, None) or has_hooks(module):
        return Effect.UNKNOWN
    if name in _NORM_MODULES:
        return Effect.UPDATES_STATE
    if name not in _PURE_MODULES | _VIEWING_MODULES | _DROPOUT_MODULES or getattr(module, "max_norm", None) is not None:
        return Effect.UNKNOWN
    if getattr(module, "inplace", False):
        return Effect.WRITES
    return (
        Effect.READS if name in _DROPOUT_MODULES else Effect.MAY_VIEW if name in _VIEWING_MODULES else Effect.ALLOCATES
    )
