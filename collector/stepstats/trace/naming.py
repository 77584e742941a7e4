"""Gives device events their nodes: the module from marks, and the op from kernel maps, captures and XLA programs."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from stepstats.trace.captures import kind_of_kernel, match_capture
from stepstats.trace.intervals import innermost
from stepstats.trace.kernel_maps import match_kernel_maps
from stepstats.trace.model import (
    COPY_KINDS,
    NO_NODE,
    Capture,
    DeviceKind,
    KernelMap,
    Level,
    Names,
    NodeInfo,
    Phase,
    Trace,
)
from stepstats.trace.module_kernel_maps import UNKNOWN_OP, ModuleKernelMaps, Place, other_kernels, place_of
from stepstats.trace.ops.names import OPTIMIZER
from stepstats.trace.programs import match_programs
from stepstats.trace.table import Array, Groups, Table, lookup, position_of

ANY = "*"  # In a path, it stands for one of several names when the evidence does not say which.

_MIN_EVENTS_ON_ANOTHER_STREAM = 8
# A mangled name up to its template arguments, or the first word of another.
_FAMILY = re.compile(r"_Z.*?[a-z_]I|[A-Za-z]*")

_Item = TypeVar("_Item")

# The nodes that an event may belong to.
_Owners = tuple[int, ...]


def activities(events: Table) -> Array:
    """What tells events apart in a sequence: a kernel's name, or the kind of a copy or memset."""
    kinds = events["kind"].astype(np.int64)
    return np.where(kinds == DeviceKind.KERNEL, events["name"], _activity_of_transfer(kinds, events["copy_kind"]))


def _activity_of_transfer(kind: Array | int, copy_kind: Array | int) -> Array | int:
    return -(kind << 8 | copy_kind)


def phases_at(times: Array, phases: Table) -> Array:
    phases = phases.take(phases["phase"] < Phase.GARBAGE_COLLECTION)
    found = innermost(np.zeros(len(phases)), phases["start"], phases["end"], np.zeros(len(times)), times)
    return lookup(phases["phase"], found, Phase.OTHER)


def in_launch_order(events: Table) -> Array:
    return np.lexsort((events["graph_node"], events["correlation"]))


def is_in_graph(events: Table) -> Array:
    """Return whether each event ran in a CUDA graph. Not every record of a graph says so itself."""
    return np.isin(events["correlation"], events["correlation"][events["graph_node"] > 0])


def name_events(trace: Trace, captures: Array, marks: Array, *, may_align: bool) -> None:
    """Fill in `phase`, and `node` where it can be learned.

    For each event, `captures` has the one that it replays, and `marks` the node of its mark. Either can be 0.
    """
    events, names = trace.device_events, trace.names
    if len(trace.phases):
        events["phase"][:] = phases_at(events["launch"], trace.phases)
    if names.lessons or names.captures or names.programs or marks.any():
        namer = _Namer(names, may_align)
        namer.name(trace, captures, marks)
        trace.names = names = namer.names
        own_phases = names.of_nodes("phase").astype(np.uint8)[events["node"]]
        events["phase"] = np.where(own_phases == Phase.OTHER, events["phase"], own_phases)


class _Namer:
    def __init__(self, names: Names, may_align: bool) -> None:
        self._may_align = may_align
        self.names = replace(names, nodes=list(names.nodes))  # The writer's own must not get our additions.
        self._node_id = functools.cache(functools.partial(_added, self.names.nodes))
        self._merged: dict[_Owners, int] = {}
        self._results: dict[object, Array] = {}  # Steps repeat.
        self._replays: dict[object, Array | None] = {}

    def name(self, trace: Trace, captures: Array, marks: Array) -> None:
        events = trace.device_events
        rows = in_launch_order(events)
        rows = rows[events["kind"][rows] != DeviceKind.INTERVAL]
        launchers = events["node"].copy()
        if self.names.lessons or self.names.captures or marks.any():
            self._name_from_ops(trace, rows, captures, marks)
        if self.names.programs:
            self._name_from_programs(events, rows[events["kind"][rows] == DeviceKind.KERNEL])
        events["learned"] = events["node"] != launchers
        self._name_from_marks(trace, marks)
        events["inferred"] &= events["node"] == launchers

    def _name_from_marks(self, trace: Trace, marks: Array) -> None:
        """An event that has no op still has its module."""
        events = trace.device_events
        rows = np.flatnonzero((marks != NO_NODE) & ~self.names.of_nodes("is_op")[events["node"]])
        events["node"][rows] = marks[rows]
        # While ops were being observed, no op launched it.
        spans = trace.spans.take(self.names.of_nodes("is_op")[trace.spans["node"]])
        steps = Groups(spans["step"])
        observed_until = lookup(steps.max(spans["end"]), position_of(events["step"], steps.first(spans["step"])), 0)
        was_observed = events["launch"] < observed_until
        for own in split_rows(rows[(was_observed & ~is_in_graph(events))[rows]], marks):
            events["node"][own] = self._node_id(other_kernels(self.names.nodes[marks[own[0]]]))

    def _name_from_ops(self, trace: Trace, rows: Array, captures: Array, marks: Array) -> None:
        events = trace.device_events
        tokens, phases, nodes = activities(events), events["phase"], events["node"]
        in_graph = is_in_graph(events)
        replayed = rows[in_graph[rows]]
        kinds = events["kind"].copy()
        kinds[replayed], tokens[replayed] = self._as_captured(kinds[replayed], tokens[replayed])
        for own in split_rows(replayed, events["correlation"]):
            found = None
            if capture := self.names.captures.get(int(captures[own[0]])):
                is_in_order = bool(events["graph_node"][own].all())
                found = self._match_capture(capture, kinds[own], is_in_order, int(nodes[own[0]]))
            if found is None:
                found = self._checked(self._match(None, tokens[own]), nodes[own], phases[own])
            nodes[own] = found

        marked_steps = set(np.unique(trace.marks["step"]).tolist())
        was_not_observed = ~in_graph & (trace.of_steps("level", events["step"], Level.OPS) != Level.OPS)
        for own in split_rows(rows[was_not_observed[rows]], events["step"], events["device"], events["stream"]):
            stream = int(events["device"][own[0]]), int(events["stream"][own[0]])
            is_launched = events["launch"][own].all()
            if is_launched and events["step"][own[0]] in marked_steps:
                found = self._match_marked(stream, tokens[own], phases[own], marks[own])
            else:
                found = self._match(stream, tokens[own], phases[own] if is_launched else None)
            nodes[own] = self._checked(found, nodes[own], phases[own]) if is_launched else found

    def _name_from_programs(self, events: Table, rows: Array) -> None:
        rows = rows[~self.names.of_nodes("is_op")[events["node"][rows]]]
        for own in split_rows(rows, events["step"], events["device"]):
            kernels, launchers = events["name"][own], events["node"][own]
            key = "programs", kernels.tobytes(), launchers.tobytes()
            if key not in self._results:
                spelt = tuple(self.names.strings[kernel] for kernel in kernels.tolist())
                found = map(self._merge, match_programs(spelt, tuple(self.names.programs.values())))
                self._results[key] = np.array(list(map(self._nested, found, launchers.tolist())))
            events["node"][own] = self._results[key]

    def _as_captured(self, kinds: Array, tokens: Array) -> tuple[Array, Array]:
        """The kinds and activities of a graph's events, with the driver's kernels as the copies and memsets they do."""
        for name in np.unique(tokens[kinds == DeviceKind.KERNEL]).tolist():
            if (kind := kind_of_kernel(self.names.strings[name])) != DeviceKind.KERNEL:
                rows, copy_kind = tokens == name, COPY_KINDS.index("DtoD") if kind == DeviceKind.COPY else 0
                kinds[rows], tokens[rows] = kind, _activity_of_transfer(kind, copy_kind)
        return kinds, tokens

    def _match_capture(self, capture: Capture, kinds: Array, is_in_order: bool, launcher: int) -> Array | None:
        key = id(capture), kinds.tobytes(), is_in_order, launcher
        if key not in self._replays:
            owners = match_capture(capture, kinds.tolist(), is_in_order=is_in_order)
            nodes = None if owners is None else np.array([self._nested(self._merge(each), launcher) for each in owners])
            self._replays[key] = nodes
        return self._replays[key]

    def _match(self, stream: tuple[int, int] | None, tokens: Array, phases: Array | None = None) -> Array:
        key = stream, tokens.tobytes(), None if phases is None else phases.tobytes()
        if key not in self._results:
            sequence = tuple(tokens.tolist()), () if phases is None else tuple(phases.tolist())
            kernel_maps = tuple(self.names.lessons.values())
            owners = self._owners(*sequence, tuple(each for each in kernel_maps if each[:2] == stream))
            if not any(owners) and len(tokens) >= _MIN_EVENTS_ON_ANOTHER_STREAM:
                owners = self._owners(*sequence, tuple(each for each in kernel_maps if each[:2] != stream))
            self._results[key] = np.array(list(map(self._merge, owners)))
        return self._results[key]

    def _match_marked(self, stream: tuple[int, int], tokens: Array, phases: Array, marks: Array) -> Array:
        key = stream, tokens.tobytes(), phases.tobytes(), marks.tobytes()
        if key not in self._results:
            by_place: defaultdict[Place, list[int]] = defaultdict(list)
            for row, place in enumerate(map(place_of, marks.tolist(), phases.tolist())):
                by_place[place].append(row)
            found = self._results[key] = np.zeros(len(tokens), np.int64)
            for place, rows in by_place.items():
                found[rows] = self._match_in_place(place, stream, tuple(tokens[rows].tolist()))
        return self._results[key]

    def _match_in_place(self, place: Place, stream: tuple[int, int], tokens: tuple[int, ...]) -> Array:
        if (key := (place, stream, tokens)) not in self._results:
            mark, kernel_maps = place[0], self._module_kernel_maps
            parts = kernel_maps.parts(place, stream)
            if kernel_maps.is_one_module(mark, parts):
                found = kernel_maps.match(mark, tokens, parts)
                if mark and NO_NODE in found:
                    found = [node or self._node_id(other_kernels(self.names.nodes[mark])) for node in found]
                self._results[key] = np.array([NO_NODE if node == UNKNOWN_OP else node for node in found])
            else:
                self._results[key] = np.array(list(map(self._merge, self._owners(tokens, (), parts))))
        return self._results[key]

    @functools.cached_property
    def _module_kernel_maps(self) -> ModuleKernelMaps:
        return ModuleKernelMaps(self.names, self._node_id, self._may_align)

    def _owners(
        self, tokens: tuple[int, ...], phases: tuple[int, ...], kernel_maps: tuple[KernelMap, ...]
    ) -> list[_Owners]:
        used, strings = set(tokens).union(*(kernel_map.activities for kernel_map in kernel_maps)), self.names.strings
        families = tuple((token, _family(strings[token])) for token in sorted(used) if 0 <= token < len(strings))
        return match_kernel_maps(tokens, phases, kernel_maps, families, self._may_align)

    def _checked(self, found: Array, launchers: Array, phases: Array) -> Array:
        """A learned op stands only if it ran in the node that this event was launched in."""
        key = "checked", found.tobytes(), launchers.tobytes(), phases.tobytes()
        if key not in self._results:
            nodes, checked = self.names.nodes, []
            for node, launcher, phase in zip(found.tolist(), launchers.tolist(), phases.tolist(), strict=True):
                if nodes[node].within == nodes[launcher].name:
                    checked.append(node)
                elif phase == Phase.OPTIMIZER and launcher == NO_NODE:  # That much is known without a match.
                    checked.append(self._node_id(NodeInfo(f"{OPTIMIZER}/{ANY}", within="", phase=phase)))
                else:
                    checked.append(launcher)
            self._results[key] = np.array(checked)
        return self._results[key]

    def _merge(self, owners: _Owners) -> int:
        """One node that says only what all of these agree on."""
        if len(owners) <= 1:
            return owners[0] if owners else NO_NODE
        if owners not in self._merged:
            infos = [self.names.nodes[owner] for owner in owners]
            path, first = common_path(info.name for info in infos), infos[0]
            if NO_NODE in owners or set(path.split("/")) == {ANY} or len({info.within for info in infos}) > 1:
                self._merged[owners] = NO_NODE
            elif len({(info.name, info.phase) for info in infos}) == 1:
                self._merged[owners] = owners[0]
            else:
                op = first.op if len({info.op for info in infos}) == 1 else ""
                phase = first.phase if len({info.phase for info in infos}) == 1 else Phase.OTHER
                self._merged[owners] = self._node_id(NodeInfo(path, op, within=first.within, phase=phase))
        return self._merged[owners]

    def _nested(self, node: int, launcher: int) -> int:
        """The op, moved into the node of the program's that launched it."""
        info, within = self.names.nodes[node], self.names.nodes[launcher].name
        if node == NO_NODE or launcher == NO_NODE or within == info.within:
            return node or launcher
        name = info.name.removeprefix(f"{info.within}/")
        return self._node_id(info._replace(name=f"{within}/{name}", inputs=(), within=within))


def _added(nodes: list[NodeInfo], info: NodeInfo) -> int:
    nodes.append(info)
    return len(nodes) - 1


def common_path(paths: Iterable[str]) -> str:
    """The paths, with ANY where they differ."""
    split = [path.split("/") for path in paths]
    parts = [first if all(other == first for other in others) else ANY for first, *others in zip(*split, strict=False)]
    if len(set(map(len, split))) > 1:
        parts = [*itertools.takewhile(ANY.__ne__, parts), ANY]
    return "/".join(parts)


def shared_start(sequences: Sequence[Sequence[_Item]]) -> list[_Item]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]


def ancestry(module: str) -> Iterator[str]:
    """Yield the paths from the outermost module down to this one, without the model itself."""
    parts = module.split("/") if module else []
    return ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1))


def common_ancestor(paths: Iterable[str]) -> str:
    return "/".join(shared_start([path.split("/") for path in paths]))


def split_rows(rows: Array, *columns: Array) -> list[Array]:
    """Into groups that are equal in these columns. Each keeps its order."""
    groups = Groups(*(column[rows] for column in columns))
    return np.split(rows[groups.order], groups.starts[1:]) if len(rows) else []


@functools.lru_cache(maxsize=4096)
def _family(kernel: str) -> str:
    """Libraries choose among variants of a kernel by shape. Only those can stand in for each other."""
    found = _FAMILY.match(kernel)
    return found[0] if found else ""
