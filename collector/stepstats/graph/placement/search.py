"""Finds the fastest placement that fits, or else the one that comes nearest to fitting.

Effort is counted in nodes and edges simulated, and not in seconds, so that the same input gives the same answer.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepstats.graph.placement.heuristics import Groups, by_earliest_finish, in_stretches, on_one_device
from stepstats.graph.placement.schedule import Schedule, Simulator

_WORK = 3_000_000  # About a second or two.
_LARGE = 40_000  # Nodes and edges. Above this, a second opinion costs seconds.
_MANY_DEVICES = 64  # List scheduling tries each, so with more of them a smaller graph counts as large.
_TRIALS_PER_MOVE = 3000
_TRIALS_PER_ROUND = 30  # A round has this many trials for each possible move. Then it starts hot again.
_EXCESS_WEIGHT = 4
_HEATS = 1, 8, 3  # These are the heats of successive rounds. The unit is the mean group's share of the time.


class Trial(NamedTuple):
    """Better ones sort first."""

    excess: float
    step_ns: float
    choice: Sequence[int]  # Each group's device.
    peaks: Sequence[int] = ()  # Each device's memory.
    schedule: Schedule | None = None


def search(simulator: Simulator, groups: Groups, known: Sequence[Sequence[int]] = (), effort: float = 1) -> Trial:
    """Never worse than any of the `known` choices."""
    best = _Search(simulator, groups, effort).run(known)
    assert best.schedule is not None
    return best._replace(peaks=best.peaks or simulator.peaks(best.schedule))


class _Search:
    def __init__(self, simulator: Simulator, groups: Groups, effort: float) -> None:
        self._simulator, self._groups, problem = simulator, groups, simulator.problem
        self._size = len(problem.names) + sum(map(len, problem.reads))
        self._effort, self._trials = effort, int(_WORK * effort / self._size)
        self._free = [group for group, allowed in enumerate(groups.allowed) if len(allowed) > 1]
        crowding = max(len(simulator.slowness) / _MANY_DEVICES, 1)
        self._is_thorough = self._size * crowding <= _LARGE * max(effort, 1)
        # No device can need more than this.
        most = sum(problem.resident) + max(problem.temporary) + sum(problem.sizes)
        self._always_fits = most <= min(simulator.capacities)
        self._best = Trial(math.inf, math.inf, ())
        self._random = random.Random(0)

    def run(self, known: Sequence[Sequence[int]]) -> Trial:
        allowed = self._groups.allowed
        if math.prod(len(allowed[group]) for group in self._free[:64]) <= max(self._trials, 1):
            for each in itertools.product(*allowed):
                self._consider(each)
            return self._best
        # The most promising first, so that most of the others need not be played at all.
        first = [(self._bounds(choice), choice) for choice in (*self._first_choices(), *known)]
        for bounds, choice in sorted(first, key=lambda pair: pair[0]):
            if bounds < self._best[:2]:
                self._consider(choice)
        if not self._always_fits and (self._best.excess or self._is_thorough):
            for choice in self._frugal_choices():
                if self._bounds(choice) < self._best[:2]:
                    self._consider(choice)
                if not self._best.excess and not self._is_thorough:
                    break
        if self._is_thorough:
            self._improve()
        return self._best

    def _by_speed(self) -> list[int]:
        simulator, usable = self._simulator, {device for group in self._free for device in self._groups.allowed[group]}
        return sorted(usable, key=lambda device: (simulator.slowness[device], -simulator.capacities[device], device))

    def _first_choices(self) -> Iterator[list[int]]:
        devices = self._by_speed()
        for device in dict.fromkeys((devices[0], max(devices, key=self._simulator.capacities.__getitem__))):
            yield on_one_device(self._groups, device)
        # Its idea of memory is rough, so a large graph's only try leaves a margin.
        for inertia, fill in ((0, 1), (1, 1), (4, 1)) if self._is_thorough else ((1, 0.95),):
            yield by_earliest_finish(self._simulator, self._groups, fill=fill, inertia=inertia)

    def _frugal_choices(self) -> Iterator[list[int]]:
        devices = self._by_speed()
        fewer = sorted({2, 3, len(devices) // 2, len(devices) - 1} & set(range(2, len(devices))))
        for count in (len(devices), *(fewer if self._is_thorough else ())):
            yield in_stretches(self._simulator, self._groups, sorted(devices[:count]))
        for fill in (0.9, 0.75, 0.5) if self._is_thorough else ():
            yield by_earliest_finish(self._simulator, self._groups, fill=fill, inertia=1)

    def _schedule(self, choice: Sequence[int]) -> Schedule:
        return self._simulator.run([choice[group] for group in self._groups.of_node])

    def _bounds(self, choice: Sequence[int]) -> tuple[float, float]:
        """The least that its excess and its time can be."""
        simulator, problem = self._simulator, self._simulator.problem
        devices, count = np.array(choice)[self._groups.of_node], len(simulator.slowness)
        resident, busy = (
            np.bincount(devices, np.array(each, float), count) for each in (problem.resident, problem.times)
        )
        return simulator.excess(resident.tolist()), float(max(busy * simulator.slowness))

    def _consider(self, choice: Sequence[int]) -> None:
        schedule = self._schedule(choice)
        if self._best.excess or schedule.step_ns < self._best.step_ns:
            self._judge(choice, schedule)

    def _judge(self, choice: Sequence[int], schedule: Schedule) -> float:
        """Keeps it if it is the best so far. Returns its excess."""
        peaks = () if self._always_fits else self._simulator.peaks(schedule)
        trial = Trial(self._simulator.excess(peaks) if peaks else 0, schedule.step_ns, choice, peaks, schedule)
        if trial[:2] < self._best[:2]:
            self._best = trial
        return trial.excess

    # Simulated annealing

    def _improve(self) -> None:
        problem, group_of = self._simulator.problem, self._groups.of_node
        neighbours: list[set[int]] = [set() for _ in self._groups.allowed]
        for producer, consumers in zip(problem.producers, problem.consumers, strict=True):
            for consumer in consumers:
                if (first := group_of[producer]) != (second := group_of[consumer]):
                    neighbours[first].add(second)
                    neighbours[second].add(first)
        self._neighbours = list(map(sorted, neighbours))
        moves = sum(len(self._groups.allowed[group]) - 1 for group in self._free)
        trials = min(self._trials, int(_TRIALS_PER_MOVE * moves * self._effort))
        rounds = max(trials // (_TRIALS_PER_ROUND * moves), 1)
        # With too few trials to cool down again, heat would only undo the good start.
        heat = min(trials / (_TRIALS_PER_ROUND * moves), 1) / len(self._free)
        for number in range(rounds):
            start = [self._random.choice(each) for each in self._groups.allowed] if number % 2 else self._best.choice
            self._anneal(list(start), trials // rounds, heat * _HEATS[number % len(_HEATS)])

    def _anneal(self, choice: list[int], trials: int, heat: float) -> None:
        """The energy is the logarithm of the time, plus a price on excess, which lets it cross what does not fit."""
        limits = [capacity for capacity in self._simulator.capacities if capacity < math.inf]
        price = _EXCESS_WEIGHT / max(sum(limits) / max(len(limits), 1), 1)
        energy = math.inf
        for number in range(trials):
            moved = self._move(choice) if number else choice
            schedule = self._schedule(moved)
            limit = energy - heat * 0.03 ** (number / trials) * math.log(1 - self._random.random())
            pace = math.log(schedule.step_ns) * (0.1 if self._best.excess else 1)  # Fitting comes first.
            if pace <= limit:
                was_short = self._best.excess > 0
                excess = self._judge(moved, schedule)
                if was_short and not excess:
                    choice, energy = moved, math.log(schedule.step_ns)
                elif (total := pace + price * excess + (heat if excess > 0 else 0)) <= limit:
                    choice, energy = moved, total

    def _move(self, choice: list[int]) -> list[int]:
        draw, allowed, moved = self._random, self._groups.allowed, choice.copy()
        group, kind = draw.choice(self._free), draw.random()
        source = choice[group]
        near = [choice[each] for each in self._neighbours[group] if choice[each] != source]
        target = draw.choice(near if near and draw.random() < 0.5 else [d for d in allowed[group] if d != source])
        going, coming = [group], []
        if kind < 0.05:  # The two devices trade all that they have.
            going, coming = ([each for each in self._free if choice[each] == device] for device in (source, target))
        elif kind < 0.55:
            going = self._patch(choice, group)
        if kind > 0.05 and draw.random() < 0.3 and (there := [each for each in self._free if choice[each] == target]):
            coming = self._patch(choice, draw.choice(there))[: len(going)]
        for members, device in ((going, target), (coming, source)):
            for each in members:
                if device in allowed[each]:
                    moved[each] = device
        return moved

    def _patch(self, choice: list[int], group: int) -> list[int]:
        """Connected groups of one device. Moving just one of them would only add transfers."""
        size, patch, seen = 1 + max(len(self._free) / 2, 2) ** self._random.random(), [group], {group}
        for member in patch:
            for each in self._neighbours[member]:
                if len(patch) + 1 <= size and each not in seen and choice[each] == choice[group]:
                    seen.add(each)
                    patch.append(each)
        return patch
