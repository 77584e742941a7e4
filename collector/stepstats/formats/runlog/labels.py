"""Gives each step its kind and its size."""

import numpy as np

from stepstats.trace.activities import Role
from stepstats.trace.table import Table, lookup, position_of

Size = tuple[int, int]  # Samples and tokens.
NO_SIZE = 0, 0


def label_steps(steps: Table, activities: Table, size_before: Size) -> None:
    """A step with no label is a training step, of the same size as the training step before it."""
    labels = activities.take(activities["role"] == Role.LABEL)
    rows = position_of(steps["number"], labels["step"])
    steps["kind"] = lookup(labels["name"], rows, 0)
    is_stated = (rows >= 0) & (steps["kind"] == 0)
    latest_stated = np.maximum.accumulate(np.where(is_stated, np.arange(len(rows)), -1))
    rows = np.where(rows >= 0, rows, lookup(rows, latest_stated, -1))
    for column, before in zip(("samples", "tokens"), size_before, strict=True):
        steps[column] = lookup(labels[column], rows, before)


def last_size(steps: Table, size_before: Size) -> Size:
    """What `label_steps` needs for the steps that follow these."""
    for row in np.flatnonzero(steps["kind"] == 0)[-1:]:
        return int(steps["samples"][row]), int(steps["tokens"][row])
    return size_before
