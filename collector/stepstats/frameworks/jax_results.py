"""Whether JAX's results are ready, and when the program waits for them. Only at exit do we wait ourselves."""

import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar

from stepstats.patching import CallObserver, Patch

_LONGEST_WAIT_SECONDS = 10

Sample = Callable[[], Any]  # Gives one array of a call's result, or None.


class LatestCall:
    """Under `stepstats run`, the finder of steps and the watcher tell each other these."""

    result: Sample | None = None  # Of the step's last call, so that no search is needed.
    caught_up_at = 0  # When a wait last showed that a step's work was done.


latest_call = LatestCall()


def is_pending(array: Any) -> bool:
    try:
        return array is not None and not array.is_ready()
    except RuntimeError:  # It was donated to a later call.
        return False


def wait_at_exit(is_behind: Callable[[], bool]) -> bool:
    """Returns whether JAX caught up in time."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while is_behind():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0002)
    return True


def no_array() -> None:
    return None


class WaitWatch:
    """Calls `before` and `after` around each of the program's waits. All watches share one set of patches."""

    _watches: ClassVar[tuple["WaitWatch", ...]] = ()
    _patches: ClassVar[list[Patch]] = []

    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        self._before, self._after = before, after
        WaitWatch._watches += (self,)
        if not self._patches:
            array_class = sys.modules["jax._src.array"].ArrayImpl
            places = [(owner, "block_until_ready") for owner in (sys.modules["jax"], array_class)]
            places.append((array_class, "item"))
            if isinstance(vars(array_class).get("_value"), property):  # Behind float(), print() and device_get().
                places.append((array_class, "_value"))
            self._patches.extend(CallObserver(*each, before=self._all_before, after=self._all_after) for each in places)

    def remove(self) -> None:
        WaitWatch._watches = tuple(each for each in self._watches if each is not self)
        while self._patches and not self._watches:
            self._patches.pop().remove()

    @classmethod
    def _all_before(cls, *_: object) -> None:
        for watch in cls._watches:
            watch._before()

    @classmethod
    def _all_after(cls, *_: object) -> None:
        for watch in cls._watches:
            watch._after()
