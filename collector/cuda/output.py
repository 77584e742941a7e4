"""Where this package puts what it measures."""

from typing import Protocol

from collector.formats.runlog.rows import Section


class Output(Protocol):
    def add(self, section: Section, rows: bytes | memoryview) -> None: ...

    def string_id(self, text: str) -> int: ...

    def report(self, topic: str, message: str) -> None:
        """Tell the user, once for each topic."""
