"""Notes where the host waits for the GPU, during the turn of a `kernels` step. Other steps are left as they are."""

import functools
import threading
from typing import Any

import torch

from stepstats import clock, torch_private, torch_private_state
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.own_lines import running_lines
from stepstats.frameworks.pytorch.causes.probe import Probe
from stepstats.patching import Patch
from stepstats.trace.cause_notes import SyncNote
from stepstats.trace.model import NO_STEP, CodeLine, Level

_MOST_CALLS = 256  # In a turn. An evaluation after the step must not fill the log.
# Printing and formatting a tensor go through these too. Ops that wait, such as nonzero(), show by their copies.
_READING_METHODS = {
    "item": ".item()",
    "tolist": ".tolist()",
    "cpu": ".cpu()",
    "__bool__": "a tensor as a condition",
    "__float__": "float() of a tensor",
    "__int__": "int() of a tensor",
}


class SyncProbe(Probe):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._patches: list[Patch] = []
        self._step, self._ident, self._calls = NO_STEP, 0, 0

    def begin_step(self, step: Step) -> None:
        self.close()
        if step.level is not Level.KERNELS or not (torch.cuda.is_initialized() and self._host.is_tracing()):
            return
        self._step, self._ident, self._calls = step.number, threading.get_ident(), 0
        for owner, name, label in torch_private_state.waiting_functions():
            self._observe(owner, name, label)
        # The compiler must not find our methods on Tensor. Only once it is loaded can it warn us before it starts.
        if torch_private_state.compile_start_callbacks():
            for name, label in _READING_METHODS.items():
                self._observe(torch.Tensor, name, label)

    def close(self) -> None:
        patches, self._patches = self._patches, []
        for patch in patches:
            patch.remove()

    def _observe(self, owner: Any, name: str, label: str) -> None:
        original, reads_tensor = getattr(owner, name), owner is torch.Tensor
        switch_compiler = torch_private.Dynamo().switch

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            compiler = switch_compiler(None)
            try:
                is_wait = self._is_wait(args[:1] if reads_tensor else ())
                start = clock.now()
                result = original(*args, **kwargs)
                if is_wait:
                    self._note(label, start, clock.now())
                return result
            finally:
                switch_compiler(compiler)

        torch_private.Dynamo().never_compile(observed)
        self._patches.append(Patch(owner, name, observed))

    def _is_wait(self, tensors: tuple[Any, ...]) -> bool:
        # An override of __torch_function__ is told which method was called, and it must not be given ours.
        if torch.overrides.has_torch_function(tensors) or self._host.steps_begun() != self._step + 1:
            self.close()
            return False
        return threading.get_ident() == self._ident and all(getattr(each, "is_cuda", False) for each in tensors)

    def _note(self, label: str, start: int, end: int) -> None:
        try:
            journal = self._host.journal
            stack = journal.stack_id(tuple(CodeLine(*line, 0) for line in reversed(running_lines())))
            note: SyncNote = {"call": label, "start": start, "end": end, "stack": stack}
            journal.note("sync", self._step, note)
        except Exception as error:
            self._host.report_failure(error)
        self._calls += 1
        if self._calls == _MOST_CALLS:
            self.close()
