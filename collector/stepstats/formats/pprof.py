"""Profiles for pprof."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepstats import text
from stepstats.protos import PprofProfile


class Frame(NamedTuple):
    name: str
    file: str = ""
    line: int = 0


class PprofWriter:
    def __init__(self, units: Mapping[str, str]) -> None:
        """`units` has one for each type of sample."""
        self._message = PprofProfile(string_table=[""])
        self._strings = {"": 0}
        self._locations: dict[Frame, int] = {}
        for name, unit in units.items():
            self._message.sample_type.add(type=self._string(name), unit=self._string(unit))

    def locations(self, stack: Sequence[Frame]) -> list[int]:
        """The stack's outermost frame comes first."""
        return [self._location(frame) for frame in reversed(stack)]

    def add(self, locations: Sequence[int], values: Sequence[int], labels: Mapping[str, str]) -> None:
        """Empty labels are left out."""
        if any(values):
            sample = self._message.sample.add(location_id=locations, value=values)
            for key, label in labels.items():
                if label:
                    sample.label.add(key=self._string(key), str=self._string(label))

    def finish(self, comment: str) -> PprofProfile:
        """The first type of sample is the one that is shown."""
        self._message.default_sample_type = self._message.sample_type[0].type
        self._message.comment.append(self._string(comment))
        return self._message

    def _location(self, frame: Frame) -> int:
        if frame not in self._locations:
            number = self._locations[frame] = len(self._locations) + 1
            self._message.function.add(id=number, name=self._string(frame.name), filename=self._string(frame.file))
            self._message.location.add(id=number).line.add(function_id=number, line=frame.line)
        return self._locations[frame]

    def _string(self, value: str) -> int:
        if value not in self._strings:
            self._strings[value] = len(self._strings)
            # pprof prints names to the terminal as they are.
            self._message.string_table.append(value if value.isprintable() else text.printable(value))
        return self._strings[value]
