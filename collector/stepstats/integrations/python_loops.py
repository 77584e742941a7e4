"""Finds a program's main loop from the places at which it called a library."""

import dis
import functools
import itertools
from collections import defaultdict
from types import CodeType, FrameType
from typing import NamedTuple

from stepstats.frameworks.stacks import is_python_or_ours

_LIBRARIES = frozenset({"cupy", "cupyx", "cupy_backends", "numpy", "scipy"})
_ENOUGH_TURNS = 8
_MOST_CALLS_OF_A_LINE = 4

Site = tuple[tuple[int, int], ...]  # The id of each frame's code and its offset, innermost first.
_Nest = tuple[tuple[int, int], ...]  # The same for the start of each loop around a site, outermost first.


class Loop(NamedTuple):
    anchor: Site  # Each turn passes it.
    turns: list[int]  # Where each turn begins among the calls.
    is_outermost: bool
    is_alone: bool  # Each call at the anchor begins a turn. Otherwise, calls in a row there are of one turn.

    @property
    def has_enough_turns(self) -> bool:
        return len(self.turns) >= _ENOUGH_TURNS


_expression_starts: dict[int, tuple[CodeType, list[int]]] = {}  # Holding the code keeps its id from being used again.


def place_of(frame: FrameType) -> tuple[int, int]:
    """Once Python has specialised a call, another of its instructions may make it. So this gives the first of them."""
    code = frame.f_code
    if id(code) not in _expression_starts:
        starts: list[int] = []
        for _, run in itertools.groupby(code.co_positions()):
            starts += [len(starts)] * len(list(run))
        _expression_starts[id(code)] = code, starts
    return id(code), _expression_starts[id(code)][1][frame.f_lasti // 2]


def site_of(frame: FrameType | None) -> Site:
    places = []
    while frame:
        places.append(place_of(frame))
        frame = frame.f_back
    return tuple(places)


class Calls:
    def __init__(self) -> None:
        self.times: list[int] = []
        self._indices: dict[Site, list[int]] = {}
        self._nests: dict[Site, _Nest] = {}

    def add(self, frame: FrameType, now: int) -> Site:
        if (site := site_of(frame)) not in self._indices:
            self._indices[site], self._nests[site] = [], self._nest_of(frame)
        self._indices[site].append(len(self.times))
        self.times.append(now)
        return site

    def main_loop(self) -> Loop | None:
        """Of the loops that took much of the time, the outermost that has enough turns. So epochs are no steps."""
        sites: defaultdict[_Nest, list[Site]] = defaultdict(list)
        for site, nest in self._nests.items():
            if nest:
                sites[nest].append(site)
        loops = {nest: loop for nest, own in sites.items() if len((loop := self._loop(nest, own)).turns) > 1}
        spans = {nest: self._span(nest) for nest in loops}
        long = [nest for nest in loops if 2 * spans[nest] >= max(spans.values())]
        best = max(long, key=lambda nest: (loops[nest].has_enough_turns, -len(nest), spans[nest]), default=None)
        return None if best is None else loops[best]

    def _inside(self, nest: _Nest) -> list[list[int]]:
        return [self._indices[site] for site, around in self._nests.items() if around[: len(nest)] == nest]

    def _span(self, nest: _Nest) -> int:
        inside = self._inside(nest)
        return self.times[max(each[-1] for each in inside)] - self.times[min(each[0] for each in inside)]

    def _loop(self, nest: _Nest, sites: list[Site]) -> Loop:
        """The anchor is the first of the most frequent sites, since others may be in only some turns."""
        anchor = max(sites, key=lambda site: len(_without_repeats(self._indices[site])))
        # One line may allocate twice. But if it is seldom interrupted, each of its calls is a turn.
        busiest = max(sites, key=lambda site: len(self._indices[site]))
        if len(self._indices[busiest]) > _MOST_CALLS_OF_A_LINE * len(_without_repeats(self._indices[anchor])):
            return Loop(busiest, self._indices[busiest], len(nest) == 1, is_alone=True)
        is_alone = len(self._inside(nest)) == 1
        turns = self._indices[anchor] if is_alone else _without_repeats(self._indices[anchor])
        return Loop(anchor, turns, len(nest) == 1, is_alone)

    def _nest_of(self, innermost: FrameType) -> _Nest:
        nest: list[tuple[int, int]] = []
        frame: FrameType | None = innermost
        while frame:
            code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _LIBRARIES and not is_python_or_ours(code.co_filename):
                nest[:0] = [(id(code), start) for start, end in _loops_in(code) if start <= frame.f_lasti <= end]
            frame = frame.f_back
        return tuple(nest)


def _without_repeats(indices: list[int]) -> list[int]:
    return [index for before, index in itertools.pairwise([-2, *indices]) if index != before + 1]


@functools.lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    """The first and last offset of each, outermost first. A loop ends with its last jump back."""
    ends = {each.argval: each.offset for each in dis.get_instructions(code) if "JUMP_BACKWARD" in each.opname}
    return sorted(ends.items())
