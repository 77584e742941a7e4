"""Tells the user's own frames from those of Python and of installed packages, on whichever machine they ran."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from stepstats.trace.cause_notes import Frames
from stepstats.trace.model import CodeLine

# Code that is generated at run time has a name in angle brackets, or lies in Inductor's cache.
_NOT_OWN = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|/collector/stepstats/|/torchinductor_[^/]*/"
    r"|^<(?!stdin>|string>|ipython-input-)"
)


@dataclass(frozen=True)
class StackFrame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


def is_own_file(file: str) -> bool:
    return not _NOT_OWN.search(file)


def own_frames(stack: Sequence[CodeLine]) -> list[StackFrame]:
    """Takes a stack as `Names.stacks` has it, outermost call first, and returns the innermost first."""
    return [StackFrame(call.file, call.line, call.function) for call in reversed(stack) if is_own_file(call.file)]


def stack_frames(frames: Frames) -> list[StackFrame]:
    """Takes a stack as a note has it."""
    return [StackFrame(*frame) for frame in frames]
