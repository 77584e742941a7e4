"""Observes calls to another library's function, for the few things that offer no hook."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patch:
    """Replaces an attribute of a class or module. If someone then wraps ours, it stays, and must only pass calls on."""

    def __init__(self, owner: Any, name: str, replacement: object) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self._replacement:
            if self._original is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._original)


class CallObserver(Patch):
    """Calls `before` and `after` with the arguments of each call. Neither can change or fail that call."""

    def __init__(
        self,
        owner: Any,
        name: str,
        *,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
    ) -> None:
        attribute = getattr(owner, name)
        original: Any = attribute.fget if isinstance(attribute, property) else attribute
        callbacks = {"before": before, "after": after}

        def notify(moment: str, args: tuple[Any, ...]) -> None:
            if (callback := callbacks.get(moment)) is not None:
                try:  # noqa: SIM105 - suppress() costs three more calls, and some of these are in every step.
                    callback(*args)
                except Exception:
                    pass

        def observed(*args: Any, **kwargs: Any) -> Any:
            notify("before", args)
            try:
                return original(*args, **kwargs)
            finally:
                notify("after", args)

        with contextlib.suppress(TypeError):  # Not every method that is written in C++ has a name to copy.
            functools.update_wrapper(observed, original)
        self._callbacks = callbacks
        super().__init__(owner, name, property(observed) if isinstance(attribute, property) else observed)

    def remove(self) -> None:
        self._callbacks.clear()
        super().remove()


class ImportWatch:
    """Calls a function for each of some modules: now if it has been imported, and else as soon as it has."""

    def __init__(self, wanted: Mapping[str, Callable[[], None]], on_error: Callable[[Exception], None]) -> None:
        self._wanted, self._on_error = dict(wanted), on_error
        sys.meta_path.insert(0, self)
        for name in wanted:
            if name in sys.modules:
                self._notify(name)

    def remove(self) -> None:
        self._wanted.clear()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]  # An import may be going through it.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._wanted:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                patch.remove()
                execute(module)
                if module.__name__ == name:
                    self._notify(name)

            patch = Patch(spec.loader, "exec_module", exec_module)
        return spec

    def _notify(self, name: str) -> None:
        try:
            if then := self._wanted.pop(name, None):
                then()
        except Exception as error:
            self._on_error(error)
