"""The CPU, memory and I/O of a job and its workers."""

import contextlib
import os
from pathlib import Path

import psutil

from stepstats.formats.runlog import spool
from stepstats.live.scheduling import descendants
from stepstats.trace.model import UNKNOWN


class JobProcess:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._before: tuple[int, dict[int, tuple[float, int, int]]] | None = None

    @staticmethod
    def writes(pid: int, log: Path) -> bool | None:
        """A job in a container records a process id that may be someone else's here. None if we may not look."""
        try:
            with os.scandir(f"/proc/{pid}/fd") as files:
                return any(spool.PREFIX + log.name in _target(file.path) for file in files)
        except OSError as error:
            return None if isinstance(error, PermissionError) else False

    def sample(self, now: int) -> tuple[int, ...]:
        """The fields of a HOST_SAMPLES row from `resident_bytes` to `workers`. Raises psutil.Error once it is gone."""
        resident, counters = {}, {}
        for process in (self._process, *_descendants(self._process.pid)):
            ignored = () if process is self._process else (psutil.Error,)  # A worker may end at any moment.
            with contextlib.suppress(*ignored), process.oneshot():
                times, resident[process.pid] = process.cpu_times(), process.memory_info().rss
                counters[process.pid] = times.user + times.system, *_transfers(process)

        rates = [UNKNOWN] * 3
        if self._before:
            then, earlier = self._before
            changes = [
                [a - b for a, b in zip(own, earlier.get(pid, (0, 0, 0)), strict=True)] for pid, own in counters.items()
            ]
            cpu, read, written = (max(sum(each), 0) * 1e9 / (now - then) for each in zip(*changes, strict=True))
            has_transfers = counters[self._process.pid][1] != UNKNOWN
            rates = [round(rate) if has_transfers else UNKNOWN for rate in (read, written)] + [round(cpu * 100)]
        self._before = now, counters
        own = resident.pop(self._process.pid)
        return own, sum(resident.values()), *rates, len(resident)


def _transfers(process: psutil.Process) -> tuple[int, int]:
    try:
        counters = process.io_counters()
    except (psutil.AccessDenied, AttributeError):  # Not every kernel keeps them.
        return UNKNOWN, UNKNOWN
    return counters.read_chars, counters.write_chars


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:  # The file was closed meanwhile.
        return ""


def _descendants(pid: int) -> list[psutil.Process]:
    found = []
    for child in descendants(pid):
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(child))
    return found
