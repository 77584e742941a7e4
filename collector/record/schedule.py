"""Chooses each step's level for `auto`, from what the raised steps have really cost."""

import operator
from collections import deque

from collector.trace.model import Level

WARM_UP_STEPS = 2
_FIRST_KERNELS_STEPS = 2
_KERNELS_STEPS_PER_OPS_STEP = 8
# Steps repeat, so each `ops` step tells less than the last, and its host times are unusable. They thin out.
_OPS_STEP_SPACING = 20
_OPS_STEP_GROWTH = 1.5

_LOG_BYTES_PER_NS = 0.95e9 / 86_400e9  # 1 GB a day, less a margin for the step that overshoots.
_MAX_BYTE_CREDIT = 1 << 20
_MIN_SHARE_OF_LOG = 0.1  # For raised steps, even if the others, which cannot be skipped, use it all.
_CUPTI_NS_PER_LAUNCH = 2000  # Smaller than the noise of a step, so it cannot be measured there.
_NS_PER_NODE = 1500
# More than this is the program's own doing, such as a checkpoint, and must not use up hours of credit.
_MAX_SLOWDOWN = {Level.KERNELS: 0.5, Level.OPS: 20.0}


# Totals since the start of the run: nodes, launches, log bytes that every step has, and those of raised steps.
Usage = tuple[int, int, int, int]


class Schedule:
    """Wall time earns credit, of time and of log bytes. A step is raised when there is enough to pay for it."""

    def __init__(self, budget: float, now: int) -> None:
        self._budget = budget
        self._last_end = now
        self._time_credit = self._byte_credit = 0.0
        self._usage: Usage = 0, 0, 0, 0
        self._costs: dict[Level, float] = {}  # Of the last step at each level.
        self._plain_durations: deque[int] = deque(maxlen=5)
        self._kernels_steps = self._kernels_steps_at_ops = 0
        self._last_ops_step: int | None = None

    def level_of(self, step: int, *, has_gpu: bool) -> Level:
        if step < WARM_UP_STEPS:
            return Level.STEPS
        # The first ones are raised whatever they cost, so that a short script gets a full profile.
        if self._last_ops_step is None:
            return self._raise(step, Level.OPS)
        if has_gpu and self._kernels_steps < _FIRST_KERNELS_STEPS:
            return self._raise(step, Level.KERNELS)

        level = Level.KERNELS
        if not has_gpu or self._kernels_steps - self._kernels_steps_at_ops >= _KERNELS_STEPS_PER_OPS_STEP:
            if step >= self._last_ops_step * _OPS_STEP_GROWTH + _OPS_STEP_SPACING:
                level = Level.OPS
            elif not has_gpu:
                return Level.STEPS
        if self._time_credit > self._costs.get(level, 0) and self._byte_credit >= 0:
            return self._raise(step, level)
        return Level.STEPS

    def step_ended(self, level: Level, duration: int, overhead: int, usage: Usage, now: int) -> None:
        """`overhead` is our own work outside `duration`."""
        nodes, launches, plain_bytes, raised_bytes = map(operator.sub, usage, self._usage)
        self._usage = usage
        allowance = (now - self._last_end) * _LOG_BYTES_PER_NS
        earned_bytes = max(allowance - plain_bytes, allowance * _MIN_SHARE_OF_LOG)
        self._byte_credit = min(self._byte_credit + earned_bytes, _MAX_BYTE_CREDIT) - raised_bytes

        earned, self._last_end = (now - self._last_end) * self._budget, now
        if level is Level.STEPS:
            self._plain_durations.append(duration)
            self._time_credit += max(earned - overhead - nodes * _NS_PER_NODE, 0)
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

    def _raise(self, step: int, level: Level) -> Level:
        if level is Level.OPS:
            self._last_ops_step, self._kernels_steps_at_ops = step, self._kernels_steps
        else:
            self._kernels_steps += 1
        return level
