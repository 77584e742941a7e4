"""The report of which nodes own live memory."""

from dataclasses import asdict, dataclass
from typing import Any

from stepstats import text


@dataclass(frozen=True)
class AllocatorReport:
    name: str
    in_use_bytes: int
    owners: dict[str, int]  # Bytes by node, largest first. The rest of `in_use_bytes` has no known owner.
    estimated: bool  # The owners come from how the total grew and shrank, not from the blocks themselves.


@dataclass(frozen=True)
class MemoryReport:
    """Says which nodes own the memory that is in use, for each allocator. Print it to read it."""

    allocators: list[AllocatorReport]
    failed_node: str | None = None  # Where an out-of-memory error was raised.

    def to_json(self) -> dict[str, Any]:
        """Return the report as a dict that `json.dumps` accepts."""
        return asdict(self)

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> "MemoryReport":
        """Return the report that `body` describes. `body` is a result of `to_json()`."""
        return cls([AllocatorReport(**allocator) for allocator in body["allocators"]], body.get("failed_node"))

    def __str__(self) -> str:
        lines = [f"Out of memory in node {text.printable(self.failed_node)}"] if self.failed_node else []
        for allocator in self.allocators:
            basis = " (owners estimated from its growth)" if allocator.estimated and allocator.owners else ""
            lines.append(f"{text.printable(allocator.name)}: {text.size(allocator.in_use_bytes)} in use{basis}")
            lines += (f"  {text.size(size):>10}  {text.printable(node)}" for node, size in allocator.owners.items())
            if (rest := allocator.in_use_bytes - sum(allocator.owners.values())) > 0:
                lines.append(f"  {text.size(rest):>10}  (no known owner)")
        return "\n".join(lines)
