"""A run folder as a whole: its launches, and what daemons recorded beside its logs."""

import functools
from collections.abc import Iterable
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.format import OnError
from stepstats.formats.inputs import naming_errors, visible_entries
from stepstats.formats.runlog.coordination import SAMPLES_SUFFIX, is_locked
from stepstats.formats.runlog.heads import LogHead, read_head
from stepstats.formats.runlog.launches import choose_launch
from stepstats.formats.runlog.samples import SamplesReader, await_last_samples
from stepstats.trace.launches import LaunchChoice
from stepstats.trace.model import Samples


class RunFolder:
    def __init__(self, path: Path, logs: Iterable[LogHead], launch: LaunchChoice) -> None:
        self.path, self.launches = path, choose_launch(path, list(logs), launch)
        self._machines: dict[Path, str] | None = None  # By file of samples.

    def read_samples(self, machine: str | None, on_error: OnError) -> list[Samples]:
        """Of one machine, or of all for None. `on_error` is also told of a file of which only a part was read."""
        if self._machines is None:
            self._machines = self._find_samples(on_error)
        found = []
        for file, own_machine in self._machines.items():
            if machine not in (None, own_machine):
                continue
            try:
                with naming_errors(file):
                    found.append((reader := SamplesReader(file)).read())
                if reader.skipped_bytes and not is_locked(file):  # Or else its daemon is still writing.
                    raise InputError(f"{file}: {reader.skipped_bytes:,} bytes of it, which are torn or damaged")
            except InputError as error:
                on_error(file, error)
        return found

    def with_own_alerts(self, samples: list[Samples], log: Path) -> list[Samples]:
        """Without the alerts of other launches, except those that are covered together with this log's."""
        if len(self.launches.launches) < 2:
            return samples
        numbers = None if self.launches.covers(log) else {self.launches.number_of(log)}
        has_alert = functools.partial(self.launches.has_alert, numbers=numbers)
        return [
            each._replace(
                notes=[
                    note
                    for note in each.notes
                    if note.kind != "alert" or has_alert(note.body["time"], note.body["subject"])
                ]
            )
            for each in samples
        ]

    def _find_samples(self, on_error: OnError) -> dict[Path, str]:
        machines = {}
        with naming_errors(self.path):
            await_last_samples(self.path)
            files = [file for file in visible_entries(self.path) if file.suffix == SAMPLES_SUFFIX]
        for file in files:
            try:
                with naming_errors(file):
                    head = read_head(file)
                if not head.is_blank:
                    machines[file] = head.process.machine
                elif not is_locked(file):
                    raise InputError(f"{file}: empty, damaged at its start, or not a daemon's log")
            except InputError as error:
                on_error(file, error)
        return machines
