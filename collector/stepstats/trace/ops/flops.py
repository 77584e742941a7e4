"""An op's FLOPs and the shape of its result, from the shapes of its inputs.

These are the ops that PyTorch's FlopCounterMode counts. It gets one of them wrong: in the gradient of a convolution's
weights it ignores the groups, which makes a depthwise convolution cost as much as a dense one.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Protocol

Shape = Sequence[int]

CONVOLUTION, CONVOLUTION_BACKWARD = "aten.convolution", "aten.convolution_backward"
WIDENING_OPS = "aten._scaled_mm", "aten._int_mm"  # Their result has a wider type than their inputs.
# The positions of the arguments of convolutions.
STRIDE, PADDING, DILATION, TRANSPOSED = 3, 4, 5, 6
BACKWARD_TRANSPOSED, BACKWARD_MASK = 7, 10


class Values(Protocol):
    """The arguments that are no tensors, by position. One that is not known raises LookupError."""

    def __getitem__(self, index: int, /) -> Any: ...


_Formula = Callable[[Sequence[Shape], Values, Shape | None], tuple[int, Shape | None]]


def has_formula(op: str) -> bool:
    return op in _FORMULAS


def count_flops(
    op: str, shapes: Sequence[Shape], values: Values, result: Shape | None = None
) -> tuple[int, Shape | None] | None:
    """The FLOPs, and the result's shape if that follows. None if there is no formula, or too little is known for it."""
    if (formula := _FORMULAS.get(op)) is None:
        return None
    try:
        flops, shape = formula(shapes, values, result)
        if not 0 <= flops < 1 << 63 or not 0 <= prod(shape or ()) < 1 << 58 or min(shape or (0,)) < 0:
            return None
        return int(flops), shape
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
        return None  # Not recorded, as a convolution's strides are not in old traces, or another overload.


def _product(first: int) -> _Formula:
    def formula(shapes: Sequence[Shape], *_: object) -> tuple[int, Shape]:
        left, right = shapes[first : first + 2]
        return 2 * prod(left) * right[-1], (*left[:-1], right[-1])

    return formula


def _convolution(shapes: Sequence[Shape], values: Values, result: Shape | None) -> tuple[int, Shape | None]:
    (batch, _, *sizes), weight = shapes[:2]
    if values[TRANSPOSED]:
        return 2 * batch * prod(sizes) * prod(weight), result
    if result is None:
        settings = (values[position] for position in (STRIDE, PADDING, DILATION))
        strides, paddings, dilations = (each * len(sizes) if len(each) == 1 else each for each in settings)
        axes = zip(sizes, weight[2:], strides, paddings, dilations, strict=True)
        sizes = [
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, kernel, stride, padding, dilation in axes
        ]
        result = (batch, weight[0], *sizes)
    elif (len(result), *result[:2]) != (len(weight), batch, weight[0]):
        raise ValueError("that is not the shape of its result")
    return 2 * batch * prod(result[2:]) * prod(weight), result


def _convolution_backward(shapes: Sequence[Shape], values: Values, _: object) -> tuple[int, None]:
    gradient, image, weight = shapes[:3]
    batch, _, *sizes = image if values[BACKWARD_TRANSPOSED] else gradient
    return 2 * batch * prod(sizes) * prod(weight) * sum(values[BACKWARD_MASK][:2]), None


def _attention(shapes: Sequence[Shape], *_: object) -> tuple[int, Shape]:
    query, key, value = shapes[:3]
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1]), (*query[:-1], value[-1])


def _attention_backward(shapes: Sequence[Shape], *_: object) -> tuple[int, None]:
    query, key, value = shapes[1:4]
    return 2 * prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1]), None


_ATTENTIONS = [
    f"aten._scaled_dot_product_{kind}"
    for kind in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
]
_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(("aten.mm", "aten.bmm", "aten._scaled_mm", "aten._int_mm"), _product(0)),
    **dict.fromkeys(("aten.addmm", "aten.baddbmm", "aten._addmm_activation"), _product(1)),
    CONVOLUTION: _convolution,
    CONVOLUTION_BACKWARD: _convolution_backward,
    **dict.fromkeys(_ATTENTIONS, _attention),
    **dict.fromkeys((f"{op}_backward" for op in _ATTENTIONS), _attention_backward),
}
