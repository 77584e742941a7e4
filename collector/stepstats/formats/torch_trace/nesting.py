"""Host events as trees. Each table here is in the order of `nested`, so a parent comes before its children."""

import itertools

import numpy as np

from stepstats.trace.intervals import innermost
from stepstats.trace.table import Array, Table, lookup

_ROUNDING_NS = 1000  # Old traces count whole microseconds.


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


def untangled(events: Table, is_asynchronous: Array) -> Table:
    """Events from `nested`, of which none outlives its parent any more.

    One that does was ended by a callback, and its thread had gone on to other work. So it is cut off where its parent
    ends. If only the parent is known to be asynchronous, the parent is cut off where the event begins.
    """
    parent_ends = lookup(events["end"], events["parent"], np.iinfo(np.int64).max)
    is_tangled = events["end"] - _ROUNDING_NS > parent_ends
    if not is_tangled.any():
        return events
    starts, ends = events["start"].tolist(), events["end"].tolist()
    for lane in np.unique(events["lane"][is_tangled]).tolist():
        still_open: list[int] = []
        for row in np.flatnonzero(events["lane"] == lane).tolist():
            while still_open:
                parent = still_open[-1]
                if ends[parent] - starts[row] > _ROUNDING_NS or ends[row] <= ends[parent]:
                    if ends[row] - _ROUNDING_NS <= ends[parent]:
                        break
                    if is_asynchronous[row] or not is_asynchronous[parent]:
                        ends[row] = ends[parent]
                        break
                    ends[parent] = starts[row]
                still_open.pop()
            still_open.append(row)
    events["end"] = np.array(ends, np.int64)
    return nested(events)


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


def flag(column: Array, rows: Array) -> Array:
    """`column[rows]`, and False where the row is -1."""
    result: Array = np.append(column, False)[rows]
    return result
