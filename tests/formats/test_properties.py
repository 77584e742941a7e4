"""Seeded random cases, each against the obvious loop or against another way to the same result."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stepstats import load, summarize
from stepstats.analysis.summary.build import summary_of
from stepstats.analysis.totals.run import Totals
from stepstats.formats.runlog.follower import read_log_in_batches
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.log_file import LogFile
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import AWAITS_GPU, PACKERS, Section
from stepstats.trace.attribution import attribute
from stepstats.trace.intervals import covered_within, merged
from stepstats.trace.model import NO_STEP, GpuSource, NodeInfo, Process, ThreadInfo
from stepstats.trace.table import Table
from tests.support.helpers import kernel_owners, node_names

seeded = functools.partial(settings, derandomize=True, database=None, deadline=None)
intervals = st.lists(
    st.tuples(st.integers(0, 40), st.integers(0, 15)).map(lambda each: (each[0], sum(each))), max_size=12
)


def ends_of(pairs):
    return np.array(pairs, np.int64).reshape(-1, 2).T


def instants(pairs):
    return {time for pair in pairs for time in range(*pair)}


@seeded(max_examples=60)
@given(intervals, intervals)
def test_merged_and_covered_time(pairs, windows):
    starts, ends = merged(*ends_of(pairs))
    assert instants(zip(starts, ends, strict=True)) == instants(pairs) and (starts[1:] > ends[:-1]).all()
    covered = covered_within(*ends_of(pairs), *ends_of(windows))
    assert covered.tolist() == [len(instants(pairs) & instants([window])) for window in windows]


THREADS = [ThreadInfo(""), ThreadInfo("a", ident=11), ThreadInfo("b", ident=12), ThreadInfo("c", 0, 13, True)]
ROW = np.dtype([(name, "i8") for name in ("start", "end", "thread", "task", "step", "number", "launch")])


def owner_by_the_manual(spans, steps, ident, task, time):
    """The span, the step, and whether it is inferred, as docs/gpu.md has them."""

    def latest_open(rows, lane=None):
        own = [row for row in rows if row["start"] <= time <= row["end"] and lane in (None, lane_of(row))]
        return max(own, key=lambda row: row["start"], default=None)

    def lane_of(row):
        return THREADS[row["thread"]].ident, row["task"]

    def span_in(lane):
        span = latest_open(spans, lane)
        return None if span and span["step"] == NO_STEP and latest_open(steps, lane) else span

    lane = (ident, task) if (ident, task) in map(lane_of, spans + steps) else (ident, 0)
    if span := span_in(lane):
        return span["number"], span["step"], False
    if not (step := latest_open(steps, lane) or latest_open(steps)):
        return -1, NO_STEP, False
    is_helper = ident in (13, 99, lane_of(step)[0]) and lane != lane_of(step)
    span = span_in(lane_of(step)) if is_helper else None
    return span["number"] if span else -1, step["number"], bool(span)


@seeded(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_attribution(chance):
    def rows(count):
        return [
            {"start": start, "end": start + chance.randrange(20), "thread": chance.randrange(1, 4), "launch": 0}
            | {"task": chance.choice([0, 0, 5]), "step": chance.choice([NO_STEP, 0, 1]), "number": number}
            for number, start in enumerate(chance.sample(range(1, 30), count))
        ]

    def table(rows):
        return Table.from_tuples(ROW, [tuple(row[name] for name in ROW.names) for row in rows])

    spans, steps = rows(chance.randrange(12)), rows(chance.randrange(4))
    launches = [(ident, task, time) for ident in (11, 12, 13, 99) for task in (0, 5, 6) for time in range(1, 45, 2)]
    events = Table.from_tuples(ROW, [(0, 0, ident, task, 0, 0, time) for ident, task, time in launches])
    found = zip(*attribute(events, table(spans), table(steps), THREADS), strict=True)
    assert list(found) == [owner_by_the_manual(spans, steps, *launch) for launch in launches]


NAMES = ["a", "a/b", "b", '\u00e9\n"\\', "</script>", "\U0001f600"]


def write_random_log(chance, folder, rank):
    """Frames end anywhere, and kernels come some steps late. Returns the spans and the kernels' owners."""
    journal, log, time, spans, kernels, late = Journal(), LogFile(folder, f"rank{rank}"), 10**18, [], [], []
    journal.add(Section.NAMES, encode_line(**Process(rank, 7, "auto", "machine")._asdict()))
    thread = journal.id_of_thread(THREADS[1])

    def add(section, *row):
        journal.add(section, PACKERS[section](*row))
        if chance.random() < 0.3:
            log.append(journal.take())

    for step in range(count := chance.randrange(1, 12)):
        start, level = (time := time + chance.randrange(1, 10**5)), chance.choice([0, 1, 1])
        for name in chance.choices(NAMES, k=chance.randrange(4)):
            first, time = time + 1, time + chance.randrange(2, 10**6)
            spans.append((name, step, first, time))
            add(Section.SPANS, first, time, time - first, step, journal.node_id(NodeInfo(name)), thread, 0)
            for kernel in chance.choices(NAMES, k=level * chance.randrange(3)):
                kernels.append((kernel, name, step))
                launch, where = chance.randint(first, time), (journal.string_id(kernel), chance.randrange(2), 11, 0)
                times = chance.choice([(launch, chance.randint(launch, time))] * 9 + [(0, 0)])
                late.append((Section.DEVICE_EVENTS, *times, launch, 0, 0, *where, len(kernels), *[0] * 9))
        add(Section.STEPS, start, time, -1, 5, -1, step, 0, thread, 0, 0, level, AWAITS_GPU)
        late.append((Section.GPU_STEPS, -1, step, 0, GpuSource(level), 0))
        for _ in range(len(late) if step == count - 1 else chance.randint(0, len(late))):
            add(*late.pop(0))
    log.append(journal.take())
    log.close()
    return log.path, spans, sorted(kernels)


def spans_of(trace):
    rows = trace.spans.rows("step", "start", "end")
    return [(name, *row) for name, row in zip(node_names(trace, trace.spans), rows, strict=True)]


@seeded(max_examples=25)
@given(st.randoms(use_true_random=True))
def test_a_log_reads_back_whole_or_in_batches(chance):
    with tempfile.TemporaryDirectory() as folder:
        path, spans, kernels = write_random_log(chance, Path(folder), 0)
        for traces in (load(path), read_log_in_batches(path, chance.choice([1, 300]))):
            pieces = [(spans_of(trace), kernel_owners(trace)) for trace in traces]
            assert [span for piece in pieces for span in piece[0]] == spans
            assert sorted(kernel for piece in pieces for kernel in piece[1]) == kernels


@seeded(max_examples=12)
@given(st.randoms(use_true_random=True))
def test_totals_of_ranks_merge_in_any_grouping(chance):
    with tempfile.TemporaryDirectory() as folder:
        written = [write_random_log(chance, Path(folder), rank) for rank in range(chance.randint(2, 4))]
        traces = load(folder)
    parts = [Totals.of(trace, rank) for rank, trace in enumerate(traces)]
    while len(parts) > 1:
        later = parts.pop(at := chance.randrange(1, len(parts)))
        parts[at - 1].merge(later)
    summary, alone = summary_of(parts[0]), [summarize(trace) for trace in traces]
    assert dataclasses.asdict(summary) == dataclasses.asdict(summarize(traces))
    assert summary.device_events == sum(len(kernels) for *_, kernels in written)
    for figure in ("busy_ns", "span_ns", "untimed_events", "unattributed_ns"):
        assert getattr(summary, figure) == sum(getattr(each, figure) for each in alone)
