"""Puts the batches of a log together again."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from stepstats.trace.model import Trace
from stepstats.trace.table import Table, stacked

_EMPTY = Trace()
_DROPPED = -2


def joined(batches: Sequence[Trace]) -> Trace:
    """Batches of one log, or some steps of each."""
    if len(batches) == 1:
        return batches[0]
    last = batches[-1]
    whole = dataclasses.replace(last, notes=[note for batch in batches for note in batch.notes], saved=[])
    whole.dropped_records = sum(batch.dropped_records for batch in batches)
    parts, count = defaultdict(list), 0
    for batch in batches:
        # Another executor's records have ids of their own in each batch, so their rows are made anew below.
        is_ours = ~batch.spans["saved"]
        new_rows = np.append(np.where(is_ours, count + np.cumsum(is_ours) - 1, _DROPPED), -1)
        count += int(is_ours.sum())
        for name, table in vars(batch).items():
            if isinstance(table, Table):
                own = Table({column: table[column] for column in getattr(_EMPTY, name).columns})
                is_kept = ~own["saved"] if "saved" in own.columns else np.ones(len(own), bool)
                if "span" in own.columns:
                    own["span"] = new_rows[own["span"]]
                    is_kept &= own["span"] != _DROPPED
                parts[name].append(own if is_kept.all() else own.take(is_kept))
    for name, tables in parts.items():
        setattr(whole, name, stacked(tables))
    if saved := [each for batch in batches for each in batch.saved]:
        from stepstats.formats.tensorflow.step_stats_reader import add_saved  # Loads protobuf, so only when needed.

        add_saved(whole, saved)
    return whole
