"""Chooses which steps to raise, from what the raised steps have really cost."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Callable

from stepstats.trace.model import MOST_WARM_UP_STEPS, WARM_UP_STEPS, Level

_FIRST_KERNELS_STEPS = 2
_KERNELS_STEPS_PER_OPS_STEP = 8
# Steps repeat, so each `ops` step tells less than the last, and its host times are unusable. They thin out.
_OPS_STEP_SPACING = 20
_OPS_STEP_GROWTH = 1.5
# For a kind of step that has been seen once. One that comes every 2, 3, 4, 6, 8, 12 or 16 steps is there again then.
_USUAL_RECURRENCE = 48
_MAX_RECURRENCE = 10_000
_SLOWER, _SLOW_STEPS_IN_A_ROW, _SLOW_NS = 1.3, 20, 1_000_000_000
_PACE_DRIFT = 0.005

_LOG_BYTES_PER_NS = 0.95e9 / 86_400e9  # 1 GB a day, less a margin for the step that overshoots.
_MAX_BYTE_CREDIT = 1 << 20
_MIN_SHARE_OF_LOG = 0.1  # For raised steps, even if the others, which cannot be skipped, use it all.
_CUPTI_NS_PER_LAUNCH = 2000  # Smaller than the noise of a step, so it cannot be measured there.
_NS_PER_NODE = 1500
_WHOLE_COST = 1.5  # Of a plain step, against the part that we time. The rest is inside the step, as its phases are.
# More than this is the program's own doing, such as a checkpoint, and must not use up hours of credit.
_MAX_SLOWDOWN = {Level.KERNELS: 0.5, Level.OPS: 20.0}


# Totals since the start of the run: nodes, launches, log bytes, and the device events among those.
Usage = tuple[int, int, int, int]


class Schedule:
    """Wall time earns credit, of time and of log bytes. A step is raised when there is enough to pay for it."""

    def __init__(self, budget: float, now: int, least: Level = Level.STEPS) -> None:
        self._budget, self._least = budget, least
        self._novel_steps: deque[int] = deque(maxlen=4)
        self._wants_lesson = False
        self._usual_duration, self._slow_steps, self._steps_seen = float("inf"), 0, 0
        self._slow_ns, self._diagnose_from = 0, 0.0
        self._relearn_from = self._relearnings = 0
        self._last_end = now
        self._time_credit = self._byte_credit = 0.0
        self._usage: Usage = 0, 0, 0, 0
        self._costs: dict[Level, float] = {}  # Of the last step at each level.
        self._plain_durations: deque[int] = deque(maxlen=5)
        self._kernels_steps = self._kernels_steps_at_ops = 0
        self._last_ops_step: int | None = None

    def relearn(self, novel_step: int) -> None:
        """That step's kernels were unlike those of any `ops` step."""
        self._novel_steps.append(novel_step)
        self._wants_lesson |= novel_step >= self._relearn_from

    def graph_captured(self, step: int) -> None:
        """The steps that were traced so far do not show how the job runs from here on."""
        if step < MOST_WARM_UP_STEPS:
            self._kernels_steps = self._kernels_steps_at_ops = 0

    def level_of(self, step: int, has_gpu: bool, can_name_ops: Callable[[], bool] = bool) -> Level:
        if step < WARM_UP_STEPS:
            return self._least
        # The first ones are raised whatever they cost, so that a short script gets a full profile.
        if self._last_ops_step is None:
            is_wanted = self._least is Level.STEPS or (has_gpu and can_name_ops())
            return self._raise(step, Level.OPS) if is_wanted else self._least
        if has_gpu and self._kernels_steps < _FIRST_KERNELS_STEPS and self._least is Level.STEPS:
            return self._raise(step, Level.KERNELS)

        if self._is_slow():  # So that the cause is on disk. This may be on credit, but no sooner than it is repaid.
            self._slow_steps, self._slow_ns, self._usual_duration = 0, 0, min(self._plain_durations)
            self._diagnose_from = self._last_end + self._costs.get(Level.OPS, 0) / self._budget
            return self._raise(step, Level.OPS)
        if self._wants_lesson:
            if self._is_like_novel_steps(step) and self._can_afford(Level.OPS):
                # Where every step is novel, these thin out too.
                self._wants_lesson, self._relearnings = False, self._relearnings + 1
                self._relearn_from = step + int(_OPS_STEP_SPACING * (_OPS_STEP_GROWTH**self._relearnings - 1))
                return self._raise(step, Level.OPS)
            if not self._can_afford(Level.OPS, Level.KERNELS):
                return self._least  # Saving up.
        elif step >= self._last_ops_step * _OPS_STEP_GROWTH + _OPS_STEP_SPACING:
            since_ops_step = self._kernels_steps - self._kernels_steps_at_ops
            if self._least or not has_gpu or since_ops_step >= _KERNELS_STEPS_PER_OPS_STEP:
                return self._raise(step, Level.OPS) if self._can_afford(Level.OPS) else self._least
        if has_gpu and self._least is Level.STEPS and self._can_afford(Level.KERNELS):
            return self._raise(step, Level.KERNELS)
        return self._least

    def step_ended(self, level: Level, duration: int, overhead: int, usage: Usage, now: int) -> None:
        """`overhead` is our own work outside `duration`."""
        nodes, launches, written, device_bytes = map(operator.sub, usage, self._usage)
        raised_bytes = written if level is Level.OPS else device_bytes if self._least is Level.STEPS else 0
        plain_bytes = written - raised_bytes
        if level is Level.OPS and level not in self._costs:
            raised_bytes = 0  # Mostly names, which are written once.
        self._usage = usage
        allowance = (now - self._last_end) * _LOG_BYTES_PER_NS
        earned_bytes = max(allowance - plain_bytes, allowance * _MIN_SHARE_OF_LOG)
        self._byte_credit = min(self._byte_credit + earned_bytes, _MAX_BYTE_CREDIT) - raised_bytes

        earned, self._last_end = (now - self._last_end) * self._budget, now
        if level is self._least:
            self._plain_durations.append(duration)
            self._follow_pace(duration)
            # At a fixed level, the budget is for the `ops` steps alone.
            self._time_credit += (
                earned if self._least else max(earned - overhead * _WHOLE_COST - nodes * _NS_PER_NODE, 0)
            )
        else:
            # The low median, because the warm-up steps are slow and would hide the cost.
            plain = sorted(self._plain_durations) or [duration]
            usual = plain[(len(plain) - 1) // 2]
            modelled = launches * _CUPTI_NS_PER_LAUNCH + nodes * _NS_PER_NODE
            slowdown = min(duration - usual, usual * _MAX_SLOWDOWN[level])
            self._costs[level] = overhead + max(slowdown, modelled)
            self._time_credit += earned - self._costs[level]
        # A long pause must not buy a long burst.
        if self._time_credit > earned:
            self._time_credit = min(self._time_credit, earned + 2 * max(self._costs.values(), default=0))

    def _is_slow(self) -> bool:
        has_lasted = self._slow_steps >= _SLOW_STEPS_IN_A_ROW and self._slow_ns >= _SLOW_NS
        return has_lasted and self._budget > 0 and self._last_end >= self._diagnose_from

    def _follow_pace(self, duration: int) -> None:
        """The usual duration is a running median, which stands still while steps are slow."""
        usual = self._usual_duration = (
            min(self._usual_duration, duration) if self._steps_seen < 8 else self._usual_duration
        )
        self._steps_seen += 1
        if duration > usual * _SLOWER:
            self._slow_steps, self._slow_ns = self._slow_steps + 1, self._slow_ns + duration
        else:
            self._slow_steps = self._slow_ns = 0
            self._usual_duration = usual * (1 + _PACE_DRIFT if duration > usual else 1 - _PACE_DRIFT)

    def _is_like_novel_steps(self, step: int) -> bool:
        gaps = [later - earlier for earlier, later in itertools.pairwise(self._novel_steps)]
        recurrence = (math.gcd(*gaps) if math.gcd(*gaps) > 1 else gaps[-1]) if gaps else _USUAL_RECURRENCE
        return not 0 < recurrence <= _MAX_RECURRENCE or (step - self._novel_steps[-1]) % recurrence == 0

    def _can_afford(self, *levels: Level) -> bool:
        has_bytes = self._byte_credit >= 0 or self._least > Level.STEPS
        return has_bytes and self._time_credit > sum(self._costs.get(level, 0) for level in levels)

    def _raise(self, step: int, level: Level) -> Level:
        if level is Level.OPS:
            self._last_ops_step, self._kernels_steps_at_ops = step, self._kernels_steps
        else:
            self._kernels_steps += 1
        return level
