"""Stretches of an activity, and the kinds and sizes of steps, from the job to a Trace."""

import sys
import threading

import numpy as np
import pytest

from stepstats import StepStatsCollector, clock, load
from stepstats.formats.runlog.follower import read_log_in_batches
from stepstats.frameworks import activities
from stepstats.trace.activities import CHECKPOINT, COMPILE


def stretches(trace):
    return [(trace.names.strings[name], step) for name, step in trace.activities.rows("name", "step")]


def test_a_stretch_has_its_turn_and_its_callers_line(tmp_path):
    activities.record(COMPILE, clock.now())  # Before there is a collector.
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for _ in range(3):
            with stats.step():
                pass
        activities.record(CHECKPOINT, start := clock.now(), start + 7), (line := sys._getframe().f_lineno)
    [trace] = load(tmp_path)
    assert stretches(trace) == [(COMPILE, -1), (CHECKPOINT, 2)]
    assert list(trace.activities.rows("start", "end"))[1] == (start, start + 7)
    assert trace.names.stacks[trace.activities["stack"][1]][-1][:2] == (__file__, line)


def test_work_in_the_background_is_left_out():
    def work():
        activities.record(CHECKPOINT, clock.now())
        activities.record(COMPILE, clock.now(), in_any_thread=True)

    with StepStatsCollector(level="steps") as stats, stats.step():
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert stretches(stats.trace()) == [(COMPILE, 0)]


@pytest.mark.parametrize("batch_bytes", [500, 1 << 20])
def test_every_step_has_its_kind_and_size_though_few_have_a_label(tmp_path, batch_bytes):
    stated = [("eval", 1, 0) if index % 50 == 7 else ("train", 4, 64 + index // 90) for index in range(300)]
    stated += [("train", 0, 0)] * 3
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for kind, samples, tokens in stated:
            with stats.step(kind=kind, samples=samples, tokens=np.int64(tokens)):
                pass
    assert stated == [
        (batch.names.strings[kind] or "train", samples, tokens)
        for batch in read_log_in_batches(stats.log_path, batch_bytes)
        for kind, samples, tokens in batch.steps.rows("kind", "samples", "tokens")
    ]


@pytest.mark.parametrize(
    ("label", "error", "message"),
    [
        ({"kind": 3}, TypeError, "kind must be a string"),
        ({"kind": ""}, ValueError, "must not be empty"),
        ({"samples": 1.5}, TypeError, "samples must be a whole number"),
        ({"tokens": -1}, ValueError, "tokens must be from 0"),
    ],
)
def test_a_wrong_label_is_refused(label, error, message):
    with StepStatsCollector(level="steps") as stats, pytest.raises(error, match=message):
        stats.step(**label)
