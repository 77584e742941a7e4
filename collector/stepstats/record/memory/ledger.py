"""The live blocks of each allocator and their owners, with a row in the log for each change."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.record.frames import Frame
from stepstats.trace.model import NO_NODE

_pack_allocation = PACKERS[Section.ALLOCATIONS]


class Owner(NamedTuple):
    """One execution of a node."""

    node: int = NO_NODE
    start: int = 0

    @classmethod
    def of(cls, frame: Frame) -> "Owner":
        return cls(frame._scope.id, getattr(frame, "_start", 0)) if frame.is_node else cls()


class Moment(NamedTuple):
    time: int
    step: int


class Ledger:
    """Takes no lock: CuPy reports frees from the garbage collector, in any thread and at any point."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.in_use: defaultdict[str, int] = defaultdict(int)
        self._blocks: dict[tuple[str, Hashable], tuple[Owner, int]] = {}

    def allocate(self, allocator: str, block: Hashable, size: int, owner: Owner, moment: Moment) -> None:
        if (missed := self._blocks.get((allocator, block))) is not None:  # Freed in a thread that had no hook.
            self.free(allocator, block, missed[1], moment)
        self._blocks[allocator, block] = owner, size
        self.change(allocator, size, owner, moment, is_block=True)

    def free(self, allocator: str, block: Hashable, size: int, moment: Moment) -> None:
        owner, _ = self._blocks.pop((allocator, block), (Owner(), 0))
        self.change(allocator, -size, owner, moment, is_block=True)

    def change(self, allocator: str, size: int, owner: Owner, moment: Moment, *, is_block: bool = False) -> None:
        """On its own, this is for memory that is known only in bulk, and so has no owner once its node ends."""
        self.in_use[allocator] = in_use = max(self.in_use[allocator] + size, 0)
        allocator_id = self._journal.string_id(allocator)
        row = _pack_allocation(moment.step, *owner, moment.time, size, in_use, allocator_id, is_block)
        self._journal.add(Section.ALLOCATIONS, row)

    def owners(self) -> dict[str, Counter[int]]:
        """Live bytes by allocator and node."""
        owners: dict[str, Counter[int]] = {allocator: Counter() for allocator in list(self.in_use)}
        for (allocator, _), (owner, size) in list(self._blocks.items()):
            owners.setdefault(allocator, Counter())[owner.node] += size
        return owners
