"""Keeps choices between runs: one small file for each, so that processes need no lock."""

import contextlib
import hashlib
import json
import os
import uuid
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple


class Choice(NamedTuple):
    name: str  # The name of the chosen candidate.
    times_ns: Mapping[str, float]  # One call to each that passed its check. Empty if nothing was measured.
    rejected: Mapping[str, str]  # Why each of the others is out.


def default_folder() -> Path:
    if folder := os.environ.get("STEPSTATS_CACHE_DIR"):
        return Path(folder, "choices")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "stepstats", "choices")


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder, self._has_warned = folder, False

    def read(self, key: str, names: Collection[str]) -> Choice | None:
        """A file that is missing or damaged only means that the choice is made again."""
        try:
            choice = Choice(**json.loads(self._path(key).read_bytes()))
            is_sound = choice.name in names and all(isinstance(part, dict) for part in choice[1:])
        except (OSError, ValueError, TypeError, RecursionError):
            return None
        return choice if is_sound else None

    def write(self, key: str, choice: Choice, names: Collection[str]) -> Choice:
        """The first process to finish decides, so that all the ranks of a job run the same code. Gives its choice."""
        path = self._path(key)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(choice._asdict()))
            try:
                os.link(draft, path)
            except OSError:  # It exists, or this file system has no links.
                if (earlier := self.read(key, names)) is not None:
                    return earlier
                os.replace(draft, path)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(f"{self._folder}: {error.strerror}, so choices last for this run only", stacklevel=5)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        return choice

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode(errors='backslashreplace')).hexdigest()[:32]}.json"
