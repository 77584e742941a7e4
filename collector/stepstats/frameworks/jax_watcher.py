"""JAX: whether its work outlasts a step, when it catches up, and the programs that its kernels come from."""

import functools
import sys
import time
import weakref
from typing import Any

from stepstats import clock
from stepstats.formats.runlog.rows import BEGAN_BEHIND, ENDED_BEHIND, PACKERS, Section
from stepstats.frameworks.host import Host, Step
from stepstats.patching import CallObserver, Patch
from stepstats.trace.model import Phase

_DRAIN_TIMEOUT_NS = 10_000_000_000
_NEWEST_ARRAYS = 512
# Listing the arrays takes longer the more the program keeps, as with a loss from every step.
_LOOKING_SHARE = 0.005
_SAVED_UP_NS = 10_000_000_000


def is_jax_running() -> bool:
    """Asking JAX anything before it has chosen its devices would make it choose, and take most of a GPU."""
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
    return has_started is not None and bool(has_started())


@functools.cache
def _compile_ns() -> list[int]:
    """A running total, as the only entry. One listener serves all collectors, since not every JAX can remove one."""
    total = [0]

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            total[0] += int(seconds * 1e9)

    sys.modules["jax"].monitoring.register_event_duration_secs_listener(listen)
    return total


class JaxWatcher:
    can_name_ops = False  # The compiled programs name the kernels, in any traced step.
    can_mark_modules = False
    needs_every_step = True  # Any step may leave work running.

    def __init__(self, host: Host) -> None:
        self._host = host
        self._jax: Any = sys.modules["jax"]
        self._pending: weakref.ref[Any] | None = None  # An array that was not ready when we last looked.
        self._outlasted: tuple[int, int] | None = None  # The number and end of the step whose work may be running.
        self._is_waiting = False
        self._paid_at = 0  # When the time spent on looking will have been earned.
        self._known_programs: set[object] = set()
        self._patches: list[Patch] = []
        self._compile_ns = _compile_ns()[0]

    def begin_step(self, step: Step) -> None:
        if self._outlasted and self._is_behind():
            step.flags |= BEGAN_BEHIND
        self._outlasted = None

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None:
        if self._is_behind():
            step.flags |= ENDED_BEHIND
            self._outlasted = step.number, end
            if not self._patches:
                self._watch_waits()
        if (compile_ns := _compile_ns()[0]) != self._compile_ns:
            self._host.journal.note("compiling", step.number, compile_ns - self._compile_ns)
            self._compile_ns = compile_ns
        if self._host.is_tracing():
            self._learn_programs()

    def read_peaks(self, step: Step) -> None:
        """JAX's memory is not tracked."""

    def close(self, *, may_wait: bool) -> None:
        while self._patches:
            self._patches.pop().remove()
        if may_wait and self._outlasted and self._look():
            deadline = clock.now() + _DRAIN_TIMEOUT_NS
            while self._look():
                if clock.now() > deadline:
                    return
                time.sleep(0.0002)
            self._note_catching_up()

    # Looking

    def _is_behind(self) -> bool:
        """Never waits. If looking has cost too much, this is the last answer again."""
        if (start := clock.now()) >= self._paid_at:
            self._look()
            self._paid_at = max(self._paid_at, start - _SAVED_UP_NS) + int((clock.now() - start) / _LOOKING_SHARE)
        return self._pending is not None

    def _look(self) -> bool:
        if not (self._pending and (array := self._pending()) is not None and _is_pending(array)):
            pending = next(filter(_is_pending, self._jax.live_arrays()[:_NEWEST_ARRAYS]), None)
            self._pending = None if pending is None else weakref.ref(pending)  # Holding it would keep its memory.
        return self._pending is not None

    # When the program waits for a result between steps, that shows when the work was done.

    def _watch_waits(self) -> None:
        callbacks = {"before": self._before_wait, "after": self._after_wait}
        array_class = sys.modules["jax._src.array"].ArrayImpl
        self._patches += (CallObserver(owner, "block_until_ready", **callbacks) for owner in (self._jax, array_class))
        self._patches.append(CallObserver(array_class, "item", **callbacks))
        if isinstance(vars(array_class).get("_value"), property):  # Behind float(), print() and device_get().
            self._patches.append(CallObserver(array_class, "_value", **callbacks))

    def _before_wait(self, *_: object) -> None:
        self._is_waiting = self._outlasted is not None and self._is_behind()
        if not self._is_waiting:
            self._outlasted = None

    def _after_wait(self, *_: object) -> None:
        if self._is_waiting and not self._look():
            self._note_catching_up()

    def _note_catching_up(self) -> None:
        outlasted, self._outlasted, self._is_waiting = self._outlasted, None, False
        if outlasted:
            (number, end), now = outlasted, clock.now()
            row = PACKERS[Section.PHASES](end, now, now - end, number, Phase.CATCHING_UP)
            self._host.journal.add(Section.PHASES, row)

    def _learn_programs(self) -> None:
        from stepstats.frameworks.hlo import read_program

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
