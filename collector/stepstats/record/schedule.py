"""Chooses which steps to record in detail, so that they keep coming through a run and stay within the budget.

Ranks do not talk to each other, and yet should trace the same steps. So the choice depends only on the step's number
and on an interval, which is a power of two. The interval comes from figures that the ranks share: the pace of the
loop, and a model of our cost that counts launches and rows. If two ranks still differ, the steps of the longer
interval are among those of the shorter one.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

from stepstats.trace.model import MOST_WARM_UP_STEPS, WARM_UP_STEPS, Level

NEVER = 1 << 62
FULL_STEP_PERIOD_NS = 250_000_000  # See recorder.py.

_FREE_TRACED_STEPS = 2  # They follow the first `ops` step whatever they cost, so that a short run gets a full profile.
_PACE_FROM = WARM_UP_STEPS + 1 + _FREE_TRACED_STEPS
_FIRST_PLAN, _SHORTEST_PLAN, _LONGEST_PLAN = 8, 32, 1024  # In steps.

# The model of our cost. It is too small to measure in the noise of one step.
_LIGHT_STEP_NS, _FULL_STEP_NS = 80_000, 400_000
_FIXED_NS = {Level.KERNELS: 1_200_000, Level.OPS: 3_000_000}
_NS_PER_ROW = {Level.KERNELS: 6_000, Level.OPS: 60_000}
_NS_PER_LAUNCH, _NS_PER_DEVICE_EVENT = 2_000, 400
_OPS_SLOWDOWN = 1.5  # In plain steps.
_MODEL_TOLERANCE = 1.5  # If every recent step cost more than this times the model, the measurement counts.
_REMEMBERED_STEPS = 64
_MEASURED_SAMPLES = {Level.KERNELS: 4, Level.OPS: 1}
# More than this is the program's own doing, such as a checkpoint.
_MAX_SLOWDOWN = {Level.KERNELS: 0.5, Level.OPS: 20.0}

_LEAST_SHARE_OF_BUDGET = 0.2  # For detail, even if the plain steps, which cannot be skipped, use it all.
_OPS_SHARE, _KERNEL_MAP_SHARE = 0.2, 0.5  # Of the budget for detail.
_LEAST_OPS_INTERVAL = 32

_LOG_BYTES_PER_NS = 0.9e9 / 86_400e9  # 1 GB a day, less a margin.
_LEAST_SHARE_OF_LOG = 0.08
# A young run may write faster: this many bytes in its first minute, and again each time that its age triples.
_EARLY_BYTES, _EARLY_NS = 4 << 20, 60e9
_DEVICE_EVENT_BYTES, _ROW_BYTES = 82, 40

# For a kind of step that has been seen once. One that comes every 2, 3, 4, 6, 8, 12 or 16 steps is there again then.
_USUAL_RECURRENCE, _MAX_RECURRENCE = 48, 10_000
_KERNEL_MAP_SPACING, _KERNEL_MAP_GROWTH = 20, 1.5

_SLOWER, _SLOW_STEPS, _SLOW_SAMPLES, _SLOW_NS = 1.3, 20, 5, 1_000_000_000
_PACE_DRIFT = 0.005
_DIAGNOSIS_INTERVAL = 4


class Usage(NamedTuple):
    """Totals since the start of the run."""

    launches: int = 0
    device_events: int = 0
    log_bytes: int = 0


class Abilities(NamedTuple):
    """What a detailed step could show."""

    has_gpu: bool = False
    can_mark_modules: bool = False
    can_name_ops: bool = False


class Schedule:
    """The recorder asks `level_of()` for every step from `next_step` on, and may ask for others."""

    def __init__(self, budget: float, now: int, least: Level = Level.STEPS) -> None:
        self.next_step = 0
        self._budget, self._least, self._started_at = budget, least, now
        self._has_had_ops_step = False
        self._free_steps = _FREE_TRACED_STEPS if least is Level.STEPS else 0
        self._intervals = {Level.KERNELS: NEVER, Level.OPS: NEVER}
        self._chosen = dict(self._intervals)  # The next step at each level.
        self._ops_cost_in_steps = 0.0  # How many steps' budget pays for one `ops` step.
        self._last_ops_step = 0

        self._plan_at, self._span = _PACE_FROM, _Span(0, 0, 0)
        self._costs = {level: _Cost(level) for level in self._intervals}
        self._traced = 0
        self._work, self._work_at = (0.0, 0.0, 0.0), (0, 0, 0)  # See _per_traced_step().
        self._plain_durations: deque[int] = deque(maxlen=5)
        self._slowdown, self._diagnose_at, self._diagnose_from = _Slowdown(), NEVER, 0
        self._novel_steps: deque[int] = deque(maxlen=4)
        self._wants_kernel_map, self._relearn_from, self._relearnings = False, 0, 0

    def level_of(self, step: int, now: int, abilities: Abilities, usage: Usage) -> Level:
        if step >= self._plan_at:
            self._plan(step, now, abilities, usage)
        level = self._choose(step, abilities)
        if level is Level.OPS:
            self._last_ops_step = step
        self._look_ahead(step + 1)
        return level

    def step_ended(self, step: int, level: Level, duration: int, overhead: int, rows: int) -> None:
        """For any of the steps, and for all detailed ones. `overhead` is our own work outside `duration`."""
        if level is self._least:
            self._plain_durations.append(duration)
            if self._slowdown.add(step, duration) and step >= self._diagnose_from and self._budget:
                # So that the cause is on disk. This may be on credit, but not again until it is repaid.
                self._diagnose_at = next_chosen(step + 1, _DIAGNOSIS_INTERVAL)
                self._diagnose_from = step + math.ceil(self._ops_cost_in_steps)
                self._slowdown.accept(min(self._plain_durations))
                self._look_ahead(step + 1)
            return
        # The low median, because the warm-up steps are slow and would hide the cost.
        plain = sorted(self._plain_durations) or [duration]
        usual = plain[(len(plain) - 1) // 2]
        self._costs[level].add(rows, overhead + min(max(duration - usual, 0), usual * _MAX_SLOWDOWN[level]))
        self._span.add_detailed(duration + overhead)
        self._traced += 1

    def step_withdrawn(self, step: int, level: Level) -> None:
        """It was no training step after all. If it was one of the free ones, the next step takes its place."""
        if step < MOST_WARM_UP_STEPS and level > self._least:
            if level is Level.OPS:
                self._has_had_ops_step = False
            else:
                self._free_steps += 1
            self.next_step = 0

    def graph_captured(self, step: int) -> None:
        """The steps that were traced so far do not show how the job runs from here on."""
        if step >= MOST_WARM_UP_STEPS:
            return
        self.next_step = 0
        if self._least is Level.STEPS:
            self._free_steps = _FREE_TRACED_STEPS
        if step == self._last_ops_step and step <= _PACE_FROM:  # Its kernels did not all run, so it gave no kernel map.
            self._has_had_ops_step = False

    def relearn(self, novel_step: int) -> None:
        """That step's kernels were unlike those of any `ops` step."""
        self._novel_steps.append(novel_step)
        if novel_step >= self._relearn_from and self._budget:
            self._wants_kernel_map, self.next_step = True, 0

    def _choose(self, step: int, abilities: Abilities) -> Level:
        if step < WARM_UP_STEPS:
            return self._least
        if not self._has_had_ops_step:
            self._has_had_ops_step = self._wants_ops(abilities)
            return Level.OPS if self._has_had_ops_step else self._least
        if self._free_steps and (abilities.has_gpu or abilities.can_mark_modules):
            self._free_steps -= 1
            return Level.KERNELS
        if step >= self._diagnose_at:
            self._diagnose_at = NEVER
            return Level.OPS
        if step == self._kernel_map_step(step):
            # Where every step is novel, these thin out.
            self._wants_kernel_map, self._relearnings = False, self._relearnings + 1
            self._relearn_from = step + int(_KERNEL_MAP_SPACING * (_KERNEL_MAP_GROWTH**self._relearnings - 1))
            return Level.OPS
        return next((level for level in (Level.OPS, Level.KERNELS) if step == self._chosen[level]), self._least)

    def _wants_ops(self, abilities: Abilities) -> bool:
        """At a fixed level, `ops` steps serve only to name the kernels."""
        return self._least is Level.STEPS or (abilities.has_gpu and abilities.can_name_ops)

    def _look_ahead(self, step: int) -> None:
        for level, chosen in self._chosen.items():
            if chosen < step:
                self._chosen[level] = next_chosen(step, self._intervals[level])
        self.next_step = min(self._plan_at, self._diagnose_at, self._kernel_map_step(step), *self._chosen.values())
        is_owed = self._free_steps or not self._has_had_ops_step
        if step < _PACE_FROM or (is_owed and step <= MOST_WARM_UP_STEPS + _FREE_TRACED_STEPS):
            self.next_step = step

    def _kernel_map_step(self, step: int) -> int:
        """The first from `step` on that we can afford, and that should be like the novel ones."""
        if not self._wants_kernel_map or not self._ops_cost_in_steps:
            return NEVER
        step = max(step, self._last_ops_step + math.ceil(self._ops_cost_in_steps / _KERNEL_MAP_SHARE))
        gaps = [later - earlier for earlier, later in itertools.pairwise(self._novel_steps)]
        recurrence = _USUAL_RECURRENCE
        if gaps:
            recurrence = math.gcd(*gaps) if math.gcd(*gaps) > 1 else gaps[-1]
        return step + (self._novel_steps[-1] - step) % recurrence if 0 < recurrence <= _MAX_RECURRENCE else step

    def _plan(self, step: int, now: int, abilities: Abilities, usage: Usage) -> None:
        """Sets the intervals. It runs at the same steps on all ranks, so that they see the same pace."""
        span, self._span = self._span, _Span(step, now, usage.log_bytes)
        if not span.began_at or not self._budget:
            self._plan_at = max(_FIRST_PLAN, step + 1) if self._budget else NEVER
            return
        period, plain_bytes = span.per_plain_step(step, now, usage.log_bytes)
        launches, events = self._per_traced_step(step, usage)
        on_gpu = launches * _NS_PER_LAUNCH + events * _NS_PER_DEVICE_EVENT
        for_detail = period * self._budget  # Nanoseconds in each step.
        if self._least is Level.STEPS:
            plain_ns = _LIGHT_STEP_NS + _FULL_STEP_NS * min(period / FULL_STEP_PERIOD_NS, 1)
            for_detail = max(for_detail - plain_ns, for_detail * _LEAST_SHARE_OF_BUDGET)
        can_trace = self._least is Level.STEPS and (abilities.has_gpu or abilities.can_mark_modules)

        self._ops_cost_in_steps = self._costs[Level.OPS].estimate(period * _OPS_SLOWDOWN + on_gpu) / for_detail
        ops = _power_of_two(self._ops_cost_in_steps / (_OPS_SHARE if can_trace else 1))
        self._intervals = {Level.KERNELS: NEVER, Level.OPS: NEVER}
        if self._wants_ops(abilities) and 2 * step >= ops:
            # Steps repeat, so each `ops` step tells less than the last. There are two each time that the run doubles.
            self._intervals[Level.OPS] = max(ops, _power_of_two(step + 1) // 4, _LEAST_OPS_INTERVAL)
        if can_trace:
            cost = self._costs[Level.KERNELS]
            left_by_ops = 1 - self._ops_cost_in_steps / self._intervals[Level.OPS]
            by_time = cost.estimate(on_gpu) / (for_detail * left_by_ops)
            detail_bytes = events * _DEVICE_EVENT_BYTES + cost.rows * _ROW_BYTES
            plain_bytes = max(plain_bytes - detail_bytes * span.detailed / max(step - span.step, 1), 0)
            by_size = detail_bytes / self._bytes_for_detail(period, plain_bytes, now)
            self._intervals[Level.KERNELS] = _power_of_two(max(by_time, by_size))
        self._chosen = {level: next_chosen(step, interval) for level, interval in self._intervals.items()}

        length = min(max(min(self._intervals.values()), _SHORTEST_PLAN), _LONGEST_PLAN, _power_of_two(step + 1) // 2)
        self._plan_at = (step // length + 1) * length

    def _per_traced_step(self, step: int, usage: Usage) -> tuple[float, float]:
        """Its launches and device events. They arrive late, so this is a mean that forgets slowly."""
        totals = self._traced if self._least is Level.STEPS else step, usage.launches, usage.device_events
        kept = min(_REMEMBERED_STEPS / max(self._work[0], 1), 1)
        steps, launches, events = (
            old * kept + max(total - before, 0)
            for old, total, before in zip(self._work, totals, self._work_at, strict=True)
        )
        self._work, self._work_at = (steps, launches, events), totals
        return launches / max(steps, 1), events / max(steps, 1)

    def _bytes_for_detail(self, period: float, plain_bytes: float, now: int) -> float:
        """In each step."""
        allowed = period * _LOG_BYTES_PER_NS
        early = period * _EARLY_BYTES / (now - self._started_at + _EARLY_NS)
        return max(allowed - plain_bytes, allowed * _LEAST_SHARE_OF_LOG) + early


class _Span:
    """The steps between two plans."""

    def __init__(self, step: int, began_at: int, log_bytes: int) -> None:
        self.step, self.began_at, self._log_bytes = step, began_at, log_bytes
        self.detailed = self._detailed_ns = 0

    def add_detailed(self, nanoseconds: int) -> None:
        self.detailed += 1
        self._detailed_ns += nanoseconds

    def per_plain_step(self, step: int, now: int, log_bytes: int) -> tuple[float, float]:
        """The period of the steps that were not detailed, if there were enough of them, and the bytes of any step."""
        steps, elapsed = max(step - self.step, 1), now - self.began_at
        period = elapsed / steps
        if 4 * (steps - self.detailed) >= steps and elapsed > self._detailed_ns:
            period = (elapsed - self._detailed_ns) / (steps - self.detailed)
        return max(period, 1), (log_bytes - self._log_bytes) / steps


class _Cost:
    """Of a step at one level."""

    def __init__(self, level: Level) -> None:
        self._level = level
        self._rows: deque[int] = deque(maxlen=8)
        self._measured: deque[float] = deque(maxlen=4)

    @property
    def rows(self) -> float:
        return sum(self._rows) / max(len(self._rows), 1)

    def add(self, rows: int, measured_ns: float) -> None:
        self._rows.append(rows)
        self._measured.append(measured_ns)

    def estimate(self, other_ns: float) -> float:
        modelled = _FIXED_NS[self._level] + self.rows * _NS_PER_ROW[self._level] + other_ns
        measured = min(self._measured) if len(self._measured) >= _MEASURED_SAMPLES[self._level] else 0
        return measured if measured > _MODEL_TOLERANCE * modelled else modelled


class _Slowdown:
    """Notices that steps have been slow for a while, from a sample of them."""

    def __init__(self) -> None:
        self._usual, self._samples, self._last_step = math.inf, 0, 0
        self._slow_samples = self._slow_steps = self._slow_ns = 0

    def add(self, step: int, duration: int) -> bool:
        """The usual duration is a running median, which stands still while steps are slow."""
        steps, self._last_step, self._samples = step - self._last_step, step, self._samples + 1
        if self._samples <= 8:
            self._usual = min(self._usual, duration)
        if duration <= self._usual * _SLOWER:
            self.accept(self._usual * (1 + _PACE_DRIFT if duration > self._usual else 1 - _PACE_DRIFT))
            return False
        steps = steps if self._slow_samples else 1
        self._slow_samples += 1
        self._slow_steps += steps
        self._slow_ns += steps * duration
        return self._slow_samples >= _SLOW_SAMPLES and self._slow_steps >= _SLOW_STEPS and self._slow_ns >= _SLOW_NS

    def accept(self, usual: float) -> None:
        self._usual, self._slow_samples, self._slow_steps, self._slow_ns = usual, 0, 0, 0


def next_chosen(step: int, interval: int) -> int:
    """The first chosen step from `step` on. Each block of `interval` steps has one.

    A block's step is that of one of its two halves, picked by a hash. So every step of an interval is also a step of
    all shorter ones, and what a job does every few steps, such as its optimizer's update, gets its fair share.
    """
    if interval >= NEVER:
        return NEVER
    for block in (step // interval, step // interval + 1):
        chosen, size = block, interval
        while size > 1:
            mixed = (chosen * 64 + size.bit_length()) * 0x9E3779B97F4A7C15 % (1 << 64)
            chosen, size = 2 * chosen + ((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 >> 63 & 1), size // 2
        if chosen >= step:
            break
    return chosen


def _power_of_two(at_least: float) -> int:
    return min(1 << max(math.ceil(at_least) - 1, 0).bit_length(), NEVER)
