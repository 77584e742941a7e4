"""Finds the op of each kernel inside a module. Marks have settled the module, so a mistake here cannot change it."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from stepstats.trace.model import NO_NODE, KernelMap, Names, NodeInfo, Phase
from stepstats.trace.ops.names import OTHER_KERNELS, join

UNKNOWN_OP = -1
_MAX_COMPARISONS = 1 << 18  # This limits one module's events times the events of its kernel map.
_NUMBER = re.compile(r"\d+")

# A mark's node and 0. Outside the modules it is NO_NODE and the phase.
Place = tuple[int, int]
_Sequence = tuple[int, ...]


def place_of(mark: int, phase: int) -> Place:
    """Forward is not timed until the model has been found, so it cannot tell events apart."""
    return mark, 0 if mark or phase == Phase.FORWARD else phase


def other_kernels(mark: NodeInfo) -> NodeInfo:
    """The node for what a module is known to launch outside its ops."""
    return mark._replace(name=join(_path(mark), OTHER_KERNELS), op=OTHER_KERNELS)


class ModuleKernelMaps:
    """The kernel maps, cut into what each module ran in each phase."""

    def __init__(self, names: Names, node_id: Callable[[NodeInfo], int], may_align: bool) -> None:
        self._nodes, self._node_id, self._may_align = names.nodes, node_id, may_align
        self._parts: defaultdict[Place, dict[KernelMap, None]] = defaultdict(dict)  # In order, and each once.
        self._op_types: defaultdict[int, set[str]] = defaultdict(set)  # That have launched each activity.
        for kernel_map in names.lessons.values():
            rows: defaultdict[Place, list[tuple[int, int]]] = defaultdict(list)
            for mark, phase, activity, node in zip(
                kernel_map.marks, kernel_map.phases, kernel_map.activities, kernel_map.nodes, strict=False
            ):
                rows[place_of(mark, phase)].append((activity, node))
                self._op_types[activity].add(self._nodes[node].op)
            for place, pairs in rows.items():
                activities, nodes = zip(*pairs, strict=True)
                self._parts[place][KernelMap(kernel_map.device, kernel_map.stream, activities, (), nodes)] = None
        self._twins: defaultdict[object, list[int]] = defaultdict(list)
        for mark, _ in self._parts:
            if mark:
                self._twins[self._likeness(mark)].append(mark)

    def parts(self, place: Place, stream: tuple[int, int]) -> tuple[KernelMap, ...]:
        """Return this place's parts on this stream, or on all streams if this one has none."""
        every = self._parts.get(place, {})
        return tuple([part for part in every if part[:2] == stream] or every)

    def is_one_module(self, mark: int, parts: Iterable[KernelMap]) -> bool:
        """It is not when the module was compiled, since nothing inside compiled code is marked."""
        allowed = (), self._nodes[mark].modules
        return all(self._nodes[node].modules in allowed for part in parts for node in set(part.nodes))

    def match(self, mark: int, activities: _Sequence, parts: tuple[KernelMap, ...]) -> list[int]:
        """Each event's node, which is NO_NODE if no op launched it, or else UNKNOWN_OP."""
        if parts:
            return self._fit(activities, parts)
        # No `ops` step ran this module, as happens to an expert. One that differs only in a number may have run.
        twins = {
            part: twin
            for twin in self._twins.get(self._likeness(mark), ())
            for part in self._parts[twin, 0]
            if not set(activities).isdisjoint(part.activities) and self.is_one_module(twin, [part])
        }
        if not twins:
            return [UNKNOWN_OP] * len(activities)
        part = _closest(activities, twins)
        return [self._moved(node, twins[part], mark) for node in self._fit(activities, (part,))]

    def _fit(self, activities: _Sequence, parts: tuple[KernelMap, ...]) -> list[int]:
        part = _closest(activities, parts)
        if part.activities == activities:
            return list(part.nodes)
        launchers: defaultdict[int, list[int]] = defaultdict(list)
        for each in (part, *parts):
            for activity, node in zip(each.activities, each.nodes, strict=True):
                launchers[activity].append(node)
        if not self._may_align or len(activities) * len(part.activities) > _MAX_COMPARISONS:
            sole = {activity: self._sole_op(activity, launchers[activity]) for activity in set(activities)}
            return [sole[activity] for activity in activities]

        found: list[int] = []
        matcher = difflib.SequenceMatcher(None, part.activities, activities, autojunk=False)
        for relation, first, stop, own_first, own_stop in matcher.get_opcodes():
            replaced, around = part.nodes[first:stop], part.nodes[max(first - 1, 0) : stop + 1]
            if relation == "equal":
                found += replaced
                continue
            # A library picks other kernels for other shapes. They are the work of the op whose kernels they replace.
            for activity in activities[own_first:own_stop]:
                choices = (self._sole_op(activity, nodes) for nodes in (replaced, around, launchers[activity]))
                found.append(next((node for node in choices if node != UNKNOWN_OP), UNKNOWN_OP))
        return found

    def _sole_op(self, activity: int, nodes: Iterable[int]) -> int:
        """The first of those that are known to launch this activity, if they are all of one type."""
        types = self._op_types.get(activity) if activity >= 0 else None  # Any op may copy or set memory.
        fitting = [node for node in nodes if types is None or self._nodes[node].op in types]
        return fitting[0] if len({self._nodes[node].op for node in fitting}) == 1 else UNKNOWN_OP

    def _moved(self, node: int, twin: int, mark: int) -> int:
        if node in (NO_NODE, UNKNOWN_OP) or not (info := self._nodes[node]).modules:
            return node
        own = self._nodes[mark]
        name = join(_path(own), info.name.removeprefix(f"{_path(self._nodes[twin])}/"))
        return self._node_id(info._replace(name=name, inputs=(), modules=own.modules))

    def _likeness(self, mark: int) -> object:
        info = self._nodes[mark]
        return _NUMBER.sub("0", info.name), info.within, info.phase


def _path(mark: NodeInfo) -> str:
    return mark.name.rpartition("/")[0]


def _closest(activities: _Sequence, parts: Iterable[KernelMap]) -> KernelMap:
    counts = Counter(activities)

    def likeness(part: KernelMap) -> tuple[bool, int]:
        return part.activities == activities, 4 * (counts & Counter(part.activities)).total() - len(part.activities)

    return max(parts, key=likeness)
