"""Observes calls to another library's function, for the few things that offer no hook."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


class CallObserver:
    """Calls `before` and `after` with the arguments of each call. Neither can change or fail that call."""

    def __init__(
        self,
        owner: Any,
        name: str,
        *,
        before: Callable[..., None] | None = None,
        after: Callable[..., None] | None = None,
    ) -> None:
        original = getattr(owner, name)
        callbacks = {"before": before, "after": after}

        def notify(moment: str, args: tuple[Any, ...]) -> None:
            if (callback := callbacks.get(moment)) is not None:
                with contextlib.suppress(Exception):
                    callback(*args)

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            notify("before", args)
            try:
                return original(*args, **kwargs)
            finally:
                notify("after", args)

        self._owner, self._name, self._original, self._observed = owner, name, original, observed
        self._callbacks = callbacks
        setattr(owner, name, observed)

    def remove(self) -> None:
        """If someone has since wrapped our wrapper, it stays in place and only passes calls on."""
        self._callbacks.clear()
        if getattr(self._owner, self._name) is self._observed:
            setattr(self._owner, self._name, self._original)
