"""All that the page needs of a run, gathered a batch at a time, in a size that does not grow with its steps."""

from collections import defaultdict
from typing import Any

from stepstats.analysis.endings import Ending
from stepstats.analysis.steps.selection import choose_steps
from stepstats.analysis.steps.table import step_table
from stepstats.analysis.summary.build import Summary
from stepstats.analysis.totals.lines import LineTotals
from stepstats.analysis.totals.run import Totals
from stepstats.trace.model import Trace
from stepstats.ui.page.attempts import Attempts
from stepstats.ui.page.candidates import Candidates
from stepstats.ui.page.contents import summary_to_json
from stepstats.ui.page.history import History


class Outline:
    def __init__(self) -> None:
        self.totals, self._attempts = Totals(), Attempts()
        self.candidates, self._history = Candidates(self._attempts), History(self._attempts)
        self._endings = defaultdict[int, Ending](Ending)  # By process.

    def add(self, process: int, batch: Trace) -> None:
        self.totals.merge(Totals.of(batch, process))
        self._endings[process].add(batch)
        if len(batch.steps):
            attempt, steps = self._attempts.add(process, batch), step_table(batch)
            self._history.add(attempt, batch, steps)
            self.candidates.add(attempt, batch, steps)

    def add_stacks(self, process: int, batch: Trace) -> None:
        """For a batch that was added before it had its `samples`."""
        steps = step_table(batch)
        self.totals.processes[process].lines.merge(LineTotals.of(batch, steps, choose_steps(steps)))
        self._history.breakdowns.add_lines(self._attempts.add(process, batch), batch, steps)

    def to_json(self, summary: Summary) -> dict[str, Any]:
        """`summary` is that of `totals`."""
        restarted = {process for attempt in self._attempts.in_order()[:-1] for process in attempt.processes.values()}
        failures = [
            each.failure for process, each in self._endings.items() if each.failure and process not in restarted
        ]
        history = self._history.to_json(summary.late_rank.rank if summary.late_rank else None)
        return summary_to_json(summary, self.totals, failures) | {"history": history}
