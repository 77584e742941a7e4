"""What a timeline shows, whatever its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepstats.trace.table import Array


class Track(NamedTuple):
    group: int
    name: str


class Slices(NamedTuple):
    """Columns of one length. On any one track, two slices either nest or do not overlap."""

    category: str
    track: Array
    start: Array
    end: Array
    name: Array  # String.
    texts: Mapping[str, Array] = {}  # Arguments that are strings. 0 is left out.
    numbers: Mapping[str, Array] = {}  # Arguments that are integers. UNKNOWN is left out.
    flow: Array | None = None  # The id of an arrow, or 0.
    ends_flows: bool = False  # Otherwise they start here.


class Counter(NamedTuple):
    group: int
    name: str
    unit: str
    time: Array
    value: Array


@dataclass
class Timeline:
    """Groups, tracks and strings are known by their index. Viewers call a group a process."""

    groups: list[str] = field(default_factory=list)
    tracks: list[Track] = field(default_factory=list)
    slices: list[Slices] = field(default_factory=list)  # The start of an arrow comes before its end.
    counters: list[Counter] = field(default_factory=list)
    strings: dict[str, int] = field(default_factory=lambda: {"": 0})
    flows: int = 0

    def string_ids(self, texts: Sequence[str]) -> Array:
        ids = self.strings
        return np.array([ids.setdefault(text, len(ids)) for text in texts], np.int64)

    def add_group(self, name: str) -> int:
        self.groups.append(name)
        return len(self.groups) - 1

    def add_track(self, group: int, name: str) -> int:
        self.tracks.append(Track(group, name))
        return len(self.tracks) - 1
