"""Totals that are cheap to read, and a guess at their owners from how they move."""

import mmap
import os
import sys
from collections import Counter, deque

from stepstats.trace.model import UNKNOWN

try:
    import resource
except ImportError:  # Windows.
    resource = None  # type: ignore[assignment]

_NOISE_BYTES = 256 << 10
_REMEMBERED_GROWTHS = 256
_SAMPLING_SHARE = 0.002  # Of wall time.
_SAVED_UP_NS = 2_500_000_000
_OVERDRAFT_NS = 1_000_000_000
_LONGEST_NS = 300_000  # A reading that took longer lost its CPU meanwhile, which is no cost of ours.


class SamplingAllowance:
    """Reading the gauges at every node boundary is too dear for short steps, so it is done in bursts.

    A burst starts with a step, because a reading only has an owner if the one before it was taken too.
    """

    def __init__(self) -> None:
        self._paid_at = 0  # When the time spent so far will have been earned.

    def can_start(self, now: int) -> bool:
        return now >= self._paid_at

    def spend(self, start: int, end: int) -> bool:
        """Returns whether the burst may go on."""
        self._paid_at = max(self._paid_at, start - _SAVED_UP_NS) + int(min(end - start, _LONGEST_NS) / _SAMPLING_SHARE)
        return self._paid_at < end + _OVERDRAFT_NS


class ResidentMemory:
    def __init__(self) -> None:
        self._file: int | None
        try:
            self._file = os.open("/proc/self/statm", os.O_RDONLY)
        except OSError:  # Not Linux.
            self._file = None

    def read(self) -> int:
        return UNKNOWN if self._file is None else int(os.pread(self._file, 64, 0).split(None, 2)[1]) * mmap.PAGESIZE

    def high_water_mark(self) -> int:
        if resource is None:
            return UNKNOWN
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


class OwnerEstimate:
    """Growth belongs to the node that was open. A drop undoes a growth of that size, or else the latest ones."""

    def __init__(self, level: int) -> None:
        self.level = level
        self._accounted = level
        self._growths: deque[tuple[int, int]] = deque()  # Node and bytes, oldest first.
        self._older: Counter[int] = Counter()

    def observe(self, level: int, node: int) -> None:
        self.level = level
        change = level - self._accounted
        if -_NOISE_BYTES < change < _NOISE_BYTES:
            return
        self._accounted = level
        if change < 0:
            self._release(-change)
            return
        self._growths.append((node, change))
        if len(self._growths) > _REMEMBERED_GROWTHS:
            node, size = self._growths.popleft()
            self._older[node] += size

    def owners(self) -> Counter[int]:
        owners = self._older.copy()
        for node, size in self._growths:
            owners[node] += size
        return owners

    def _release(self, size: int) -> None:
        for age, growth in enumerate(reversed(self._growths), 1):
            if abs(growth[1] - size) <= size // 8:
                del self._growths[-age]
                self._growths.append(growth)
                break
        while size > 0 and self._growths:
            node, held = self._growths.pop()
            if held > size:
                self._growths.append((node, held - size))
            size -= held
        if size > 0 and (total := self._older.total()):
            kept = max(total - size, 0) / total
            self._older = +Counter({node: int(held * kept) for node, held in self._older.items()})
