"""The part of `stepstats run` that is inside each of the script's processes. It loads nothing until a framework is."""

import atexit
import os
import sys
from typing import Any

from stepstats.integrations.run_folder import show_summary
from stepstats.patching import ImportWatch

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

    wanted = {"torch": find_steps, "jax": find_jax_steps, "cupy": find_cupy_steps, "orbax.checkpoint": time_orbax}
    ImportWatch(wanted, _report)
    atexit.register(finish)  # Now, so that it runs after the script's own.


def _report(error: Exception) -> None:
    print(f"stepstats: this process is not recorded: {error!r}", file=sys.stderr)
