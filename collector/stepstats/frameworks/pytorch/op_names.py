"""Names the ops of a live run, so that each has a node of its own in the step's graph."""

import torch

from stepstats.formats.runlog.journal import Journal
from stepstats.frameworks.pytorch.collectives import is_collective
from stepstats.frameworks.pytorch.modules import ModuleIndex
from stepstats.frameworks.pytorch.ops import Op
from stepstats.frameworks.pytorch.paths import Paths
from stepstats.frameworks.stacks import Stacks
from stepstats.trace.model import SOURCE_OPS, NodeInfo, Phase
from stepstats.trace.naming import common_ancestor
from stepstats.trace.ops.names import ACCUMULATE, COMMUNICATION, Named, OpNamer, join

_MAX_MODULES_IN_NAME = 3
_OTHER, _FORWARD, _BACKWARD, _RECOMPUTE = Phase.OTHER, Phase.FORWARD, Phase.BACKWARD, Phase.RECOMPUTE


def phase_of(op: Op) -> Phase:
    phase = op.place.phase
    if op.node is not None and phase is not _RECOMPUTE and phase is not Phase.OPTIMIZER:
        return _BACKWARD
    return _FORWARD if phase is _OTHER and op.has_node else phase  # A loss, say.


class LiveNamer:
    """Decides what OpNamer is told about each op: its module, its cause, or a home of another kind."""

    def __init__(self, index: ModuleIndex, paths: Paths, journal: Journal, stacks: Stacks) -> None:
        self._index, self._paths, self._journal, self._stacks = index, paths, journal, stacks
        self._namer = OpNamer()
        self._parameter_names: dict[int, str] = {}

    def name(self, ops: list[Op]) -> None:
        """They are in the order in which they ran."""
        for op in ops:
            op.named = self._named(op)
        for op in ops:
            assert op.named is not None
            inputs, controls = [], []
            for producer, slot in op.inputs:
                if producer.named is None or producer.parts is not None:
                    pass
                elif slot < 0:
                    controls.append(f"^{producer.named.name}")
                else:
                    inputs.append(f"{producer.named.name}:{slot}" if slot else producer.named.name)
            name, _, _, modules, stack = op.named
            info = NodeInfo(name, op.kind, (*inputs, *controls), "", op.place.within, phase_of(op), modules, stack)
            op.node_id = self._journal.node_id(info)

    def _named(self, op: Op) -> Named:
        if op.kind in SOURCE_OPS:
            return self._source(op)
        place, phase = op.place, phase_of(op)
        module = self._paths.of(place.chain) if place.chain else None
        stack = self._stacks.id_of(op.stack) if op.stack else 0
        if op.fused is not None:
            return self._compiled(op, phase, module, stack)
        if phase is _BACKWARD:
            return self._backward(op, module)
        if is_collective(op) and self._is_in_ddp(op):
            return self._namer.name(op.kind, phase, "", None, stack, home=COMMUNICATION)
        return self._namer.name(op.kind, phase, place.scope, module, stack)

    def _source(self, op: Op) -> Named:
        if (known := self._index.tensors.get(op.parameter)) is None:
            return self._namer.name("tensor", _OTHER, "", None, 0, home="(inputs)")
        named = self._namer.name(known[1], _OTHER, op.place.within, known[0], 0)
        self._parameter_names.setdefault(op.parameter, named.name)
        return named

    def _backward(self, op: Op, module: str | None) -> Named:
        node, name = op.node, self._namer.name
        origin = node.origin if node else None
        # DDP sends a bucket after whichever gradient fills it, and FSDP fetches one module's weights during another's.
        if op.is_communication or (origin is None and is_collective(op)):
            return name(op.kind, _BACKWARD, "", None, 0, home=COMMUNICATION)
        if origin is not None and (cause := origin.named or self._function(origin)):
            return name(op.kind, _BACKWARD, "", None, 0, cause)
        if node and (known := self._index.tensors.get(node.parameter)):
            home = self._parameter_names.get(node.parameter) or join(known[0], known[1])
            return name(op.kind, _BACKWARD, "", known[0], 0, home=home)
        if node is None or node.name == ACCUMULATE or module is not None:
            return name(op.kind, _BACKWARD, "", module, 0, home=self._namer.home(_BACKWARD, op.place.scope, module))
        return name(op.kind, _BACKWARD, "", None, 0)  # Its forward ran before this step, or in another thread.

    def _function(self, function: Op) -> Named | None:
        """An autograd.Function gets a name only if its backward needs one to go under."""
        if function.parts is None:
            return None
        place, stack = function.place, function.parts[0].stack if function.parts else ()
        module = self._paths.of(place.chain) if place.chain else None
        stack_id = self._stacks.id_of(stack) if stack else 0
        function.named = self._namer.name(function.kind, _FORWARD, place.scope, module, stack_id)
        return function.named

    def _compiled(self, op: Op, phase: Phase, module: str | None, stack: int) -> Named:
        modules, leaf = op.fused or (), op.kind
        if op.node and op.node.origin and op.node.origin.parts and (first := op.node.origin.parts[0].named):
            stack = first.stack
        if modules:
            module = common_ancestor(modules)
            parts = [path[len(module) :].strip("/").replace("/", ".") for path in modules if path != module]
            if len(parts) > _MAX_MODULES_IN_NAME:
                parts[_MAX_MODULES_IN_NAME:] = ["..."]
            if parts:
                leaf += f"[{'+'.join(parts)}]"
        home = self._namer.home(phase, op.place.scope, module)
        named = self._namer.name(leaf, phase, "", module, stack, home=home)
        return named._replace(modules=modules or named.modules)

    def _is_in_ddp(self, op: Op) -> bool:
        """It broadcasts buffers around forward, for a model with batch norm."""
        innermost = self._paths.modules.alive(op.place.chain[-1:])
        return any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in innermost)
