"""Which logs of a folder belong to one launch.

Logs with the same launcher always do. A launcher is known only on its own machine, and ranks that are started by hand
have one each, so launchers are joined when they started different ranks at about the same time. Such a set of ranks is
an attempt. A launch has one attempt, and another for each restart.
"""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from stepstats.formats.runlog.heads import LogHead

_LONGEST_GAP_NS = 60_000_000_000  # From the end of one rank to the start of the next, if nothing else links them.
_MUCH_NEARER = 4


@dataclass(eq=False)
class _Start:
    """The ranks that one launcher started together."""

    launcher: Hashable
    logs: list[LogHead] = field(default_factory=list)  # In order of time.
    pids: dict[int, int] = field(default_factory=dict)  # By rank.

    @property
    def started(self) -> int:
        return self.logs[0].started

    @functools.cached_property
    def ended(self) -> int:
        return max(log.ended() for log in self.logs)


@dataclass(eq=False)
class Attempt:
    starts: list[_Start] = field(default_factory=list)
    ranks: set[int] = field(default_factory=set)

    @property
    def logs(self) -> list[LogHead]:
        return [log for start in self.starts for log in start.logs]

    @property
    def started(self) -> int:
        return self.starts[0].started

    @property
    def restart_counts(self) -> tuple[int, int]:
        return max((log.process.requeue, log.process.restart) for log in self.logs)

    def add(self, start: _Start) -> None:
        self.starts.append(start)
        self.ranks.update(start.pids)

    def is_near(self, start: _Start) -> bool:
        earliest = start.started - _LONGEST_GAP_NS
        return self.starts[-1].started >= earliest or any(each.ended >= earliest for each in self.starts)

    def give_up_forerunners(self, later: _Start) -> "Attempt":
        """Splits off the ranks that began after this attempt's first had ended, and go better with `later`."""
        first, taken = self.starts[0], Attempt()
        for start in self.starts[1:]:
            if start.pids.keys().isdisjoint(later.pids) and (gap := start.started - first.ended) > 0:
                is_nearer = (later.started - start.started) * _MUCH_NEARER < gap
                if is_nearer or start.ended > later.started:
                    taken.add(start)
        self.starts = [start for start in self.starts if start not in taken.starts]
        self.ranks -= taken.ranks
        return taken


def group_into_launches(logs: Iterable[LogHead]) -> list[list[Attempt]]:
    """The launches and their attempts, each in the order in which they started."""
    attempts = _attempts(_starts(logs))
    launch_of = {attempt: [attempt] for attempt in attempts}

    def join(earlier: Attempt, later: Attempt) -> None:
        kept, added = launch_of[earlier], launch_of[later]
        if kept is not added:
            kept += added
            launch_of.update(dict.fromkeys(added, kept))

    of_launcher: dict[Hashable, Attempt] = {}
    latest_of_job: dict[str, Attempt] = {}
    for attempt in attempts:
        for start in attempt.starts:
            join(of_launcher.setdefault(start.launcher, attempt), attempt)
        job = attempt.starts[0].logs[0].process.job
        if (previous := latest_of_job.get(job)) and _is_restart(previous, attempt, is_same_job=bool(job)):
            join(previous, attempt)
        latest_of_job[job] = attempt
    launches = {id(launch_of[attempt]): launch_of[attempt] for attempt in attempts}
    return [sorted(launch, key=lambda attempt: attempt.started) for launch in launches.values()]


def _starts(logs: Iterable[LogHead]) -> list[_Start]:
    starts: list[_Start] = []
    latest: dict[Hashable, _Start] = {}
    for log in sorted(logs, key=lambda log: (log.started, log.path)):
        process = log.process
        # An older log names no launcher, but the logs of one process have the same clock.
        launcher = process.launcher or ((process.machine, process.pid, process.clock_offset) if process.pid else log)
        if launcher not in latest or latest[launcher].pids.get(process.rank, process.pid) != process.pid:
            latest[launcher] = _Start(launcher)
            starts.append(latest[launcher])
        latest[launcher].logs.append(log)
        latest[launcher].pids[process.rank] = process.pid
    return starts


def _attempts(starts: list[_Start]) -> list[Attempt]:
    attempts: list[Attempt] = []
    latest: dict[str, Attempt] = {}  # By `peers`.
    # A log that has lost its first frame names no peers, so it is placed last, by its rank and time alone.
    for start in sorted(starts, key=lambda start: not start.logs[0].process.level):
        peers, attempt = start.logs[0].process.peers, None
        if not start.logs[0].process.level:
            attempt = _nearest(attempts, start)
        elif previous := latest.get(peers):
            if not previous.ranks.isdisjoint(start.pids):
                attempts.append(attempt := previous.give_up_forerunners(start))
            elif peers or previous.is_near(start):
                attempt = previous
        if attempt is None:
            attempts.append(attempt := Attempt())
        attempt.add(start)
        latest[peers] = attempt
    return sorted(attempts, key=lambda attempt: attempt.started)


def _nearest(attempts: list[Attempt], start: _Start) -> Attempt | None:
    """Of those that lack its rank."""
    lacking = [attempt for attempt in attempts if attempt.ranks.isdisjoint(start.pids)]
    return min(lacking, key=lambda attempt: abs(attempt.started - start.started), default=None)


def _is_restart(previous: Attempt, attempt: Attempt, *, is_same_job: bool) -> bool:
    if is_same_job and attempt.restart_counts > previous.restart_counts:
        return True
    # A new launch has its first rank. Without it, these are some ranks that were started again.
    is_partial = attempt.ranks < previous.ranks and min(previous.ranks) not in attempt.ranks
    return is_partial and previous.is_near(attempt.starts[0])
