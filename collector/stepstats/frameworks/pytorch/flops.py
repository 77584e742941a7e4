"""FLOPs by PyTorch's own formulas, so that they agree with its FlopCounterMode."""

from collections.abc import Callable
from typing import Any

import torch

from stepstats import torch_private

Formula = Callable[[tuple[Any, ...], dict[str, Any], Any], int]


def formula_for(op: Any, name: str) -> Formula | None:
    """A function of the op's arguments and result."""
    from torch.utils import flop_counter

    if name == torch_private.CPU_ATTENTION:  # FlopCounterMode has these for the GPU only.
        return lambda args, kwargs, result: _attention((1, 1), *args[:3])
    if name == f"{torch_private.CPU_ATTENTION}_backward":
        return lambda args, kwargs, result: _attention((3, 2), *args[1:4])
    formula = flop_counter.flop_registry.get(op.overloadpacket)
    if formula is None or name.startswith(torch_private.RAGGED_ATTENTION):
        return None
    if of_shapes := getattr(formula, "__wrapped__", None):  # Its wrapper takes longer to find them than the op.
        return lambda args, kwargs, result: of_shapes(
            *map(_shapes, args), out_shape=_shapes(result), **{key: _shapes(value) for key, value in kwargs.items()}
        )
    return lambda args, kwargs, result: formula(*args, out_val=result, **kwargs)


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape
    return [_shapes(each) for each in value] if type(value) in (list, tuple) else value


def _attention(products: tuple[int, int], query: Any, key: Any, value: Any) -> int:
    """`products` counts the matrix products over the width of keys, and over that of values."""
    scores: int = query.shape[:-1].numel() * key.shape[-2]
    widths: int = products[0] * query.shape[-1] + products[1] * value.shape[-1]
    return 2 * scores * widths
