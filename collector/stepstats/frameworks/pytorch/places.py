"""Where an op was called from, read off Python's stack. That takes no hook on any module."""

import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from stepstats import torch_private
from stepstats.frameworks.pytorch.modules import CalledModules
from stepstats.frameworks.stacks import RawStack, Stacks, is_python_or_ours

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_SHARDING_FOLDER = os.path.join(_TORCH_FOLDER, "distributed", "fsdp", "")
_LIBRARY, _PROGRAM, _MODULE_CALL, _CHECKPOINT, _BACKWARD, _GENERATED, _SHARDING, _BUFFER_SYNC = range(8)


class Place(NamedTuple):
    chain: tuple[int, ...]  # The keys of the modules being called, outermost first.
    checkpointed_from: int | None  # How many of those are outside the innermost checkpoint.
    stack: RawStack
    generated_line: int  # In the code that Inductor wrote, or 0.
    is_in_fsdp: bool
    syncs_buffers: bool  # DDP does, around forward, for a model with batch norm.


class Places:
    def __init__(self, stacks: Stacks, dispatch: torch_private.Dispatch) -> None:
        self.modules = CalledModules()
        self.generated_files: set[str] = set()
        self._codes = stacks.codes
        self._checkpoint_file = dispatch.checkpoint_file
        self._kinds = {id(torch_private.ModuleCalls().code): _MODULE_CALL, id(dispatch.backward_code): _BACKWARD}
        self._kinds[id(dispatch.buffer_sync_code)] = _BUFFER_SYNC

    def here(self) -> Place:
        """In backward, only the calls that the autograd engine has made."""
        kinds = self._kinds
        chain: list[int] = []
        stack: list[int] = []
        inside_checkpoint, generated_line, is_in_fsdp, syncs_buffers = None, 0, False, False
        frame: FrameType | None = sys._getframe(2)
        while frame:
            key = id(frame.f_code)
            kind = kinds.get(key)
            if kind is None:
                kind = kinds[key] = self._classify(frame.f_code)
            if not kind:
                pass
            elif kind == _PROGRAM:
                stack += key, frame.f_lasti
            elif kind == _MODULE_CALL:
                chain.append(self.modules.key_of(frame.f_locals["self"]))
            elif kind == _BACKWARD:
                break
            elif kind == _GENERATED:
                generated_line = generated_line or frame.f_lineno
            elif kind == _SHARDING:
                is_in_fsdp = True
            elif kind == _BUFFER_SYNC:
                syncs_buffers = True
            elif inside_checkpoint is None:
                inside_checkpoint = len(chain)
            frame = frame.f_back
        if chain:
            self.modules.note_outermost(chain[-1])
        outside = None if inside_checkpoint is None else len(chain) - inside_checkpoint
        return Place(tuple(chain[::-1]), outside, tuple(stack), generated_line, is_in_fsdp, syncs_buffers)

    def _classify(self, code: CodeType) -> int:
        self._codes[id(code)] = code
        file = code.co_filename
        if file == self._checkpoint_file:
            return _CHECKPOINT
        if file in self.generated_files:
            return _GENERATED
        if file.startswith(_SHARDING_FOLDER):
            return _SHARDING
        return _LIBRARY if file.startswith(_TORCH_FOLDER) or is_python_or_ours(file) else _PROGRAM
