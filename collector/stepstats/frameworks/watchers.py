"""Finds the frameworks that the program uses, and keeps their watchers' failures away from it."""

import sys
from collections.abc import Callable
from typing import Protocol

from stepstats import torch_private
from stepstats.frameworks.host import Host, Step


class Watcher(Protocol):
    @property
    def needs_every_step(self) -> bool:
        """Or else it hears only of the steps that are not light."""

    @property
    def can_mark_modules(self) -> bool:
        """Whether a `kernels` step would time the modules, even with no GPU."""

    @property
    def can_name_ops(self) -> bool:
        """Whether an `ops` step would show who launches the kernels."""

    def begin_step(self, step: Step) -> None: ...

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None: ...

    def read_peaks(self, step: Step) -> None: ...

    def close(self, *, may_wait: bool) -> None: ...


class Watchers:
    """The recorder's lock guards this."""

    def __init__(self, host: Host, model: object, *, is_on: bool) -> None:
        self._host, self._model = host, model
        self._active: list[Watcher] = []
        # It also hears of light steps, since any step may leave work running.
        self.of_light_steps: Watcher | None = None
        self._awaited: dict[str, Callable[[], Watcher | None]] = {}
        if is_on:
            self._awaited = {"torch": self._torch, "jax": self._jax, "cupy": self._cupy}

    def find(self) -> None:
        if sys.modules.keys().isdisjoint(self._awaited):
            return
        for name, start in list(self._awaited.items()):
            if name in sys.modules:
                del self._awaited[name]
                try:
                    if watcher := start():
                        self._active.append(watcher)
                    else:
                        self._awaited[name] = start
                except Exception as error:
                    self._host.report_failure(error)

    def need_every_step(self) -> bool:
        return any(watcher.needs_every_step for watcher in self._active)

    def can_mark_modules(self) -> bool:
        return any(watcher.can_mark_modules for watcher in self._active)

    def can_name_ops(self) -> bool:
        return any(watcher.can_name_ops for watcher in self._active)

    def begin_step(self, step: Step) -> None:
        for watcher in self._active:
            try:
                watcher.begin_step(step)
            except Exception as error:
                self._host.report_failure(error)

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None:
        for watcher in self._active:
            try:
                watcher.end_step(step, end, has_failed=has_failed)
            except Exception as error:
                self._host.report_failure(error)

    def read_peaks(self, step: Step) -> None:
        for watcher in self._active:
            watcher.read_peaks(step)

    def close(self, *, may_wait: bool = True) -> None:
        self._awaited, self._model, self.of_light_steps = {}, None, None
        while self._active:
            try:
                self._active.pop().close(may_wait=may_wait)
            except Exception as error:
                self._host.report_failure(error)

    def _torch(self) -> Watcher | None:
        if torch_private.imported_torch() is None:
            return None
        from stepstats.frameworks.pytorch.watcher import TorchWatcher

        model, self._model = self._model, None  # We must not keep it alive.
        return TorchWatcher(self._host, model)

    def _jax(self) -> Watcher | None:
        from stepstats.frameworks.jax_watcher import JaxWatcher, is_jax_running

        self.of_light_steps = JaxWatcher(self._host) if is_jax_running() else None
        return self.of_light_steps

    def _cupy(self) -> Watcher | None:
        from stepstats.frameworks.cupy_watcher import CupyWatcher

        return CupyWatcher(self._host)
