"""Follows each block of memory through an `ops` step.

The observer reports the time and size of each allocation and free, but no address. So the total is exact, and a free
is matched to a block of its size. What autograd keeps for backward, and what the model holds, is known to stay, and is
pinned until it is due. Among the other blocks of one size, the owner of the one that goes is a best guess.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from stepstats.frameworks.pytorch.autograd_graph import Graph
from stepstats.frameworks.pytorch.holdings import Holding
from stepstats.frameworks.pytorch.ops import Op
from stepstats.trace.model import LATEST_TIME
from stepstats.trace.ops.peaks import Kind

_GPU_ROUNDING = 512
_GPU_SLACK = 1 << 20  # The caching allocator does not split a large block for less than this.
_LOOK_BACK = 16


@dataclass(eq=False, slots=True)
class Block:
    bytes: int
    made: int  # 0 if it is older than the step.
    maker: Op | None = None
    kind: Kind | None = None
    owner: int = 0  # The id of the parameter that it is for.
    due: int = 0  # If it is pinned, when it can be freed.
    freed: int = LATEST_TIME


class Change(NamedTuple):
    time: int
    bytes: int
    block: Block


class Pin(NamedTuple):
    """At this time, some block of this size was alive, and it stayed until `due`."""

    time: int
    bytes: int
    due: int
    kind: Kind | None = None
    owner: int = 0


def pins_of_holdings(holdings: Iterable[Holding], graphs: Iterable[Graph], began: int) -> Iterator[Pin]:
    accumulated: defaultdict[int, list[int]] = defaultdict(list)
    for graph in graphs:
        for node in graph.runs:
            if node.parameter:
                accumulated[node.parameter].append(node.end)
    freed: dict[int, int] = {}  # When each parameter's previous gradient went.
    for each in holdings:
        time = 0 if each.kind is Kind.PARAMETERS or each.seen_at <= began else each.seen_at
        if each.kind is Kind.GRADIENTS:
            times = (end for end in accumulated[each.owner] if freed.get(each.owner, 0) < end < time)
            time, freed[each.owner] = next(times, time), each.end
        yield Pin(time, each.bytes, each.end, each.kind, each.owner)


def pins_of_graphs(graphs: Iterable[Graph], held: set[int], is_on_gpu: bool) -> Iterator[Pin]:
    """A saved tensor is pinned by the first op that saves it, until the backward of that op."""
    earlier: set[tuple[Op, int]] = set()  # A retained graph comes again.
    for graph in graphs:
        pins: dict[int, Pin] = {}
        for node in graph.runs:
            if node.origin and node.number in graph.nodes:
                for saved in graph.nodes[node.number].saved:
                    is_new = saved.storage not in held and (node.origin, saved.storage) not in earlier
                    if saved.bytes and saved.is_on_gpu == is_on_gpu and is_new:
                        earlier.add((node.origin, saved.storage))
                        time = node.origin.end if saved.may_be_result else node.origin.start
                        pins[saved.storage] = Pin(time, saved.bytes, node.start)
        yield from pins.values()


class Blocks:
    """Those of one allocator."""

    def __init__(self, events: Sequence[tuple[int, int, Op | None]], pins: Iterable[Pin], is_on_gpu: bool) -> None:
        """`events` are in order: the time, the change in bytes, and the op that was running."""
        self.changes: list[Change] = []
        self.older: list[Block] = []  # Than the step, as far as they are known.
        self._is_on_gpu = is_on_gpu
        self._loose: defaultdict[int, list[Block]] = defaultdict(list)  # By size, in order of age.
        self._pinned: defaultdict[int, list[tuple[int, int, Block]]] = defaultdict(list)  # By size, and then by `due`.
        waiting, latest = sorted(pins, key=attrgetter("time"), reverse=True), 0
        for time, size, op in events:
            while waiting and waiting[-1].time < time:
                self._pin(waiting.pop())
            if op:
                latest = op.node.start if op.node else op.start
            if size > 0:
                self._loose[size].append(block := Block(size, time, op))
                self.changes.append(Change(time, size, block))
            elif freed := self._take(-size, time, op, latest):
                freed.freed = time
                self.changes.append(Change(time, size, freed))
        while waiting:
            self._pin(waiting.pop())
        # On the CPU, the observer misses the free of a block that is older than itself.
        for block in self.older:
            if block.kind and block.freed == LATEST_TIME != block.due:
                block.freed = block.due
                self.changes.append(Change(block.due, -block.bytes, block))
        self.changes.sort(key=attrgetter("time"))

    def _pin(self, pin: Pin) -> None:
        size = -(-pin.bytes // _GPU_ROUNDING) * _GPU_ROUNDING if self._is_on_gpu else pin.bytes
        if self._is_on_gpu and pin.time and size > _GPU_SLACK and not self._loose[size]:
            size = min(
                (each for each in self._loose if 0 < each - size <= _GPU_SLACK and self._loose[each]), default=size
            )
        if pin.time and self._loose[size]:
            block = self._loose[size].pop()
        else:
            self.older.append(block := Block(size, 0))
        block.kind, block.owner, block.due = pin.kind, pin.owner, pin.due
        if block.due != LATEST_TIME and (block.made or block.kind):
            bisect.insort(self._pinned[size], (block.due, id(block), block))

    def _take(self, size: int, time: int, op: Op | None, latest: int) -> Block | None:
        """`latest` is when the last op that took or freed memory began, or its autograd node."""
        loose, pinned = self._loose[size], self._pinned[size]
        if op and loose and loose[-1].maker is op:  # Its own workspace.
            return loose.pop()
        if pinned and pinned[0][0] <= time:
            due = bisect.bisect_right(pinned, (time + 1,))
            block = pinned[due - 1][2]
            if block.made or self._is_on_gpu or not loose:
                return pinned.pop(due - 1)[2]
        if len(loose) == 1 or (loose and loose[-1].made < latest):
            return loose.pop()
        if loose:
            # What an op has just made is about to be used, and it is that op's inputs that go.
            recent = range(len(loose) - 1, max(len(loose) - _LOOK_BACK, 0) - 1, -1)
            return loose.pop(next((index for index in recent if loose[index].made < latest), -2))
        if self._is_on_gpu:
            return self._take_unknown(size, time)
        return None

    def _take_unknown(self, size: int, time: int) -> Block:
        """It is older than the step. If it is an old gradient in a block that was not split, that goes with it."""
        for smaller in [each for each in self._pinned if 0 < size - each <= _GPU_SLACK] if size > _GPU_SLACK else ():
            pinned = self._pinned[smaller]
            if pinned and pinned[0][0] <= time and not pinned[0][2].made:
                return pinned.pop(0)[2]
        return Block(size, 0)
