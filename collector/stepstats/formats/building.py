"""Puts another profiler's steps, spans and device events together as a Trace."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from stepstats.trace.intervals import enclosing, innermost
from stepstats.trace.model import (
    DEVICE_EVENT,
    IMPORTED,
    LATEST_TIME,
    NO_NODE,
    NO_STEP,
    PHASE,
    SPAN,
    STEP,
    UNKNOWN,
    WAIT,
    CodeLine,
    DeviceKind,
    GpuSource,
    Level,
    NodeInfo,
    Note,
    Phase,
    Process,
    ThreadInfo,
    Trace,
)
from stepstats.trace.table import Array, Groups, Table, lookup, position_of

MAX_NESTING = 500  # Each level makes the names below it longer.
MAX_DEVICE = 0xFFFF  # Cost models keep a device's number in 16 bits.
# Where a file does not say when it began. Its times start near 0, which a Trace reserves for "no time".
ASSUMED_START_NS = 3600 * 10**9

GRAPH_LAUNCH = re.compile(r"(cuda|cu|hip)GraphLaunch")
BLOCKING_CALL = re.compile(r"(cuda|cu|hip)((Stream|Device|Event|Ctx|Thread)Synchronize|Memcpy(?!.*Async)(?!DtoD|Peer))")


class TraceBuilder:
    """Call the `add_` methods in the order in which they stand here. A `lane` is a reader's number for a thread."""

    def __init__(self, rank: int, pid: int, thread_of_lane: Callable[[int], ThreadInfo]) -> None:
        self.trace = Trace(Process(rank, pid, IMPORTED))
        self._thread_of_lane = thread_of_lane
        self._threads: dict[int, int] = {}
        self._strings = {"": 0}
        self._nodes = {NodeInfo(""): NO_NODE}
        self._stacks: dict[tuple[CodeLine, ...], int] = {(): 0}

    def string(self, text: str) -> int:
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self.trace.names.strings.append(text)
        return self._strings[text]

    def node(self, info: NodeInfo) -> int:
        if info not in self._nodes:
            if info.name.count("/") > MAX_NESTING:
                raise ValueError(f"its scopes nest more than {MAX_NESTING} deep")
            self._nodes[info] = len(self._nodes)
            self.trace.names.nodes.append(info)
        return self._nodes[info]

    def stack(self, lines: tuple[CodeLine, ...]) -> int:
        if lines not in self._stacks:
            self.trace.names.stacks[len(self._stacks)] = lines
            self._stacks[lines] = len(self._stacks)
        return self._stacks[lines]

    def note(self, kind: str, body: object) -> None:
        self.trace.notes.append(Note(kind, NO_STEP, body))

    def add_spans(self, spans: Table) -> None:
        """Add spans from the columns `lane`, `start`, `end`, `step`, `node` and `flops`. The rows keep their order."""
        parents = enclosing(spans["lane"], spans["start"], spans["end"])
        lengths, inner = spans["end"] - spans["start"], np.flatnonzero(parents >= 0)
        own = lengths.copy()
        np.subtract.at(own, parents[inner], lengths[inner])
        own = np.maximum(own, 0)
        derived = {"self_ns": own, "self_micros": (own + 500) // 1000, "thread": self._thread_ids(spans["lane"])}
        self.trace.spans = _filled(SPAN, Table(spans.columns | derived))

    def add_device_events(self, events: Table) -> None:
        """Add events that have any of the columns of DEVICE_EVENT. Each gets the node of its span."""
        if len(events) and not 0 <= events["device"].min() <= events["device"].max() <= MAX_DEVICE:
            raise ValueError(f"a device's number is not from 0 to {MAX_DEVICE}")
        table = _filled(DEVICE_EVENT, events)
        table["node"] = lookup(self.trace.spans["node"], table["span"], NO_NODE)
        table["on_stream_all"] = table["kind"] == DeviceKind.KERNEL
        if "phase" not in events.columns:
            table["phase"][:] = self.trace.names.of_nodes("phase")[table["node"]]
        self.trace.device_events = table.take(np.argsort(table["start"], kind="stable"))

    def add_waits(self, calls: Table) -> None:
        """Add waits from the columns `lane`, `start`, `end`, `step`, `span` and `name`.

        A call to the runtime can contain a call to the driver, so only the outer call counts.
        """
        calls = calls.take(enclosing(calls["lane"], calls["start"], calls["end"]) < 0)
        calls["thread"] = self._thread_ids(calls["lane"])
        self.trace.waits = _filled(WAIT, calls)

    def add_steps(self, given: Table, phases: Table) -> None:
        """Add steps from the columns `number`, `start` and `end`.

        `phases` is the host's work, with the columns `start`, `end`, `step` and `phase`.
        """
        trace = self.trace
        steps = trace.steps = _filled(STEP, given)
        for column in ("input_wait_ns", "overhead_ns", "host_peak_bytes", "device_peak_bytes", "gpu_ns"):
            steps[column][:] = UNKNOWN
        is_followed = (np.diff(steps["number"]) == 1) & (steps["start"][1:] >= steps["end"][:-1])
        steps["turn_end"][:-1] = np.where(is_followed, steps["start"][1:], 0)
        has_ops, has_kernels = any(node.is_op for node in trace.names.nodes), bool(len(trace.device_events))
        steps["level"][:] = Level.OPS if has_ops else Level.KERNELS if has_kernels else Level.STEPS
        steps["gpu_source"][:] = GpuSource.SAVED if has_kernels else GpuSource.NONE

        trace.phases = _stretches(phases)
        if len(waits := trace.phases.take(trace.phases["phase"] == Phase.INPUT)):
            steps["input_wait_ns"][:] = 0
            np.add.at(steps["input_wait_ns"], position_of(waits["step"], steps["number"]), waits["own_ns"])

    def _thread_ids(self, lanes: Array) -> Array:
        def thread_id(lane: int) -> int:
            if lane not in self._threads:
                self._threads[lane] = len(self.trace.names.threads)
                self.trace.names.threads.append(self._thread_of_lane(lane))
            return self._threads[lane]

        return for_distinct(thread_id, lanes)


def for_distinct(function: Callable[..., int | Sequence[int]], *columns: Array) -> Array:
    """The function's result for each row. It is called once for each distinct row."""
    groups = Groups(*columns)
    results = [function(*row) for row in zip(*(groups.first(column).tolist() for column in columns), strict=True)]
    per_row: Array = np.array(results, np.int64)[groups.spread(np.arange(len(results)))]
    return per_row


def check_times(times: Array) -> None:
    if len(times) and not 0 < times.min() <= times.max() < LATEST_TIME:
        raise ValueError("an event's time is not between the years 1970 and 2116")


def marked_steps(markers: Table) -> Table:
    """Steps from markers with a `start`, an `end` and a `number`, which is negative if there is none.

    Markers that overlap and have one number, as those of several threads do, are one step. The steps keep their
    numbers if those rise, and are counted from 0 otherwise.
    """
    markers = markers.take(np.argsort(markers["start"], kind="stable"))
    numbers, reach = markers["number"], np.maximum.accumulate(markers["end"])
    is_first = np.append(True, (numbers[1:] != numbers[:-1]) | (markers["start"][1:] >= reach[:-1]))
    groups = Groups(np.cumsum(is_first))
    numbers = groups.first(numbers)
    if numbers[0] < 0 or numbers[-1] >= 1 << 48 or (numbers[1:] <= numbers[:-1]).any():
        numbers = np.arange(len(numbers))
    return Table({"number": numbers, "start": groups.first(markers["start"]), "end": groups.max(markers["end"])})


def one_step(*work: Table) -> Table:
    """A step around everything, for a file that marks none."""
    starts, ends = (np.concatenate([table[name] for table in work]) for name in ("start", "end"))
    return Table({"number": np.zeros(1, np.int64), "start": starts.min(keepdims=True), "end": ends.max(keepdims=True)})


def open_at(intervals: Table, times: Array) -> Array:
    """For each time, the innermost interval on any lane that holds it, or -1."""
    one_lane = np.zeros(len(intervals), np.int64)
    return innermost(one_lane, intervals["start"], intervals["end"], np.zeros(len(times), np.int64), times)


def open_on_lane(intervals: Table, lanes: Array, times: Array) -> Array:
    return innermost(intervals["lane"], intervals["start"], intervals["end"], lanes, times)


def step_at(steps: Table, times: Array) -> Array:
    return lookup(steps["number"], open_at(steps, times), NO_STEP)


def steps_of_ranges(steps: Table, ranges: Table) -> Array:
    """The step in which each range began. One around several steps is part of none."""
    ends = np.sort(steps["end"])
    steps_ended = np.searchsorted(ends, ranges["end"], "right") - np.searchsorted(ends, ranges["start"], "right")
    return np.where(steps_ended > 1, NO_STEP, step_at(steps, ranges["start"]))


def copy_name(direction: str, source: str, destination: str) -> str:
    """As PyTorch's profiler spells it, since advice looks for "Pageable" in it."""
    memories = f" ({source} -> {destination})" if source and destination else ""
    return f"Memcpy {direction}".strip() + memories


def _filled(dtype: np.dtype[np.void], given: Table) -> Table:
    """With zeros in the columns that are not given."""
    table = Table({name: np.zeros(len(given), dtype[name]) for name in dtype.names or ()})
    for name in table.columns.keys() & given.columns.keys():
        table[name][:] = given[name]
    return table


def _stretches(work: Table) -> Table:
    """Neighbours of one phase become one PHASE row. Threads overlap, and each moment counts once."""
    work = work.take((work["phase"] != Phase.OTHER) & (work["step"] != NO_STEP))
    work = work.take(np.argsort(work["start"], kind="stable"))
    phases = np.where(work["phase"] == Phase.RECOMPUTE, Phase.BACKWARD, work["phase"])
    starts, ends = work["start"], np.maximum.accumulate(work["end"])
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    groups = Groups(np.cumsum((np.diff(phases, prepend=-1) != 0) | (np.diff(work["step"], prepend=NO_STEP) != 0)))
    columns = {"start": groups.first(starts), "end": groups.last(ends), "own_ns": groups.sum(ends - starts)}
    table = _filled(PHASE, Table(columns | {"step": groups.first(work["step"]), "phase": groups.first(phases)}))
    return table.take(table["own_ns"] > 0)
