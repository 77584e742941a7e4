"""The job's side of being watched. It never waits for a daemon, or depends on one."""

import mmap

from stepstats.formats.runlog import coordination, spool
from stepstats.formats.runlog.journal import Journal
from stepstats.record.background import start_python
from stepstats.record.ptracer import allow_daemon_of_run, allow_lock_holder, allow_started_daemon
from stepstats.record.spooled_log import SpooledLog
from stepstats.trace.model import NO_STEP, Level


class Watched:
    """Learns from the log writer whether there is a daemon, and what `stepstats trace` asks for."""

    def __init__(self, log: SpooledLog | None, journal: Journal) -> None:
        self.heartbeat: memoryview | None = None  # The spool's counters, once there is a daemon to read them.
        self.requested: list[Level | None] = []  # For the next steps, last first. None is the best that is cheap.
        self.named_until = 0  # The highest node id whose name is known to be in the log.
        self._log, self._journal = log, journal
        self._request_count = self._daemon_pid = 0
        self._had_daemon = False

    def start_daemon(self) -> None:
        """It leaves by itself if this machine has one for the run, and when the run's jobs here have ended."""
        if self._log is None:
            return
        self._open_heartbeat(self._log)
        try:
            pid = start_python("-m", "stepstats", "daemon", "--while-running", str(self._log.path.parent))
        except OSError as error:
            self._journal.report("daemon", f"could not start the daemon: {error}")
        else:
            if not allow_daemon_of_run():  # At once, since the job may hang before its next step.
                self._daemon_pid = pid
                allow_started_daemon(pid)

    def check(self) -> None:
        if self._log is None:
            return
        counters = self._log.counters
        if counters[spool.REQUEST_COUNT] != self._request_count:
            self._request_count = counters[spool.REQUEST_COUNT]
            self._take_request(
                counters[spool.REQUEST_STEPS], coordination.REQUEST_LEVELS[counters[spool.REQUEST_LEVEL]]
            )
        has_daemon = bool(counters[spool.HAS_DAEMON])
        if has_daemon and self.heartbeat is None:
            self._open_heartbeat(self._log)
        elif self._had_daemon and not has_daemon:
            self._journal.report("daemon", "the daemon has stopped; recording goes on without its samples and alerts")
        self._had_daemon = has_daemon
        if (pid := counters[spool.DAEMON_PID]) not in (0, self._daemon_pid):
            self._daemon_pid = pid
            allow_lock_holder(pid)

    def set_between_cells(self, is_between: bool) -> None:
        if self._log is not None:
            self._log.counters[spool.IS_BETWEEN_CELLS] = is_between

    def close(self) -> None:
        self.heartbeat = self._log = None

    def _take_request(self, steps: int, level: str) -> None:
        if not steps:
            self._journal.report("request", f"could not read {coordination.TRACE_REQUEST} in the run folder")
            return
        first, later = (Level.OPS, None) if level == "auto" else (Level[level.upper()],) * 2
        self.requested = [*[later] * (steps - 1), first]

    def _open_heartbeat(self, log: SpooledLog) -> None:
        """It is mapped anew, since another thread may still write to it after the log has closed its own mapping."""
        try:
            with open(log.spool_path, "r+b", buffering=0) as file:
                shared = memoryview(mmap.mmap(file.fileno(), spool.PAGE)).cast("q")
        except OSError as error:
            self._journal.report("heartbeat", f"a hang will be reported without its node: {error}")
            return
        shared[spool.STEP], shared[spool.HAS_HEARTBEAT] = NO_STEP, True
        self.heartbeat = shared
