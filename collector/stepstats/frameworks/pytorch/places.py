"""Turns marks into places: the module, the phase and the program's node that held from each mark on."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepstats.clock import EPOCH_OFFSET_NS
from stepstats.frameworks.pytorch.marks import CHECKPOINT_NODE, FIELDS, NUMBERED, SCOPE, TAGS, Code
from stepstats.trace.model import Phase
from stepstats.trace.table import Array, Table

Chain = tuple[int, ...]  # The keys of the modules being called, outermost first.

_PHASES: dict[int, Phase] = {
    Code.INPUT: Phase.INPUT,
    Code.FORWARD: Phase.FORWARD,
    Code.BACKWARD: Phase.BACKWARD,
    Code.OPTIMIZER: Phase.OPTIMIZER,
    Code.CLOSURE: Phase.OTHER,
}
_PHASES_OF_CALLS = {Phase.OTHER: Phase.FORWARD, Phase.OPTIMIZER: Phase.FORWARD, Phase.BACKWARD: Phase.RECOMPUTE}
_MAX_HISTORY = 1 << 18


class Place(NamedTuple):
    chain: Chain = ()
    phase: Phase = Phase.OTHER
    within: str = ""  # The path of the program's node that is open.
    forward_within: str | None = None  # In backward, `within` as it was in forward.
    checkpointed: Chain | None = None  # `chain` as it was at the start of the innermost checkpoint.
    awaits_closure: bool = False

    @property
    def scope(self) -> str:
        """What goes in front of the module's path."""
        return self.within if self.forward_within is None else self.forward_within


def mark_table(marks: list[int]) -> Table:
    columns = np.fromiter(marks, np.int64, len(marks)).reshape(-1, FIELDS).T
    return Table({"time": columns[0] + EPOCH_OFFSET_NS, "counter": columns[1], "ident": columns[2], "code": columns[3]})


def pattern_of(marks: Table) -> bytes:
    """Steps with the same pattern have the same places."""
    first, codes, counters = marks["counter"][0], marks["code"], marks["counter"].copy()
    is_node = (codes <= NUMBERED) & ((NUMBERED - codes) % TAGS != SCOPE)
    for ident in set(marks["ident"][np.flatnonzero(np.diff(marks["ident"], prepend=0))].tolist()):
        is_own = marks["ident"] == ident
        counters[is_own] -= counters[is_own.argmax()]
    return b"".join(
        each.tobytes() for each in (np.where(is_node, codes + first * TAGS, codes), counters, marks["ident"])
    )


@dataclass(slots=True)
class _History:
    """Where one thread was while it made each autograd node."""

    counters: list[int] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)

    def place_of(self, number: int) -> Place | None:
        index = bisect_right(self.counters, number)
        return self.places[index - 1] if 0 < index < len(self.places) else None


@dataclass(slots=True)
class _Thread:
    place: Place
    history: _History
    stack: list[Place] = field(default_factory=list)
    within: str | None = None  # None in autograd's threads, which work inside the node that called backward.


class Places:
    """For a step, or for the captures outside it: a graph's forward and its backward can be captured apart."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def resolve(self, marks: Table, scopes: Sequence[str], first: Place) -> tuple[list[Place], Array]:
        """The place from each mark on, and whether the mark is of the first thread or of one that works for it."""
        owner = int(marks["ident"][0])
        if sum(len(each.places) for each in self._histories.values()) > _MAX_HISTORY:
            self._histories.clear()
        main = _Thread(first, self._histories.setdefault(owner, _History()), within=first.within)
        threads, helpers, places, depth = {owner: main}, {owner}, [], 0
        for counter, ident, code in marks.rows("counter", "ident", "code"):
            if (thread := threads.get(ident)) is None:
                thread = threads[ident] = _Thread(Place(), self._histories.setdefault(ident, _History()))
            place = thread.place
            if code > 0:
                thread.stack.append(place)
                chain = place.chain if place.chain[-1:] == (code,) else (*place.chain, code)
                place = Place(chain, _PHASES_OF_CALLS.get(place.phase, place.phase), *place[2:5])
            elif not code:
                place = thread.stack.pop() if thread.stack else place
            elif code > NUMBERED:
                if code == Code.BACKWARD:
                    depth += 1
                elif code == Code.LEAVE_BACKWARD:
                    depth -= 1
                place = _after(code, thread)
            else:
                number, tag = divmod(NUMBERED - code, TAGS)
                if tag == SCOPE:
                    thread.within = scopes[number]
                else:
                    helpers.add(ident)
                    place = self._of_node(number, tag, thread.history if depth > 1 else None)
            if place.within != (within := (main.within if thread.within is None else thread.within) or ""):
                place = place._replace(within=within)
            thread.place = place
            thread.history.counters.append(counter)
            thread.history.places.append(place)
            places.append(place)
        return places, np.isin(marks["ident"], list(helpers))

    def _of_node(self, number: int, tag: int, nested_in: _History | None) -> Place:
        """Each thread counts on its own, and a node does not say whose number it has.

        What recomputing makes is for a nested backward in the same thread. Among the other nodes, a number that two
        threads have used has no known place.
        """
        origin = nested_in.place_of(number) if nested_in else None
        if origin is None or origin.phase is not Phase.RECOMPUTE:
            found = [place for history in self._histories.values() if (place := history.place_of(number))]
            found = [place for place in found if place.phase is not Phase.RECOMPUTE]
            origin = found[0] if len(found) == 1 else None
        phase = Phase.RECOMPUTE if tag == CHECKPOINT_NODE else Phase.BACKWARD
        if origin is None:
            return Place((), phase)
        return Place(origin.chain, phase, origin.within, origin.scope, origin.checkpointed)


def _after(code: int, thread: _Thread) -> Place:
    place = thread.place
    if code == Code.NODES_DONE:
        return Place((), Phase.BACKWARD)
    if code == Code.LEAVE_BACKWARD:
        place = thread.stack.pop() if thread.stack else place
        return place._replace(phase=Phase.OPTIMIZER) if place.awaits_closure else place
    thread.stack.append(place)
    if code == Code.CHECKPOINT:
        return place._replace(checkpointed=place.chain)
    if code == Code.RECOMPUTE:
        chain = place.chain if place.checkpointed is None else place.checkpointed
        return place._replace(chain=chain, phase=Phase.RECOMPUTE)
    if code == Code.SAME or (code == Code.FORWARD and place.phase is not Phase.OTHER):
        return place
    if code == Code.FORWARD:
        return place._replace(phase=Phase.FORWARD)
    if code == Code.BACKWARD and place.phase is Phase.RECOMPUTE:  # Between its nodes, it works for the checkpoint.
        return place._replace(phase=Phase.BACKWARD)
    return Place((), _PHASES[code], awaits_closure=code == Code.CLOSURE)
