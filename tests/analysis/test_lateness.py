"""Scenario 19 where no collective's kernel shows it: on the CPU, at level steps, and over a profiler's cycles."""

import numpy as np
import pytest

from stepstats import summarize, summarize_files
from stepstats.trace.model import NodeInfo, Note, Phase
from tests.support.drawn_traces import Drawing
from tests.support.helpers import MS, stepstats
from tests.support.kineto_traces import training

PERIOD, DELAY = 50_000, 30_000
DDP = Note("collectives", 2, [{"node": "communication/c10d.allreduce_", "op": "", "ranks": [], "bytes": 1}])


def job(draw_step, steps=20):
    """Three ranks in lock step, of which the last is late."""
    traces = []
    for rank in range(3):
        drawing = Drawing(rank)
        for number in range(steps):
            draw_step(drawing, number * PERIOD, rank == 2, number)
        traces.append(drawing.trace)
    return traces


def passes(drawing, start, middle, end):
    drawing.phase(Phase.FORWARD, start, middle)
    drawing.phase(Phase.BACKWARD, middle, end)


def slow_input_while_the_others_wait_in_forward(drawing, at, is_late, _):
    drawing.step(at + DELAY * is_late, at + PERIOD, input_wait_ns=DELAY * 1000 * is_late)
    passes(drawing, at + DELAY * is_late, at + 40_000, at + PERIOD)


def slow_after_backward_under_ddp(drawing, at, is_late, _):
    drawing.step(at + DELAY * is_late, at + PERIOD + DELAY * is_late)
    passes(drawing, at + DELAY * is_late, at + DELAY * is_late + 5000, at + 45_000)
    drawing.trace.notes = [DDP]


def slow_backward_before(node):
    def draw_step(drawing, at, is_late, _):
        drawing.step(at, at + PERIOD)
        passes(drawing, at, at + 5000, at + 10_000 + DELAY * is_late)
        if node:
            drawing.span(node, at + 10_000 + DELAY * is_late, at + PERIOD)

    return draw_step


def twice_as_late_in_every_other_step(drawing, at, is_late, number):
    at, delay = at + number // 2 * 2 * DELAY, 2 * DELAY * (number % 2)
    drawing.step(at, at + PERIOD + delay)
    passes(drawing, at, at + 5000 + delay * is_late, at + PERIOD + delay)


@pytest.mark.parametrize(
    "draw_step",
    [
        slow_input_while_the_others_wait_in_forward,
        slow_after_backward_under_ddp,
        slow_backward_before("all_reduce"),
        slow_backward_before(NodeInfo("gloo:all_reduce", "gloo:all_reduce", within="")),
        twice_as_late_in_every_other_step,
    ],
)
def test_the_late_rank_is_named_wherever_the_others_wait(draw_step):
    summary = summarize(job(draw_step))
    assert (summary.late_rank.rank, summary.late_rank.delay_ns, summary.advice[0].kind) == (2, 30 * MS, "late_rank")


def test_a_slow_loader_is_given_as_the_cause():
    evidence = summarize(job(slow_input_while_the_others_wait_in_forward)).advice[0].evidence
    assert evidence.endswith("it waits 30.0 ms for its batch, and they wait 0 ns")


def test_no_one_is_named_for_noise_for_one_bad_step_or_if_the_place_of_the_wait_is_unknown():
    random = np.random.default_rng(0)

    def noisy(drawing, at, is_late, number):
        drawing.step(at, at + PERIOD)
        passes(drawing, at, at + (49_000 if is_late and number == 9 else random.uniform(1000, 9000)), at + PERIOD)
        drawing.trace.notes = [DDP]

    assert [summarize(job(each)).late_rank for each in (noisy, noisy, slow_backward_before(None))] == [None] * 3


def test_a_profilers_cycles_are_one_process(tmp_path):
    for rank in range(2):
        for numbers in (range(2, 8), [12]):
            kineto = training(rank, numbers)
            for event in kineto.events:
                if event["name"].startswith("ncclDev"):
                    event["dur"] = 190 if rank == 0 and len(numbers) > 1 else 5
            kineto.write(tmp_path / f"{rank}-{numbers[0]}.json")
    summary = summarize_files(tmp_path)
    assert [(each.rank, each.steps) for each in summary.processes] == [(0, 7), (1, 7)] and len(summary.devices) == 2
    assert (summary.late_rank.rank, summary.late_rank.delay_ns) == (1, round(185_000 * 6 / 7))
    table = stepstats("summary", tmp_path).stdout.partition("Ranks, in a mean step")[2].splitlines()
    assert [line.split()[0] for line in table[2:4]] == ["1", "0"]
