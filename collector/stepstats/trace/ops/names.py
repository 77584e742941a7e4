"""The name of each op in a step."""

from collections import Counter
from typing import NamedTuple

from stepstats.trace.model import Phase

OPTIMIZER = "optimizer"
COMMUNICATION = "communication"
OUTSIDE_MODEL = "(outside model)"
UNKNOWN_MODULE = "(unknown module)"
OTHER_KERNELS = "(other kernels)"  # Launched by no op, as those of Triton or an extension are.

# The profiler's event around each autograd node and its hooks.
EVALUATE = "autograd::engine::evaluate_function: "
ACCUMULATE = "torch::autograd::AccumulateGrad"
DDP_REDUCER = "torch.distributed.ddp.reducer::"  # It finishes backward, after the last autograd node.

_HOMES: dict[int, str] = {Phase.OPTIMIZER: OPTIMIZER, Phase.INPUT: "input"}  # Of ops that have no module.
_BACKWARD, _RECOMPUTE = int(Phase.BACKWARD), int(Phase.RECOMPUTE)  # An Enum's members are slow to look up.


class Named(NamedTuple):
    name: str
    stem: str  # The path under which its backward goes.
    home: str  # The path that it is under.
    modules: tuple[str, ...]
    stack: int


def join(first: str, second: str) -> str:
    return f"{first}/{second}" if first and second else first or second


def op_type(event_name: str) -> str:
    plain = event_name.removeprefix(EVALUATE).replace("::", ".").replace("nccl:", "nccl.")
    return plain.replace("/", "|") or "(unnamed)"


class OpNamer:
    """Names the ops of one step, in the order in which they ran. A repeated name gets a suffix."""

    def __init__(self, *, knows_modules: bool = True) -> None:
        self._outside, self._unknown = (OUTSIDE_MODEL, UNKNOWN_MODULE) if knows_modules else ("", "")
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._taken: set[tuple[str, bool]] = set()

    def name(
        self,
        kind: str,
        phase: int,
        scope: str,
        module: str | None,
        stack: int,
        cause: Named | None = None,
        home: str | None = None,
    ) -> Named:
        """`scope` is the path of the program's own nodes, and `module` is None outside the model.

        `cause` is the forward op of a backward op, or the autograd.Function that ran this one.
        A given `home` takes the place of all of these.
        """
        modules: tuple[str, ...] = () if module is None else (module,)
        is_repeat = phase == _RECOMPUTE
        if home is not None:
            pass
        elif cause and not is_repeat:
            home, modules = cause.stem, cause.modules
            if phase == _BACKWARD:
                stack = cause.stack
        elif phase == _BACKWARD:
            home, modules = self._unknown, ()
        elif cause and module is None:
            home, modules = cause.home, cause.modules
        else:
            home = self.home(phase, scope, module)

        stem = first = f"{home}/{kind}" if home else kind
        while (stem, is_repeat) in self._taken:
            self._counts[first, is_repeat] += 1
            stem = f"{first}_{self._counts[first, is_repeat]}"
        self._taken.add((stem, is_repeat))
        return Named(f"{stem}/recompute" if is_repeat else stem, stem, home, modules, stack)

    def home(self, phase: int, scope: str, module: str | None) -> str:
        if module is None:
            return scope or _HOMES.get(phase, self._outside)
        return join(scope, module)
