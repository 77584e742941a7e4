"""The status of a run for a process other than its daemon."""

import contextlib
import http.client
import math
import time
import urllib.parse
from pathlib import Path

import msgspec

from stepstats.formats.runlog.frames import SUFFIX
from stepstats.live.addresses import daemon_address, is_loopback
from stepstats.live.run import Run
from stepstats.live.status import status
from stepstats.trace.launches import LaunchChoice
from stepstats.ui.status import Status

_LARGE_RUN_BYTES = 16 << 20  # About a second of reading.
_DAEMON_SECONDS = 5


class Viewer:
    """Reads the logs, unless they are large and this machine's daemon has read them already."""

    def __init__(self, folder: Path, launch: LaunchChoice = None) -> None:
        self._run = Run(folder, launch)

    def status(self, within_seconds: float = math.inf) -> Status:
        run, deadline = self._run, time.monotonic() + within_seconds
        if not run.jobs and (known := self._daemons_status()):
            return known
        run.poll()
        while run.is_behind and time.monotonic() < deadline:
            run.poll()
        run.poll()  # Only a log that has stopped growing shows whether its job is alive.
        if run.shown.error:
            raise run.shown.error
        return status(run)

    def has_ended(self, current: Status) -> bool:
        states = [job.state for job in self._run.jobs.values()] or [rank.state for rank in current.ranks]
        return bool(states) and "running" not in states

    def _daemons_status(self) -> Status | None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, http.client.HTTPException):
            if sum(log.stat().st_size for log in self._run.folder.glob(f"*{SUFFIX}")) < _LARGE_RUN_BYTES:
                return None
            address = urllib.parse.urlsplit(daemon_address(self._run.folder) or "")
            if not (address.hostname and is_loopback(address.hostname)):
                return None
            with contextlib.closing(
                http.client.HTTPConnection(address.hostname, address.port, _DAEMON_SECONDS)
            ) as link:
                link.request("GET", "/status.json")
                known = msgspec.json.decode(link.getresponse().read(), type=Status)  # A refusal is plain text.
            is_same_launch = self._run.shown.choice is None and _shows_only_the_last(known)
            return known if is_same_launch and not known.is_behind else None
        return None


def _shows_only_the_last(known: Status) -> bool:
    """The daemon may have been told to show another launch."""
    return [launch for launch in known.launches if launch.is_covered] == known.launches[-1:] and bool(known.ranks)
