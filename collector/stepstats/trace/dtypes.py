"""Element types: their names in NumPy, PyTorch and JAX, and their numbers in TensorFlow's DataType."""

import functools
import operator
from math import prod
from typing import Any

import numpy as np

from stepstats.trace.model import MAX_RANK, UNKNOWN

# (DataType, bytes for each element)
DTYPES: dict[str, tuple[int, int]] = {
    "float32": (1, 4),
    "float64": (2, 8),
    "int32": (3, 4),
    "uint8": (4, 1),
    "int16": (5, 2),
    "int8": (6, 1),
    "complex64": (8, 8),
    "int64": (9, 8),
    "bool": (10, 1),
    "bfloat16": (14, 2),
    "uint16": (17, 2),
    "complex128": (18, 16),
    "float16": (19, 2),
    "uint32": (22, 4),
    "uint64": (23, 8),
    "float8_e5m2": (24, 1),
    "float8_e4m3fn": (25, 1),
    "float8_e4m3fnuz": (26, 1),
    "float8_e4m3b11fnuz": (27, 1),
    "float8_e5m2fnuz": (28, 1),
}


@functools.lru_cache(maxsize=4096)
def layout(dtype: Any, shape: tuple[int, ...] | None) -> tuple[int, tuple[int, ...]]:
    """An array's bytes, and the end of its OUTPUTS row: dtype, rank and dims."""
    name = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    number, item_bytes = DTYPES.get(name, (0, getattr(dtype, "itemsize", UNKNOWN)))
    is_sized = shape is not None and min(item_bytes, *shape, 0) >= 0
    size = checked_size(prod(shape or ()) * item_bytes) if is_sized else UNKNOWN
    if shape is None or len(shape) > MAX_RANK:
        return size, (number, UNKNOWN, *[0] * MAX_RANK)
    return size, (number, len(shape), *shape, *[0] * (MAX_RANK - len(shape)))


def checked_size(number: int) -> int:
    if not UNKNOWN <= operator.index(number) < 1 << 63:
        raise ValueError(f"an output's size, dimensions and allocation id must be from -1 to 2**63 - 1, not {number}")
    return int(number)
