"""The dispatch mode, and what it knows of each type of op."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

from stepstats import torch_private
from stepstats.frameworks.pytorch.flops import Formula, formula_for
from stepstats.frameworks.pytorch.hooks import hooks

_IGNORED_NAMESPACES = ("profiler", "prim")


@dataclass(frozen=True, slots=True)
class OpType:
    name: str
    formula: Formula | None = None
    written_arguments: tuple[tuple[int, str], ...] = ()
    collective_arguments: list[str] | None = None
    is_passing: bool = False
    is_ignored: bool = False


class Observer(Protocol):
    def dispatch(self, kind: OpType, function: Any, types: Any, args: Any, kwargs: Any) -> Any: ...


def new_mode(dispatch: torch_private.Dispatch, observer: Observer) -> Any:
    """Once its `observer` is None, it only passes ops on."""
    mode = _mode_class(dispatch.mode_class)()
    mode.observer, mode.dispatch, mode.known = observer, dispatch, {}
    return mode


@functools.cache
def _mode_class(base: type) -> Any:
    class Mode(base):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

    # Set afterwards, or PyTorch would wrap it in something that imports the compiler, which takes seconds.
    Mode.__torch_dispatch__ = _on_op
    torch_private.Dynamo().never_compile(_on_op)
    return Mode


def _on_op(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    compiler = hooks.switch_compiler(None)
    try:
        kind, as_without_mode = mode.known.get(id(function)) or _meet(mode, function)
        with as_without_mode():
            if mode.observer is None or kind.is_ignored:
                return function(*args, **(kwargs or {}))
            return mode.observer.dispatch(kind, function, types, args, kwargs or {})
    finally:
        if compiler is not None:
            hooks.switch_compiler(compiler)


def _meet(mode: Any, function: Any) -> tuple[OpType, Any]:
    dispatch: torch_private.Dispatch = mode.dispatch
    if not isinstance(function, dispatch.op_class):  # A higher-order op, such as cond.
        kind = OpType(f"higher_order.{function.name()}")
    else:
        name = str(function.overloadpacket)
        is_collective = function.namespace in torch_private.COLLECTIVE_NAMESPACES
        kind = OpType(
            name,
            formula_for(function, name),
            tuple(dispatch.written_arguments(function)),
            dispatch.argument_names(function) if is_collective else None,
            is_passing=name in torch_private.PASSING_OPS,
            is_ignored=function.namespace in _IGNORED_NAMESPACES,
        )
    mode.known[id(function)] = found = kind, dispatch.surroundings_of(function)  # PyTorch keeps its ops for ever.
    return found
