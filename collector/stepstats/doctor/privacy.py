"""Takes out of a report and its run logs whatever tells who made them, or where."""

import json
import os
import pwd
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepstats.formats.runlog.frames import FILE_HEADER, FrameReader, decode_payloads, frame_header, section_parts
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import Section

HIDDEN = "<hidden>"

# Shorter values, such as "1" or "xterm", are no secrets, and hiding them would spoil the figures around them.
_SHORTEST_SECRET = 8
_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w/>)\]])/(?:[^\s/\"':]+/)+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NO_UUID = "00000000-0000-0000-0000-000000000000"


class Scrubber:
    def __init__(self) -> None:
        # Known folders go first, since a space in a folder's name hides where a path ends.
        folders = {*sys.path, sys.prefix, sys.base_prefix, os.path.expanduser("~"), tempfile.gettempdir()}
        folders.add(str(Path(__file__).parents[2]))
        self._folders = _any_of({folder.rstrip("/") + "/" for folder in folders if folder[1:] and folder[0] == "/"})
        host = socket.gethostname()
        names = {host, host.partition(".")[0], _user_name(), os.environ.get("USER", ""), os.environ.get("LOGNAME", "")}
        self._names = re.compile(rf"(?<![^\W_])(?:{_any_of(names).pattern})(?![^\W_])")
        values = {value for value in os.environ.values() if len(value) >= _SHORTEST_SECRET}
        self._values = _any_of(values | {line for value in values for line in value.splitlines() if line[7:]})

    def paths(self, text: str) -> str:
        """Leaves of a path only the name of its file."""
        return _FOLDERS_OF_A_PATH.sub("", self._folders.sub("/folder/", text))

    def text(self, text: str) -> str:
        """For messages and output, which can quote anything."""
        return self._names.sub(HIDDEN, self._values.sub(HIDDEN, self.paths(self._hide_whole_values(text))))

    def _hide_whole_values(self, text: str) -> str:
        """A value that is a folder of a longer path is left for paths(), which keeps the name of the file."""
        hidden = self._values.sub(lambda found: found[0] if found[0].startswith("/") else HIDDEN, text)
        return _UUID.sub(_NO_UUID, hidden)

    def copy_run_log(self, source: Path, target: Path) -> None:
        """Only the names and the notes hold text."""
        with open(target, "wb") as file:
            file.write(FILE_HEADER)
            for payload in FrameReader(source).payloads():
                sections = decode_payloads([payload])
                for section, scrub in ((Section.NAMES, self._definition), (Section.NOTES, self._note)):
                    lines = map(json.loads, sections[section].splitlines())
                    sections[section] = b"".join(encode_line(**scrub(line)) for line in lines)
                parts = (section_parts(number, contents) for number, contents in enumerate(sections) if contents)
                scrubbed = b"".join(part for pair in parts for part in pair)
                file.write(frame_header(scrubbed) + scrubbed)

    def _definition(self, line: dict[str, Any]) -> Any:
        if "pid" in line:
            return _each_string(line | {"machine": ""}, self.text) | {"level": line["level"]}
        return _each_string(line, self.paths)  # The checks chose these names themselves, except for the files.

    def _note(self, line: dict[str, Any]) -> Any:
        return line | {"body": _each_string(line["body"], self.text)}


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_string(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_each_string(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _any_of(strings: set[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, strings), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # Containers often run with an id that has no name.
        return ""
