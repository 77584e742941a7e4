"""Chooses among the launches of a run folder, for the commands and for the daemon alike."""

import bisect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.runlog.grouping import group_into_launches
from stepstats.formats.runlog.heads import LogHead
from stepstats.trace.launches import Launch, LaunchChoice


@dataclass
class FolderLaunches:
    launches: list[Launch] = field(default_factory=list)
    covered: set[int] = field(default_factory=set)  # Their numbers.
    _of_log: dict[str, int] = field(default_factory=dict)  # By the log's name.
    _of_subject: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # As `_starts`, for one process id.
    _starts: list[tuple[int, int]] = field(default_factory=list)  # Each attempt's time and launch, in order.

    def number_of(self, log: Path) -> int:
        """0 for a log that says nothing of itself."""
        return self._of_log.get(log.name, 0)

    def covers(self, log: Path) -> bool:
        return log.name not in self._of_log or self._of_log[log.name] in self.covered

    def has_alert(self, time_ns: int, subject: str, numbers: Collection[int] | None = None) -> bool:
        """Whether an alert belongs to these launches, which by default are the covered ones.

        It belongs to the launch that last started before it. But a death can be noticed long afterwards, so an alert
        whose subject is a process belongs to that process's launch.
        """
        starts = self._of_subject.get(subject, self._starts)
        if not starts:
            return True
        _, number = starts[max(bisect.bisect_right(starts, time_ns, key=lambda start: start[0]) - 1, 0)]
        return number in (self.covered if numbers is None else numbers)


def choose_launch(folder: Path, logs: Sequence[LogHead], choice: LaunchChoice = None) -> FolderLaunches:
    """Groups the logs of a folder into launches, and marks those that `choice` covers. Raises InputError.

    The latest launch is the one that most recently started or restarted.
    """
    grouped = dict(enumerate(group_into_launches(log for log in logs if not log.is_blank), 1))
    result = FolderLaunches()
    if not grouped:
        return result
    for number, attempts in grouped.items():
        for attempt in attempts:
            result._starts.append((attempt.started, number))
            for log in attempt.logs:
                result._of_log[log.path.name] = number
                result._of_subject.setdefault(f"process {log.process.pid}", []).append((log.started, number))
    for starts in (result._starts, *result._of_subject.values()):
        starts.sort()

    if choice == "all":
        result.covered = set(grouped)
    elif choice is None:
        result.covered = {result._starts[-1][1]}
    else:
        result.covered = {checked_number(folder, choice, len(grouped))}
    for number, attempts in grouped.items():
        ranks = len(set().union(*(attempt.ranks for attempt in attempts)))
        restarts = len(attempts) - 1
        result.launches.append(Launch(number, attempts[0].started, ranks, restarts, number in result.covered))
    return result


def checked_number(path: Path, choice: object, count: int) -> int:
    """The number that `choice` stands for, among `count` launches."""
    if not isinstance(choice, int) or not 1 <= abs(choice) <= count:
        there_are = "there is only launch 1" if count == 1 else f"there are launches 1 to {count}"
        raise InputError(f"{path}: there is no launch {choice!r}; {there_are}")
    return choice if choice > 0 else count + 1 + choice
