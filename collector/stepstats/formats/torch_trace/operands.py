"""An op's inputs, from `record_shapes=True`, and the FLOPs and the result that follow from them."""

from typing import Any, NamedTuple

import msgspec

from stepstats.trace.dtypes import DTYPES
from stepstats.trace.model import UNKNOWN, Operand
from stepstats.trace.ops.flops import WIDENING_OPS, count_flops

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
    """The arguments are JSON."""
    operands: tuple[Operand, ...] = ()
    try:
        shapes, dtypes = msgspec.json.decode(dims), list(map(dtype_name, msgspec.json.decode(types)))
        tensors = ((dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True) if dtype)
        operands = tuple(Operand(dtype, tuple(map(int, shape))) for dtype, shape in tensors)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        return Call(operands)
    if not operands or (counted := count_flops(op, shapes, _Values(values))) is None:
        return Call(operands)
    flops, shape = counted
    has_result = shape is not None and op not in WIDENING_OPS
    return Call(operands, flops, Operand(operands[0].dtype, tuple(shape or ())) if has_result else None)


class _Values:
    """Scalars and lists of them, which the trace has as Python prints them."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def __getitem__(self, index: int) -> Any:
        return msgspec.json.decode(msgspec.json.decode(self._text)[index].lower())
