"""Host events as trees. Each table here is in the order of `nested`, so a parent comes before its children."""

import itertools

import numpy as np

from stepstats.trace.intervals import innermost
from stepstats.trace.table import Array, Table, lookup


def nested(events: Table) -> Table:
    """The events in order, each with its `parent`: the latest on its lane that was still open when it began, or -1."""
    events = events.take(np.lexsort((-events["end"], events["start"], events["lane"])))
    rows, last_inside = np.arange(len(events)), np.zeros(len(events), np.int64)
    firsts = np.flatnonzero(np.diff(events["lane"], prepend=-1, append=-1)).tolist()
    for first, stop in itertools.pairwise(firsts):
        last_inside[first:stop] = first + np.searchsorted(events["start"][first:stop], events["end"][first:stop]) - 1
    one_lane = np.zeros_like(rows)
    events["parent"] = innermost(one_lane, rows + 1, np.maximum(last_inside, rows), one_lane, rows)
    return events


def nearest(parents: Array, is_marked: Array) -> Array:
    """For each row, itself if it is marked, or else its nearest marked ancestor, or -1."""
    found = np.where(is_marked, np.arange(len(parents)), parents)
    unsettled = np.flatnonzero(found >= 0)
    while len(unsettled := unsettled[~is_marked[found[unsettled]]]):
        found[unsettled] = found[found[unsettled]]
        unsettled = unsettled[found[unsettled] >= 0]
    return found


def holding(intervals: Table, events: Table) -> Array:
    """For each event, the innermost interval on its lane that holds its middle, or -1.

    Old traces count whole microseconds, so an event's ends often touch its neighbours.
    """
    middles = events["start"] + (events["end"] - events["start"]) // 2
    return innermost(intervals["lane"], intervals["start"], intervals["end"], events["lane"], middles)


def is_inside(intervals: Table, events: Table) -> Array:
    """For events that may instead be around an interval, which could then hold their middle too."""
    lengths = lookup(intervals["end"] - intervals["start"], holding(intervals, events), -1)
    result: Array = lengths >= events["end"] - events["start"]
    return result


def open_at(intervals: Table, times: Array) -> Array:
    """For each time, the innermost interval on any lane that holds it, or -1."""
    one_lane = np.zeros(len(intervals), np.int64)
    return innermost(one_lane, intervals["start"], intervals["end"], np.zeros(len(times), np.int64), times)


def flag(column: Array, rows: Array) -> Array:
    """`column[rows]`, and False where the row is -1."""
    result: Array = np.append(column, False)[rows]
    return result
