"""The phases of one step."""

from stepstats.trace.model import NO_STEP, PHASE, Phase
from stepstats.trace.table import Table

PHASE_FIELDS = 5

# An Enum's members are slow to look up.
_OTHER, _INPUT, _FORWARD, _BACKWARD, _OPTIMIZER = (
    Phase.OTHER,
    Phase.INPUT,
    Phase.FORWARD,
    Phase.BACKWARD,
    Phase.OPTIMIZER,
)


class PhaseTimer:
    """Phases nest, and time counts towards the innermost."""

    number = NO_STEP  # The step's.
    current = _OTHER
    since = 0  # When the current phase began or was resumed.
    # The fields of its PHASES rows, one row after another: start, end, own time, step and phase.
    fields: list[int] = []  # noqa: RUF012 - it is replaced before it is added to.
    _stack: tuple[tuple[Phase | None, Phase], ...] = ()  # Each open phase, and the one that it interrupted.

    @property
    def has_run_forward(self) -> bool:
        return _FORWARD in self.fields[4::PHASE_FIELDS]

    @property
    def has_run_backward(self) -> bool:
        return _BACKWARD in self.fields[4::PHASE_FIELDS]

    @property
    def has_run_optimizer(self) -> bool:
        return _OPTIMIZER in self.fields[4::PHASE_FIELDS]

    @property
    def training_ns(self) -> int:
        """The time so far in backward and in the optimizer."""
        phases = zip(self.fields[2::PHASE_FIELDS], self.fields[4::PHASE_FIELDS], strict=True)
        return sum(time for time, phase in phases if phase in (_BACKWARD, _OPTIMIZER))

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
        rows = zip(*[iter(self.fields)] * PHASE_FIELDS, strict=True)
        return Table.from_tuples(PHASE, ((start, end, own, step, phase) for start, end, own, _, phase in rows))

    def switch(self, phase: Phase, now: int) -> None:
        if current := self.current:
            since, fields = self.since, self.fields
            if not fields:
                self.fields = [since, now, now - since, self.number, current]
            elif fields[-1] is current:
                fields[-4] = now
                fields[-3] += now - since
            else:
                fields += since, now, now - since, self.number, current
        self.current, self.since = phase, now
