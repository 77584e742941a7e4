"""What the finders of JAX's and CuPy's steps share. They record a loop's first steps late, once it is known."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any

from stepstats import clock, torch_private
from stepstats.formats.runlog.journal import logger
from stepstats.formats.runlog.rows import PACKERS, PREPARING, Section
from stepstats.integrations.driver import StepDriver
from stepstats.record.collector import StepStatsCollector
from stepstats.record.frames import StepState
from stepstats.record.recorder import Recorder, open_recorders


class DatedSteps(StepDriver):
    """Steps whose start or end may be in the past."""

    @property
    def recorder(self) -> Recorder:
        return self.start()._recorder

    def begin_at(self, start: int | None) -> StepState:
        self.begin()
        assert self._step is not None
        state = self._step._step
        if start is not None and state.is_open:
            state.start = start
        return state

    def end_at(self, end: int) -> None:
        if self._step is not None:
            self.recorder.end_step(self._step, end, None)
        self.end()


class Finder:
    def __init__(self, folder: str | None, options: dict[str, Any], is_found_elsewhere: Callable[[], bool]) -> None:
        """`is_found_elsewhere` says whether the finder of another framework is recording this process."""
        self.leaves_no_summary = False  # The script has its own collector, or our log could not be saved.
        self.is_listening = True
        self._driver = DatedSteps(folder, options, follows_turns=True)
        self._is_found_elsewhere = is_found_elsewhere
        self._pid = os.getpid()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._stop_listening)

    @property
    def collector(self) -> StepStatsCollector | None:
        return self._driver.collector

    def _start_recording(self) -> None:
        self._driver.start()
        atexit.register(self._close)  # Again: after the collector's own, and so before it.

    def _note_preparation(self, since: int) -> None:
        """Starting to record takes a while, which is no part of the job's turn."""
        recorder, now = self._driver.recorder, clock.now()
        recorder.journal.add(
            Section.PHASES, PACKERS[Section.PHASES](since, now, now - since, recorder.step_count, PREPARING)
        )

    def _yields_to_another_collector(self) -> bool:
        if len(open_recorders) <= (self._driver.collector is not None):
            return False
        if self._driver.collector is not None or not self._is_found_elsewhere():
            logger.warning("stepstats: the script has a collector of its own, so `stepstats run` leaves it to that")
            self.leaves_no_summary = True
        self._stand_down()
        return True

    def _yields_to_pytorch(self) -> bool:
        """A loop with no gradients may only serve PyTorch's training, as a simulator does."""
        if torch_private.imported_torch() is None or not torch_private.any_optimizer_exists():
            return False
        self._stand_down()
        return True

    def _on_error(self, error: Exception) -> None:
        logger.debug("internal error", exc_info=error)
        logger.warning("stepstats: internal error, so no more steps are recorded: %r", error)
        self._stand_down()

    def _finish(self, error: BaseException | None) -> None:
        """Records what is left when the process exits."""
        raise NotImplementedError

    def _stop_listening(self) -> None:
        self.is_listening = False

    def _stand_down(self) -> None:
        self._stop_listening()
        self._driver.stop()

    def _close(self) -> None:
        self.close(getattr(sys, "last_value", None))  # That is set if nothing caught an exception.

    def close(self, error: BaseException | None) -> None:
        atexit.unregister(self._close)
        if os.getpid() != self._pid:
            return
        try:
            if self.is_listening:
                self._finish(error)
        except Exception as failure:
            self._on_error(failure)
        self._stand_down()
        self.leaves_no_summary |= self._driver.has_unsaved_records
