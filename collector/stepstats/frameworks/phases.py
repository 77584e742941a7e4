"""The phases of one step."""

from stepstats.trace.model import PHASE, Phase
from stepstats.trace.table import Table

# An Enum's members are slow to look up.
_OTHER, _INPUT, _FORWARD, _BACKWARD, _OPTIMIZER = (
    Phase.OTHER,
    Phase.INPUT,
    Phase.FORWARD,
    Phase.BACKWARD,
    Phase.OPTIMIZER,
)


class PhaseTimer:
    """Phases nest, and time counts towards the innermost. Each row is start, end, own time and phase."""

    current = _OTHER
    since = 0  # When the current phase began or was resumed.
    _stack: tuple[tuple[Phase | None, Phase], ...] = ()  # Each open phase, and the one that it interrupted.

    def __init__(self) -> None:
        self.rows: list[list[int]] = []

    @property
    def has_run_forward(self) -> bool:
        return any(row[3] is _FORWARD for row in self.rows)

    @property
    def has_run_backward(self) -> bool:
        return any(row[3] is _BACKWARD for row in self.rows)

    def enter(self, phase: Phase | None, now: int, is_waiting: bool = False) -> None:
        """None goes on with the current one. An optimizer `is_waiting` if its closure has yet to run."""
        if phase is _FORWARD and self.current in (_BACKWARD, _INPUT):
            phase = None  # Checkpointing and datasets call modules too.
        self._stack += ((phase, self.current),)
        if phase is not None:
            self.switch(_OTHER if is_waiting else phase, now)

    def leave(self, now: int) -> None:
        # With nothing open, it began before the step did.
        phase, resumed = self._stack[-1] if self._stack else (None, self.current)
        self._stack = self._stack[:-1]
        if phase is None:
            return
        if self._stack and self._stack[-1][0] is _OPTIMIZER and phase in (_FORWARD, _BACKWARD):
            resumed = _OPTIMIZER if phase is _BACKWARD else _OTHER  # A closure ends with backward.
        self.switch(resumed, now)

    def finish(self, now: int) -> None:
        self.switch(_OTHER, now)

    def table(self, step: int) -> Table:
        return Table.from_tuples(PHASE, ((start, end, own, step, phase) for start, end, own, phase in self.rows))

    def switch(self, phase: Phase, now: int) -> None:
        if self.current:
            if self.rows and (last := self.rows[-1])[3] == self.current:
                last[1] = now
                last[2] += now - self.since
            else:
                self.rows.append([self.since, now, now - self.since, self.current])
        self.current, self.since = phase, now
