"""Names the ops that an observer saw, so that each has a node of its own in the step's graph."""

from collections import Counter

from stepstats.formats.runlog.journal import Journal
from stepstats.frameworks.pytorch.modules import CalledModules, ModuleIndex, join
from stepstats.frameworks.pytorch.ops import SOURCE, Op
from stepstats.frameworks.stacks import Stacks
from stepstats.trace.model import BUFFER_OP, PARAMETER_OP, NodeInfo, Phase
from stepstats.trace.naming import common_ancestor
from stepstats.trace.ops.names import OPTIMIZER

OUTSIDE_MODEL = "(outside model)"
UNKNOWN_MODULE = "(unknown module)"
COMMUNICATION = "communication"

_HOMES = {Phase.OPTIMIZER: OPTIMIZER, Phase.INPUT: "input"}  # Of ops that have no module.
_MAX_MODULES_IN_NAME = 3


class OpNamer:
    def __init__(self, index: ModuleIndex, modules: CalledModules, journal: Journal, stacks: Stacks) -> None:
        self._index, self._modules, self._journal, self._stacks = index, modules, journal, stacks
        self._parameter_names: dict[int, str] = {}
        self._counts: Counter[str] = Counter()
        self._recomputed: Counter[str] = Counter()
        self._taken: set[str] = set()

    def name(self, op: Op) -> None:
        """In the order in which they ran."""
        kind = op.type.name
        modules: tuple[str, ...] | None = None
        if op.type is SOURCE:
            kind = self._name_source(op)
        elif op.run is not None:
            modules = self._name_compiled(op)
        elif op.phase is Phase.RECOMPUTE:
            self._name_recomputed(op)
        elif op.phase is Phase.BACKWARD:
            self._name_backward(op)
        elif op.place.syncs_buffers:
            op.name = op.stem = self._unique(COMMUNICATION, kind)
        else:
            op.module = self._module_of(op.place.chain)
            op.name = op.stem = self._unique(self._home(op), kind)
        if op.place.stack and op.type is not SOURCE and not op.stack:
            op.stack = self._stacks.id_of(op.place.stack)

        inputs = [producer.name if not slot else f"{producer.name}:{slot}" for producer, slot in op.inputs if slot >= 0]
        if len(inputs) < len(op.inputs):
            inputs += dict.fromkeys(f"^{producer.name}" for producer, slot in op.inputs if slot < 0)
        modules = modules or (() if op.module is None else (op.module,))
        op.node = self._journal.node_id(
            NodeInfo(op.name, kind, tuple(inputs), "", op.within, op.phase, modules, op.stack)
        )

    def _name_source(self, op: Op) -> str:
        if (known := self._index.tensors.get(op.parameter)) is None:
            op.name = self._unique("(inputs)", "tensor")
            return op.type.name
        op.module, name, tensor = known
        op.name = self._unique(join(op.within, op.module), name)
        self._parameter_names.setdefault(op.parameter, op.name)
        return PARAMETER_OP if tensor.requires_grad else BUFFER_OP

    def _name_backward(self, op: Op) -> None:
        origin = op.origin
        # DDP sends a bucket after whichever gradient fills it, and FSDP fetches one module's weights during another's.
        if (op.collective and origin is None) or op.place.is_in_fsdp:
            home = COMMUNICATION
        elif origin is not None and origin.run:  # Any of a whole compiled graph's ops may be the true one.
            op.module, op.forward_within = self._module_of(origin.place.chain), origin.forward_within
            home = self._home(op)
        elif origin is not None:
            if not origin.stem:  # It stands for the time between two ops.
                origin.module = self._module_of(origin.place.chain)
                origin.stem = self._home(origin)
            op.module, op.stack, home = origin.module, origin.stack, origin.stem
            op.forward_within = origin.forward_within
        elif (known := self._index.tensors.get(op.parameter)) is not None:
            op.module = known[0]
            home = self._parameter_names.get(op.parameter) or join(*known[:2])
        elif op.parameter or not op.has_autograd_node:
            home = self._home(op)
        else:
            home = UNKNOWN_MODULE  # Its forward ran before this step, or in another thread.
        op.name = op.stem = self._unique(home, op.type.name)

    def _name_recomputed(self, op: Op) -> None:
        """The stack reaches only to the autograd engine. The rest of it is that of the op that asked for this."""
        origin, chain, within = op.origin, op.place.chain, op.within
        if origin is not None:
            outer = origin.place.chain[: origin.place.checkpointed_from or 0]
            op.place, within = op.place._replace(chain=outer + chain), origin.forward_within
            if op.place.checkpointed_from is not None:
                op.place = op.place._replace(checkpointed_from=len(outer) + op.place.checkpointed_from)
        op.forward_within, op.module = within, self._module_of(op.place.chain)
        first = join(self._home(op), op.type.name)
        op.stem = f"{first}_{self._recomputed[first]}" if self._recomputed[first] else first
        self._recomputed[first] += 1
        op.name = self._unique(op.stem, "recompute")

    def _name_compiled(self, op: Op) -> tuple[str, ...]:
        assert op.run is not None
        modules = tuple(sorted((op.run.modules_by_line or {}).get(op.place.generated_line, ())))
        if op.origin is not None:
            op.forward_within, op.stack = op.origin.forward_within, op.origin.stack
        leaf = op.type.name
        if not modules and op.run.is_backward and op.origin is None and op.run.forward:
            op.module = op.run.forward.caller
        elif not modules:
            op.module = self._module_of((op.origin or op).place.chain)
        else:
            op.module = common_ancestor(modules)
            parts = [path[len(op.module) :].strip("/").replace("/", ".") for path in modules if path != op.module]
            if parts:
                leaf += f"[{'+'.join(parts[:_MAX_MODULES_IN_NAME])}{'+...' * (len(parts) > _MAX_MODULES_IN_NAME)}]"
        op.name = op.stem = self._unique(self._home(op), leaf)
        return modules

    def _module_of(self, chain: tuple[int, ...]) -> str | None:
        # The origin of an op can be from an earlier capture, whose modules we no longer know.
        is_known = chain and all(each in self._modules for each in chain)
        return self._index.path_of(chain, self._modules) if is_known else None

    def _home(self, op: Op) -> str:
        if op.module is not None:
            return join(op.forward_within, op.module)
        return op.forward_within or _HOMES.get(op.phase, OUTSIDE_MODEL)

    def _unique(self, home: str, leaf: str) -> str:
        name = first = f"{home}/{leaf}" if home else leaf
        while name in self._taken:
            self._counts[first] += 1
            name = f"{first}_{self._counts[first]}"
        self._taken.add(name)
        return name
