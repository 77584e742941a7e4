"""TensorFlow's ops in NumPy. Where the two could disagree by more than rounding, there is no answer."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepstats.graph.graphdef.facts import COMPARISONS, PASSING, data_type, flag, number
from stepstats.graph.graphdef.tensors import NUMPY_TYPES
from stepstats.graph.node import Node
from stepstats.trace.table import Array

_INT32, _INT64 = 3, 9
_Kernel = Callable[..., Any]  # Takes the node and its inputs, and gives an array or a list of them.


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array] | None:
    """Every output of a node whose op is in FOLDABLE."""
    is_moving = node.op in _MOVING
    if not is_moving and not all(_suits(node.op, value) for value in inputs):
        return None
    try:
        with np.errstate(all="ignore"):
            results = (_MOVING[node.op] if is_moving else _COMPUTING[node.op])(node, *inputs)
    except (ValueError, LookupError, TypeError, OverflowError):  # TensorFlow will say so, if it ever runs the node.
        return None
    outputs = [np.asarray(each) for each in (results if isinstance(results, list) else [results])]
    if is_moving:
        return outputs
    is_typed = node.op in _RETYPING or outputs[0].dtype == inputs[0].dtype
    return outputs if is_typed and _suits(node.op, outputs[0]) else None


def is_approximate(node: Node) -> bool:
    """TensorFlow may round it differently: it has its own series, and its own order of summing."""
    dtype = NUMPY_TYPES.get(data_type(node))
    return (node.op in _SERIES or node.op in _SUMS) and dtype is not None and dtype.kind == "f"


def _suits(op: str, value: Array) -> bool:
    if value.dtype.kind != "f":
        return value.dtype.kind != "c"
    if value.dtype == np.float16 and op not in _IEEE:  # It is summed in one precision here, and in another there.
        return False
    size = np.abs(value)
    if ((size > 0) & (size < np.finfo(value.dtype).tiny)).any():  # TensorFlow flushes these to zero.
        return False
    return op in _IEEE or bool(np.isfinite(value).all() and not (np.signbit(value) & (size == 0)).any())


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _plain(function: _Kernel, kinds: str = "fiub") -> _Kernel:
    def kernel(node: Node, *inputs: Array) -> Any:
        _require(all(value.dtype == inputs[0].dtype for value in inputs) and inputs[0].dtype.kind in kinds)
        return function(*inputs)

    return kernel


def _division(integers: _Kernel | None, floats: _Kernel | None) -> _Kernel:
    def divide(left: Array, right: Array) -> Any:
        function = floats if left.dtype.kind == "f" else integers
        if left.dtype.kind != "f":
            _require(right.all() and not (left.dtype.kind == "i" and (left == np.iinfo(left.dtype).min).any()))
        if function is None:
            raise ValueError
        return function(left, right)

    return _plain(divide, "fiu")


def _truncated(left: Array, right: Array) -> Any:
    return (left - np.fmod(left, right)) // right


def _cast(node: Node, value: Array) -> Any:
    dtype = NUMPY_TYPES[data_type(node, "DstT")]
    _require(not flag(node, "Truncate") and dtype.kind != "c")
    if value.dtype.kind == "f" and dtype.kind in "iu":  # Out of range, each processor has its own answer.
        whole, limits = np.trunc(value.astype(np.float64)), np.iinfo(dtype)
        _require(((whole >= limits.min) & (whole < float(limits.max + 1))).all())
    return value.astype(np.float32).astype(dtype) if dtype == np.float16 else value.astype(dtype)


def _reduction(function: np.ufunc) -> _Kernel:
    def kernel(node: Node, value: Array, axes: Array) -> Any:
        axis = tuple(axes.ravel().tolist())
        _require(value.ndim or not axis)
        return function.reduce(value, axis, value.dtype, keepdims=flag(node, "keep_dims"))

    return kernel


def _mean(node: Node, value: Array, axes: Array) -> Any:
    _require(value.size and value.dtype.kind == "f")
    total = _reduction(np.add)(node, value, axes)
    return total / value.dtype.type(value.size // total.size)


def _position(function: _Kernel) -> _Kernel:
    def kernel(node: Node, value: Array, axis: Array) -> Any:
        _require(value.ndim)
        return function(value, axis.item()).astype(NUMPY_TYPES[data_type(node, "output_type", _INT64)])

    return kernel


def _product(node: Node, left: Array, right: Array) -> Any:
    _require(min(left.ndim, right.ndim) >= 2 and (node.op != "MatMul" or left.ndim == right.ndim == 2))
    left = left.swapaxes(-1, -2) if flag(node, "transpose_a") or flag(node, "adj_x") else left
    return left @ (right.swapaxes(-1, -2) if flag(node, "transpose_b") or flag(node, "adj_y") else right)


def _bias_add(node: Node, value: Array, bias: Array) -> Any:
    axis = 1 if "data_format" in node.attr and node.attr["data_format"].s == b"NCHW" else value.ndim - 1
    _require(value.ndim >= 2 and bias.shape == (value.shape[axis],))
    return value + bias.reshape(-1, *[1] * (value.ndim - 1 - axis))


def _add_all(*values: Array) -> Any:
    _require(len({value.shape for value in values}) == 1)
    return functools.reduce(np.add, values)


def _softmax(value: Array) -> Any:
    powers = np.exp(value - value.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _range(node: Node, start: Array, limit: Array, step: Array) -> Any:
    first, last, stride = start.item(), limit.item(), step.item()
    _require(start.dtype.kind == "i" and stride and (last - first) * stride >= 0)
    return np.array(range(first, last, stride), start.dtype)


def _reshape(node: Node, value: Array, shape: Array) -> Any:
    _require(shape.ndim <= 1 and (shape >= -1).all())
    return value.reshape(shape.ravel().tolist())


def _tile(node: Node, value: Array, times: Array) -> Any:
    _require(times.shape == (value.ndim,))
    return np.tile(value, times.tolist())


def _squeeze(node: Node, value: Array) -> Any:
    axes = tuple(node.attr["squeeze_dims"].list.i) if "squeeze_dims" in node.attr else ()
    _require(value.ndim or not axes)
    return value.squeeze(axes or None)


def _gather(node: Node, value: Array, indices: Array, axis: Array) -> Any:
    _require(value.ndim and not number(node, "batch_dims") and (indices >= 0).all())
    return value.take(indices, axis.item())


def _slice(node: Node, value: Array, starts: Array, sizes: Array) -> Any:
    index = []
    for start, size, length in zip(starts.tolist(), sizes.tolist(), value.shape, strict=True):
        index.append(slice(start, length if size == -1 else start + size))
        _require(0 <= start <= index[-1].stop <= length)
    return value[tuple(index)]


def _strided_slice(node: Node, value: Array, starts: Array, ends: Array, steps: Array) -> Any:
    index: list[Any] = []
    masks = [number(node, f"{key}_mask") for key in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")]
    for axis, (start, end, step) in enumerate(zip(starts.tolist(), ends.tolist(), steps.tolist(), strict=True)):
        is_ellipsis, is_new, is_shrunk, from_start, to_end = (mask >> axis & 1 for mask in masks)
        if is_ellipsis or is_new:
            index.append(... if is_ellipsis else None)
        elif is_shrunk:
            _require(step > 0 and not from_start)
            index.append(start)
        else:
            index.append(slice(None if from_start else start, None if to_end else end, step))
    return value[tuple(index)]


def _select(node: Node, condition: Array, first: Array, second: Array) -> Any:
    """Unlike SelectV2, a vector chooses rows."""
    _require(first.shape == second.shape and condition.shape in ((), first.shape[:1], first.shape))
    return np.where(condition.reshape(condition.shape + (1,) * (first.ndim - condition.ndim)), first, second)


def _pad(node: Node, value: Array, margins: Array, *filler: Array) -> Any:
    _require(value.ndim and margins.shape == (value.ndim, 2))
    return np.pad(value, margins.tolist(), constant_values=filler[0] if filler else 0)


def _gradient_axes(node: Node, left: Array, right: Array) -> Any:
    """For each of two shapes, the axes that broadcasting stretched or that have size 1."""
    if left.tolist() == right.tolist():
        return [np.zeros(0, left.dtype)] * 2
    np.broadcast_shapes(left.tolist(), right.tolist())
    pairs = list(itertools.zip_longest(left[::-1].tolist(), right[::-1].tolist(), fillvalue=1))[::-1]
    return [np.array([axis for axis, pair in enumerate(pairs) if pair[side] == 1], left.dtype) for side in (0, 1)]


def sizes_as(node: Node, sizes: Any) -> Array:
    """The output of Shape, Size or Rank. Raises OverflowError."""
    dtype = NUMPY_TYPES[data_type(node, "out_type", _INT32)]
    if np.max(sizes, initial=0) > np.iinfo(dtype).max:
        raise OverflowError
    return np.array(sizes, dtype)


# These only copy elements, so any value of any type is safe.
_MOVING: dict[str, _Kernel] = {
    **dict.fromkeys([*PASSING, "Snapshot"], lambda node, value: value),
    **dict.fromkeys(["Pad", "PadV2"], _pad),
    "BroadcastGradientArgs": _gradient_axes,
    "BroadcastTo": lambda node, value, shape: np.broadcast_to(value, shape.tolist()),
    "ConcatV2": lambda node, *inputs: np.concatenate(inputs[:-1], inputs[-1].item(), casting="no"),
    "ExpandDims": lambda node, value, axis: np.expand_dims(value, axis.item()),
    "Fill": lambda node, shape, value: np.broadcast_to(value.reshape(()), shape.tolist()),
    "GatherV2": _gather,
    "InvertPermutation": lambda node, order: np.array(
        [order.tolist().index(axis) for axis in range(min(len(order), 256))], order.dtype
    ).reshape(order.shape),
    "OnesLike": lambda node, value: np.ones_like(value),
    "Pack": lambda node, *inputs: np.stack(inputs, number(node, "axis"), casting="no"),
    "Range": _range,
    "Reshape": _reshape,
    "ReverseV2": lambda node, value, axes: np.flip(value, tuple(axes.tolist())),
    "Select": _select,
    "SelectV2": lambda node, condition, first, second: np.where(condition, first, second),
    "Slice": _slice,
    "Split": lambda node, axis, value: np.split(value, min(max(number(node, "num_split"), 1), 1 << 16), axis.item()),
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": lambda node, value, order: value.transpose(order.tolist()),
    "Unpack": lambda node, value: list(np.moveaxis(value, number(node, "axis"), 0)),
    "ZerosLike": lambda node, value: np.zeros_like(value),
}
_SERIES: dict[str, _Kernel] = {
    **{op: _plain(getattr(np, op.lower()), "f") for op in ("Exp", "Expm1", "Log", "Log1p", "Sin", "Cos", "Tanh")},
    "Pow": _plain(np.power, "fi"),
    "Reciprocal": _plain(np.reciprocal, "f"),
    "Rsqrt": _plain(lambda value: np.reciprocal(np.sqrt(value)), "f"),
    "Sigmoid": _plain(lambda value: np.reciprocal(np.exp(-value) + value.dtype.type(1)), "f"),
    "Softmax": _plain(_softmax, "f"),
    "Sqrt": _plain(np.sqrt, "f"),
}
_SUMS: dict[str, _Kernel] = {
    "AddN": _plain(_add_all, "fiu"),
    "BatchMatMul": _product,
    "BatchMatMulV2": _product,
    "MatMul": _product,
    "Mean": _mean,
    "Prod": _reduction(np.multiply),
    "Sum": _reduction(np.add),
}
_TESTS: dict[str, _Kernel] = {
    "Equal": _plain(np.equal),
    "Greater": _plain(np.greater),
    "GreaterEqual": _plain(np.greater_equal),
    "IsFinite": _plain(np.isfinite),
    "IsInf": _plain(np.isinf),
    "IsNan": _plain(np.isnan),
    "Less": _plain(np.less),
    "LessEqual": _plain(np.less_equal),
    "NotEqual": _plain(np.not_equal),
}
# The standard fixes their results, for NaN, infinities and -0.0 too.
_IEEE: dict[str, _Kernel] = {
    **_TESTS,
    **dict.fromkeys(["Add", "AddV2"], _plain(np.add, "fiu")),
    "Abs": _plain(np.abs, "fi"),
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "Div": _division(_truncated, np.divide),
    "Mul": _plain(np.multiply, "fiu"),
    "Neg": _plain(np.negative, "fi"),
    "RealDiv": _division(None, np.divide),
    "Square": _plain(np.square, "fiu"),
    "Sub": _plain(np.subtract, "fiu"),
}
_STEPS: dict[str, _Kernel] = {
    **dict.fromkeys(["Round", "Rint"], _plain(np.rint, "f")),
    **dict.fromkeys(["Mod", "TruncateMod"], _division(np.fmod, None)),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "Ceil": _plain(np.ceil, "f"),
    "Floor": _plain(np.floor, "f"),
    "FloorDiv": _division(np.floor_divide, lambda left, right: np.floor(left / right)),
    "FloorMod": _division(np.mod, None),
    "Sign": _plain(np.sign, "fi"),
    "TruncateDiv": _division(_truncated, None),
}
_COMPUTING: dict[str, _Kernel] = {
    **_SERIES,
    **_SUMS,
    **_IEEE,
    **_STEPS,
    **{f"Bitwise{op}": _plain(getattr(np, f"bitwise_{op.lower()}"), "iu") for op in ("And", "Or", "Xor")},
    **{f"Logical{op}": _plain(getattr(np, f"logical_{op.lower()}"), "b") for op in ("And", "Or", "Not")},
    "All": _reduction(np.logical_and),
    "Any": _reduction(np.logical_or),
    "Invert": _plain(np.invert, "iu"),
    "Max": _reduction(np.maximum),
    "Maximum": _plain(np.maximum),
    "Min": _reduction(np.minimum),
    "Minimum": _plain(np.minimum),
    "Relu": _plain(lambda value: np.maximum(value, value.dtype.type(0))),
    "Relu6": _plain(lambda value: np.clip(value, value.dtype.type(0), value.dtype.type(6))),
    "SquaredDifference": _plain(lambda left, right: np.square(left - right), "fi"),
}
_RETYPING = frozenset({*_TESTS, "Cast", "ArgMax", "ArgMin"})

FOLDABLE = frozenset({*_MOVING, *_COMPUTING})
# The last digit of an input can change their results altogether.
DISCONTINUOUS = frozenset({*_STEPS, *COMPARISONS, "Cast", "Bitcast", "Range"})
