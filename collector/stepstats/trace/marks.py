"""Marks say which module a thread was running, from each mark until the next one."""

import numpy as np

from stepstats.trace.intervals import innermost
from stepstats.trace.model import MARK, NO_NODE
from stepstats.trace.table import Array, Groups, Table, lookup


def module_stretches(marks: Table) -> Table:
    """MARK rows. Time goes to the latest mark in any of a step's threads, so that no moment counts twice."""
    marks = marks.take(np.lexsort((marks["time"], marks["step"])))
    lasts = np.append(marks["step"][1:] != marks["step"][:-1], True)
    ends = np.where(lasts, marks["time"], np.roll(marks["time"], -1))
    columns = {"start": marks["time"], "end": ends, "step": marks["step"], "node": marks["node"]}
    return Table({name: column.astype(MARK[name]) for name, column in columns.items()}).take(marks["node"] != NO_NODE)


def marks_at(marks: Table, threads: Array, times: Array) -> Array:
    """The node of the mark that held for each thread and time. A step's marks hold until its last one."""
    if not len(marks):
        return np.zeros(len(times), np.int64)
    steps = Groups(marks["step"])
    ends = steps.spread(steps.max(marks["time"]))
    return lookup(marks["node"], innermost(marks["thread"], marks["time"], ends, threads, times), NO_NODE)
