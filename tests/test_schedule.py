"""`auto`, on a simulated clock."""

from collections import Counter

import pytest

from collector.record.schedule import Schedule
from collector.trace.model import Level
from tests.helpers import MS

DAY = 86_400_000 * MS


def simulate(steps, step_ns, *, budget=0.01, has_gpu=True, launches=750, ops_slowdown=1.0, plain_bytes=150):
    """Returns the levels, the share of the time that was added, and the log bytes a day."""
    schedule, now, logged, levels = Schedule(budget, 0), 0, 0, []
    for number in range(steps):
        level = schedule.level_of(number, has_gpu=has_gpu)
        traced = launches if level and has_gpu else 0
        duration = step_ns + traced * 1900 + (int(step_ns * ops_slowdown) if level is Level.OPS else 0)
        now += duration + 20_000
        logged += plain_bytes + 80 * traced
        schedule.logged(elapsed=duration + 20_000, plain_bytes=plain_bytes, raised_bytes=80 * traced)
        schedule.step_ended(level, duration=duration, overhead=20_000, nodes=0, launches=traced, now=now)
        levels.append(level)
    return levels, now / (steps * step_ns) - 1, logged * DAY / now


def test_a_short_run_gets_a_full_profile_whatever_the_budget():
    levels, _, _ = simulate(1000, 26 * MS, budget=0)
    assert levels[:5] == [Level.STEPS, Level.STEPS, Level.OPS, Level.KERNELS, Level.KERNELS]
    assert set(levels[5:]) == {Level.STEPS}


@pytest.mark.parametrize("budget", [0.002, 0.01, 0.05])
@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_budget_is_used_and_not_exceeded(budget, has_gpu):
    _, added, _ = simulate(30_000, 100 * MS, budget=budget, has_gpu=has_gpu, launches=10, ops_slowdown=2)
    assert budget / 2 < added < budget * 1.06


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
