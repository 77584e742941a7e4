"""The report's charts of steps: all of them in outline, and a few in full."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector.analysis.measured_steps import is_inflated
from collector.errors import InputError
from collector.formats.timeline.layout import add_trace
from collector.formats.timeline.model import Timeline
from collector.trace.devices import task_name
from collector.trace.labels import PHASE_LABELS
from collector.trace.model import NO_STEP, UNKNOWN, Phase, Trace
from collector.trace.steps import step_times
from collector.trace.table import Array, Groups, Table, lookup

MAX_POINTS = 600
MAX_SLICES = 15_000
MAX_TRACKS = 48
_DEFAULT_RANKS = 2
_MAX_OWNERS = 30
_MAX_ALLOCATORS = 8
_MEMORY_COUNTER = "memory in "


class ChosenStep(NamedTuple):
    label: str
    trace: Trace  # Of that step alone.
    timeline: Timeline
    origin: int  # Times in the page count from here, because JavaScript's numbers cannot hold ours.


def step_series(traces: Sequence[Trace]) -> dict[str, Any]:
    """Each point stands for the same steps of every rank, and keeps their extremes, so no spike is thinned away."""
    parts, following = [], defaultdict[int, int](int)
    for trace in traces:
        if len(steps := Table(trace.steps.columns)):
            # A process that was restarted counts from 0 again.
            steps["place"] = steps["number"] + max(following[trace.process.rank] - int(steps["number"][0]), 0)
            steps["is_inflated"] = is_inflated(steps)
            steps["time"], following[trace.process.rank] = step_times(trace).at_most, int(steps["place"][-1]) + 1
            parts.append(steps)
    if not parts:
        return {}
    wanted = "place", "time", "is_inflated", "error", "input_wait_ns", "gpu_ns", "device_peak_bytes", "host_peak_bytes"
    steps = Table({name: np.concatenate([part[name] for part in parts]) for name in wanted})
    places, index = np.unique(steps["place"], return_inverse=True)
    width = -(-len(places) // MAX_POINTS)
    point, count = index // width, -(-len(places) // width)

    is_whole = steps["error"] == 0
    is_plain = is_whole & ~steps["is_inflated"]
    is_timed = is_plain if is_plain.any() else is_whole

    def series(column: str, is_counted: Array, extreme: np.ufunc | None = None) -> list[int | None]:
        is_counted = is_counted & (steps[column] != UNKNOWN)
        points, values = point[is_counted], steps[column][is_counted].astype(float)
        counts, figures = np.bincount(points, minlength=count), np.full(count, np.nan)
        if extreme is None:
            figures = np.bincount(points, values, count) / np.maximum(counts, 1)
        else:
            extreme.at(figures, points, values)
        return [round(figure) if known else None for figure, known in zip(figures.tolist(), counts, strict=True)]

    every = np.ones(len(steps), bool)
    return {
        "first": places[::width].tolist(),
        "width": width,
        "ranks": len(following),
        "mean": series("time", is_timed),
        "least": series("time", is_timed, np.fmin),
        "most": series("time", is_timed, np.fmax),
        "apart": series("time", ~is_timed, np.fmax),
        "input": series("input_wait_ns", is_timed),
        "gpu": series("gpu_ns", is_timed),
        "device_peak": series("device_peak_bytes", every, np.fmax),
        "host_peak": series("host_peak_bytes", every, np.fmax),
    }


def chosen_steps(
    traces: Sequence[Trace], steps: Sequence[int], ranks: Sequence[int], late_rank: int | None
) -> list[ChosenStep]:
    every_rank = sorted({trace.process.rank for trace in traces})
    if missing := [rank for rank in ranks if rank not in every_rank]:
        raise InputError(f"the input has no rank {missing[0]}")
    by_default = dict.fromkeys([every_rank[0], *[late_rank] * (late_rank in every_rank), *every_rank])
    chosen, found = [], set()
    for rank in dict.fromkeys(ranks) or list(by_default)[:_DEFAULT_RANKS]:
        own = [trace for trace in traces if trace.process.rank == rank]
        asked = [(trace, step, "") for step in dict.fromkeys(steps) for trace in own if step in trace.steps["number"]]
        for trace, step, reason in asked if steps else _telling_steps(own):
            found.add(step)
            label = "outside steps" if step == NO_STEP else f"step {step}"
            label = f"rank {rank}, " * (len(every_rank) > 1) + label + f" ({reason})" * bool(reason)
            timeline, one = Timeline(), trace.select_steps(np.array([step]))
            add_trace(timeline, one)
            if timeline.slices:
                origin = int(one.steps["start"][0]) if len(one.steps) else int(timeline.slices[0].start.min())
                chosen.append(ChosenStep(label, one, timeline, origin))
    if missing := [step for step in steps if step not in found]:
        raise InputError(f"the ranks to be drawn have no step {missing[0]}")
    return chosen


def _telling_steps(traces: list[Trace]) -> Iterator[tuple[Trace, int, str]]:
    """A typical one of those with the most detail that is not inflated, the slowest, and those with ops or owners."""
    steps = Table({name: np.concatenate([trace.steps[name] for trace in traces]) for name in traces[0].steps.columns})
    if not len(steps):
        yield traces[-1], NO_STEP, ""
        return
    owners = np.repeat(np.arange(len(traces)), [len(trace.steps) for trace in traces])
    times = np.concatenate([step_times(trace).at_most for trace in traces])
    has_kernels = np.concatenate([np.isin(trace.steps["number"], trace.device_events["step"]) for trace in traces])
    has_ops, is_whole = is_inflated(steps), steps["error"] == 0

    def preferring(*masks: Array) -> Array:
        kept = np.ones(len(steps), bool)
        for mask in masks:
            kept = kept & mask if (kept & mask).any() else kept
        return np.flatnonzero(kept)[np.argsort(times[kept], kind="stable")]

    typical = preferring(is_whole, has_kernels, ~has_ops, ~steps["incomplete"])
    reasons = {int(typical[(len(typical) - 1) // 2]): "typical" * (len(steps) > 1)}
    if has_ops.any():
        reasons.setdefault(int(preferring(has_ops, is_whole).max()), "with ops, inflated")
    reasons.setdefault(int(preferring(is_whole, ~has_ops)[-1]), "slowest")
    noted = [(index, note.step) for index, trace in enumerate(traces) for note in trace.notes if note.kind == "peaks"]
    for index, number in noted[-1:]:
        for row in np.flatnonzero((owners == index) & (steps["number"] == number)).tolist():
            reasons.setdefault(row, "with the owners of memory")
    for row, reason in sorted(reasons.items(), key=lambda item: not (has_kernels[item[0]] or has_ops[item[0]])):
        yield traces[owners[row]], int(steps["number"][row]), reason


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
