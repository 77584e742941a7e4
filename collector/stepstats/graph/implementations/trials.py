"""Runs the candidates on copies of a call's arguments, to check them and to time them."""

import contextlib
import math
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from stepstats.graph.implementations.arguments import Snapshot, arrays_in, copied
from stepstats.graph.implementations.arrays import NUMPY, Backend, backend_of

_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
_SAMPLE_NS = 200_000  # Quicker calls are timed in batches.
_MAX_BATCH = 200
_HOPELESS = 4  # A candidate this many times slower than the best is timed no more,
# though in the first rounds only if a garbage collection, or later a hiccup of the machine, cannot explain it.
_NOISE_NS = {0: 2_000_000_000, 1: 100_000_000, 2: 100_000_000}

_Function = Callable[..., Any]


class Outcome(NamedTuple):
    """All that a caller could see of one call."""

    results: Snapshot
    arguments: Snapshot  # Afterwards.
    gradients: Snapshot

    def difference(self, other: "Outcome", rtol: float | None, atol: float | None) -> str:
        for what, mine, theirs in zip(self._fields, self, other, strict=True):
            if found := mine.difference(theirs, rtol, atol):
                return f"its {what} are not the same: {found}"
        return ""


class Trial:
    """Raises whatever copying the arguments does. Use it inside `isolated`."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._original = args, dict(kwargs)
        self._shared = copied(self._original)
        self._before = Snapshot(self._shared)
        self._writers: set[int] = set()
        self._arrays = arrays_in(self._shared)

    def outcome(self, function: _Function) -> Outcome:
        """It also warms the function up."""
        arguments = copied(self._original)
        with _same_random_state():
            results, gradients = _call(function, arguments, _needing_gradients(arguments))
        self._arrays = self._arrays or arrays_in(results)
        try:
            after = Snapshot(arguments)
        except RuntimeError:  # JAX has deleted an argument that was donated.
            after = self._before
            self._writers.add(id(function))
        if self._before.difference(after, 0, 0):
            self._writers.add(id(function))
        return Outcome(Snapshot(results), after, Snapshot(gradients))

    def times(self, functions: Mapping[str, _Function], budget_s: float) -> dict[str, float]:
        """The least time of one call to each. They take turns, so that a busy machine slows all alike."""
        best, batches = dict.fromkeys(functions, math.inf), dict.fromkeys(functions, 1)
        running, deadline = list(functions), time.monotonic() + budget_s
        for number in range(_MAX_ROUNDS):
            if number >= _MIN_ROUNDS and (len(running) < 2 or time.monotonic() > deadline):
                break
            for name in running if number % 2 else running[::-1]:
                best[name] = min(best[name], self._sample(functions[name], batches[name]))
                batches[name] = min(math.ceil(_SAMPLE_NS / max(best[name], 1)), _MAX_BATCH)
            limit = _HOPELESS * min(best.values()) + _NOISE_NS.get(number, 0)
            running = [name for name in running if best[name] <= limit]
        return best

    def _sample(self, function: _Function, count: int) -> float:
        batch = [copied(self._original) for _ in range(min(count, 8))] if id(function) in self._writers else []
        calls = [(arguments, _needing_gradients(arguments)) for arguments in batch or [self._shared]]
        calls *= 1 if batch else count
        backend, array = leading(self._arrays)
        if backend.library == "jax":
            backend.module.block_until_ready(arrays_in(batch or self._shared))
        return backend.time_ns(array, lambda: [_call(function, *call) for call in calls][-1]) / len(calls)


def leading(arrays: list[Any]) -> tuple[Backend, Any]:
    """The array whose device the work is on: one on an accelerator if there is any."""
    pairs = [(backend, array) for array in arrays if (backend := backend_of(array)) is not None]
    return min(pairs, key=lambda pair: (pair[0].device_type(pair[1]) == "CPU", pair[0] is NUMPY), default=(NUMPY, None))


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Activation checkpointing must not see the tensors that a trial saves: it would miss them when it recomputes."""
    with _same_random_state(), contextlib.ExitStack() as stack:
        if (torch := sys.modules.get("torch")) is not None and torch.is_grad_enabled():
            with contextlib.suppress(RuntimeError):  # torch.func allows no such hooks, so there are none to hide from.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor))
        yield


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    """Whatever is drawn inside, each library's global generator goes on afterwards as if it had not been."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if (torch := sys.modules.get("torch")) is not None:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            if torch.backends.mps.is_available():
                stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        if (cupy := sys.modules.get("cupy")) is not None and cupy.cuda.is_available():
            # cuRAND's state cannot be read, so another generator stands in.
            stack.callback(cupy.random.set_random_state, cupy.random.get_random_state())
            cupy.random.set_random_state(cupy.random.RandomState(0))
        yield


def _needing_gradients(arguments: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return []
    return [array for array in arrays_in(arguments) if getattr(array, "requires_grad", False)]


def _call(function: _Function, arguments: Any, sources: list[Any]) -> tuple[Any, Any]:
    """With the backward pass, if there will be one. `autograd.grad` adds to no `.grad`."""
    results = function(*arguments[0], **arguments[1])
    if not sources or not (outputs := _needing_gradients(results)):
        return results, ()
    torch = sys.modules["torch"]
    # Equal weights would hide much: the gradient of a softmax's sum is 0.
    weights = [
        torch.arange(each.numel(), device=each.device).cos().reshape(each.shape).to(each.dtype) for each in outputs
    ]
    # A tensor that the function closes over may have a history, which the caller's own backward pass will need.
    return results, torch.autograd.grad(outputs, sources, weights, retain_graph=True, materialize_grads=True)
