"""The part of `stepstats run` that is inside each of the script's processes. It loads nothing until PyTorch is."""

import atexit
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SETTINGS_VARIABLE = "STEPSTATS_RUN"
PREFIX_VARIABLE = "STEPSTATS_PREFIX"
STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")

_FOLDER_SECONDS = 5


def start() -> None:
    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    found: list[Any] = []

    def find_steps() -> None:
        from stepstats.integrations.found_steps import FoundSteps

        found.append(FoundSteps(settings["folder"], settings["options"]))

    def finish() -> None:
        if os.getpid() == settings["summary_pid"] and not any(each.leaves_no_summary for each in found):
            _show_summary(settings["folder"])

    sys.meta_path.insert(0, _ImportWatch("torch", find_steps))
    atexit.register(finish)  # Now, so that it runs after the script's own.


def _show_summary(folder: str) -> None:
    """In a process of its own, since this one is shutting down, and may be short of memory."""
    if not _answers(folder):
        print(f"stepstats: {folder} does not answer, so there is no summary", file=sys.stderr)
        return
    if not (os.path.isdir(folder) and os.listdir(folder)):
        print("stepstats: no PyTorch training step was found; see StepStatsCollector for other loops", file=sys.stderr)
        return
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    environment = {name: value for name, value in os.environ.items() if name != PREFIX_VARIABLE}
    os.write(2, b"\n")
    subprocess.run(
        [sys.executable, "-m", "stepstats", "summary", folder], cwd=root, env=environment, stdout=2, check=False
    )


def _answers(folder: str) -> bool:
    """A folder that hangs must not keep the job from exiting, so another process finds that out."""
    probe = subprocess.Popen(
        [sys.executable, "-S", "-c", "import os, sys; os.stat(sys.argv[1]); os.listdir(sys.argv[1])", folder],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        probe.wait(_FOLDER_SECONDS)
    except subprocess.TimeoutExpired:
        probe.kill()
        return False
    return True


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
