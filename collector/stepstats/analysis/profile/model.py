"""A profile: every node of a run, with its figures for one step or for the mean of several."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from stepstats.analysis.lines.listing import LineSummary, heaviest_lines
from stepstats.analysis.lines.reading import LineReader
from stepstats.analysis.profile.devices import Devices
from stepstats.analysis.profile.figures import Figures, Totals
from stepstats.analysis.profile.nodes import NONE, Nodes, Shape
from stepstats.analysis.profile.options import ANYTHING, matcher
from stepstats.analysis.profile.peaks import Histories
from stepstats.analysis.profile.records import Records
from stepstats.analysis.profile.runs import Runs, runs_of
from stepstats.analysis.profile.steps import OUTSIDE, Step, Steps, chosen_steps, is_tensorflows
from stepstats.formats.inputs import AnyPath
from stepstats.formats.reading import Progress, Reading
from stepstats.protos import AttrValue
from stepstats.trace.launches import Launch, LaunchChoice
from stepstats.trace.model import CodeLine, Phase, Trace
from stepstats.trace.table import Array

_RUNS_AT_ONCE = 100_000


class MeanStep(NamedTuple):
    length_ns: int  # 0 for what ran outside steps.
    host_ns: int  # Its nodes' times together, which may overlap or be inflated.
    gpu_ns: int  # Its kernels and transfers together.


class Measurements:
    """All of a Profile but its views, which are built from this."""

    def __init__(
        self, traces: Trace | Sequence[Trace] | Reading, *, step: Step = None, phase: str | None = None
    ) -> None:
        if phase is not None and phase.upper() not in Phase.__members__:
            raise ValueError(f"phase is {phase!r}, not one of {', '.join(each.name.lower() for each in Phase)}")
        self.phase = None if phase is None else Phase[phase.upper()]
        self._reading = (
            traces if isinstance(traces, Reading) else Reading([traces] if isinstance(traces, Trace) else traces)
        )
        self._add_up(step)
        self._sampled = [lines for reader in self._line_readers.values() if (lines := reader.lines())]
        every = self.counts["every"]
        if step is None and not every["records"] and (every["outside"] or not every["steps"]):
            self._add_up(OUTSIDE)  # No step has a node or a kernel, so those outside form one.

    @classmethod
    def from_files(
        cls,
        *inputs: AnyPath,
        step: Step = None,
        phase: str | None = None,
        rank: int | None = None,
        launch: LaunchChoice = None,
        graph: AnyPath | None = None,
        op_log: AnyPath | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """Read a run from disk in batches. Only `Node.runs` loads the whole run into memory.

        `inputs`, `launch`, `graph` and `op_log` are as in `load()`, and `step` and `phase` as in `Profile`. `rank`
        selects one rank. `progress` is called with the share of the reading that is done, from 0 to 1.
        """
        reading = Reading(inputs, launch=launch, rank=rank, graph=graph, op_log=op_log, progress=progress)
        return cls(reading, step=step, phase=phase)

    @property
    def launches(self) -> list[Launch]:
        return self._reading.launches

    @property
    def remarks(self) -> list[str]:
        """Which launch this covers, whether its models are unlike, and which files were left out."""
        return self._reading.remarks()

    @property
    def lines(self) -> list[LineSummary]:
        """The user's heaviest lines in the daemon's samples. There are none for a single step or phase."""
        return heaviest_lines(self._sampled)

    @property
    def damage(self) -> list[str]:
        """A message for each log of which a part was lost."""
        return list(self._reading.damage.values())

    def _add_up(self, step: Step) -> None:
        self._step, self._devices, self.histories = step, Devices(), Histories(self.phase)
        self._held: list[tuple[int, Records, Steps]] = []
        self.ranks: set[int] = set()
        self.step_numbers: set[int] = set()  # The first and the last of each batch.
        is_in_memory = all(isinstance(source, Trace) for source in self._reading.sources)
        self._line_readers: dict[int, LineReader] = {}
        self.nodes, latest = Nodes(b"", b""), None
        totals = {phase: Totals(self.nodes, phase) for phase in (self.phase, None)}
        for process, trace, steps in chosen_steps(self._reading, step):
            if latest is None:
                self.nodes = Nodes(trace.source_graph, trace.op_log)
                totals = {phase: Totals(self.nodes, phase) for phase in totals}
            elif process != latest:
                self._finish_process(*totals.values())
            records = self._records(trace, steps)
            for each in totals.values():
                each.add(records, steps)
            self._devices.add(records)
            if step is None and self.phase is None:
                self._line_readers.setdefault(process, LineReader()).add(trace)
            self.histories.add(records, steps.memory, is_continued=process == latest)
            self.ranks.add(trace.process.rank)
            self.step_numbers.update(steps.every.numbers[:1].tolist(), steps.every.numbers[-1:].tolist())
            if is_in_memory:
                self._held.append((process, records, steps))
            latest = process
            del trace, records  # Or they would still be held while the next batch is read.
        self._reading.forget()
        self._finish_process(*totals.values())
        self.figures, self._is_in_phase = totals[self.phase].figures(), totals[self.phase].is_in_phase()
        # For each field of Steps, this says how many steps were chosen, and of what sort.
        self.counts: dict[str, Counter[str]] = {kind: totals[None].counts(kind) for kind in Steps._fields}
        self.counts["host"]["marked"] = totals[None].modules.steps
        whole = Figures._make((self.figures if self.phase is None else totals[None].figures()).sum(axis=0).tolist())
        length_ns = self.counts["host"]["length"] // max(self.counts["host"]["steps"], 1)
        self.mean_step = MeanStep(length_ns, whole.host_ns, whole.gpu_ns)  # Whichever phase was asked for.

    def _finish_process(self, *totals: Totals) -> None:
        self._devices.finish_process()
        for each in totals:
            each.finish_process()

    def _records(self, trace: Trace, steps: Steps) -> Records:
        return Records(trace, self.nodes, None if is_tensorflows(trace) else steps.every.numbers)

    def parts(self) -> list[tuple[int, Records, Steps]]:
        """Each process, whole."""
        if not self._held:
            chosen = chosen_steps(Reading([trace for _, trace in self._reading.whole()]), self._step)
            self._held = [(process, self._records(trace, steps), steps) for process, trace, steps in chosen]
        return self._held

    def __len__(self) -> int:
        return int(self._is_in_phase.sum())

    def __iter__(self) -> Iterator["Node"]:
        return iter(self.matching(*ANYTHING))

    def __contains__(self, name: str) -> bool:
        return name in self.nodes.numbers and bool(self._is_in_phase[self.nodes.numbers[name]])

    def __getitem__(self, name: str) -> "Node":
        if name not in self:
            raise KeyError(name)
        return self.node(self.nodes.numbers[name])

    def node(self, number: int) -> "Node":
        return Node(self.nodes.names[number], self, number)

    def matching(self, *type_patterns: str) -> list["Node"]:
        """Return the nodes whose type matches one of the regular expressions in `type_patterns`, each once."""
        return list(map(self.node, np.flatnonzero(self.has_type(type_patterns)).tolist()))

    def total(self, *type_patterns: str) -> Figures:
        """Return the sum of the figures of the nodes that `matching(*type_patterns)` returns."""
        return Figures._make(self.figures[:-1][self.has_type(type_patterns)].sum(axis=0).tolist())

    def has_type(self, patterns: Sequence[str]) -> Array:
        """Return, for each node, whether it has a type that one of the patterns matches."""
        if ANYTHING[0] in patterns:
            return self._is_in_phase
        matches = functools.cache(matcher(patterns))
        has_type = np.array([any(map(matches, self.op_types(number))) for number in range(len(self.nodes))], bool)
        result: Array = has_type & self._is_in_phase
        return result

    def op_types(self, number: int) -> list[str]:
        return sorted({self.nodes.ops[number], *self.nodes.logged_types(number), *self.devices[number]})

    @functools.cached_property
    def devices(self) -> list[tuple[str, ...]]:
        """For each node, those that it ran on, in order of appearance."""
        return self._devices.of_nodes(len(self.nodes))

    def runs(self, is_wanted: Array) -> Iterator[tuple[int, int, Runs]]:
        """The process, the node's number and the runs, for each step of each node that is wanted."""
        is_wanted = np.append(is_wanted, False)
        for part, records, steps in self.parts():
            spans, listed = records.trace.spans, records.listed
            of_spans = is_wanted[records.number_of[spans["node"]]] & np.isin(spans["step"], steps.every.numbers)
            of_listed = is_wanted[listed["node"]] & np.isin(listed["step"], steps.every.numbers)
            if self.phase is not None:
                of_spans &= records.span_phases == self.phase
                of_listed &= records.device_phases(listed) == self.phase
            # A few steps at a time, since each execution becomes a dozen objects.
            firsts = np.unique(np.sort(spans["step"][of_spans])[_RUNS_AT_ONCE::_RUNS_AT_ONCE])
            span_groups, listed_groups = (np.searchsorted(firsts, each["step"], "right") for each in (spans, listed))
            for group in range(len(firsts) + 1):
                found = runs_of(records, of_spans & (span_groups == group), of_listed & (listed_groups == group))
                yield from ((part, number, runs) for number, runs in found)


@dataclass(frozen=True)
class Node:
    """Shapes are as tfprof has them: (1,) for a scalar, and empty if the rank is unknown."""

    name: str
    _profile: Measurements = field(repr=False)
    _number: int = field(repr=False)

    @property
    def op(self) -> str:
        return self._profile.nodes.ops[self._number]

    @property
    def op_types(self) -> list[str]:
        """What type patterns are matched against: its op, its devices, and its phase or the types of an op log."""
        return self._profile.op_types(self._number)

    @property
    def figures(self) -> Figures:
        return Figures._make(self._profile.figures[self._number].tolist())

    @property
    def devices(self) -> tuple[str, ...]:
        return self._profile.devices[self._number]

    @property
    def host_device(self) -> str:
        return re.sub(r"gpu:\d+", "cpu:0", "".join(self.devices[:1]))

    @property
    def inputs(self) -> list[tuple[str, int] | None]:
        """Each one's producer and port, or None if the producer is not in the profile."""
        nodes = self._profile.nodes
        return [None if number == NONE else (nodes.names[number], port) for number, port in nodes.inputs(self._number)]

    @property
    def shape(self) -> Shape:
        return self._profile.nodes.shape(self._number)

    @property
    def input_shapes(self) -> dict[int, Shape]:
        return self._profile.nodes.input_shapes(self._number)

    @property
    def output_shapes(self) -> dict[int, Shape]:
        return self._profile.nodes.output_shapes(self._number)

    @property
    def attrs(self) -> Mapping[str, AttrValue]:
        return self._profile.nodes.attrs(self._number)

    @property
    def call_stack(self) -> tuple[CodeLine, ...]:
        return self._profile.nodes.call_stack(self._number)

    @functools.cached_property
    def runs(self) -> list[Runs]:
        """For each step in which it has a record."""
        return [runs for _, _, runs in self._profile.runs(np.arange(len(self._profile.nodes)) == self._number)]
