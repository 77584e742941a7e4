"""Profiles for pprof."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from collector import text
from collector.protos import PprofProfile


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
        self._totals = dict.fromkeys(units, 0)
        for name, unit in units.items():
            self._message.sample_type.add(type=self._string(name), unit=self._string(unit))

    def add(self, stack: Sequence[Frame], values: Mapping[str, int], labels: Mapping[str, str]) -> None:
        """The stack's outermost frame comes first. Empty labels are left out."""
        if any(values.values()):
            sample = self._message.sample.add(
                location_id=[self._location(frame) for frame in reversed(stack)],
                value=[values.get(name, 0) for name in self._totals],
            )
            for key, label in labels.items():
                if label:
                    sample.label.add(key=self._string(key), str=self._string(label))
            for name, value in values.items():
                self._totals[name] += value

    def finish(self, comment: str) -> PprofProfile:
        """Types without a sample are left out, since they were not measured. The first of the others is shown."""
        message, kept = self._message, [index for index, total in enumerate(self._totals.values()) if total] or [0]
        for sample in message.sample:
            sample.value[:] = [sample.value[index] for index in kept]
        for index in reversed(range(len(self._totals))):
            if index not in kept:
                del message.sample_type[index]
        message.default_sample_type = message.sample_type[0].type
        message.comment.append(self._string(comment))
        return message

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
