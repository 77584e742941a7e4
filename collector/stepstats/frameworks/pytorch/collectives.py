"""The group and the size of each collective. The observer has neither, so they come from the calls that start them."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from stepstats import clock, torch_private
from stepstats.frameworks.pytorch.ops import Op
from stepstats.patching import CallObserver

_METHODS = ("all_", "allgather", "allreduce", "alltoall", "barrier", "broadcast", "gather", "recv", "reduce", "scatter")
_METHODS += ("send", "_allgather", "_reduce_scatter")  # type: ignore[assignment]


class Collective(NamedTuple):
    group: str
    ranks: list[int]
    bytes: int  # Of the whole tensor: what an all-gather ends with, or a reduce-scatter starts from.


def is_collective(op: Op) -> bool:
    return op.kind.startswith(torch_private.COLLECTIVE_NAMESPACES)


class CollectiveCalls:
    """Hears of those that Python starts, from its making until remove(). DDP starts its own from C++."""

    def __init__(self) -> None:
        self._calls: list[tuple[int, Collective]] = []
        self._observers: list[CallObserver] = []
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            kind = torch.distributed.ProcessGroup
            # To a subclass that is written in Python, our wrapper would look like a method of its own.
            if not any(hasattr(each, "__weakref__") for each in kind.__subclasses__()):
                names = [name for name in vars(kind) if name.startswith(_METHODS)]
                self._observers = [CallObserver(kind, name, before=self._on_call) for name in names]

    def remove(self) -> None:
        while self._observers:
            self._observers.pop().remove()

    def describe(
        self, ops: Sequence[Op], backend_calls: Iterable[tuple[int, list[list[int]]]], models: Iterable[Any]
    ) -> Iterator[tuple[Op, Collective]]:
        """`ops` are in order. One whose size is not known is left out."""
        if not (ops := [op for op in ops if is_collective(op)]):
            return
        calls, shapes = sorted(self._calls), sorted(backend_calls)
        wrappers = [each for each in models if isinstance(each, torch.nn.parallel.DistributedDataParallel)]
        groups = {id(each.process_group) for each in wrappers}
        previous = 0
        for op in ops:
            index = bisect.bisect_right(calls, op.start, key=lambda call: call[0])
            # The backend's own event has the shapes. With gloo it is on another thread, and so comes a little later.
            later = bisect.bisect_left(shapes, (op.start,))
            sent = shapes.pop(later)[1] if op.kind.startswith("c10d.") and later < len(shapes) else None
            if index and calls[index - 1][0] > previous:
                yield op, calls[index - 1][1]
            elif sent and len(groups) == 1:
                yield op, _in_group(wrappers[0].process_group, _bucket_bytes(sum(map(prod, sent)), op, wrappers))
            elif size := _functional_bytes(op):
                is_only_group = torch.distributed.is_initialized() and torch.distributed.get_pg_count() == 1
                yield op, _in_group(torch.distributed.group.WORLD, size) if is_only_group else Collective("", [], size)
            previous = op.start

    def _on_call(self, group: Any, *arguments: Any) -> None:
        self._calls.append((clock.now(), _in_group(group, max(map(_bytes, arguments), default=0))))


def _in_group(group: Any, size: int) -> Collective:
    try:
        ranks = torch.distributed.get_process_group_ranks(group)
    except KeyError:  # It was made without torch.distributed.new_group().
        ranks = []
    return Collective(str(group.group_name), ranks, size)


def _bucket_bytes(elements: int, op: Op, wrappers: list[Any]) -> int:
    """DDP reduces gradients and broadcasts buffers, in flat tensors of one dtype each."""
    counts: Counter[Any] = Counter()
    for wrapper in wrappers:
        for tensor in wrapper.buffers() if "broadcast" in op.kind else wrapper.parameters():
            counts[tensor.dtype] += tensor.numel()
    exact = [dtype for dtype, count in counts.items() if count == elements]
    dtype = exact[0] if exact else max(counts, key=counts.__getitem__, default=torch.float32)
    return elements * int(dtype.itemsize)


def _functional_bytes(op: Op) -> int:
    """A functional collective makes its result, which is the whole tensor unless it scatters."""
    results = op.inputs[0][0].outputs if op.inputs and op.inputs[0][1] >= 0 else []
    if results and op.shapes and (dtype := results[0][0]) is not None:
        return max(int(prod(op.shapes[0]) * dtype.itemsize), op.allocated)
    return 0 if "scatter" in op.kind else op.allocated


def _bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        size: int = value.numel() * value.element_size()
        return size
    return sum(map(_bytes, value)) if isinstance(value, list) else 0
