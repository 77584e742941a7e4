"""One run of `py-spy record` on one process, for a few seconds. It neither signals nor stops that process."""

import enum
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from stepstats import clock
from stepstats.live.stacks import NoStacksError, UnreadableStacksError, py_spy, py_spy_failure, require_access

_OVERDUE_NS = 10_000_000_000
_THREAD_LABEL = re.compile(r"thread \((\w+)\)(?:: (.*))?", re.DOTALL)

_Decoded = TypeVar("_Decoded")

Line = tuple[str, int, str]  # A file, a line and a function.


class Mode(enum.Enum):
    """py-spy's options. No format of its has both the time and the state of a sample, so each needs its own run."""

    TIMED = "--format", "chrometrace", "--idle"
    WALL = "--format", "speedscope", "--idle"
    RUNNING = "--format", "speedscope"
    GIL = "--format", "speedscope", "--gil"


class Stack(NamedTuple):
    thread: str  # Its name, or "" for the main thread.
    lines: tuple[Line, ...]  # Outermost call first.


class Stretch(NamedTuple):
    start: int
    end: int
    stack: Stack


class _Place(msgspec.Struct, gc=False):
    filename: str = ""
    line: int | None = None


class _Event(msgspec.Struct, gc=False):
    args: _Place
    name: str
    ph: str
    tid: int
    ts: int


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Profile(msgspec.Struct):
    samples: list[tuple[int, ...]]


class _Speedscope(msgspec.Struct):
    profiles: list[_Profile]
    shared: dict[str, list[_Frame]]


class Recording:
    def __init__(self, pid: int, mode: Mode, hertz: int, seconds: int) -> None:
        """Raises NoStacksError."""
        require_access(pid)
        self.pid, self.mode, self.start = pid, mode, clock.now()
        self._hertz, self._overdue_at = hertz, self.start + seconds * 1_000_000_000 + _OVERDUE_NS
        # With a duration, py-spy ends by itself even if the daemon is killed.
        command = [py_spy(), "record", "--nonblocking", "--threads", "--full-filenames", *mode.value]
        command += "--pid", str(pid), "--rate", str(hertz), "--duration", str(seconds)
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="stepstats-", ignore_cleanup_errors=True)
            self._output, self._errors = (os.path.join(self._folder.name, name) for name in ("stacks", "errors"))
            with open(self._errors, "wb") as errors:
                self._process = subprocess.Popen(
                    [*command, "--output", self._output],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                )
            os.stat(self._folder.name)  # A recent kernel then stamps the folder's next change to the nanosecond.
        except OSError as error:
            raise NoStacksError(f"py-spy cannot be run: {error.strerror}") from error

    @property
    def has_ended(self) -> bool:
        if clock.now() > self._overdue_at:
            self._process.kill()
        return self._process.poll() is not None

    def stop(self) -> None:
        """Asks py-spy to write what it has. It may miss that while it starts, so ask until it has ended."""
        self._process.send_signal(signal.SIGINT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def end(self) -> int:
        """py-spy makes its file just after its last sample, and that changes the folder."""
        return os.stat(self._folder.name).st_mtime_ns + clock.now() - time.time_ns()

    def stretches(self) -> list[Stretch]:
        """Of a TIMED recording that has ended. Raises NoStacksError."""
        events = self._decoded(list[_Event])
        origin = self.end() - 1000 * max((event.ts for event in events), default=0)
        return [Stretch(origin + 1000 * start, origin + 1000 * end, stack) for start, end, stack in self._cut(events)]

    def times(self) -> Counter[Stack]:
        """Nanoseconds, from a recording of any other mode that has ended. Raises NoStacksError."""
        recorded = self._decoded(_Speedscope)
        lines = [(each.file or "", each.line or 0, each.name) for each in recorded.shared.get("frames", ())]
        times: Counter[Stack] = Counter()
        for profile in recorded.profiles:
            for frames, count in Counter(profile.samples).items():
                if len(frames) > 1:
                    times[self._stack([lines[each] for each in frames])] += count * 1_000_000_000 // self._hertz
        return times

    def _cut(self, events: list[_Event]) -> Iterator[tuple[int, int, Stack]]:
        """The events say only which frames began and ended at each sample."""
        open_lines: dict[int, list[Line]] = {}
        since: dict[int, int] = {}
        for event in events:
            lines = open_lines.setdefault(event.tid, [])
            if event.ts > since.get(event.tid, 0) and len(lines) > 1:
                yield since[event.tid], event.ts, self._stack(lines)
            since[event.tid] = event.ts
            if event.ph == "B":
                lines.append((event.args.filename, event.args.line or 0, event.name))
            elif event.ph == "E" and lines:
                lines.pop()

    def _stack(self, lines: list[Line]) -> Stack:
        """The outermost frame is py-spy's label of the thread."""
        label = _THREAD_LABEL.fullmatch(lines[0][2])
        if label and (label[1] == str(self.pid) or label[2] == "MainThread"):
            return Stack("", tuple(lines[1:]))
        return Stack((label and label[2]) or "thread", tuple(lines[1:]))

    def _decoded(self, kind: type[_Decoded]) -> _Decoded:
        try:
            with open(self._output, "rb") as file:
                return msgspec.json.decode(file.read(), type=kind)
        except FileNotFoundError as error:
            with open(self._errors, "rb") as errors:
                raise py_spy_failure(errors) from error
        except (OSError, ValueError) as error:
            raise UnreadableStacksError(f"py-spy's answer cannot be read: {error}") from error
