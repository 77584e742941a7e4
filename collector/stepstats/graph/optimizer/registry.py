"""The passes by name: the built-in ones, and those that a program registers."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from stepstats.errors import InputError
from stepstats.graph.model import Graph
from stepstats.graph.optimizer.builtin import ALIASES, BUILT_IN
from stepstats.graph.optimizer.passes import Context, Pass

_Factory = Callable[..., Pass]
_Registered = TypeVar("_Registered", bound=Callable[..., Any])
_REGISTRY: dict[str, _Factory] = {}


def register_pass(name: str, *, replace: bool = False) -> Callable[[_Registered], _Registered]:
    """Return a decorator that registers your own pass.

    Decorate a subclass of `Pass`, or a function `(graph, context, **parameters)`.

    Args:
        name: The name by which `OptimizerConfig` selects the pass.
        replace: Whether to replace a registered pass that has this name.

    Raises:
        ValueError: The name is taken.
    """

    def register(target: _Registered) -> _Registered:
        if name in BUILT_IN or name in ALIASES or (name in _REGISTRY and not replace):
            raise ValueError(f"there is already a pass named {name}")
        _REGISTRY[name] = target if isinstance(target, type) else functools.partial(FunctionPass, target)
        return target

    return register


def pass_names() -> list[str]:
    """Return the names of the built-in passes in their default order, and then those of the registered passes."""
    return [*BUILT_IN, *_REGISTRY]


def make_pass(name: str, parameters: Mapping[str, Any]) -> Pass:
    try:
        return (BUILT_IN.get(name) or _REGISTRY[name])(**parameters)
    except (TypeError, ValueError) as error:
        raise InputError(f"the parameters of the pass {name} are wrong: {error}") from error


class FunctionPass(Pass):
    def __init__(self, function: Callable[..., Graph | None], /, **parameters: Any) -> None:
        inspect.signature(function).bind(None, None, **parameters)
        self._function, self._parameters = function, parameters

    def run(self, graph: Graph, context: Context) -> Graph | None:
        return self._function(graph, context, **self._parameters)
