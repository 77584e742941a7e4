"""When a run evaluated, generated, compiled or saved a checkpoint, for the marks on its history."""

import numpy as np

from stepstats.analysis.steps.parts import ACTIVITY_PARTS, Parts
from stepstats.trace.activities import PART_OF_KIND
from stepstats.trace.model import Trace
from stepstats.trace.table import Table
from stepstats.ui.page.bins import Bins

_MOST_ROWS = 2000


class Pauses:
    def __init__(self) -> None:
        self._bins = Bins(_MOST_ROWS, ["part"], ["-start", "end", "-first", "last"])

    def add(self, attempt: int, trace: Trace) -> None:
        """They are the trace's activities, and its steps of other kinds than training."""
        steps, activities = trace.steps, trace.activities
        if not (len(activities) or steps["kind"].any()):
            return
        kinds, kind_of = np.unique(steps["kind"], return_inverse=True)
        of_steps = np.array([PART_OF_KIND.get(trace.names.strings[kind], "") for kind in kinds.tolist()])[kind_of]
        parts = np.array([*of_steps.tolist(), *Parts(trace).of_activities.tolist()])
        starts, ends = (np.append(steps[name], activities[name]) for name in ("start", "end"))
        numbers = steps["number"][(np.searchsorted(steps["start"], starts, "right") - 1).clip(0)]
        rows = Table({"attempt": np.full(len(starts), attempt), "bin": numbers, "-first": -numbers, "last": numbers})
        rows.columns |= {"-start": -starts, "end": ends}
        rows["part"] = np.select([parts == part for part in ACTIVITY_PARTS], list(range(len(ACTIVITY_PARTS))), -1)
        self._bins.add(rows.take(rows["part"] >= 0))

    def to_json(self) -> list[tuple[str, float, float]]:
        """Each is a part of wall time, and its start and end in milliseconds. Those of steps in a row are one."""
        if (rows := self._bins.rows) is None:
            return []
        rows = rows.take(np.lexsort((rows["bin"], rows["attempt"], rows["part"])))
        goes_on = (np.diff(rows["part"]) == 0) & (np.diff(rows["attempt"]) == 0)
        goes_on &= -rows["-first"][1:] <= rows["last"][:-1] + 1
        firsts, lasts = rows.take(np.append(True, ~goes_on)), rows.take(np.append(~goes_on, True))
        pauses = zip(firsts.rows("part", "-start"), lasts["end"].tolist(), strict=True)
        return [(ACTIVITY_PARTS[part], -start / 1e6, end / 1e6) for (part, start), end in pauses]
