"""Finds the passes of inference: the calls of a model without gradients, for evaluation or generation.

A pass lasts from the wait for its batch until the next pass begins. Passes are short and many, so they are no
numbered steps. They go into the log as activities, and very short ones in groups.
"""

import re
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from stepstats import clock, torch_private
from stepstats.frameworks import activities
from stepstats.frameworks.activities import Activity
from stepstats.frameworks.host import Step
from stepstats.frameworks.pytorch.modules import has_parameters, unwrapped
from stepstats.frameworks.pytorch.sizes import NO_SIZE, batch_size, main_input
from stepstats.trace.activities import DECODE, EVAL, EVALUATION, GENERATION, PREFILL, REWARD, ROLLOUT, Role
from stepstats.trace.model import CodeLine

_GROUP_NS = 10_000_000  # So there are at most 100 rows a second.
_LONGEST_GAP_NS = 1_000_000_000  # Between two passes. Any more is idle time, unless the passes are long too.
_QUIET_AFTER = 8  # Passes of one group. The collector need not hear of any more.
_MOST_ROLLOUT_LINES = 64
_NAMES_GENERATION = re.compile(r"rollout|generat", re.IGNORECASE)
_NAMES_EVALUATION = re.compile(r"eval|valid", re.IGNORECASE)
_KIND_IN_PART = {EVALUATION: EVAL, GENERATION: ROLLOUT, REWARD: REWARD}

_rollout_lines: set[CodeLine] = set()  # Where a model in training mode ran without gradients before the first step.


class Sampler(Protocol):
    """Records a few of the passes as steps, for their modules and kernels."""

    def begin(self, kind: str) -> bool:
        """Whether it takes this pass."""

    def end(self, samples: int, tokens: int) -> bool:
        """Whether recording made the pass slower."""


class Passes:
    """An unbroken series of them, in one thread. Call `close()` at its end."""

    def __init__(self, steps_begun: int, part: str = "", generating: Any = None) -> None:
        """`part` is the activity around them. `generating` is the model whose generate() has just been called."""
        self.has_begun = False
        self.steps_begun = steps_begun  # If that changes, training has gone on with no call that we saw.
        self._part, self._thread, self._is_in_generate = part, threading.get_ident(), generating is not None
        self._model_id = id(generating) if self._is_in_generate else 0  # A call of this module begins a pass.
        self._other_id = 0  # The latest other module that has been called.
        self._usual_kind = self._model_name = ""
        self._stack: tuple[CodeLine, ...] = ()
        self._seen_at = 0
        self._next_start = clock.now() if self._is_in_generate else 0  # If it is known before the model is called.
        self._has_loader = False
        # The id of the input, while there has been only one pass. A weak reference would make swap_tensors() refuse it.
        self._first_input: int | None = None
        self._sampler: Sampler | None = None  # While it has the pass that is running.

        # The pass that is open, if `_kind` is not empty.
        self._kind, self._size, self._shape, self._is_inflated = "", NO_SIZE, NO_SIZE, False
        self._start = self._called_at = self._own_cost_ns = 0
        # The passes before it that are not yet written.
        self._group_kind = ""
        self._group_start = self._group_end = self._group_passes = self._group_samples = self._group_tokens = 0

    def wait_for_batch(self, since: int) -> None:
        self._has_loader = True
        if not self._is_in_generate:
            self._next_start = self._next_start or since

    def start_loader(self) -> None:
        if not self._is_in_generate:
            self._has_loader, self._next_start = True, clock.now()

    def run_out_of_batches(self) -> None:
        """A loader that reads ahead has one more pass to come."""
        if self._kind and self._next_start and not self._is_idle(self._next_start):
            self._seen_at = clock.now()

    def begin(self, module: Any, args: Any, kwargs: Any, sampler: Sampler | None) -> bool:
        """Before a call of an outermost module. Returns whether the collector should hear of the call."""
        now, shape = clock.now(), batch_size(args, kwargs)
        if id(module) != self._model_id and not self._takes_over(module):
            return True
        start = self._next_start or now
        is_decoding = self._is_in_generate or self._follows(shape)
        if kind := self._kind:
            if is_decoding and kind != DECODE:
                self._kind = self._usual_kind = PREFILL
            self._end_pass(self._seen_at if self._is_idle(start) else max(start, self._seen_at))
            start, self._first_input = max(start, self._seen_at), None
        else:
            self._begin_series(module, (*args, kwargs), shape)
        if kind and is_decoding:
            self._kind, self._size = DECODE, (shape[0], shape[0])  # One new token for each sequence.
        else:
            self._kind, self._size = self._usual_kind, shape
        self._start, self._called_at, self._next_start, self._shape, self._other_id = start, now, 0, shape, 0
        if sampler is not None and sampler.begin(self._kind):
            self._sampler = sampler
            self._start += clock.now() - now
            return True
        return self._has_loader or self._group_passes < _QUIET_AFTER

    def end(self) -> bool:
        """After that call. Returns whether it was recorded as a step."""
        self._seen_at = returned_at = clock.now()
        if sampler := self._sampler:
            self._sampler = None
            self._is_inflated = sampler.end(*self._size)
            self._seen_at = clock.now()
            self._own_cost_ns = self._seen_at - returned_at
        return sampler is not None

    def close(self, end: int = 0) -> None:
        """`end` is when the last pass ended, if the caller knows that."""
        if self._kind:
            self._end_pass(max(end, self._seen_at, self._called_at))
        self._write_group()

    def close_for_training(self, model: Any, args: Any, kwargs: Any, step: Step | None) -> None:
        """A single pass that served this training step, as a teacher's does, was no evaluation."""
        if self._first_input is not None:
            is_same_batch = id(model) != self._model_id and self._first_input == id(main_input((*args, kwargs)))
            if is_same_batch or (step is not None and step.start <= self._called_at):
                self._kind = ""
        self.close()

    def _takes_over(self, module: Any) -> bool:
        """Any other module, such as a loss or a second model, is part of the open pass, unless it is called again."""
        is_again, self._other_id = id(module) == self._other_id, id(module)
        if self._is_in_generate or (self._kind and not self._next_start and not is_again) or not has_parameters(module):
            return False
        self.close(0 if self._is_idle(start := self._next_start or clock.now()) else start)
        self._model_id = id(module)
        return True

    def _follows(self, shape: tuple[int, int]) -> bool:
        """Whether the input is the last one's next token, or all of the last one and that token."""
        (samples, tokens), (samples_before, tokens_before) = shape, self._shape
        if self._next_start or samples != samples_before or not tokens_before:
            return False
        if self._kind == DECODE and tokens == tokens_before:  # With a cache, or with a window that is full.
            return True
        return tokens == tokens_before + samples or tokens == samples < tokens_before

    def _is_idle(self, until: int) -> bool:
        return until - self._seen_at > max(_LONGEST_GAP_NS, self._seen_at - self._called_at)

    def _begin_series(self, module: Any, inputs: Any, shape: tuple[int, int]) -> None:
        self.has_begun, self._stack = True, activities.own_stack()
        self._model_name = type(unwrapped(module)).__name__
        if not self._part and (batch := main_input(inputs)) is not None:
            self._first_input = id(batch)
        if self._is_in_generate:
            self._usual_kind = PREFILL
        else:
            self._usual_kind = _KIND_IN_PART.get(self._part) or self._guess_kind(module, bool(shape[1]))

    def _guess_kind(self, module: Any, has_tokens: bool) -> str:
        functions: Sequence[str] = [line.function.rpartition(".")[2] for line in self._stack[-2:]]
        if any(map(_NAMES_EVALUATION.search, functions)):
            return EVAL
        if any(map(_NAMES_GENERATION.search, functions)):
            return PREFILL if has_tokens else ROLLOUT
        if self._has_loader or not self._stack or not module.training:
            return EVAL
        # Reinforcement learning has nothing to train on until the model has acted.
        if not self.steps_begun and len(_rollout_lines) < _MOST_ROLLOUT_LINES and torch_private.any_optimizer_exists():
            _rollout_lines.add(self._stack[-1])
        return ROLLOUT if self._stack[-1] in _rollout_lines else EVAL

    def _end_pass(self, end: int) -> None:
        if self._kind != self._group_kind or self._start != self._group_end or self._is_inflated:
            self._write_group()
        if not self._group_passes:
            self._group_kind, self._group_start = self._kind, self._start
        self._group_end = max(end - self._own_cost_ns, self._start)
        self._group_passes += 1
        self._group_samples += self._size[0]
        self._group_tokens += self._size[1]
        if self._is_inflated or self._group_end - self._group_start >= _GROUP_NS:
            self._write_group(Role.INFLATED_PASSES if self._is_inflated else Role.PASSES)
        self._kind, self._own_cost_ns, self._is_inflated = "", 0, False

    def _write_group(self, role: Role = Role.PASSES) -> None:
        if self._group_passes:
            what = self._group_kind, self._group_start, self._group_end, self._stack, self._thread, role
            sizes = self._group_passes, self._group_samples, self._group_tokens
            self._group_passes = self._group_samples = self._group_tokens = 0
            activities.add(Activity(*what, *sizes, self._model_name))
