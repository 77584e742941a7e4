"""`auto`, on a simulated clock."""

from collections import Counter

import pytest

from stepstats.record.schedule import Schedule
from stepstats.trace.model import Level
from tests.helpers import MS

DAY = 86_400_000 * MS


def simulate(steps, step_ns, *, budget=0.01, has_gpu=True, launches=750, ops_slowdown=1.0, tracing_slowdown=0):
    """Returns the levels, the share of the time that was added, and the log bytes a day."""
    schedule, now, launched, levels = Schedule(budget, 0), 0, 0, []
    for number in range(steps):
        level = schedule.level_of(number, has_gpu=has_gpu)
        traced = launches if level and has_gpu else 0
        duration = step_ns + traced * 1900 + (int(step_ns * ops_slowdown) if level is Level.OPS else 0)
        duration += int(step_ns * tracing_slowdown) if traced else 0
        now += duration + 20_000
        launched += traced
        usage = 0, launched, 150 * (number + 1) + 80 * launched, 80 * launched
        schedule.step_ended(level, duration, 20_000, usage, now)
        levels.append(level)
    return levels, now / (steps * step_ns) - 1, usage[2] * DAY / now


def test_a_short_run_gets_a_full_profile_whatever_the_budget():
    levels, _, _ = simulate(1000, 26 * MS, budget=0)
    assert levels[:5] == [Level.STEPS, Level.STEPS, Level.OPS, Level.KERNELS, Level.KERNELS]
    assert set(levels[5:]) == {Level.STEPS}


@pytest.mark.parametrize("budget", [0.002, 0.005, 0.01])
def test_the_budget_is_used_and_not_exceeded(budget):
    _, added, _ = simulate(30_000, 100 * MS, budget=budget, launches=10, tracing_slowdown=0.05)
    assert budget * 0.9 < added < budget * 1.03


def test_a_checkpoint_in_a_raised_step_is_not_taken_for_our_cost():
    schedule, now, raised = Schedule(0.01, 0), 0, 0
    for number in range(1000):
        level = schedule.level_of(number, has_gpu=True)
        duration = 100_000 * MS if number == 4 else 100 * MS
        now += duration
        schedule.step_ended(level, duration, 0, (0, 0, 0, 0), now)
        raised += bool(level)
    assert raised > 100


def test_ops_steps_wait_for_the_budget_and_thin_out():
    levels, added, _ = simulate(30_000, 100 * MS, has_gpu=False, ops_slowdown=4)
    ops_steps = [number for number, level in enumerate(levels) if level]
    assert ops_steps[1] > 800
    assert 5 < len(ops_steps) < 15
    assert added < 0.01


@pytest.mark.parametrize(("step_ms", "launches"), [(26, 750), (55, 1000), (1000, 50_000)])
def test_the_log_stays_under_a_gigabyte_a_day(step_ms, launches):
    levels, added, bytes_a_day = simulate(50_000, step_ms * MS, launches=launches)
    assert 0.5e9 < bytes_a_day < 1e9
    assert added < 0.01
    counts = Counter(levels)
    assert counts[Level.KERNELS] > 4 * counts[Level.OPS] > 4


def test_steps_too_fast_for_the_log_limit_are_still_raised_now_and_then():
    levels, _, _ = simulate(100_000, 5 * MS)
    assert 3 < sum(map(bool, levels)) < 20


@pytest.mark.parametrize("least", [Level.STEPS, Level.KERNELS])
@pytest.mark.parametrize("period", [4, 10])
def test_relearning_lands_on_a_recurring_step_stays_in_the_budget_and_thins_out(least, period):
    schedule, now, relearned = Schedule(0.01, 0, least), 0, []
    for number in range(20_000):
        waiting = schedule._wants_lesson
        level = schedule.level_of(number, True, lambda: True)
        if level is Level.OPS and waiting:
            relearned.append(number)
        now += (duration := 26 * MS * (3 if level is Level.OPS else 1))
        schedule.step_ended(level, duration, 20_000, (0, 0, 0, 0), now)
        if level is Level.KERNELS and number % period == 3:  # No lesson ever covers these.
            schedule.relearn(number)
    assert 5 < len(relearned) < 20 and relearned[0] < 1000
    assert {number % period for number in relearned[1:]} == {3}
    assert now < 20_000 * 26 * MS * 1.01
