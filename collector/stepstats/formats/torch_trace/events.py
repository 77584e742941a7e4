"""A trace's JSON, as columns."""

import codecs
import enum
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from decimal import Decimal
from operator import attrgetter, is_
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct, field

from stepstats.trace.table import Array, Table

_NO_JSON = Raw(b"null")
_EXACT_MICROS = 1 << 43  # Below this, a float holds every nanosecond.
_MAX_MICROS = 3e15  # The year 2065. A base, a start and a duration of that size still fit 64 bits together.
_SOON_NS = 10**12  # A clock that reads less than this began with the trace.

_Event = TypeVar("_Event")
_Key = TypeVar("_Key", bound=Hashable)


class Category(enum.IntEnum):
    IGNORED = 0
    OP = 1
    ANNOTATION = 2
    PYTHON = 3
    CALL = 4  # A call to CUDA's runtime or driver.
    KERNEL = 5
    COPY = 6
    MEMSET = 7
    INSTANT = 8
    BACKWARD_FLOW = 9
    UNKNOWN = 10


# The GPU's rows also hold `gpu_user_annotation` and `cuda_sync`, which are no work of the GPU's.
_NO_WORK = (
    *("gpu_user_annotation", "cuda_sync", "cuda_event", "cuda_profiler_range"),
    *("Trace", "overhead", "external_correlation", "ac2g", "async_cpu_to_gpu", "async_gpu", "async"),
)
_CATEGORIES = {
    name: category.value
    for category, names in {
        Category.IGNORED: _NO_WORK,
        Category.OP: ("cpu_op", "Operator"),
        Category.ANNOTATION: ("user_annotation",),
        Category.PYTHON: ("python_function",),
        Category.CALL: ("cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime"),
        Category.KERNEL: ("kernel", "Kernel"),
        Category.COPY: ("gpu_memcpy", "Memcpy"),
        Category.MEMSET: ("gpu_memset", "Memset"),
        Category.INSTANT: ("cpu_instant_event", None),
        Category.BACKWARD_FLOW: ("fwdbwd", "forward_backward"),
    }.items()
    for name in names
}


class Args(Struct, frozen=True, gc=False):
    """Only what we use. Fields whose type depends on the kind of event are decoded later, or never."""

    correlation: int = -1
    external_id: int = field(default=-1, name="External id")
    sequence: int = field(default=-1, name="Sequence number")
    forward_thread: int = field(default=0, name="Fwd thread id")
    dims: Raw = field(default=_NO_JSON, name="Input Dims")
    types: Raw = field(default=_NO_JSON, name="Input type")
    values: Raw = field(default=_NO_JSON, name="Concrete Inputs")
    call_stack: str = field(default="", name="Call stack")
    device: Any = -1
    stream: Any = -1
    size: Any = field(default=0, name="bytes")
    grid: Raw = _NO_JSON
    block: Raw = _NO_JSON
    graph_node: int = field(default=0, name="graph node id")
    change: int = field(default=0, name="Bytes")
    address: int = field(default=0, name="Addr")
    in_use: int = field(default=-1, name="Total Allocated")
    device_type: int = field(default=0, name="Device Type")
    device_id: int = field(default=-1, name="Device Id")
    elements_in: int = field(default=0, name="In msg nelems")
    elements_out: int = field(default=0, name="Out msg nelems")
    dtype: Any = ""
    group: Any = field(default="", name="Process Group Name")
    ranks: Any = field(default="", name="Process Group Ranks")


_NO_ARGS = Args()


class Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: int | float = 0
    dur: float = 0
    id: int | str = 0
    args: Args = _NO_ARGS


class _ExactEvent(Struct, gc=False):
    ts: Decimal = Decimal(0)


class Device(Struct):
    id: int = 0
    name: str = ""


class Distributed(Struct):
    rank: int = 0
    world_size: int | None = None


class Document(Struct, Generic[_Event]):
    events: list[_Event] = field(name="traceEvents")
    base_ns: int = field(default=0, name="baseTimeNanoseconds")
    devices: list[Device] = field(default_factory=list, name="deviceProperties")
    distributed: Distributed = field(default_factory=Distributed, name="distributedInfo")


class Events:
    """`table` has each event's category, name, lane (its thread), start, end, and its row among those in the file."""

    def __init__(self, contents: bytes) -> None:
        try:
            self.document = _decode(contents, Event)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or is_cut_short(error):
                raise
            self.document = _decode(contents := _mended(contents), Event)
        every = self.document.events
        unknown = itertools.repeat(Category.UNKNOWN.value)
        categories = np.fromiter(map(_CATEGORIES.get, map(attrgetter("cat"), every), unknown), np.int8)
        rows = np.flatnonzero(categories)
        self._events = np.fromiter(every, object, len(every))[rows]
        every.clear()  # A third of them are arrows, whose memory the columns can use.
        self._args = np.fromiter(map(attrgetter("args"), self._events), object, len(rows))
        name, self.names = numbered(map(attrgetter("name"), self._events))
        thread, threads = numbered(map(attrgetter("tid"), self._events))
        lanes, self.lanes = numbered(map(str, threads))  # Old traces have one id both as a number and as text.
        lane = lanes[thread]
        self.table = Table({"row": np.arange(len(rows)), "category": categories[rows], "name": name, "lane": lane})

        stamps = list(map(attrgetter("ts"), self._events))
        micros, durations = np.array(stamps, float), np.fromiter(map(attrgetter("dur"), self._events), float)
        is_sound = (np.abs(micros) < _MAX_MICROS) & (durations >= 0) & (durations < _MAX_MICROS)
        starts = _nanoseconds(np.where(is_sound, micros, 0))
        if (starts >= _EXACT_MICROS * 1000).any() and float in set(map(type, stamps)):
            exact = _decode(contents, _ExactEvent).events
            starts[is_sound] = [round(exact[row].ts * 1000) for row in rows[is_sound].tolist()]
        self._set_times(starts, _nanoseconds(np.where(is_sound, durations, 0)), is_sound)

    def of(self, *categories: Category) -> Table:
        """Host events without a time are of no use, but those of the GPU are still counted."""
        is_wanted = np.isin(self.table["category"], categories)
        return self.table.take(is_wanted if Category.KERNEL in categories else is_wanted & (self.table["start"] > 0))

    def unread(self) -> Counter[str]:
        """How many events that take time are of each category that we do not know, such as another accelerator's."""
        others = self.fields(self.of(Category.UNKNOWN, Category.INSTANT), "cat", "ph", "dur")
        return Counter(category or "(none)" for category, phase, length in others if phase == "X" and length > 0)

    def fields(self, table: Table, *names: str) -> Iterable[Any]:
        return map(attrgetter(*names), self._events[table["row"]])

    def arguments(self, table: Table, *names: str) -> Iterable[Any]:
        return map(attrgetter(*names), self._args[table["row"]])

    def integers(self, table: Table, name: str) -> Array:
        return np.fromiter(self.arguments(table, name), np.int64, len(table))

    def texts(self, table: Table, name: str) -> tuple[Array, list[bytes]]:
        """An argument that was left as JSON: each event's index into its distinct values, and those."""
        if all(map(is_, self.arguments(table, name), itertools.repeat(_NO_JSON))):
            return np.zeros(len(table), np.int64), [bytes(_NO_JSON)]
        return numbered(map(bytes, self.arguments(table, name)))

    def named(self, table: Table, pattern: str | re.Pattern[str]) -> Array:
        """Whether each event's name starts with a match."""
        match = re.compile(pattern).match
        result: Array = np.array([match(name) is not None for name in self.names], bool)[table["name"]]
        return result

    def _set_times(self, starts: Array, durations: Array, is_sound: Array) -> None:
        """A time of 0 means "none" in a Trace, as it does from CUPTI. Tools that cut traces also start them at 0."""
        base = self.document.base_ns
        if not 0 <= base < _MAX_MICROS * 1000:
            raise ValueError("baseTimeNanoseconds is out of range")
        is_on_gpu = np.isin(self.table["category"], (Category.KERNEL, Category.COPY, Category.MEMSET))
        if (is_dated := is_sound & (starts > 0)).any():
            first, last = starts[is_dated].min(), (starts + durations)[is_dated].max()
            is_stray = is_on_gpu & ((durations == 0) | (first - starts - durations > last - first))
            is_sound = is_dated if first > _SOON_NS else is_dated | (is_sound & ~is_stray)
        if (earliest := int(starts[is_sound].min(initial=1)) + base) <= 0:
            base += 1_000_000_000 - earliest
        self.table["start"] = np.where(is_sound, starts + base, 0)
        self.table["end"] = self.table["start"] + np.where(is_sound, durations, 0)


def numbered(keys: Iterable[_Key]) -> tuple[Array, list[_Key]]:
    """Each key's index into the distinct ones, and those in order of appearance."""
    numbers: defaultdict[_Key, int] = defaultdict(itertools.count().__next__)
    return np.fromiter(map(numbers.__getitem__, keys), np.int64), list(numbers)


def is_cut_short(error: Exception) -> bool:
    return "truncated" in str(error)


def _nanoseconds(micros: Array) -> Array:
    whole = np.floor(micros)
    result: Array = whole.astype(np.int64) * 1000 + np.rint((micros - whole) * 1000).astype(np.int64)
    return result


def _decode(contents: bytes, event: type[_Event]) -> Document[_Event]:
    """Chrome's format also allows a bare list of events."""
    schema: Any = Document[event] | list[event]  # type: ignore[valid-type]
    start = len(codecs.BOM_UTF8) if contents.startswith(codecs.BOM_UTF8) else 0
    decoded = msgspec.json.decode(memoryview(contents)[start:], type=schema)
    return Document(decoded) if isinstance(decoded, list) else decoded


_NO_NUMBER = re.compile(rb'(?<=": )(?:-?(?:inf|nan|Infinity|NaN)|N/A)(?=\s*[,}])')
_NAME = re.compile(
    rb'("X",\s*"cat": "\w+",\s*"name": ")((?:(?!"name": ").){0,4096}?)(?=",\s*"pid": [^,]{1,40},\s*"tid": )', re.DOTALL
)
_UNESCAPED = re.compile(rb'(\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})|["\\\x00-\x1f]')


def _mended(contents: bytes) -> bytes:
    """Kineto prints its JSON by hand: a rate over no time as `inf`, and names with whatever bytes they have."""

    def escaped(name: re.Match[bytes]) -> bytes:
        return name[1] + _UNESCAPED.sub(lambda found: found[1] or b"\\u%04x" % found[0][0], name[2])

    return _NAME.sub(escaped, _NO_NUMBER.sub(b"null", contents)).decode(errors="replace").encode()
