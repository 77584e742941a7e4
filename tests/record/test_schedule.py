"""`auto`, on a simulated clock."""

import itertools
import random
from collections import Counter

import pytest

from stepstats.record.schedule import Abilities, Schedule, Usage, next_chosen
from stepstats.trace.model import Level
from tests.support.helpers import MS

DAY = 86_400_000 * MS
GPU, CPU = Abilities(True, True, True), Abilities()


def simulate(
    steps, step_ns, *, budget=0.01, abilities=GPU, launches=750, ops_slowdown=1, tracing_slowdown=0, pace=None
):
    """Returns the detailed steps' levels by number, the share of the time that was added, and the log's bytes."""
    schedule, now, launched, own, levels, number = Schedule(budget, 1), 1, 0, 0, {}, 0
    while number < steps:
        level = schedule.level_of(number, now, abilities, Usage(launched, launched, 150 * number + 82 * launched))
        plain = step_ns if pace is None else pace(number)
        traced = launches if level and abilities.has_gpu else 0
        duration = plain + traced * 1900 + (int(step_ns * ops_slowdown) if level is Level.OPS else 0)
        duration += int(step_ns * tracing_slowdown) if traced else 0
        schedule.step_ended(number, level, duration, 20_000, 0)
        if level:
            levels[number] = level
        light = 0 if pace else max(min(schedule.next_step, steps) - number - 1, 0)  # The schedule never sees these.
        now, own = now + duration + 20_000 + light * (plain + 20_000), own + plain * (light + 1)
        launched, number = launched + traced, number + 1 + light
    return levels, now / own - 1, 150 * steps + 82 * launched


def test_a_short_run_gets_a_full_profile_whatever_the_budget():
    assert simulate(1000, 26 * MS, budget=0)[0] == {2: Level.OPS, 3: Level.KERNELS, 4: Level.KERNELS}


@pytest.mark.parametrize("budget", [0.002, 0.005, 0.01])
def test_the_budget_is_used_and_not_exceeded(budget):
    """An interval is a power of two, so up to half of the budget can go unused."""
    _, added, _ = simulate(30_000, 1000 * MS, budget=budget, launches=10, tracing_slowdown=0.05)
    assert budget * 0.45 < added < budget * 1.03


def test_a_checkpoint_in_a_detailed_step_is_not_taken_for_our_cost():
    levels, _, _ = simulate(1000, 100 * MS, launches=10, pace=lambda number: (100_000 if number == 4 else 100) * MS)
    assert len(levels) > 100


def test_ops_steps_wait_for_the_budget_and_thin_out():
    levels, added, _ = simulate(30_000, 100 * MS, abilities=CPU, ops_slowdown=4)
    assert set(levels.values()) == {Level.OPS} and list(levels)[1] >= 256
    assert 5 < len(levels) < 15 and added < 0.01


@pytest.mark.parametrize(("step_ms", "launches"), [(26, 750), (55, 1000), (1000, 50_000)])
def test_the_log_stays_under_a_gigabyte_a_day(step_ms, launches):
    levels, added, size = simulate(DAY // (step_ms * MS), step_ms * MS, launches=launches)
    assert 0.4e9 < size < 1e9 and added < 0.01
    counts = Counter(levels.values())
    assert counts[Level.KERNELS] > 4 * counts[Level.OPS] > 4


@pytest.mark.parametrize(("step_ms", "launches"), [(0.5, 20), (2, 190), (4, 190), (7, 500), (26, 750), (5000, 5000)])
def test_detail_keeps_coming_at_every_step_length(step_ms, launches):
    levels, _, _ = simulate(20_000, int(step_ms * MS), launches=launches)
    assert max(later - earlier for earlier, later in itertools.pairwise([*levels, 20_000])) <= max(2048, 2000 / step_ms)
    assert step_ms < 2 or any(5 < number < 1000 for number in levels)


def test_ranks_choose_the_same_steps_in_spite_of_noise():
    def rank(seed):
        """Ranks wait for each other, so they share their pace, but each ends a step a little early or late."""
        shared, own = random.Random(0), random.Random(seed)
        ends = itertools.accumulate(20 * shared.uniform(0.9, 1.1) for _ in range(5001))
        periods = [later - earlier for earlier, later in itertools.pairwise(end + own.uniform(0, 1) for end in ends)]
        return simulate(5000, 20 * MS, launches=300, pace=lambda number: int(periods[number] * MS))[0]

    assert rank(1) == rank(2) == rank(3) and len(rank(1)) > 100


def test_a_slower_interval_takes_steps_of_a_faster_one_and_favours_no_part_of_a_cycle():
    chosen = {size: {next_chosen(step, size) for step in range(0, 1 << 14, size)} for size in (8, 16, 64)}
    assert chosen[64] < chosen[16] < chosen[8] and len(chosen[16]) == 1 << 10
    assert all(200 < count < 312 for count in Counter(step % 4 for step in chosen[16]).values())


def test_a_lasting_slowdown_brings_one_ops_step():
    levels, _, _ = simulate(200, 100 * MS, abilities=CPU, pace=lambda number: (100 if number < 100 else 200) * MS)
    assert [120 <= number < 128 for number in levels if 100 <= number < 128] == [True]


def test_a_free_step_that_was_withdrawn_is_made_up_for():
    schedule, levels = Schedule(0, 1), []
    for number in range(8):
        levels.append(level := schedule.level_of(number, number + 1, GPU, Usage()))
        if number in (2, 4):
            schedule.step_withdrawn(number, level)
    assert levels == [0, 0, 2, 2, 1, 1, 1, 0]


@pytest.mark.parametrize("least", [Level.STEPS, Level.KERNELS])
@pytest.mark.parametrize("period", [4, 10])
def test_relearning_lands_on_a_recurring_step_stays_in_the_budget_and_thins_out(least, period):
    schedule, now, relearned = Schedule(0.01, 1, least), 1, []
    for number in range(20_000):
        before = schedule._relearnings
        level = schedule.level_of(number, now, GPU, Usage()) if number >= schedule.next_step else least
        if schedule._relearnings > before:
            relearned.append(number)
        now += (duration := 26 * MS * (3 if level is Level.OPS else 1))
        schedule.step_ended(number, level, duration, 20_000, 0)
        if level is Level.KERNELS and number % period == 3:  # No kernel map ever covers these.
            schedule.relearn(number)
    assert 5 < len(relearned) < 20 and relearned[0] < 1000
    assert {number % period for number in relearned[1:]} == {3}
    assert now < 20_000 * 26 * MS * 1.01
