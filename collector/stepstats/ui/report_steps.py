"""The few steps that the report draws in full."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepstats.errors import InputError
from stepstats.formats.reading import Reading
from stepstats.formats.timeline.layout import add_trace
from stepstats.formats.timeline.model import Timeline
from stepstats.trace.devices import task_name
from stepstats.trace.labels import PHASE_LABELS
from stepstats.trace.model import NO_STEP, Phase, Trace
from stepstats.trace.steps import is_inflated, step_periods
from stepstats.trace.table import Array, Groups, Table, lookup, stacked
from stepstats.ui.report_series import MAX_POINTS

MAX_SLICES = 15_000
MAX_TRACKS = 48
_DEFAULT_RANKS = 2
_SAMPLED_STEPS = 256  # Of each batch.
_MAX_OWNERS = 30
_MAX_ALLOCATORS = 8
_MEMORY_COUNTER = "memory in "


class ChosenStep(NamedTuple):
    label: str
    trace: Trace  # Of that step alone.
    timeline: Timeline
    origin: int  # Times in the page count from here, because JavaScript's numbers cannot hold ours.


class Candidates:
    """Steps that may be worth drawing: those asked for, a sample, and the slowest and the latest of each sort."""

    def __init__(self, asked: Sequence[int]) -> None:
        self._asked, self._by_rank = list(dict.fromkeys(asked)), defaultdict[int, list[Table]](list)
        self._last_process: dict[int, int] = {}  # By rank.

    def add(self, process: int, trace: Trace) -> None:
        steps, rows = trace.steps, np.arange(len(trace.steps))
        sorts = {
            "has_kernels": np.isin(steps["number"], trace.device_events["step"]),
            "has_ops": is_inflated(steps),
            "is_whole": steps["error"] == 0,
            "is_complete": ~steps["incomplete"],
            "has_owners": np.isin(steps["number"], [note.step for note in trace.notes if note.kind == "peaks"]),
        }
        figures = {"number": steps["number"], "start": steps["start"], "time": step_periods(trace)}
        groups, stride = Groups(*sorts.values()), -(-len(steps) // _SAMPLED_STEPS) or 1
        asked = np.flatnonzero(np.isin(steps["number"], self._asked))
        kept = np.unique(np.concatenate((rows[::stride], groups.argmax(figures["time"]), groups.last(rows), asked)))
        self._by_rank[trace.process.rank].append(Table(sorts | figures | {"process": rows * 0 + process}).take(kept))
        self._last_process[trace.process.rank] = process

    def chosen(self, reading: Reading, ranks: Sequence[int], late_rank: int | None) -> list[ChosenStep]:
        """Reads their processes again."""
        every_rank = sorted(self._by_rank)
        if missing := [rank for rank in ranks if rank not in self._by_rank]:
            raise InputError(f"the input has no rank {missing[0]}")
        by_default = dict.fromkeys([every_rank[0], *(rank for rank in every_rank if rank == late_rank), *every_rank])
        drawn = [rank for rank in dict.fromkeys(ranks) or list(by_default)[:_DEFAULT_RANKS] if rank is not None]
        wanted = [(rank, *each) for rank in drawn for each in self._wanted(rank)]
        if missing := [step for step in self._asked if step not in [number for _, _, number, _ in wanted]]:
            raise InputError(f"the ranks to be drawn have no step {missing[0]}")

        traces: dict[int, Mapping[int, Trace | None]] = {}
        for process in sorted({process for _, process, _, _ in wanted}, reverse=True):  # The last is still at hand.
            numbers = [number for _, own, number, _ in wanted if own == process]
            outside = NO_STEP in numbers and {NO_STEP: reading.reduced(process, lambda _: np.array([NO_STEP]))}
            traces[process] = outside or reading.steps(process, numbers)
        chosen = []
        for rank, process, number, reason in wanted:
            label = "outside steps" if number == NO_STEP else f"step {number}"
            if len(every_rank) > 1:
                label = f"rank {rank}, {label}"
            if reason:
                label += f" ({reason})"
            add_trace(timeline := Timeline(), one := traces[process].get(number) or Trace())
            if timeline.slices:
                origin = int(one.steps["start"][0]) if len(one.steps) else int(timeline.slices[0].start.min())
                chosen.append(ChosenStep(label, one, timeline, origin))
        return chosen

    def _wanted(self, rank: int) -> list[tuple[int, int, str]]:
        """Each step's process and number, and why it is drawn."""
        steps = stacked(self._by_rank[rank])
        steps = steps.take(np.argsort(steps["start"], kind="stable"))
        if self._asked:
            rows = {row: "" for number in self._asked for row in np.flatnonzero(steps["number"] == number).tolist()}
        elif len(steps):
            rows = _telling_steps(steps)
        else:
            return [(self._last_process[rank], NO_STEP, "")]
        return [(int(steps["process"][row]), int(steps["number"][row]), reason) for row, reason in rows.items()]


def _telling_steps(steps: Table) -> dict[int, str]:
    """A typical one of those with the most detail that is not inflated, the slowest, and those with ops or owners."""
    times, has_kernels, has_ops, is_whole = (steps[name] for name in ("time", "has_kernels", "has_ops", "is_whole"))

    def preferring(*masks: Array) -> Array:
        kept = np.ones(len(steps), bool)
        for mask in masks:
            kept = kept & mask if (kept & mask).any() else kept
        return np.flatnonzero(kept)[np.argsort(times[kept], kind="stable")]

    typical = preferring(is_whole, has_kernels, ~has_ops, steps["is_complete"])
    reasons = {int(typical[(len(typical) - 1) // 2]): "typical" if len(steps) > 1 else ""}
    if has_ops.any():
        reasons.setdefault(int(preferring(has_ops, is_whole).max()), "with ops, inflated")
    reasons.setdefault(int(preferring(is_whole, ~has_ops)[-1]), "slowest")
    for row in np.flatnonzero(steps["has_owners"])[-1:].tolist():
        reasons.setdefault(row, "with the owners of memory")
    return dict(sorted(reasons.items(), key=lambda item: not (has_kernels[item[0]] or has_ops[item[0]])))


def step_timeline(step: ChosenStep) -> dict[str, Any]:
    """If there are too many slices it keeps the longest, which are also the ones that the others nest in."""
    timeline = step.timeline
    parts = [slices for slices in timeline.slices if slices.category != "launch"]
    phase_of = np.full(len(timeline.strings), 0)
    phase_of[[timeline.strings[label] for label in PHASE_LABELS]] = np.arange(len(PHASE_LABELS))
    columns = defaultdict(list)
    for part in parts:
        none = np.zeros_like(part.name)
        phases = part.name if part.category == "phase" else part.texts.get("phase", none)
        own = {"track": part.track, "start": part.start, "length": part.end - part.start, "name": part.name}
        for name, column in (own | {"node": part.texts.get("node", none), "phase": phase_of[phases]}).items():
            columns[name].append(column)
    slices = Table({name: np.concatenate(column) for name, column in columns.items()})
    # A start of 0 is no time, and a step's garbage collections are one slice, which would look like one long pause.
    slices = slices.take((slices["start"] > 0) & (slices["phase"] != Phase.GARBAGE_COLLECTION))
    total = len(slices)

    busy = np.bincount(slices["track"], slices["length"] + 1)
    slices = slices.take(np.isin(slices["track"], np.argsort(-busy, kind="stable")[:MAX_TRACKS]))
    slices = slices.take(np.argsort(-slices["length"], kind="stable")[:MAX_SLICES])
    slices = slices.take(np.lexsort((-slices["length"], slices["start"], slices["track"])))
    strings, texts = list(timeline.strings), np.unique(np.concatenate(([0], slices["name"], slices["node"])))
    slices["name"], slices["node"] = (np.searchsorted(texts, slices[name]) for name in ("name", "node"))
    slices["start"] = slices["start"] - step.origin

    kinds = {track: part.category for part in parts for track in np.unique(part.track).tolist()}
    process = timeline.groups[0]
    tracks = []
    for track in np.unique(slices["track"]).tolist():
        own_slices, (group, name) = slices.take(slices["track"] == track), timeline.tracks[track]
        place = timeline.groups[group].removeprefix(process)
        place = place.replace(task_name(0), "").replace("/replica:0", "").replace("device:", "").strip(" /")
        figures = {name: column.tolist() for name, column in own_slices.columns.items() if name != "track"}
        tracks.append({"label": f"{place} {name}".strip(), "kind": kinds[track], **figures})
    return {
        "label": step.label,
        "tracks": sorted(tracks, key=lambda track: track["kind"] == "gpu"),
        "texts": [strings[text] for text in texts.tolist()],
        "phases": PHASE_LABELS,
        "left_out": total - len(slices),
    }


def memory_over_step(step: ChosenStep) -> list[dict[str, Any]]:
    """One view for each allocator, those of GPUs first."""
    counters = [each for each in step.timeline.counters if each.name.startswith(_MEMORY_COUNTER)]
    counters.sort(key=lambda counter: ("gpu" not in counter.name.lower(), -counter.value.max()))
    views = []
    for counter in counters[:_MAX_ALLOCATORS]:
        allocator, peak = counter.name.removeprefix(_MEMORY_COUNTER), int(counter.value.argmax())
        groups = Groups(np.arange(len(counter.time)) * MAX_POINTS // len(counter.time))
        # The highest, lowest and last of each stretch keep the outline.
        rows = groups.argmax(counter.value), groups.argmax(-counter.value), groups.last(np.arange(len(counter.time)))
        kept = np.unique(np.concatenate(rows))
        phases = list(step.trace.phases.rows("start", "end", "phase"))[:MAX_POINTS]
        views.append(
            {
                "label": f"{allocator}, {step.label}",
                "time": (counter.time[kept] - step.origin).tolist(),
                "bytes": counter.value[kept].tolist(),
                "changes": len(counter.time),
                "phases": [
                    (start - step.origin, end - step.origin, PHASE_LABELS[phase]) for start, end, phase in phases
                ],
                **_owners(step.trace, allocator, int(counter.time[peak]), int(counter.value[peak])),
            }
        )
    return views


def _owners(trace: Trace, allocator: str, time: int, total: int) -> dict[str, Any]:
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
    largest = (+owners).most_common(_MAX_OWNERS)
    smaller = (+owners).total() - sum(size for _, size in largest)
    rest = [(f"({len(+owners) - len(largest):,} smaller)", smaller), (unowned, total - (+owners).total())]
    return {
        "peak": total,
        "kinds": Counter(noted["by_kind"] if noted else ()).most_common(),
        "owners": sorted(largest + [row for row in rest if row[1] > 0], key=lambda row: -row[1]),
    }
