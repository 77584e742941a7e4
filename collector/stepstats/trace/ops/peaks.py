"""What memory was for at its peak in a step."""

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stepstats.trace.model import Phase


class Kind(enum.StrEnum):
    PARAMETERS = "parameters"  # Buffers count as parameters.
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    OTHER = "other"  # Made before the step, as its batch is.


class LiveBlock(NamedTuple):
    bytes: int
    kind: Kind
    module: str | None


def kind_by_lifetime(phase: int, made: int, freed: int, backward_starts: Sequence[int]) -> Kind:
    """Of a block that the step made, and that is not known to be a gradient or an optimizer's state."""
    is_kept = phase == Phase.FORWARD and any(made < start < freed for start in backward_starts)
    return Kind.ACTIVATIONS if is_kept or phase == Phase.RECOMPUTE else Kind.TEMPORARIES


def describe_peak(allocator: str, total: int, node: str | None, blocks: Iterable[LiveBlock]) -> dict[str, Any]:
    """An entry of a `peaks` note. What the blocks leave of `total` is older than the step."""
    by_kind: Counter[str] = Counter()
    by_module: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for size, kind, module in blocks:
        by_kind[kind.value] += size
        if module is not None:
            by_module[module][kind.value] += size
    if (rest := total - by_kind.total()) > 0:
        by_kind[Kind.OTHER.value] += rest
    modules = {module: dict(kinds) for module, kinds in by_module.items()}
    return {"allocator": allocator, "bytes": total, "node": node, "by_kind": dict(by_kind), "by_module": modules}


def gpus_first(peaks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(peaks, key=lambda peak: (not peak["allocator"].startswith("GPU"), -peak["bytes"]))
