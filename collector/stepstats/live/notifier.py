"""Passes the daemon's new alerts to the webhook and the command that the user has named."""

import json
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from stepstats import clock, text
from stepstats.analysis.alerts import Alert
from stepstats.live import courier
from stepstats.live.run import Run

_MOST_WAITING = 50  # For one destination. Beyond this, the oldest are dropped.
_OLDEST_NEWS_NS = 600_000_000_000  # A daemon that starts late also finds what went wrong long before it.
_LONGEST_TEXT = 2000


class Notifier:
    """No method waits for a delivery. `report` takes a message about one that has failed."""

    def __init__(self, run: Run, report: Callable[[str], None]) -> None:
        self._run, self._news_since = run, clock.now() - _OLDEST_NEWS_NS
        self._destinations = []
        if url := os.environ.get(courier.URL_VARIABLE):
            if courier.is_web_address(url):
                self._destinations.append(_Destination(courier.URL_VARIABLE, report))
            else:
                report(f"{courier.URL_VARIABLE} is not an http or https URL, so no alert is sent to it")
        if os.environ.get(courier.COMMAND_VARIABLE):
            self._destinations.append(_Destination(courier.COMMAND_VARIABLE, report))

    def send(self, *, is_last: bool = False) -> None:
        """Call it now and then. The last deliveries go on after the daemon has ended."""
        alerts = [alert for alert in self._run.unsent_alerts if alert.time >= self._news_since]
        self._run.unsent_alerts.clear()
        lines = list(self._lines(alerts)) if alerts and self._destinations else []
        for destination in self._destinations:
            destination.send(lines, is_last=is_last)

    def _lines(self, alerts: Iterable[Alert]) -> Iterator[str]:
        """What several ranks have raised together is sent once."""
        groups: dict[tuple[object, ...], list[Alert]] = {}
        for alert in alerts:
            groups.setdefault((alert.kind, alert.step, alert.subject), []).append(alert)
        folder = os.path.abspath(self._run.folder)
        for group in groups.values():
            first = group[0]
            sentence = f"stepstats, {os.path.basename(folder)}: {first.kind}: {first.message}"
            fields = {name: getattr(first, name) for name in ("kind", "step", "subject", "message", "details")}
            ranks = sorted({each.rank for each in group if each.rank is not None})
            shown = text.printable(sentence)[:_LONGEST_TEXT]
            yield json.dumps({"text": shown, "run": folder, "ranks": ranks, "time_ns": first.time, **fields})


class _Destination:
    """It has one courier at a time, so that its alerts arrive in order."""

    def __init__(self, variable: str, report: Callable[[str], None]) -> None:
        self._variable, self._report = variable, report
        self._waiting: deque[str] = deque(maxlen=_MOST_WAITING)
        self._courier: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None  # With the file of its failures.

    def send(self, lines: list[str], *, is_last: bool) -> None:
        if len(self._waiting) + len(lines) > _MOST_WAITING:
            self._report_failure("too many were waiting")
        self._waiting.extend(lines)
        if self._courier and self._courier[0].poll() is not None:
            with self._courier[1] as failures:
                failures.seek(0)
                for reason in failures.read().decode().splitlines():
                    self._report_failure(reason)
            self._courier = None
        if self._waiting and (self._courier is None or is_last):
            try:
                self._start_courier()
            except OSError as error:
                self._report_failure(f"no process could be started: {error.strerror}")

    def _start_courier(self) -> None:
        """It is given files in memory, because a pipe can fill up. The event loop's own processes need a thread."""
        with _memory_file() as alerts:
            alerts.write("".join(f"{line}\n" for line in self._waiting).encode())
            alerts.seek(0)
            failures = _memory_file()
            command = sys.executable, "-I", "-S", courier.__file__, self._variable
            process = subprocess.Popen(
                command, stdin=alerts, stdout=failures, stderr=subprocess.DEVNULL, start_new_session=True
            )
        self._courier = process, failures
        self._waiting.clear()

    def _report_failure(self, reason: str) -> None:
        self._report(f"an alert was not delivered to {self._variable}: {reason}")


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("stepstats-alerts"), "w+b")
