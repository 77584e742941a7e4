"""An op's inputs, from `record_shapes=True`, and the FLOPs and the result that follow from them."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import msgspec

from stepstats.trace.dtypes import DTYPES
from stepstats.trace.model import UNKNOWN, Operand

_Shape = tuple[int, ...]

# C++'s names, in an op's inputs, and ScalarType's, in a collective. The others are ours but for case.
_DTYPE_NAMES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "long int": "int64",
    "long long": "int64",
    "__int64": "int64",
    "int": "int32",
    "short": "int16",
    "short int": "int16",
    "char": "int8",
    "signed char": "int8",
    "byte": "uint8",
    "unsigned char": "uint8",
    "complex<float>": "complex64",
    "complex<double>": "complex128",
}


class Call(NamedTuple):
    operands: tuple[Operand, ...] = ()  # Only the tensors.
    flops: int = UNKNOWN
    result: Operand | None = None


def dtype_name(name: str) -> str | None:
    name = name.removeprefix("c10::").lower()
    return name if name in DTYPES else _DTYPE_NAMES.get(name)


def describe_call(op: str, dims: bytes, types: bytes, values: bytes) -> Call:
    """The arguments are JSON. FLOPs are counted as PyTorch's FlopCounterMode does, for the same ops."""
    operands: tuple[Operand, ...] = ()
    try:
        shapes, dtypes = msgspec.json.decode(dims), list(map(dtype_name, msgspec.json.decode(types)))
        tensors = ((dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True) if dtype)
        operands = tuple(Operand(dtype, tuple(map(int, shape))) for dtype, shape in tensors)
        if (formula := _FORMULAS.get(op)) is None:
            return Call(operands)
        flops, shape = formula(shapes, _Values(values))
        if not 0 <= flops < 1 << 63 or not 0 <= prod(shape or ()) < 1 << 58 or min(shape or (0,)) < 0:
            return Call(operands)
        has_result = shape is not None and op not in ("aten._scaled_mm", "aten._int_mm")  # Those widen the type.
        return Call(operands, int(flops), Operand(operands[0].dtype, shape or ()) if has_result else None)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        return Call(operands)  # Not recorded, as a convolution's strides are not in old traces, or another overload.


class _Values:
    """Scalars and lists of them, which the trace has as Python prints them."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def __getitem__(self, index: int) -> Any:
        return msgspec.json.decode(msgspec.json.decode(self._text)[index].lower())


_Formula = Callable[[list[_Shape], _Values], tuple[int, _Shape | None]]


def _product(first: int) -> _Formula:
    def formula(shapes: list[_Shape], _: _Values) -> tuple[int, _Shape]:
        left, right = shapes[first : first + 2]
        return 2 * prod(left) * right[-1], (*left[:-1], right[-1])

    return formula


def _convolution(shapes: list[_Shape], values: _Values) -> tuple[int, _Shape | None]:
    (batch, _, *sizes), weight = shapes[:2]
    if values[6]:  # Transposed.
        return 2 * batch * prod(sizes) * prod(weight), None
    strides, paddings, dilations = (each * len(sizes) if len(each := values[at]) == 1 else each for at in (3, 4, 5))
    result = [
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, stride, padding, dilation in zip(sizes, weight[2:], strides, paddings, dilations, strict=True)
    ]
    return 2 * batch * prod(result) * prod(weight), (batch, weight[0], *result)


def _convolution_backward(shapes: list[_Shape], values: _Values) -> tuple[int, None]:
    gradient, image, weight = shapes[:3]
    batch, _, *sizes = image if values[7] else gradient
    return 2 * batch * prod(sizes) * prod(weight) * sum(values[10][:2]), None


def _attention(shapes: list[_Shape], _: _Values) -> tuple[int, _Shape]:
    query, key, value = shapes[:3]
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1]), (*query[:-1], value[-1])


def _attention_backward(shapes: list[_Shape], _: _Values) -> tuple[int, None]:
    query, key, value = shapes[1:4]
    return 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1]), None


_ATTENTIONS = [
    f"aten._scaled_dot_product_{kind}"
    for kind in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
]
_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(("aten.mm", "aten.bmm", "aten._scaled_mm", "aten._int_mm"), _product(0)),
    **dict.fromkeys(("aten.addmm", "aten.baddbmm", "aten._addmm_activation"), _product(1)),
    "aten.convolution": _convolution,
    "aten.convolution_backward": _convolution_backward,
    **dict.fromkeys(_ATTENTIONS, _attention),
    **dict.fromkeys((f"{op}_backward" for op in _ATTENTIONS), _attention_backward),
}
