"""The memory that a model and its optimizers hold: parameters, buffers, gradients and state."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

import torch

from stepstats import clock, torch_private, torch_private_marks
from stepstats.trace.model import LATEST_TIME
from stepstats.trace.ops.peaks import Kind


@dataclass(eq=False, slots=True)
class Holding:
    reference: weakref.ref[Any]  # To the storage, which PyTorch keeps alive for exactly as long as its memory.
    storage: int
    bytes: int
    device: Any
    kind: Kind
    owner: int  # The id of the parameter that it is for, or 0.
    seen_at: int
    freed_at: list[int]  # Empty, or the monotonic time.

    @property
    def end(self) -> int:
        return self.freed_at[0] + clock.EPOCH_OFFSET_NS if self.freed_at else LATEST_TIME


class Holdings:
    def __init__(self, marking: torch_private_marks.Marking, tensors: torch_private.Tensors) -> None:
        self.all: list[Holding] = []
        self._marking, self._tensors = marking, tensors
        self._by_storage: dict[int, Holding] = {}

    def look(self, weights: Iterable[Any], optimizers: Iterable[Any]) -> None:
        now = clock.now()
        with self._marking.without_overrides():
            for optimizer in optimizers:
                weights = itertools.chain(weights, *(group["params"] for group in optimizer.param_groups))
                for parameter, state in list(optimizer.state.items()):
                    for value in state.values() if isinstance(state, dict) else ():
                        for tensor in value if isinstance(value, list) else (value,):
                            if isinstance(tensor, torch.Tensor):
                                self._add(tensor, Kind.OPTIMIZER_STATE, id(parameter), now)
            for key, tensor in {id(each): each for each in weights}.items():
                self._add(tensor, Kind.PARAMETERS, key, now)
                if tensor.is_leaf and (gradient := tensor.grad) is not None:
                    self._add(gradient, Kind.GRADIENTS, key, now)

    def _add(self, tensor: Any, kind: Kind, owner: int, now: int) -> None:
        if type(tensor) is not torch.Tensor:
            tensor = self._tensors.local_part(tensor)
            if self._tensors.is_wrapper(type(tensor)):
                return
        try:
            key = self._tensors.storage_identity(tensor)
        except RuntimeError:  # It is sparse.
            return
        if (known := self._by_storage.get(key)) and not known.freed_at:
            if known.kind is kind and known.owner != owner:  # One of DDP's buckets holds many gradients.
                known.owner = 0
        elif not tensor.is_meta and (size := (storage := tensor.untyped_storage()).nbytes()):
            freed_at: list[int] = []
            # This notes the time without running any Python, which would swallow a Ctrl-C.
            on_free = functools.partial(next, map(freed_at.append, iter(monotonic_ns, None)))
            holding = Holding(weakref.ref(storage, on_free), key, size, tensor.device, kind, owner, now, freed_at)
            self._by_storage[key] = holding
            self.all.append(holding)
