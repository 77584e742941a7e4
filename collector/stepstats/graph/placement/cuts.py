"""Where a recorded forward pass can be cut, both by `torch.distributed.pipelining` and by a `device_map`."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stepstats.graph.node import Port
from stepstats.trace.naming import ancestry, common_ancestor
from stepstats.trace.table import Array

_ADDS = ("aten.add", "aten.add_")
_MAX_RESIDUALS_IN_BLOCK = 3  # Attention, cross-attention and the feed-forward network.


class Op(NamedTuple):
    name: str
    kind: str
    module: str | None  # A path with slashes; "" is the model itself, and None is outside it.
    inputs: tuple[Port, ...]


class Tensor(NamedTuple):
    bytes: int
    is_float: bool


class Cut(NamedTuple):
    position: int  # Of the first op after it.
    module: str  # That begins there.
    crossing_bytes: int
    aliases: tuple[str, ...] = ()  # All the modules that begin there.


def find_cuts(ops: Sequence[Op], tensors: Mapping[Port, Tensor], weights: Mapping[str, object]) -> list[Cut]:
    """Before a module that is called once, outside any residual branch, with weights on both sides of each cut."""
    # The positions of the ops in each module and its submodules.
    positions: defaultdict[str, list[int]] = defaultdict(list)
    for position, op in enumerate(ops):
        for module in ancestry(op.module or ""):
            positions[module].append(position)
    is_barred, crossing = _flow(ops, tensors, weights, positions)

    # Only a module with an op of its own is sure to be called: a ModuleList or a ModuleDict never is.
    starts: dict[int, str] = {}
    for module in sorted({op.module for op in ops if op.module}, key=len):
        if not is_barred[first := positions[module][0]] and _is_called_once(ops, positions[module]):
            starts.setdefault(first, module)
    weighted = np.cumsum([0, *(any(p[0] in weights and tensors[p].is_float for p in op.inputs) for op in ops)])
    bounds = [*sorted(starts), len(ops)]
    return [
        Cut(
            position,
            starts[position],
            int(crossing[position]),
            tuple(each for each in ancestry(ops[position].module or "") if positions[each][0] == position),
        )
        for position, following in itertools.pairwise(bounds)
        if 0 < weighted[position] < weighted[following]
    ]


def _is_called_once(ops: Sequence[Op], positions: list[int]) -> bool:
    """Calls in a row show only as the same ops over again."""
    if positions[-1] - positions[0] + 1 != len(positions):
        return False
    calls = "".join(f"<{ops[position].module} {ops[position].kind}>" for position in positions)
    return calls not in (calls + calls)[1:-1]


def _flow(
    ops: Sequence[Op], tensors: Mapping[Port, Tensor], weights: Mapping[str, object], positions: Mapping[str, list[int]]
) -> tuple[Array, Array]:
    """Return, for a cut before each op, whether it is forbidden and how many bytes would cross it."""
    made = {op.name: position for position, op in enumerate(ops)}
    readers: defaultdict[Port, list[int]] = defaultdict(list)
    for position, op in enumerate(ops):
        for port in dict.fromkeys(op.inputs):
            if port[0] not in weights and port in tensors:
                readers[port].append(position)

    barred, crossing = np.zeros((2, len(ops) + 1), np.int64)
    residuals: Counter[str] = Counter()

    def cover(changes: Array, after: int, through: int, amount: int = 1) -> None:
        if after < through:
            changes[after + 1] += amount
            changes[through + 1] -= amount

    for port, places in readers.items():
        born, tensor = made.get(port[0], places[0]), tensors[port]
        inside = [place for place in places if ops[place].module is not None]
        if port[0] in made or tensor.is_float:  # Labels are given to the last stage directly.
            cover(crossing, born, max(inside, default=born), tensor.bytes)
        if not tensor.is_float:
            continue
        # A device_map moves a tensor only as it enters a module, so a module that began before the cut cannot
        # take one from there and mix it with those from after.
        for place in inside:
            module = ops[place].module
            cover(barred, max(born, positions[module][0] if module else 0), place)
        # A residual connection can also be closed in a module of its own. A bias that every block adds is none.
        if [place for place in inside if ops[place].kind in _ADDS] == inside[-1:] and inside:
            cover(barred, inside[0], inside[-1])
            if len(inside) > 1:
                residuals[common_ancestor([ops[place].module or "" for place in inside])] += 1
    # One of a list of blocks stays whole, as it does for Hugging Face, even between its residual connections.
    for module, count in residuals.items():
        if count <= _MAX_RESIDUALS_IN_BLOCK and any(map(str.isdigit, module.split("/"))):
            cover(barred, positions[module][0], positions[module][-1])
    return np.cumsum(barred) > 0, np.cumsum(crossing)
