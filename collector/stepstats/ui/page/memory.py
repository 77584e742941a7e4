"""Memory over one step, and the owners of its peak."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from stepstats.analysis.totals.nodes import path_parts
from stepstats.formats.timeline.model import Timeline
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import Trace
from stepstats.trace.table import Groups, lookup

_STRETCHES = 600
_MAX_ALLOCATORS = 8
_MAX_OWNERS = 1000
_MAX_DEPTH = 24
_MEMORY_COUNTER = "memory in "


def memory_over_step(trace: Trace, timeline: Timeline, origin: int, label: str) -> list[dict[str, Any]]:
    """One view for each allocator, those of GPUs first."""
    counters = [each for each in timeline.counters if each.name.startswith(_MEMORY_COUNTER)]
    counters.sort(key=lambda counter: ("gpu" not in counter.name.lower(), -counter.value.max()))
    phases = list(trace.phases.rows("start", "end", "phase"))[:_STRETCHES]
    views = []
    for counter in counters[:_MAX_ALLOCATORS]:
        allocator, peak = counter.name.removeprefix(_MEMORY_COUNTER), int(counter.value.argmax())
        rows = np.arange(len(counter.time))
        groups = Groups(rows * _STRETCHES // len(rows))
        # The highest, lowest and last of each stretch keep the outline.
        kept = np.unique(
            np.concatenate((groups.argmax(counter.value), groups.argmax(-counter.value), groups.last(rows)))
        )
        views.append(
            {
                "label": f"{allocator}, {label}",
                "time": (counter.time[kept] - origin).tolist(),
                "bytes": counter.value[kept].tolist(),
                "changes": len(rows),
                "phases": [(start - origin, end - origin, PHASE_LABELS[phase]) for start, end, phase in phases],
                **_peak(trace, allocator, int(counter.time[peak]), int(counter.value[peak])),
            }
        )
    return views


def _peak(trace: Trace, allocator: str, time: int, total: int) -> dict[str, Any]:
    """By module if the step has a note of its peak, and otherwise by the node that allocated in this step."""
    noted = next((peak for peaks in trace.bodies("peaks") for peak in peaks if peak["allocator"] == allocator), None)
    owners: Counter[str] = Counter()
    if noted:
        total = noted["bytes"]
        owners.update({path or "(the model itself)": sum(kinds.values()) for path, kinds in noted["by_module"].items()})
    unowned = "(in no module)" if owners else "(no known owner)"
    if not owners:
        rows = trace.allocations
        is_own = np.array([text == allocator for text in trace.names.strings])[rows["allocator"]]
        rows = rows.take(is_own & (rows["time"] <= time) & (rows["span"] >= 0))
        groups = Groups(nodes := lookup(trace.spans["node"], rows["span"], 0))
        for node, size in zip(groups.first(nodes).tolist(), groups.sum(rows["bytes"]).tolist(), strict=True):
            owners[trace.names.nodes[node].name] += size
    owners = +owners
    owners[unowned] += total - owners.total()
    kinds = Counter(noted["by_kind"] if noted else ()).most_common()
    return {"peak": total, "kinds": kinds, "owners": owner_tree(+owners)}


def owner_tree(owners: Counter[str]) -> list[Any]:
    """Each entry is a name, its size with all that is inside it, and its children, largest first."""
    sizes: Counter[tuple[str, ...]] = Counter()
    for name, size in owners.items():
        # The path of a module has dots, and that of a node has slashes.
        parts = (path_parts(name) if "/" in name else name.split("."))[:_MAX_DEPTH]
        for depth in range(1, len(parts) + 1):
            sizes[tuple(parts[:depth])] += size
    children = defaultdict(list)
    for path, _ in sizes.most_common(_MAX_OWNERS):  # A parent is no smaller than its child, and was added before it.
        children[path[:-1]].append(path)

    def entries(parent: tuple[str, ...], whole: int) -> list[Any]:
        found = [[path[-1], sizes[path], entries(path, sizes[path])] for path in children[parent]]
        if found and (rest := whole - sum(sizes[path] for path in children[parent])):
            found.append(["(the rest)", rest, []])
        return found

    return entries((), owners.total())
