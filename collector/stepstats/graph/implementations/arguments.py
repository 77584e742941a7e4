"""A call's arguments and results: what a choice depends on, how to copy them, and whether two are the same."""

import copy
import dataclasses
import enum
import numbers
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from stepstats.graph.implementations.arrays import backend_of
from stepstats.trace.table import Array

_MAX_DEPTH = 8
_MAX_ITEMS = 64  # A longer list is described by its length and its first item.
_LARGEST_EXACT = 16  # A larger integer is more likely a size or a count than an axis or a mode.
# The keys are matched with the name of a dtype. The tolerances allow for another order of summing.
_TOLERANCES = {"64": 1e-7, "complex128": 1e-7, "complex64": 1e-4, "32": 1e-4, "bfloat16": 3e-2, "16": 5e-3}


def describe(value: Any, depth: int = 0) -> Hashable:
    """Calls with equal descriptions share one choice. Its repr is the same in every process."""
    if (backend := backend_of(value)) is not None:
        return backend.library, backend.form(value)
    if value is None or isinstance(value, bool | enum.Enum | np.dtype | type):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) <= _LARGEST_EXACT else ("bits", int(value).bit_length(), bool(value < 0))
    if isinstance(value, str | bytes):
        return value if len(value) <= _LARGEST_EXACT else ("text", len(value).bit_length())
    parts = _parts(value) if depth < _MAX_DEPTH else None
    if parts is None:
        return repr(value) if type(value).__module__ == "torch" and type(value).__name__ == "dtype" else _name(value)
    if len(parts) > _MAX_ITEMS or (parts and depth > 1 and all(type(part) is float for part in parts)):
        return _name(value), len(parts).bit_length(), backend_of(parts[0]) and describe(parts[0], depth + 1)
    keys = tuple(key if isinstance(key, str) else "" for key in value) if isinstance(value, dict) else ()
    return keys, tuple([describe(part, depth + 1) for part in parts])


def leaves(value: Any) -> Iterator[Any]:
    """Yield the values inside lists, tuples, dicts, dataclasses and PyTorch's modules, in order."""
    pending, seen = [value], set()
    while pending:
        if (parts := _parts(value := pending.pop())) is None:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += reversed(parts)


def arrays_in(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if backend_of(leaf) is not None]


def copied(value: Any) -> Any:
    """A deep copy that shares no memory and no autograd history with it."""
    copies = {id(array): backend.copy(array) for array in arrays_in(value) if (backend := backend_of(array))}
    return copy.deepcopy(value, copies)


class Snapshot:
    """The leaves of a value as they are now, on the host."""

    def __init__(self, value: Any) -> None:
        self._leaves: list[tuple[str, Any]] = []
        for leaf in leaves(value):
            if (backend := backend_of(leaf)) is not None:
                kind = f"{backend.library} {leaf.dtype} on {backend.device_type(leaf)}".replace("torch.", "")
                self._leaves.append((kind, np.array(backend.to_numpy(leaf))))
            elif isinstance(leaf, numbers.Number | np.generic) and not isinstance(leaf, str | bytes):
                self._leaves.append((f"number {getattr(leaf, 'dtype', '')}", np.array(leaf)))
            else:
                is_comparable = any("__eq__" in vars(kind) for kind in type(leaf).__mro__[:-1])
                self._leaves.append((_name(leaf), leaf if is_comparable else None))

    def difference(self, other: "Snapshot", rtol: float | None, atol: float | None) -> str:
        """How the other departs from this one, or "" if it does not."""
        if len(self._leaves) != len(other._leaves):
            return f"{len(other._leaves)} values instead of {len(self._leaves)}"
        for (kind, expected), (other_kind, found) in zip(self._leaves, other._leaves, strict=True):
            if kind != other_kind and not (kind.startswith("number") and other_kind.startswith("number")):
                return f"{other_kind} instead of {kind}"
            if not isinstance(expected, np.ndarray):
                if not _are_equal(expected, found):
                    return f"another {kind}"
            elif expected.shape != found.shape:
                return f"the shape {found.shape} instead of {expected.shape}"
            elif not (close := _are_close(expected, found, kind, rtol, atol)).all():
                first = np.unravel_index(close.argmin(), close.shape)
                wrong = f"{close.size - close.sum():,} of {close.size:,} elements differ"
                return f"{wrong}, such as {found[first]} instead of {expected[first]}"
        return ""


def _are_close(expected: Array, found: Array, kind: str, rtol: float | None, atol: float | None) -> Array:
    if expected.dtype.kind not in "fc" or found.dtype.kind not in "fciu":
        return np.asarray(expected == found)
    dtype = kind.split(" on ")[0].strip() if kind != "number " else "64"
    usual = next((share for name, share in _TOLERANCES.items() if dtype.endswith(name)), 0.15)
    with np.errstate(all="ignore"):
        # Where a sum cancels, its error is as large as that of the sums around it. The median ignores masks of -1e9.
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)]).astype(np.float64)
        relative = usual if rtol is None else rtol
        absolute = relative * float(np.median(sizes) if sizes.size else 0) if atol is None else atol
        return np.asarray(np.isclose(found, expected, relative, absolute, equal_nan=True))


def _are_equal(expected: Any, found: Any) -> bool:
    if hasattr(expected, "equals"):  # A data frame.
        return bool(expected.equals(found))
    return expected is found or bool(np.all(expected == found))


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if (layers := sys.modules.get("torch.nn")) is not None and isinstance(value, layers.Module):
        return [value.training, *value.parameters(), *value.buffers()]
    return None


def _name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"
