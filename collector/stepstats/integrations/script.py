"""The part of `stepstats run` that is inside each of the script's processes. It loads nothing until a framework is."""

import atexit
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stepstats.integrations.run_folder import show_summary

STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")


def start(settings: dict[str, Any]) -> None:
    found: list[Any] = []

    def find_steps() -> None:
        from stepstats.integrations.found_steps import FoundSteps
        from stepstats.record.ptracer import allow_daemon_of_run

        allow_daemon_of_run()
        found.append(FoundSteps(settings["folder"], settings["options"]))

    def is_found() -> bool:
        return any(each._driver.collector for each in found)

    def find_jax_steps() -> None:
        from stepstats.integrations.jax_steps import JaxSteps

        found.append(JaxSteps(settings["folder"], settings["options"], is_found))

    def find_cupy_steps() -> None:
        from stepstats.integrations.cupy_steps import CupySteps
        from stepstats.record.recorder import open_recorders

        if not open_recorders:  # A collector imports CuPy for its own use.
            found.append(CupySteps(settings["folder"], settings["options"], is_found))

    def time_orbax() -> None:
        from stepstats.frameworks.orbax_saves import watch_orbax

        watch_orbax()

    def finish() -> None:
        if os.getpid() == settings["summary_pid"] and not any(each.leaves_no_summary for each in found):
            show_summary(settings)

    sys.meta_path.insert(0, _ImportWatch("torch", find_steps))
    sys.meta_path.insert(0, _ImportWatch("jax", find_jax_steps))
    sys.meta_path.insert(0, _ImportWatch("cupy", find_cupy_steps))
    sys.meta_path.insert(0, _ImportWatch("orbax.checkpoint", time_orbax))
    atexit.register(finish)  # Now, so that it runs after the script's own.


class _ImportWatch:
    """Calls `then` as soon as a module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                try:
                    self._then()
                except Exception as error:
                    print(f"stepstats: this process is not recorded: {error!r}", file=sys.stderr)

            loader.exec_module = exec_module
        return spec
