"""Tells the program's own code from that of libraries, and keeps its call stacks."""

import os
import sysconfig
from types import CodeType

from stepstats.formats.runlog.journal import Journal
from stepstats.trace.model import CodeLine

MAX_DEPTH = 32
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")

# Innermost call first: the id of each call's code, and then its offset in that code.
RawStack = tuple[int, ...]


def is_python_or_ours(file: str) -> bool:
    return file.startswith(OWN_FOLDER) or (file.startswith(_STANDARD) and not any(map(file.__contains__, _INSTALLED)))


class Stacks:
    """Hashing a code object is slow, and so is finding a line number. This does each once."""

    def __init__(self, journal: Journal) -> None:
        self.codes: dict[int, CodeType] = {}  # Whatever a RawStack refers to. Holding it keeps its id unique.
        self._journal = journal
        self._ids: dict[RawStack, int] = {}

    def id_of(self, stack: RawStack) -> int:
        if (found := self._ids.get(stack)) is None:
            calls = list(zip(stack[::2], stack[1::2], strict=True))[:MAX_DEPTH]
            lines = tuple(self._line(self.codes[code], offset) for code, offset in reversed(calls))
            found = self._ids[stack] = self._journal.stack_id(lines)
        return found

    @staticmethod
    def _line(code: CodeType, offset: int) -> CodeLine:
        line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
        return CodeLine(code.co_filename, line or code.co_firstlineno, code.co_qualname, code.co_firstlineno)
