"""Finds which span, and which step, launched each device event."""

from typing import NamedTuple

import numpy as np

from stepstats.trace.intervals import innermost
from stepstats.trace.model import NO_STEP, ThreadInfo
from stepstats.trace.table import Array, Table, lookup


class Owners(NamedTuple):
    span: Array
    step: Array
    inferred: Array


def attribute(events: Table, spans: Table, steps: Table, threads: list[ThreadInfo]) -> Owners:
    """Each event belongs to the innermost span that was open at its launch, in the same thread and task.

    All three tables need `thread` and `task` columns: `thread` is an ident for events, and an index
    into `threads` for the others. A task that has no node open, and a thread that Python did not start
    (PyTorch's autograd thread), work for whatever node the step's own thread has open. That is inferred.
    """
    idents = np.array([thread.ident for thread in threads], np.uint32)
    launched = events["launch"] > 0
    times = np.where(launched, events["launch"], events["start"])
    span_lanes = _lanes(idents[spans["thread"]], spans["task"])
    step_lanes = _lanes(idents[steps["thread"]], steps["task"])

    # Outside an event loop, spans have no task, whereas a launch reports whichever context is current.
    lanes = _lanes(events["thread"], events["task"])
    in_task = np.isin(lanes, np.concatenate((span_lanes[spans["task"] > 0], step_lanes[steps["task"] > 0])))
    lanes = np.where(launched, np.where(in_task, lanes, _lanes(events["thread"], np.uint32(0))), -1)

    def span_at(lanes: Array, times: Array) -> Array:
        span = innermost(span_lanes, spans["start"], spans["end"], lanes, times)
        # What a step launches outside its nodes is not the work of a node around that step.
        outside = np.flatnonzero((span >= 0) & (lookup(spans["step"], span, 0) == NO_STEP))
        own_step = innermost(step_lanes, steps["start"], steps["end"], lanes[outside], times[outside])
        span[outside[own_step >= 0]] = -1
        return span

    span = span_at(lanes, times)
    step = lookup(spans["step"], span, NO_STEP)
    inferred = np.zeros(len(events), bool)

    rest = np.flatnonzero(span < 0)
    if len(rest):
        step_row = _step_rows(steps, step_lanes, lanes[rest], times[rest])
        step[rest] = lookup(steps["number"], step_row, NO_STEP)

        host_lane, thread = lookup(step_lanes, step_row, -1), events["thread"][rest]
        independent = [each.ident for each in threads if not each.is_helper]
        is_helper = (thread == host_lane >> 31) | ~np.isin(thread, independent)
        helping = is_helper & launched[rest] & (host_lane != lanes[rest])
        rest, host_lane = rest[helping], host_lane[helping]
        span[rest] = span_at(host_lane, times[rest])
        inferred[rest] = span[rest] >= 0
    return Owners(span, step, inferred)


def _lanes(idents: Array, tasks: Array | np.uint32) -> Array:
    """One non-negative integer for each thread and task."""
    lanes: Array = idents.astype(np.int64) << 31 | (tasks & 0x7FFFFFFF)
    return lanes


def _step_rows(steps: Table, step_lanes: Array, lanes: Array, times: Array) -> Array:
    """The step that was open on each lane, or else the latest step that was open anywhere."""
    own = innermost(step_lanes, steps["start"], steps["end"], lanes, times)
    anywhere = innermost(np.zeros_like(step_lanes), steps["start"], steps["end"], np.zeros_like(lanes), times)
    return np.where(own >= 0, own, anywhere)
