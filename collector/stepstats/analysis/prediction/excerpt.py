"""Enough of a long run to replay or place its steps, in memory that does not grow with the run."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from stepstats.analysis.prediction.sample import EXCERPT, MAX_BEHIND, counted_inputs, with_step_times
from stepstats.analysis.steps.selection import measured_steps
from stepstats.formats.joining import joined
from stepstats.formats.reading import Reading
from stepstats.formats.runlog.follower import BATCH_BYTES
from stepstats.trace.model import NO_STEP, Level, Note, Trace
from stepstats.trace.table import Array, Groups, position_of

_WHOLE_BYTES = 2 * BATCH_BYTES
_MAX_RECORDS = 100_000  # At each level, without the steps that are kept for coming before another.
_RECORDS_FOR_A_STEP = 10
_LEAST_STEPS = 8
_BEHIND = 2  # A GPU can still be busy with these.


def read_excerpts(reading: Reading, step: int | None = None) -> Iterator[Trace]:
    """Yield the excerpt of one process at a time."""
    return (trace for process in reading.processes() if (trace := read_excerpt(reading, process, step)))


def read_excerpt(reading: Reading, process: int, step: int | None = None) -> Trace | None:
    """Only a long run log is cut down, and `step` is then sure to be among what is left."""
    if reading.log_bytes(process) > _WHOLE_BYTES:
        excerpt = excerpt_of(reading.batches(process), step)
        if excerpt is None or len(excerpt.steps):  # If it has no steps, all of it counts as one.
            return excerpt
    traces = list(reading.batches(process, in_one_piece=True))
    reading.forget()
    return traces[0] if traces else None


def excerpt_of(batches: Iterable[Trace], step: int | None = None) -> Trace | None:
    """An even sample of the steps of each level, and the last `ops` step. Every rank chooses the same numbers."""
    held, count, lasting = None, 0, dict[str, Note]()
    waited, plain = Counter[int](), Counter[int]()  # The key is the grade of the steps.
    for batch in batches:
        batch, chosen = with_step_times(batch), measured_steps(batch).turns
        inputs = counted_inputs(batch, chosen.numbers)
        waited[chosen.grade] += int(inputs.sum())
        plain[chosen.grade] += len(inputs)
        count += len(batch.steps)
        lasting |= {note.kind: note for note in batch.notes}
        held = _thinned(batch, step) if held is None else _thinned(_joined(held, _thinned(batch, step)), step)
    if held is None:
        return None
    kinds, grade = {note.kind for note in held.notes}, max(plain)
    held.notes += (note for kind, note in lasting.items() if kind not in kinds)
    held.notes.append(Note(EXCERPT, NO_STEP, {"steps": count, "input_ns": waited[grade] / (plain[grade] or 1)}))
    return held


def _thinned(trace: Trace, step: int | None) -> Trace:
    """Keep the steps whose scrambled numbers are lowest. The result is the same if parts are thinned first."""
    steps, numbers = trace.steps, trace.steps["number"]
    owners = position_of(
        np.concatenate((trace.spans["step"], trace.marks["step"], trace.device_events["step"])), numbers
    )
    records = np.bincount(owners + 1, minlength=len(steps) + 1)[1:] + _RECORDS_FOR_A_STEP
    order = np.argsort(_scrambled(numbers))
    levels = Groups(steps["level"][order])
    is_kept = levels.running_sum(records[order]) <= _MAX_RECORDS
    is_kept |= levels.running_sum(np.ones(len(order))) <= _LEAST_STEPS
    kept = np.append(numbers[order[is_kept]], numbers[(steps["level"] == Level.OPS) & (steps["error"] == 0)][-1:])
    asked = () if step is None else (numbers[numbers == step - back] for back in range(MAX_BEHIND))
    wanted = np.concatenate((*(kept - back for back in range(_BEHIND + 1)), *asked))
    # A step's notes can come a batch before its rows.
    coming = np.array([note.step for note in trace.notes if note.step > numbers.max(initial=NO_STEP)], np.int64)
    return trace.select_steps(np.concatenate((wanted[wanted != NO_STEP], coming)))


def _scrambled(numbers: Array) -> Array:
    """The order must not be regular, because a loader with several workers makes every few steps alike."""
    mixed = numbers.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return mixed


def _joined(earlier: Trace, later: Trace) -> Trace:
    """Join two traces, and keep the columns that `with_step_times` added."""
    whole, steps = joined([earlier, later]), earlier.steps.followed_by(later.steps)
    whole.steps = steps.take(np.argsort(steps["number"], kind="stable"))
    return whole
