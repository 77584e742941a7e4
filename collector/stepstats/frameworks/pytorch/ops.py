"""Sees each op of an `ops` step, through a dispatch mode. Naming them waits until the step has ended."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

import torch

from stepstats import torch_private
from stepstats.clock import EPOCH_OFFSET_NS
from stepstats.frameworks.host import Enclosure, Host, Step
from stepstats.frameworks.phases import PhaseTimer
from stepstats.frameworks.pytorch import collectives
from stepstats.frameworks.pytorch.mode import OpType, new_mode
from stepstats.frameworks.pytorch.places import Place, Places
from stepstats.frameworks.pytorch.storages import Block, Kind, Storages
from stepstats.frameworks.stacks import Stacks
from stepstats.trace.model import INPUT_OP, Phase
from stepstats.trace.naming import shared_start

if TYPE_CHECKING:
    from stepstats.frameworks.pytorch.compiled import CompiledRun

MAX_OPS = 200_000

# Under inference_mode these reach a mode whole, and their formulas are those of their parts.
_COMPOSITES = frozenset(
    f"aten.{name}"
    for name in ("linear", "matmul", "einsum", "scaled_dot_product_attention", "conv1d", "conv2d", "conv3d")
)

SOURCE = OpType(INPUT_OP)  # It stands for a tensor that is older than the step.
OTHER_KERNELS = OpType("(other kernels)")  # Launched between two ops, by Triton or an extension.


@dataclass(eq=False, slots=True)
class Op:
    type: OpType
    place: Place
    phase: Phase
    within: str
    ident: int
    start: int = 0
    end: int = 0
    paused_ns: int = 0  # Our own objects bring on garbage collections, which are not the op's doing.
    forward_within: str = ""  # In backward, `within` as it was for the forward op.
    has_autograd_node: bool = False
    origin: "Op | None" = None  # In backward, the forward op that this is for.
    parameter: int = 0  # The id of the one that it stands for, or whose gradient it accumulates.
    run: "CompiledRun | None" = None
    inputs: "list[tuple[Op, int]]" = field(default_factory=list)  # Slot -1 is a control edge.
    outputs: list[tuple[Any, Any, Block | None]] = field(default_factory=list)  # Dtype, shape and block.
    flops: int | None = None
    collective: collectives.Collective | None = None
    # Once it has been named:
    name: str = ""
    module: str | None = None
    stem: str = ""  # The path under which its backward goes.
    stack: int = 0
    node: int = 0

    def __post_init__(self) -> None:
        self.forward_within = self.within


class Origins:
    """The forward op behind each autograd node, by the node's sequence number.

    Each thread counts on its own, and a node does not say whose number it has. Those that recomputing makes are
    for a nested backward. Among the others, a number that two threads have used has no known origin.
    """

    def __init__(self) -> None:
        self._made: tuple[dict[int, Op | None], dict[int, Op | None]] = {}, {}

    def claim(self, numbers: range, op: Op) -> None:
        made = self._made[op.phase is Phase.RECOMPUTE]
        for number in numbers:
            made[number] = None if number in made else op

    def find(self, number: int, is_nested: bool) -> Op | None:
        return self._made[is_nested].get(number, self._made[not is_nested].get(number))


@dataclass(slots=True)
class _Thread:
    native_id: int
    sequence_number: int
    last_op: Op | None = None
    run: "CompiledRun | None" = None


class OpObserver:
    """From start() to stop(), in the starting thread and in autograd's threads when they work for it."""

    def __init__(
        self, host: Host, dispatch: torch_private.Dispatch, stacks: Stacks, timer: PhaseTimer, origins: Origins
    ) -> None:
        self.ops: list[Op] = []
        self.places, self.storages, self.timer = Places(stacks, dispatch), Storages(dispatch), timer
        self.step: Step | None = None  # None if only a capture is being observed.
        self.runs: list[CompiledRun] = []
        self.threads: dict[int, _Thread] = {}
        self.is_on = self.was_cut_short = False
        self.ident = threading.get_ident()
        self._host, self._dispatch, self._origins = host, dispatch, origins
        self._backwards: list[Enclosure] = []  # Autograd's threads do not see what the program has open.
        self._counter = host.launch_counter()
        self._launches = 0
        self._mode = new_mode(dispatch, self)

    def start(self) -> None:
        self.thread()
        self.skip_launches()
        self.is_on = True
        self._dispatch.put_at_bottom(self._mode)

    def stop(self) -> None:
        """In another thread, this leaves the mode in place, and it only passes ops on."""
        self.is_on = False
        self._mode.observer = None
        self._dispatch.withdraw(self._mode)

    def release(self) -> None:
        for op in self.ops:
            op.inputs.clear()  # Freeing a long chain would recurse.
            op.outputs.clear()
        self.runs.clear()
        self.threads.clear()
        self.storages.release()

    def thread(self) -> _Thread:
        if (thread := self.threads.get(ident := threading.get_ident())) is None:
            thread = self.threads[ident] = _Thread(threading.get_native_id(), self._dispatch.next_sequence_number())
        return thread

    def is_here(self) -> bool:
        """Whether this thread is working for the observed one."""
        return threading.get_ident() == self.ident or bool(self._backwards and self._dispatch.current_node())

    def enter_backward(self) -> None:
        self._backwards.append(self._backwards[-1] if self._backwards else self._host.enclosure())
        if len(self._backwards) == 1:
            self.storages.mark_activations()

    def leave_backward(self) -> None:
        del self._backwards[-1:]

    def skip_launches(self) -> None:
        """Those since the last op are not for naming."""
        if self._counter is not None:
            self._launches = self._counter.value

    # Ops

    def dispatch(self, kind: OpType, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_on or self._dispatch.is_tracing():
            return function(*args, **kwargs)
        if types and any(each.__name__ in ("DTensor", "AsyncCollectiveTensor") for each in types):
            return NotImplemented  # They come back here with this rank's ops and collectives.
        if kind.name in _COMPOSITES and not types and not any(tensor.is_nested for tensor in _tensors(args)):
            return self._dispatch.run_in_parts(self._mode, function, args, kwargs)
        return self.call(kind, function, args, kwargs)

    def call(self, kind: OpType, function: Callable[..., Any], args: Any, kwargs: Any, written: Any = None) -> Any:
        """Run `function` as an op. `written` are the arguments that it fills, if its type does not say."""
        try:
            op = self._before(kind, args, kwargs, written)
        except Exception as error:
            op = None
            self._give_up(error)
        if op is None:
            return function(*args, **kwargs)
        op.start = monotonic_ns() + EPOCH_OFFSET_NS
        try:
            result = function(*args, **kwargs)
        finally:
            op.end = monotonic_ns() + EPOCH_OFFSET_NS
        try:
            self._after(op, args, kwargs, result, written)
        except Exception as error:
            self._give_up(error)
        return result

    def _before(self, kind: OpType, args: Any, kwargs: Any, written: Any) -> Op | None:
        if len(self.ops) >= MAX_OPS:
            self._host.journal.report("ops", f"a step ran over {MAX_OPS:,} ops; only the first of them are named")
            self._give_up(None)
        # Other tasks share the step's thread.
        if not self.is_on or (self.step and not self._backwards and self._host.open_step() is None):
            return None
        now, thread = monotonic_ns() + EPOCH_OFFSET_NS, self.thread()
        self.storages.note_frees(now)
        enclosure = self._backwards[-1] if self._backwards else self._host.enclosure()
        op = Op(kind, self.places.here(), self.timer.current, enclosure.path, threading.get_ident(), run=thread.run)
        self._place_in_autograd(op, thread, args)
        if op.run and op.run.forward is None and op.origin and op.origin.run:
            op.run.forward = op.origin.run.forward
        if self._counter is not None and self._counter.value != self._launches:
            self._add_other_kernels(thread.last_op, op, now)

        for tensor in _tensors((*args, *kwargs.values()) if kwargs else args):
            # Compiled code makes its buffers without an op.
            block = self.storages.block_of(tensor, now, op if op.run else None)
            if (
                block is not None
                and block.maker is not op
                and not (written and any(tensor is each for each in written))
            ):
                self._add_input(op, tensor, block, now)
        if not kind.is_passing:
            self.ops.append(op)
            thread.last_op = op
        return op

    def _after(self, op: Op, args: Any, kwargs: Any, result: Any, written: Any) -> None:
        kind, identity = op.type, self._dispatch.identity
        self.skip_launches()
        op.paused_ns = self._host.paused_ns(op.start, op.end)
        if kind.is_passing:
            if op.inputs and (block := self.storages.block_of(result, op.end)):
                block.views[identity(result)] = op.inputs[0]
            return
        if kind.written_arguments:
            written = list(
                _tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in kind.written_arguments)
            )
        outputs = (result,) if isinstance(result, torch.Tensor) else list(_tensors((result,))) or written or ()
        for slot, tensor in enumerate(outputs):
            if block := self.storages.block_of(tensor, op.end, op):
                block.views[identity(tensor)] = op, slot
            op.outputs.append((tensor.dtype, None if tensor.is_nested else tensor.shape, block))
        for tensor in written or ():
            if block := self.storages.block_of(tensor, op.end, op):
                block.writer = op

        if kind.formula:
            try:
                op.flops = int(kind.formula(args, kwargs, result))
            except Exception:  # The formulas refuse some shapes. The op is then listed as one without FLOPs.
                op.flops = None
        elif kind.collective_arguments:
            op.collective = collectives.describe(kind.collective_arguments, args, kwargs, result)
        (self._backwards[-1] if self._backwards else self._host.enclosure()).add_child_time(op.end - op.start)

    def _place_in_autograd(self, op: Op, thread: _Thread, args: Any) -> None:
        dispatch, node = self._dispatch, None
        if op.phase is not Phase.OPTIMIZER and (node := dispatch.current_node()) is not None:
            op.phase, op.has_autograd_node = Phase.BACKWARD, True
            if (parameter := getattr(node, "variable", None)) is not None and node.name().endswith("AccumulateGrad"):
                op.parameter = id(parameter)
            else:
                op.origin = self._origins.find(dispatch.sequence_number(node), len(self._backwards) > 1)
            if op.place.chain or (op.place.checkpointed_from is not None and torch.is_grad_enabled()):
                op.phase = Phase.RECOMPUTE
        elif op.phase is Phase.OTHER and op.place.chain:
            op.phase = Phase.FORWARD

        # Autograd makes an op's node just before the op runs, and for one that changes a view, more just after.
        number = dispatch.next_sequence_number()
        if number != thread.sequence_number and not op.type.is_passing:
            numbers, thread.sequence_number = range(thread.sequence_number, number), number
            last = thread.last_op
            if last and last.type.written_arguments:
                is_differentiable = any(tensor.requires_grad for tensor in _tensors(args))
                split = len(numbers) - (is_differentiable or not torch.is_grad_enabled())
                self._origins.claim(numbers[:split], last)
                numbers = numbers[split:]
            elif last and len(numbers) > 1:  # A custom Function that ran no op.
                self._origins.claim(numbers[:-1], _between(last, op))
                numbers = numbers[-1:]
            self._origins.claim(numbers, op)
            if op.phase is Phase.OTHER and numbers:
                op.phase = Phase.FORWARD  # A loss, say.

    def _add_input(self, op: Op, tensor: Any, block: Block, now: int) -> None:
        key = self._dispatch.identity(tensor)
        if (producer := block.views.get(key)) is None:
            if block.writer is not None and block.writer.outputs:
                slots = (slot for slot, output in enumerate(block.writer.outputs) if output[2] is block)
                producer = block.writer, next(slots, -1)
            elif op.run and block.views:  # Compiled code makes its views without an op too.
                producer = next(iter(block.views.values()))
            else:
                source = Op(
                    SOURCE,
                    op.place,
                    Phase.OTHER,
                    op.within,
                    op.ident,
                    now,
                    now,
                    parameter=block.owner if op.run and block.kind is Kind.PARAMETERS else id(tensor),
                )
                source.outputs.append((tensor.dtype, None if tensor.is_nested else tensor.shape, block))
                self.ops.append(source)
                producer = source, 0
            block.views[key] = producer
        op.inputs.append(producer)
        if (writer := block.writer) is not None and writer.start > producer[0].start:  # Through another view.
            op.inputs.append((writer, -1))

    def _add_other_kernels(self, last: Op | None, following: Op, now: int) -> None:
        if last is not None and last.within == following.within:
            between = _between(last, following)
            between.type, between.start, between.end = OTHER_KERNELS, last.end + 1, now
            self.ops.append(between)

    def _give_up(self, error: Exception | None) -> None:
        self.is_on, self.was_cut_short = False, True
        if error:
            self._host.report_failure(error)


def _between(first: Op, second: Op) -> Op:
    """Something that happened between two ops, placed only as deep as they agree."""
    chain = tuple(shared_start([first.place.chain, second.place.chain]))
    place = second.place._replace(chain=chain, stack=(), generated_line=0)
    origin = first.origin if first.origin is second.origin else None
    if origin is None and first.origin and second.origin:
        origin = _between(first.origin, second.origin)
    phase = first.phase if first.phase is second.phase else Phase.OTHER
    return Op(OTHER_KERNELS, place, phase, second.within, second.ident, origin=origin)


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (list, tuple) and value and type(value[0]) is not int:
            yield from _tensors(value)
