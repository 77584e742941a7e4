"""The sampled lines alone, for the views and exports that need nothing else of a summary."""

from stepstats.analysis.lines.costs import ProcessLines
from stepstats.analysis.steps.selection import choose_steps
from stepstats.analysis.steps.table import step_table
from stepstats.analysis.totals.lines import LineTotals
from stepstats.analysis.totals.run import ProcessTotals
from stepstats.trace.model import Trace


class LineReader:
    """Is given the batches of one process."""

    def __init__(self) -> None:
        self._totals: ProcessTotals | None = None

    def add(self, trace: Trace) -> None:
        if not any(len(samples.python.stacks) for samples in trace.samples):
            return
        steps = step_table(trace)
        measured = choose_steps(steps)
        totals = ProcessTotals.of(trace.process, (), steps, measured)
        totals.lines = LineTotals.of(trace, steps, measured)
        if self._totals:
            self._totals.merge(totals)
        else:
            self._totals = totals

    def lines(self) -> ProcessLines | None:
        return ProcessLines(self._totals) if self._totals else None
