"""The memory behind the tensors of one `ops` step: who made each block, and when it was freed."""

import enum
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stepstats import torch_private
from stepstats.frameworks.pytorch.modules import ModuleIndex
from stepstats.trace.devices import torch_allocator
from stepstats.trace.model import Phase

if TYPE_CHECKING:
    from stepstats.frameworks.pytorch.ops import Op

_serials = itertools.count(1 << 61)  # Apart from the ids of declared outputs.


class Kind(enum.StrEnum):
    PARAMETERS = "parameters"  # With buffers.
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    OTHER = "other"  # Made before the step, as its batch is.


class Block(weakref.ref[Any]):
    """A weak reference to a storage, which PyTorch keeps alive for exactly as long as its memory."""

    __slots__ = ("allocator", "key", "kind", "maker", "owner", "serial", "size", "views", "writer")

    allocator: str
    key: int
    kind: Kind | None
    maker: "Op | None"
    owner: int  # The id of the parameter that it is for, or 0.
    serial: int
    size: int
    views: "dict[int, tuple[Op, int]]"  # By tensor: the op that returned it, and in which slot.
    writer: "Op | None"  # The last to change its contents.


class Change(NamedTuple):
    time: int
    block: Block
    bytes: int
    op: "Op | None"  # During which memory was taken.


class Peak(NamedTuple):
    allocator: str
    bytes: int
    op: "Op | None"
    blocks: list[tuple[Block, int]]


class Storages:
    def __init__(self, dispatch: torch_private.Dispatch) -> None:
        self._dispatch = dispatch
        self._blocks: dict[int, Block] = {}
        self._freed: list[Block] = []  # Added to from C, so that no signal can land in a callback of ours.
        self._gone: list[Block] = []
        self._resizing: dict[int, Block] = {}
        self._allocators: dict[Any, str] = {}
        self._at_start: list[tuple[Block, int]] = []
        self.changes: list[Change] = []

    def block_of(self, tensor: Any, now: int, op: "Op | None" = None) -> Block | None:
        """If it is new to us, `op` has made it, or else it is older than the step."""
        try:
            storage: Any = tensor.untyped_storage()
        except (NotImplementedError, RuntimeError, ValueError):  # It is sparse, or not yet initialised.
            return None
        block = self._blocks.get(id(storage))
        if block is not None and id(block()) == id(storage):
            if op is not None and block.size != (size := storage.nbytes()) and block.allocator:
                self._resize(block, size, now, op)
            return block

        block = Block(storage, self._freed.append)
        block.key, block.serial, block.views, block.owner, block.kind = id(storage), next(_serials), {}, 0, None
        block.maker = block.writer = op
        device = tensor.device
        if (allocator := self._allocators.get(device)) is None:
            allocator = self._allocators[device] = "" if device.type == "meta" else torch_allocator(device)
        is_real = type(tensor) is torch.Tensor or not self._dispatch.is_wrapper(type(tensor))
        block.allocator = allocator if is_real else ""
        block.size = storage.nbytes() if block.allocator else 0
        self._blocks[block.key] = block
        if block.size and op is None:
            self._at_start.append((block, block.size))
        elif block.size:
            self.changes.append(Change(now, block, block.size, op))
        return block

    def note_frees(self, now: int) -> None:
        while self._freed:
            block = self._freed.pop()
            self._gone.append(block)
            if self._blocks.get(block.key) is block:
                del self._blocks[block.key]
            if block.size:
                self.changes.append(Change(now, block, -block.size, None))
                block.size = 0
        for block in list(self._resizing.values()) if self._resizing else ():
            storage = block()
            if storage is None or not storage.nbytes():
                self._resizing.pop(id(block), None)
                self._resize(block, 0, now, None)

    def _resize(self, block: Block, size: int, now: int, op: "Op | None") -> None:
        """FSDP frees a parameter by resizing its storage, which no op shows, and fills it again later."""
        if size != block.size:
            self.changes.append(Change(now, block, size - block.size, op))
            block.size = size
        if size:
            self._resizing[id(block)] = block

    # Kinds

    def mark_model(self, tensors: Iterable[Any], now: int) -> None:
        for tensor in tensors:
            self._mark(tensor, Kind.PARAMETERS, tensor, now)
            if tensor.is_leaf and tensor.grad is not None:
                self._mark(tensor.grad, Kind.GRADIENTS, tensor, now)

    def mark_optimizer(self, optimizer: Any, now: int) -> None:
        self.mark_model((each for group in optimizer.param_groups for each in group["params"]), now)
        for parameter, state in list(optimizer.state.items()):
            for value in state.values() if isinstance(state, dict) else ():
                for tensor in value if isinstance(value, list) else (value,):
                    if isinstance(tensor, torch.Tensor):
                        self._mark(tensor, Kind.OPTIMIZER_STATE, parameter, now)

    def mark_activations(self) -> None:
        """Backward is beginning, so what forward made and is still alive has been kept for it."""
        for block in list(self._blocks.values()):
            if block.kind is None and block.maker and block.maker.phase is Phase.FORWARD and block() is not None:
                block.kind = Kind.ACTIVATIONS

    def _mark(self, tensor: Any, kind: Kind, parameter: Any, now: int) -> None:
        if block := self.block_of(self._dispatch.local_part(tensor), now):
            # Many parameters' gradients can be views of one of DDP's buckets, which is then no one's.
            is_shared = block.kind is kind and block.owner != id(parameter)
            block.kind, block.owner = kind, 0 if is_shared else id(parameter)

    # Results

    def at_start(self) -> Counter[str]:
        in_use: Counter[str] = Counter()
        for block, size in self._at_start:
            in_use[block.allocator] += size
        return in_use

    def peaks(self) -> list[Peak]:
        in_use = self.at_start()
        highest = {allocator: (size, 0) for allocator, size in in_use.items()}
        for count, (_, block, size, _) in enumerate(self.changes, 1):
            in_use[block.allocator] += size
            if in_use[block.allocator] > highest.get(block.allocator, (0, 0))[0]:
                highest[block.allocator] = in_use[block.allocator], count

        peaks = []
        for allocator, (total, count) in highest.items():
            blocks, sizes = {}, Counter[int]()
            for block, size in (*self._at_start, *(change[1:3] for change in self.changes[:count])):
                if block.allocator == allocator:
                    blocks[block.serial] = block
                    sizes[block.serial] += size
            live = [(blocks[serial], size) for serial, size in sizes.items() if size]
            peaks.append(Peak(allocator, total, self.changes[count - 1].op if count else None, live))
        return sorted(peaks, key=lambda peak: (not peak.allocator.startswith("GPU"), -peak.bytes))

    def release(self) -> None:
        """Blocks and ops point to each other, and the garbage collector may be off."""
        for block in (*self._blocks.values(), *self._freed, *self._gone):
            block.maker = block.writer = None
            block.views.clear()
        for held in (self._blocks, self._resizing, self._freed, self._gone, self._at_start, self.changes):
            held.clear()


def describe_peak(peak: Peak, index: ModuleIndex) -> dict[str, Any]:
    """The body of a `peak` note. The ops must have been named."""
    by_kind: Counter[str] = Counter()
    by_module: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for block, size in peak.blocks:
        maker, kind = block.maker, block.kind
        if kind is None:
            kind = (
                Kind.OTHER
                if maker is None
                else Kind.ACTIVATIONS
                if maker.phase is Phase.RECOMPUTE
                else Kind.TEMPORARIES
            )
        by_kind[kind] += size
        if block.owner in index.tensors:
            by_module[index.tensors[block.owner][0]][kind] += size
        elif maker is not None and maker.module is not None:
            by_module[maker.module][kind] += size
    node = peak.op.name if peak.op else None
    return {"allocator": peak.allocator, "bytes": peak.bytes, "node": node, "by_kind": by_kind, "by_module": by_module}
