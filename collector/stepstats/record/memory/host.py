"""Host memory by node, from tracemalloc, which sees NumPy's arrays as well as Python's objects."""

import _tracemalloc
import time
import tracemalloc
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from stepstats.record.memory.ledger import Ledger, Moment, Owner
from stepstats.record.memory.tracing import start_tracing
from stepstats.record.outputs import HOST_ALLOCATOR

_NOISE_BYTES = 4 << 10  # Our own rows are traced too.
_BLOCK_BYTES = 16 << 10  # Blocks from this size on are followed one by one.
# Listing walks every traced object. It may take this long, plus half of the time since, on a table this large.
_FREE_LISTING_NS = 50_000_000
_MAX_TABLE_BYTES = 16 << 20


class _Block(NamedTuple):
    """tracemalloc gives no addresses. Blocks of one size from one place are taken to be freed oldest first."""

    size: int
    place: Hashable
    serial: int


class HostTracker:
    """Reads tracemalloc's counters at each node boundary, and lists its large blocks when they have moved."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._owns_tracing = not tracemalloc.is_tracing()
        self._serials: dict[tuple[int, Hashable], range] = {}  # Of the live blocks.
        self._list_after = time.monotonic_ns() - 2 * _FREE_LISTING_NS
        self._list_is_current = self._owns_tracing
        self._level = self._peak = 0

    def start(self) -> None:
        if self._owns_tracing:
            start_tracing()
        else:
            self._list_changes()
        self._restart()

    def boundary(self, owner: Owner, moment: Moment) -> None:
        """Give `owner` what happened since the last boundary."""
        if not tracemalloc.is_tracing():
            return
        level, peak = tracemalloc.get_traced_memory()
        if not self._owns_tracing and peak <= self._peak:
            peak = max(level, self._level)
        rise, change = peak - self._level, level - self._level
        if (movement := max(rise, -change)) >= _NOISE_BYTES:
            self._ledger.in_use[HOST_ALLOCATOR] = self._level
            was_current = self._list_is_current
            born, died = self._list_changes() if movement >= _BLOCK_BYTES else ([], [])
            if not was_current:
                # These changes are of several stretches, so the new blocks' owners are unknown.
                self._free(died, moment)
                self._ledger.in_use[HOST_ALLOCATOR] = self._level
                born, died = [], []
            self._record(owner, moment, rise, change, born, died)
        self._restart()
        self._ledger.in_use[HOST_ALLOCATOR] = self._level

    def stop(self) -> None:
        if self._owns_tracing:
            tracemalloc.stop()
            self._owns_tracing = False

    def _restart(self) -> None:
        if self._owns_tracing:  # If the user started it, the peak is theirs to reset.
            tracemalloc.reset_peak()
        self._level, self._peak = tracemalloc.get_traced_memory()

    def _record(
        self, owner: Owner, moment: Moment, rise: int, change: int, born: list[_Block], died: list[_Block]
    ) -> None:
        born_bytes, died_bytes = sum(block.size for block in born), sum(block.size for block in died)
        frees_came_first = rise < born_bytes
        if frees_came_first:
            self._free(died, moment)
        for block in born:
            self._ledger.allocate(HOST_ALLOCATOR, block, block.size, owner, moment)
        # The rest is small objects, and blocks that came and went between the two boundaries.
        kept = max(change - born_bytes + died_bytes, 0)
        if (bulk := max(rise - born_bytes, kept)) >= _NOISE_BYTES:
            self._ledger.change(HOST_ALLOCATOR, bulk, owner, moment)
            if bulk > kept:
                self._ledger.change(HOST_ALLOCATOR, kept - bulk, owner, moment)
        if not frees_came_first:
            self._free(died, moment)

    def _free(self, blocks: list[_Block], moment: Moment) -> None:
        for block in blocks:
            self._ledger.free(HOST_ALLOCATOR, block, block.size, moment)

    def _list_changes(self) -> tuple[list[_Block], list[_Block]]:
        """The large blocks that were allocated, and freed, since the last listing."""
        started = time.monotonic_ns()
        self._list_is_current = started > self._list_after and tracemalloc.get_tracemalloc_memory() < _MAX_TABLE_BYTES
        if not self._list_is_current:
            return [], []
        # take_snapshot() wraps this same list, and makes an object of each trace.
        counts: Counter[tuple[int, Hashable]] = Counter(
            (trace[1], trace[2]) for trace in _tracemalloc._get_traces() if trace[1] >= _BLOCK_BYTES
        )
        born: list[_Block] = []
        died: list[_Block] = []
        for key in counts.keys() | self._serials.keys():
            old = self._serials.pop(key, range(0))
            surplus = len(old) - counts[key]
            new = old[surplus:] if surplus >= 0 else range(old.start, old.stop - surplus)
            died += (_Block(key[0], key[1], serial) for serial in range(old.start, new.start))
            born += (_Block(key[0], key[1], serial) for serial in range(old.stop, new.stop))
            if new:
                self._serials[key] = new
        earliest = started - 2 * _FREE_LISTING_NS
        self._list_after = max(self._list_after, earliest) + 2 * (time.monotonic_ns() - started)
        return born, died
