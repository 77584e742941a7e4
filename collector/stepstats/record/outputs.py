"""Descriptions of a node's outputs."""

import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstats.cuda.pools import device_allocator
from stepstats.trace.devices import torch_allocator
from stepstats.trace.dtypes import checked_size, layout
from stepstats.trace.model import UNKNOWN

HOST_ALLOCATOR = "cpu"

# Bytes, allocation id, allocator, and the end of an OUTPUTS row: dtype, rank and dims.
Description = tuple[int, int, str, tuple[int, ...]]

_serials: dict[int, tuple[int, object]] = {}
_next_serial = itertools.count(1 << 62)  # Apart from the ids that users give.


@dataclass(frozen=True)
class Output:
    """Describes an output of a node, for when you do not have the array itself.

    Outputs that share memory have the same `allocation_id`.
    """

    dtype: Any  # A name such as "float32", or a dtype of NumPy or PyTorch.
    shape: Sequence[int] | None = None
    bytes: int | None = None  # By default, from the dtype and the shape.
    allocation_id: int = 0
    allocator: str = ""


def describe(value: Any) -> Description:
    """Reads only what an array knows on the host, and keeps no reference to it."""
    if isinstance(value, np.ndarray):
        size, described = layout(value.dtype, value.shape)
        while isinstance(value.base, np.ndarray):
            value = value.base
        return size, _identity(value), HOST_ALLOCATOR, described
    if isinstance(value, Output):
        size, described = layout(value.dtype, None if value.shape is None else tuple(map(checked_size, value.shape)))
        size = size if value.bytes is None else checked_size(value.bytes)
        return size, checked_size(value.allocation_id), str(value.allocator), described
    if not hasattr(value, "dtype"):
        raise TypeError(f"an output must be an array or a stepstats.Output, not {type(value).__name__}")
    size, described = layout(value.dtype, None)
    try:
        # Asking a symbolic size for its value would fix it.
        size, described = layout(value.dtype, tuple([each if type(each) is int else UNKNOWN for each in value.shape]))
        return size, *_allocation(value), described
    except (AttributeError, RuntimeError, TypeError):  # Nested tensors have no shape, and sparse ones no storage.
        return size, 0, "", described


def _allocation(array: Any) -> tuple[int, str]:
    """The id of the whole block, which views share, and its allocator."""
    if hasattr(array, "untyped_storage"):  # PyTorch.
        return _identity(array.untyped_storage()), torch_allocator(array.device)
    if hasattr(getattr(array, "data", None), "mem"):  # CuPy.
        return _identity(array.data.mem, array.data.mem.ptr), device_allocator(array.data.device_id)
    return 0, ""


def _identity(block: object, fallback: int = 0) -> int:
    """A number for as long as the block lives. An address would be reused, and make the next block its alias."""
    key = id(block)
    if (known := _serials.get(key)) is not None:
        return known[0]
    try:
        reference = weakref.ref(block, functools.partial(_serials.pop, key))  # In C, so no signal lands in it.
    except TypeError:
        return fallback
    return _serials.setdefault(key, (next(_next_serial), reference))[0]
