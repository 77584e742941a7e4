"""Follows a sequence of kernels through compiled XLA programs, to find the instruction behind each.

A kernel's name is not enough: identical fusions share one, names repeat across programs, and the kernels
of libraries have names of their own. So this finds the cheapest walks through the programs' schedules.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

from stepstats.trace.model import Program

# The costs of what a perfect walk would not need.
_SKIP = 2  # An instruction ran no kernel.
_FOREIGN = 2  # A kernel came from no instruction.
_RENAMED = 3  # A fusion ran a library's kernel.
_JUMP = 9  # The walk goes on from somewhere else altogether.
_BEAM = 6  # Walks that fall this far behind are given up.
_MAX_SKIPS = 3

# Program, instruction, and whether that instruction ran the kernel.
_State = tuple[int, int, bool]
_Layer = dict[_State, tuple[int, list[_State]]]  # The least cost of each state, and the states before it.

_BETWEEN_PROGRAMS = -1, 0


@functools.lru_cache(maxsize=64)
def match_programs(kernels: tuple[str, ...], programs: tuple[Program, ...]) -> list[tuple[int, ...]]:
    """For each kernel, the nodes of the instructions that it may have come from. None if it may be foreign."""
    walker = _Walker(programs)
    if walker.sources.keys().isdisjoint(kernels):
        return [()] * len(kernels)
    layers: list[_Layer] = [{(*_BETWEEN_PROGRAMS, False): (0, [])}]
    for kernel in kernels:
        layers.append(walker.advance(layers[-1], kernel))

    totals = {state: cost + walker.cost_of_ending(state) for state, (cost, _) in layers[-1].items()}
    least = min(totals.values())
    states, owners = {state for state, total in totals.items() if total == least}, []
    for layer in reversed(layers[1:]):
        is_sure = all(has_run for *_, has_run in states)
        owners.append(tuple(sorted({programs[number].nodes[index] for number, index, _ in states})) if is_sure else ())
        states = {earlier for state in states for earlier in layer[state][1]}
    return owners[::-1]


class _Walker:
    def __init__(self, programs: tuple[Program, ...]) -> None:
        self._programs = programs
        self._reachable: dict[tuple[int, int], dict[tuple[int, int], int]] = {}
        self.sources: dict[str, list[set[tuple[int, int]]]] = {}  # The instructions that a kernel's name fits.
        for number, program in enumerate(programs):
            twins = defaultdict(set)
            for index, twin in enumerate(program.twins):
                twins[twin].add((number, index))
            for kernel, twin in zip(program.kernels, program.twins, strict=True):
                if kernel:  # Twins share one set, since there can be thousands.
                    self.sources.setdefault(kernel, []).append(twins[twin])

    def advance(self, layer: _Layer, kernel: str) -> _Layer:
        following: _Layer = {}
        for earlier, (spent, _) in layer.items():
            for state, cost in self._moves(earlier, kernel):
                if state not in following or spent + cost < following[state][0]:
                    following[state] = spent + cost, [earlier]
                elif spent + cost == following[state][0]:
                    following[state][1].append(earlier)

        least = min(cost for cost, _ in layer.values())
        if kernel in self.sources and all(cost >= least + _JUMP for cost, _ in following.values()):
            leaders = [state for state, (cost, _) in layer.items() if cost == least]
            following = {
                (*source, True): (least + _JUMP, leaders) for twins in self.sources[kernel] for source in twins
            }
        limit = min(cost for cost, _ in following.values()) + _BEAM
        return {state: entry for state, entry in following.items() if entry[0] <= limit}

    def cost_of_ending(self, state: _State) -> int:
        return self._next(state[0], state[1]).get(_BETWEEN_PROGRAMS, _JUMP)

    def _moves(self, state: _State, kernel: str) -> Iterator[tuple[_State, int]]:
        number, index, has_run = state
        reachable = self._next(number, index)
        if kernel in self.sources:
            yield from (
                ((*place, True), reachable[place])
                for twins in self.sources[kernel]
                for place in twins & reachable.keys()
            )
            return
        # One call to a library can run several kernels.
        is_in_library = has_run and not self._programs[number].kernels[index]
        yield (number, index, is_in_library), 1 if is_in_library else _FOREIGN
        for place, cost in reachable.items():
            if place != _BETWEEN_PROGRAMS:
                yield (*place, True), cost + (_RENAMED if self._programs[place[0]].kernels[place[1]] else 0)

    def _next(self, number: int, index: int) -> dict[tuple[int, int], int]:
        """The instructions that can run next, with the cost of skipping those before them."""
        if (number, index) not in self._reachable:
            reachable: dict[tuple[int, int], int] = {}
            frontier = [(number, index)]
            for skips in range(_MAX_SKIPS + 1):
                places = [place for each in frontier for place in self._successors(*each) if place not in reachable]
                if _BETWEEN_PROGRAMS in places and not skips:
                    places += self._successors(*_BETWEEN_PROGRAMS)
                reachable |= dict.fromkeys(places, skips * _SKIP)
                frontier = list(dict.fromkeys(places))
            self._reachable[number, index] = reachable
        return self._reachable[number, index]

    def _successors(self, number: int, index: int) -> list[tuple[int, int]]:
        if (number, index) == _BETWEEN_PROGRAMS:
            return [
                (each, first) for each, program in enumerate(self._programs) for first in program.successors[0] if first
            ]
        return [(number, each) if each else _BETWEEN_PROGRAMS for each in self._programs[number].successors[index]]
