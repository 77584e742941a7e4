"""JAX: whether its work outlasts a step, and the programs that its kernels come from."""

import sys
import time
import weakref
from typing import Any

from collector import clock
from collector.formats.runlog.rows import BEGAN_BEHIND, ENDED_BEHIND
from collector.frameworks.host import Host, Step
from collector.trace.model import NO_STEP

_DRAIN_TIMEOUT_NS = 10_000_000_000


def is_jax_running() -> bool:
    """Asking JAX anything before it has chosen its devices would make it choose, and take most of a GPU."""
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    return has_started is not None and bool(has_started())


class JaxWatcher:
    can_name_ops = False  # The compiled programs name the kernels, in any traced step.

    def __init__(self, host: Host) -> None:
        self._host = host
        self._jax: Any = sys.modules["jax"]
        self._pending: weakref.ref[Any] | None = None  # An array that was not ready when we last looked.
        self._known_programs: set[object] = set()

    def begin_step(self, step: Step) -> None:
        if self._pending and self._is_behind():
            step.flags |= BEGAN_BEHIND

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None:
        if self._is_behind():
            step.flags |= ENDED_BEHIND
        if self._host.is_tracing():
            self._learn_programs()

    def close(self, *, may_wait: bool) -> None:
        if not (may_wait and self._pending):
            return
        deadline = clock.now() + _DRAIN_TIMEOUT_NS
        while (now := clock.now()) < deadline:
            if not self._is_behind():
                self._host.journal.note("caught_up", NO_STEP, now)
                return
            time.sleep(0.0002)

    def _is_behind(self) -> bool:
        """Never waits. Holding the array itself would keep its memory."""
        if self._pending and (array := self._pending()) is not None and _is_pending(array):
            return True
        pending = next(filter(_is_pending, self._jax.live_arrays()), None)
        self._pending = None if pending is None else weakref.ref(pending)
        return pending is not None

    def _learn_programs(self) -> None:
        from collector.frameworks.hlo import read_program

        journal = self._host.journal
        for executable in self._jax.devices()[0].client.live_executables():
            if (key := executable.fingerprint or id(executable)) not in self._known_programs:
                self._known_programs.add(key)
                for module in executable.hlo_modules():
                    program = read_program(module.to_string(), journal.node_id)
                    if len(program.nodes) > 1 and program not in journal.names.programs.values():
                        journal.add_sequence(program)


def _is_pending(array: Any) -> bool:
    try:
        return not array.is_ready()
    except RuntimeError:  # It was donated to a later call.
        return False
