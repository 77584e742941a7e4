"""Keeps the choice of launch current while logs appear in a run folder."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.runlog.heads import LogHead, read_head
from stepstats.formats.runlog.launches import FolderLaunches, choose_launch
from stepstats.live.jobs import Job
from stepstats.trace.launches import Launch, LaunchChoice, launch_remarks
from stepstats.trace.model import Process


class ShownLaunch:
    """It decides only what is shown. The jobs of every launch are still watched."""

    def __init__(self, folder: Path, choice: LaunchChoice) -> None:
        self.choice = choice
        self.error: InputError | None = None  # The chosen launch is not there, or not yet.
        self._folder, self._launches = folder, FolderLaunches()
        self._seen: dict[Path, tuple[Process, bool]] = {}
        self._heads: dict[Path, LogHead] = {}

    @property
    def launches(self) -> list[Launch]:
        return self._launches.launches

    def update(self, jobs: Iterable[Job]) -> None:
        """A log's head is read again only when its job shows that it may have changed."""
        seen = {job.path: (job.process, job.step_count > 0) for job in jobs}
        if seen == self._seen:
            return
        self._heads = {path: head for path, head in self._heads.items() if seen.get(path) == self._seen[path]}
        for path in seen.keys() - self._heads.keys():
            with contextlib.suppress(InputError, OSError):  # Its job reports that.
                self._heads[path] = read_head(path)
        self._seen = seen
        try:
            self._launches, self.error = choose_launch(self._folder, list(self._heads.values()), self.choice), None
        except InputError as error:
            self.error = error

    def covers(self, job: Job) -> bool:
        return not self.error and self._launches.covers(job.path)

    def has_alert(self, time_ns: int, subject: str) -> bool:
        return not self.error and self._launches.has_alert(time_ns, subject)

    def remarks(self, jobs: Iterable[Job]) -> list[str]:
        """Which logs say nothing of themselves, and then which launch is shown."""
        ended = (self._heads.get(job.path) for job in jobs if job.state in ("finished", "failed", "dead"))
        blank = sorted(head.path.name for head in ended if head and head.is_blank)
        remarks = [f"left out {name}: empty, damaged at its start, or not a stepstats run log" for name in blank]
        if self.error:
            return [*remarks, str(self.error)]
        return remarks + launch_remarks(self.launches, self._folder.absolute().name)
