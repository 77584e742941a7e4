"""TensorProto to NumPy and back, for the types whose arithmetic NumPy shares."""

import math
from typing import Any

import numpy as np

from stepstats.protos import AttrValue, NodeDef, TensorProto
from stepstats.trace.dtypes import DTYPES
from stepstats.trace.table import Array

_LISTS = {
    "float32": "float_val",
    "float64": "double_val",
    "float16": "half_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    **dict.fromkeys(("int32", "int16", "int8", "uint16", "uint8"), "int_val"),
}
NUMPY_TYPES: dict[int, np.dtype[Any]] = {DTYPES[name][0]: np.dtype(name) for name in _LISTS}
_DATA_TYPES = {dtype: number for number, dtype in NUMPY_TYPES.items()}
_LIST_OF_TYPE = {DTYPES[name][0]: field for name, field in _LISTS.items()}
_MAX_RANK = 32  # NumPy 1's.
_MAX_PADDED_BYTES = 64 << 20


def to_array(tensor: TensorProto) -> Array | None:
    """None for another type, or a message that TensorFlow would refuse. One repeated value takes no memory."""
    dtype, shape = NUMPY_TYPES.get(tensor.dtype), tuple(dim.size for dim in tensor.tensor_shape.dim)
    if dtype is None or tensor.tensor_shape.unknown_rank or len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        return None
    if math.prod(size or 1 for size in shape) >= 1 << 58:
        return None
    size = math.prod(shape)
    if content := tensor.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape) if len(content) == size * dtype.itemsize else None
    listed: Array = np.array(
        getattr(tensor, _LIST_OF_TYPE[tensor.dtype])[:] or ([0, 0] if dtype.kind == "c" else [0]), _wide(dtype)
    )
    if dtype.kind == "c":
        if len(listed) % 2:
            return None
        listed = listed.view(np.complex128)
    values = listed.astype(np.uint16).view(dtype) if dtype == np.float16 else listed.astype(dtype)
    if len(values) >= size:
        return values[:size].reshape(shape)
    if len(values) == 1:
        return np.broadcast_to(values[0], shape)
    # The last value stands for all that follow.
    fits = size * dtype.itemsize <= _MAX_PADDED_BYTES
    return np.pad(values, (0, size - len(values)), "edge").reshape(shape) if fits else None


def constant_attrs(value: Array) -> NodeDef:
    """The attributes of a Const."""
    source = NodeDef()
    tensor = source.attr["value"].tensor
    source.attr["dtype"].type = tensor.dtype = _DATA_TYPES[value.dtype]  # type: ignore[assignment]
    tensor.tensor_shape.SetInParent()
    for size in value.shape:
        tensor.tensor_shape.dim.add(size=size)
    if (single := listed_element(value)) is not None:
        getattr(tensor, _LIST_OF_TYPE[tensor.dtype]).append(single.item())
    else:
        tensor.tensor_content = value.tobytes()
    return source


def listed_element(value: Array) -> Any:
    """The one element by which it can be stored, or else None. A list may lose a NaN's bits, or the sign of -0.0."""
    single = only_element(value) if value.dtype.kind in "iubf" and value.dtype != np.float16 else None
    return single if single is not None and single == single and (single != 0 or not np.signbit(single)) else None


def only_element(value: Array) -> Any:
    """The NumPy scalar that fills it, bit for bit, or else None."""
    if not value.size:
        return None
    first = value.flat[0]
    if value.size == 1 or not any(value.strides):
        return first
    if value.flat[value.size - 1].tobytes() != first.tobytes():
        return None
    return first if value.tobytes() == first.tobytes() * value.size else None


def type_attrs(**types: int) -> NodeDef:
    return NodeDef(attr={key: AttrValue(type=dtype) for key, dtype in types.items()})  # type: ignore[arg-type]


def _wide(dtype: np.dtype[Any]) -> type:
    return np.uint64 if dtype == np.uint64 else np.float64 if dtype.kind in "fc" and dtype != np.float16 else np.int64
