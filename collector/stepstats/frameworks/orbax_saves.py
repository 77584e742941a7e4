"""The time for which Orbax's saves hold up the loop. What it writes in the background costs the loop nothing."""

import functools
import sys
import threading
from typing import Any

from stepstats import clock
from stepstats.frameworks import activities
from stepstats.frameworks.jax_results import latest_call
from stepstats.patching import CallObserver
from stepstats.trace.activities import CHECKPOINT

# A manager is asked to save in every step, and mostly answers that it is not yet time.
_SHORTEST_SAVE_NS = 1_000_000
_CLASSES = "CheckpointManager", "Checkpointer", "AsyncCheckpointer", "StandardCheckpointer"
_WAITS = "wait", "wait_until_finished", "close"


class _Calls(threading.local):
    depth = start = 0


_calls = _Calls()


def is_orbax_imported() -> bool:
    return all(hasattr(sys.modules.get("orbax.checkpoint"), name) for name in _CLASSES)


@functools.cache
def watch_orbax() -> None:
    """For the rest of the process."""
    owners: list[Any] = [getattr(sys.modules["orbax.checkpoint"], name) for name in _CLASSES]
    if new_interface := sys.modules.get("orbax.checkpoint.experimental.v1"):
        owners += new_interface, new_interface.training.Checkpointer
    for owner in owners:
        for name, function in list(vars(owner).items()):
            if callable(function) and (name.startswith("save") or name in _WAITS):
                CallObserver(owner, name, before=_before, after=_after)


def _before(*_: object) -> None:
    if not _calls.depth:
        _calls.start = clock.now()
    _calls.depth += 1


def _after(*_: object) -> None:
    _calls.depth -= 1
    start = max(_calls.start, latest_call.caught_up_at)  # A save first waits for the steps that JAX still has to run.
    if not _calls.depth and clock.now() - start >= _SHORTEST_SAVE_NS:
        activities.record(CHECKPOINT, start)
