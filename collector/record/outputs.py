"""Descriptions of a node's outputs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from collector.cuda.pools import device_allocator
from collector.trace.dtypes import DTYPES

HOST_ALLOCATOR = "cpu"


@dataclass(frozen=True)
class Output:
    """An output that is not at hand as an array. Outputs that share memory share an `allocation_id`."""

    dtype: Any  # A name such as "float32", or a dtype of NumPy or PyTorch.
    shape: Sequence[int] | None = None
    bytes: int | None = None  # By default, from the dtype and the shape.
    allocation_id: int = 0
    allocator: str = ""

    def __post_init__(self) -> None:
        dtype = np.dtype(self.dtype) if isinstance(self.dtype, type) else self.dtype
        name = str(dtype).removeprefix("torch.")
        shape = None if self.shape is None else tuple(map(operator.index, self.shape))
        size = self.bytes
        if size is None:
            is_known = shape is not None and name in DTYPES and min(shape, default=0) >= 0
            size = prod(shape or ()) * DTYPES[name][1] if is_known else -1
        if not all(-1 <= operator.index(number) < 1 << 63 for number in (size, self.allocation_id, *(shape or ()))):
            raise ValueError("an output's size, allocation id and dimensions must be from -1 to 2**63 - 1")
        for field, value in (("dtype", name), ("shape", shape), ("bytes", size), ("allocator", str(self.allocator))):
            object.__setattr__(self, field, value)


def describe(value: object) -> Output:
    """Reads only what an array knows on the host, and keeps no reference to it."""
    if isinstance(value, Output):
        return value
    array: Any = value
    if not (hasattr(array, "dtype") and hasattr(array, "shape")):
        raise TypeError(f"an output must be an array or a collector.Output, not {type(value).__name__}")
    # A symbolic size would be fixed by asking for its value.
    shape = [size if type(size) is int else -1 for size in array.shape]
    try:
        return Output(array.dtype, shape, None, *_allocation(array))
    except (RuntimeError, TypeError):  # Sparse and traced tensors have no storage to point to.
        return Output(array.dtype, shape)


def _allocation(array: Any) -> tuple[int, str]:
    """The address of the whole block, which views share, and its allocator."""
    if isinstance(array, np.ndarray):
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array.__array_interface__["data"][0], HOST_ALLOCATOR
    if hasattr(array, "untyped_storage"):  # PyTorch.
        device = array.device
        return (
            array.untyped_storage().data_ptr(),
            f"GPU_{device.index}_torch" if device.type == "cuda" else device.type,
        )
    if hasattr(getattr(array, "data", None), "mem"):  # CuPy.
        return array.data.mem.ptr, device_allocator(array.data.device_id)
    return 0, ""
