"""Where each turn of the user's loop ends. A step's own row does not say: that takes the row of the next step."""

import numpy as np

from stepstats.formats.runlog.records import Records
from stepstats.formats.runlog.rows import PREPARING, TRACING_AFTER_STEP, Section
from stepstats.trace.steps import time_in_phase, waits_before
from stepstats.trace.table import Array, Table, lookup, position_of


def turn_starts(records: Records) -> Table:
    """Each step's `number`, and the `time` at which the loop began to wait for it or we began to prepare it."""
    steps, phases = records.table(Section.STEPS), records.table(Section.PHASES)
    ahead = waits_before(steps, phases) + time_in_phase(steps, phases, PREPARING)
    return Table({"number": steps["number"], "time": steps["start"] - ahead})


def turn_ends(steps: Table, starts: Table) -> Array:
    """0 where the next step is not among `starts`. A step that overlaps the next one keeps its own end."""
    following = position_of(steps["number"].astype(np.int64) + 1, starts["number"])
    return np.where(following >= 0, np.maximum(lookup(starts["time"], following, 0), steps["end"]), 0)


def traced_until(steps: Table, phases: Table) -> Array:
    """For each step, when the tracing that went on after its end stopped, or 0."""
    tails = phases.take(phases["phase"] == TRACING_AFTER_STEP)
    return lookup(tails["end"], position_of(steps["number"], tails["step"]), 0)


def launch_windows(records: Records) -> Table:
    """The STEPS rows, each lasting for as long as a launch counts towards it."""
    steps = records.table(Section.STEPS)
    return Table(steps.columns | {"end": np.maximum(steps["end"], traced_until(steps, records.table(Section.PHASES)))})
