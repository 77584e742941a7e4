"""Which passes run, with what parameters, and for how long."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepstats.errors import InputError
from stepstats.graph.optimizer.builtin import ALIASES, BUILT_IN
from stepstats.graph.optimizer.registry import pass_names


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """Says which passes the optimizer runs, with what parameters, and for how long.

    By default, every built-in pass runs, and then the `custom` ones. An unknown name of a pass raises InputError.
    """

    pruning: bool = True
    implementation_selection: bool = True
    function_inlining: bool = True
    common_subexpressions: bool = True
    constant_folding: bool = True
    arithmetic: bool = True
    dependency: bool = True
    custom: Sequence[str] = ()  # Registered passes, to run after the others.
    passes: Sequence[str] | None = None  # The whole list in its order, instead of all the above.
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # The key is a pass's name.

    max_iterations: int = 10  # The optimizer stops sooner when an iteration changes nothing.
    min_graph_nodes: int = 4  # A smaller graph, or function, is left as it is.
    timeout_s: float | None = None  # After that, the result is the graph as the last whole pass left it.
    optimize_functions: bool = True
    fail_on_errors: bool = False  # Raise where a pass fails or time runs out, instead of reporting it.
    tolerance: float = 0.02  # A measurement counts as slower only by more than this share.

    def __post_init__(self) -> None:
        if self.passes is not None and (self.custom or not all(getattr(self, name) for name in BUILT_IN)):
            raise InputError("give either a list of passes, or toggles and custom passes")
        if isinstance(self.passes, str) or isinstance(self.custom, str):
            raise InputError("the names of passes go in a list")
        if self.max_iterations < 1 or not self.tolerance >= 0 or not (self.timeout_s is None or self.timeout_s >= 0):
            raise InputError("max_iterations must be at least 1, and the timeout and the tolerance at least 0")
        if unused := {*map(full_name, self.parameters)} - {*self.order()}:
            raise InputError(f"there are parameters for the pass {min(unused)}, which does not run")

    def order(self) -> list[str]:
        """Return the names of the passes that will run, in order."""
        default = [*(name for name in BUILT_IN if getattr(self, name)), *self.custom]
        return [full_name(name) for name in (default if self.passes is None else self.passes)]

    def parameters_of(self, name: str) -> dict[str, Any]:
        """Return the parameters for the pass called `name`."""
        given = (values for key, values in self.parameters.items() if full_name(key) == name)
        return {key: value for values in given for key, value in values.items()}


def full_name(name: str) -> str:
    """Grappler's names are accepted too."""
    known = pass_names()
    if (name := ALIASES.get(name, name)) not in known:
        close = difflib.get_close_matches(name, [*known, *ALIASES], 1)
        hint = f"did you mean {close[0]}?" if close else f"the passes are {', '.join(known)}"
        raise InputError(f"there is no pass named {name!r}: {hint}")
    return name
