"""What must hold of every traced step, and what to do about steps of which it does not."""

import enum

from stepstats import clock
from stepstats.formats.runlog.journal import Journal
from stepstats.trace.model import DeviceKind
from stepstats.trace.table import Array

# CUPTI converts the GPU's clock to the host's by interpolation, so the two never quite agree.
_MAX_SKEW_NS = 5_000_000
_ANOTHER_CLOCK_NS = 1_000_000_000
# By how much a step's records may span more time than its CUDA events.
_SPAN_FACTOR, _COVERAGE_MARGIN_NS, _FAULT_MARGIN_NS = 1.25, 100_000, 500_000
_MAX_FIRST_FAILURES, _MAX_FAILURES_IN_A_ROW = 3, 20
_MAX_CLOCK_REPAIRS = 4


class Fault(enum.Enum):
    UNREADABLE = "CUPTI could not read its own records"
    NO_LAUNCH = "a record has no launch"
    NO_RECORD = "a kernel was launched and no record came"
    UNTIMED = "a record has no times"
    EARLY = "a record starts before its launch"
    ANOTHER_CLOCK = "a record's times are from another clock"
    LONGER_THAN_EVENTS = "the records span more time than the CUDA events around them"

    @property
    def spoils_all_records(self) -> bool:
        """If not, the step's other records can still serve where there is no better step."""
        return self not in (Fault.UNTIMED, Fault.EARLY)


def check_times(events: Array) -> Fault | None:
    """`events` are the DEVICE_EVENTS rows of one step: at least one, and each with its launch."""
    starts, ends = events["start"], events["end"]
    if ends.max() > clock.now() + _ANOTHER_CLOCK_NS:
        return Fault.ANOTHER_CLOCK
    delays = starts - events["launch"]
    if delays.min() >= -_MAX_SKEW_NS and (ends >= starts).all():
        return None
    is_timed = (starts != 0) & (ends >= starts)
    if (delays[is_timed] < -_ANOTHER_CLOCK_NS).any():
        return Fault.ANOTHER_CLOCK
    return Fault.EARLY if is_timed.all() else Fault.UNTIMED


def compare_with_events(events: Array, gpu_ns: int, stream: int | None) -> tuple[bool | None, Fault | None]:
    """Whether the CUDA events that were `gpu_ns` apart covered the step's work, and the fault, if they had to.

    `stream` is CUPTI's number for the stream that they were on, if it is known. The answer is None if that stream had
    none of the work: the events may have waited for it, or the host may only have been slow in this step.
    """
    covered = True if stream is None or stream in events["stream"] else None
    if _fits(events, gpu_ns, _COVERAGE_MARGIN_NS):
        return covered, None
    if stream is not None and not _fits(events.compress(events["stream"] == stream), gpu_ns, _FAULT_MARGIN_NS):
        return True, Fault.LONGER_THAN_EVENTS
    # A copy on another stream may well outlast the step, as the upload of the next batch does.
    kernels = events.compress(events["kind"] == DeviceKind.KERNEL)
    return covered if len(kernels) and _fits(kernels, gpu_ns, _COVERAGE_MARGIN_NS) else False, None


def _fits(events: Array, gpu_ns: int, margin_ns: int) -> bool:
    return not len(events) or bool(events["end"].max() - events["start"].min() <= gpu_ns * _SPAN_FACTOR + margin_ns)


class Outcomes:
    """Counts the steps that pass and fail, tells the user, and decides when tracing is not worth going on with."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._allowed_failures = _MAX_FIRST_FAILURES
        self._failures_in_a_row = self._passed_at = self._suspicions = 0
        self.has_given_up = False

    def passed(self) -> None:
        self._failures_in_a_row, self._allowed_failures, self._passed_at = 0, _MAX_FAILURES_IN_A_ROW, clock.now()

    def suspect_clock(self, fault: Fault, registered_at: int) -> bool:
        """Whether the latest failure suggests that another client has been at work, and left its own clock."""
        # Wrong times from a clock that has never worked may come from registering it, so doing that again is no cure.
        has_gone_wrong = fault in (Fault.ANOTHER_CLOCK, Fault.LONGER_THAN_EVENTS) and registered_at < self._passed_at
        if self._failures_in_a_row > 1 or not (has_gone_wrong or fault is Fault.NO_RECORD):
            return False
        self._suspicions += 1
        return self._suspicions <= _MAX_CLOCK_REPAIRS

    def failed(self, step: int, fault: Fault) -> None:
        self._failures_in_a_row += 1
        self._journal.report(
            "checks",
            f"the GPU records of step {step} failed a check: {fault.value}. "
            "Such steps are marked incomplete, and left out of the kernels' times",
        )
        if self._failures_in_a_row >= self._allowed_failures:
            self.has_given_up = True
            self._journal.report(
                "given up",
                f"{self._failures_in_a_row} traced steps in a row failed, so the run goes on at level `steps`. "
                "`stepstats doctor` may show why",
            )
