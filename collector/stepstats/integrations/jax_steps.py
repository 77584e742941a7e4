"""Finds the steps of an unchanged JAX script, from its repeated jitted calls.

A step begins with a call that computes gradients, and holds the calls that update the weights. Where it ends is known
from the step before. Until then it stays open, and its end is dated back to its last call.
"""

import multiprocessing
from collections import Counter
from collections.abc import Callable
from threading import get_ident
from typing import Any

from stepstats import clock
from stepstats.formats.runlog.rows import BEGAN_BEHIND, ENDED_BEHIND, PACKERS, Section
from stepstats.frameworks.jax_compiling import jax_compiling
from stepstats.frameworks.jax_results import is_pending, latest_call
from stepstats.frameworks.xla_programs import XlaProgram, xla_note
from stepstats.integrations.finder import Finder
from stepstats.integrations.input_share import InputShare
from stepstats.integrations.jax_calls import watch_jitted_calls
from stepstats.integrations.jax_evaluation import Evaluation
from stepstats.integrations.jax_functions import Function, Role, Shapes
from stepstats.integrations.jax_search import Call, Search
from stepstats.integrations.jax_turns import Turns
from stepstats.trace.model import UNKNOWN, Phase

_REPEATS_OF_A_NEW_LOOP = 64
_STEPS_OF_A_HELPER = 3
_FIRST_NOTE, _NOTE_SPACING = 3, 16  # The programs are noted after 3 steps, 48 steps, and so on, and at the end.
# An Enum's members are slow to look up.
_UNKNOWN, _LEADS, _UPDATES, _EVALUATES, _HELPS = Role


class JaxSteps(Finder):
    def __init__(self, folder: str | None, options: dict[str, Any], is_found_elsewhere: Callable[[], bool]) -> None:
        super().__init__(folder, options, is_found_elsewhere)
        self.thread: int | None = None
        self._compiling = jax_compiling()
        self._search: Search | None = Search()
        self._turns, self._input = Turns(), InputShare(_is_behind)
        self._weights: Shapes = set()  # Empty in a loop that has no gradients.
        self._calls: Counter[Function] = Counter()
        self._steps, self._note_at = 0, _FIRST_NOTE
        self._programs: dict[XlaProgram, float] = {}  # As last noted.
        # Of the call that is running: its start, and how much JAX had compiled by then.
        self._called_at = self._compiled_programs = self._compile_ns = 0
        self._began_behind = False
        self._returned_at = 0  # Of the open step's latest call.
        self._idle_since = 0  # When the loop last finished a step or an evaluation, or 0 if that is not known.
        self._previous: Function | None = None
        self._repeats = 0  # Of that function, outside steps.
        self._evaluation: Evaluation | None = None
        watch_jitted_calls(self)

    # Each call

    def before(self, function: Function, arguments: object) -> None:
        try:
            if self._search:
                self._continue_search(self._search, function, arguments)
            if function.role is _LEADS and not self._search:
                self._lead(function, None)
            elif self._input.is_following and function.role is not _HELPS:
                self._input.stop()
            compiling = self._compiling
            self._compiled_programs, self._compile_ns = compiling.programs, compiling.total_ns
            self._called_at = clock.now()
        except Exception as error:
            self._on_error(error)

    def after(self, function: Function, arguments: object, result: object) -> None:
        if not self.is_listening:
            return
        try:
            now = clock.now()
            has_compiled = self._compiling.programs != self._compiled_programs
            if has_compiled or not function.is_studied:
                function.study(arguments, result, has_compiled=has_compiled)
            if self._search:
                self._keep(self._search, function, arguments, result, now)
                return
            if function.role is _UNKNOWN or (self._repeats >= _REPEATS_OF_A_NEW_LOOP and not self._weights):
                self._give_role(function)
            if function.role is _LEADS or (function.role is _UPDATES and self._turns.open):
                self._calls[function] += 1
                self._previous, self._repeats, self._returned_at = function, 0, now
                latest_call.result = function.sample_of(result)
                if self._turns.add(function):
                    self._end_step(None)
                    self._idle_since = now = clock.now()
                    if now >= self._input.due_at:
                        self._input.follow(now)
            else:
                self._pass_by(function, result, now)
        except Exception as error:
            self._on_error(error)

    def failed(self, error: BaseException) -> None:
        self._turns.end()
        self._driver.end(error)

    def _give_role(self, function: Function) -> None:
        if function.has_backward and not self._weights:  # What seemed to be the loop only prepared for training.
            self._weights = function.weights
            for other in self._calls:
                other.role = _UNKNOWN
            self._end_step(self._returned_at)
            self._calls, self._steps, self._note_at = Counter(), 0, _FIRST_NOTE
        if self._weights:
            function.role = function.role_beside(self._weights)
        elif function.role is not _LEADS:
            function.role = _LEADS if function is self._previous and self._repeats >= _REPEATS_OF_A_NEW_LOOP else _HELPS
        if function.role is _LEADS:
            self._lead(function, self._called_at)

    def _pass_by(self, function: Function, result: object, now: int) -> None:
        """A call that is no part of a step, unless the step goes on after it."""
        self._repeats = self._repeats + 1 if function is self._previous else 0
        self._previous = function
        if self._repeats and self._turns.open and not self._turns.open[-1].awaits_update:
            self._end_step(self._returned_at)
        if function.role is _UPDATES:
            self._turns.forget()
        if function.role is _EVALUATES:
            self._evaluate(function, result, now)
        elif not self._repeats:
            self._calls[function] += 1
        if function.role is not _HELPS:
            self._idle_since = 0

    def _evaluate(self, function: Function, result: object, now: int) -> None:
        is_once_more = function.last_step == self._steps - 1
        function.steps_in_a_row, function.last_step = function.steps_in_a_row + 1 if is_once_more else 0, self._steps
        if function.steps_in_a_row == _STEPS_OF_A_HELPER:  # It is called once in every step, as a teacher is.
            function.role = _HELPS
            self._calls[function] += _STEPS_OF_A_HELPER + 1
            return
        if self._evaluation is None:
            self._evaluation = Evaluation(self._called_at)
            self._driver.end_turn()
        self._evaluation.add(function.sample_of(result), now)

    def _end_evaluation(self) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation:
            evaluation.close()

    # Steps

    def _lead(self, function: Function, start: int | None) -> None:
        if self._evaluation:
            self._end_evaluation()
        if self._turns.open:
            if not self._turns.is_over_before(function):
                return
            self._end_step(self._returned_at)
        wait = UNKNOWN
        if self._idle_since and start is None:
            wait = self._input.wait_between(max(self._idle_since, latest_call.caught_up_at), clock.now())
        if self._input.is_following:
            self._input.stop()
        if self._yields_to_another_collector():
            return
        step = self._driver.begin_at(start)
        if step.flags & BEGAN_BEHIND:
            step.input_wait_ns = 0  # JAX still had work, so the batch came in time.
        elif step.input_wait_ns == UNKNOWN:  # Or else PyTorch's loader has timed itself.
            step.input_wait_ns = wait

    def _end_step(self, end: int | None) -> None:
        if not self._turns.open:
            return
        self._turns.end()
        self._steps += 1
        if self._steps == self._note_at:
            self._note_at *= _NOTE_SPACING
            self._note_programs()
        if end is None:
            self._driver.end()
        else:
            self._idle_since = 0
            self._driver.end_at(end)

    def _note_programs(self) -> None:
        programs = {
            function.program: round(count / self._steps, 2)
            for function, count in self._calls.items()
            if function.program and 100 * count >= self._steps
        }
        if programs != self._programs:
            self._programs = programs
            recorder = self._driver.recorder
            recorder.journal.note("xla", recorder.step_count - 1, xla_note(programs))

    # Before the loop is known

    def _continue_search(self, search: Search, function: Function, arguments: object) -> None:
        if self._yields_to_another_collector():
            return
        self._began_behind = search.is_behind()
        if search.has_updated_weights(function, arguments) or search.is_out_of_patience(function, clock.now()):
            self.thread, since = get_ident(), clock.now()
            self._record_first_steps(search)
            if self._search is None:
                self._note_preparation(since)

    def _keep(self, search: Search, function: Function, arguments: object, result: object, now: int) -> None:
        sample, compile_ns = function.sample_of(result), self._compiling.total_ns - self._compile_ns
        behind = self._began_behind, is_pending(sample())
        search.add(Call(function, get_ident(), self._called_at, now, compile_ns, sample, *behind), arguments, result)

    def _record_first_steps(self, search: Search) -> None:
        if not search.weights and multiprocessing.parent_process():  # A loader's worker.
            self._stand_down()
            return
        if not search.give_roles() or (not search.weights and self._yields_to_pytorch()):
            return
        search.close()
        self._search, self._weights = None, search.weights
        self._start_recording()
        steps: list[list[Call]] = []
        turns = Turns()
        for call in search.calls:
            if call.function.role is _LEADS and (not steps or turns.is_over_before(call.function)):
                turns.end()
                steps.append([])
            if steps and call.function.role in (_LEADS, _UPDATES):
                turns.add(call.function)
                steps[-1].append(call)
            if steps and call.function.role is not _EVALUATES:
                self._calls[call.function] += 1
        self._note_at = len(steps) + _FIRST_NOTE
        for calls in steps:
            self._record_past_step(calls)
        if search.weights:
            search.record_evaluations(search.calls)

    def _record_past_step(self, calls: list[Call]) -> None:
        first, last, recorder = calls[0], calls[-1], self._driver.recorder
        flags = (BEGAN_BEHIND if first.began_behind else 0) | (ENDED_BEHIND if last.ended_behind else 0)
        number = recorder.step_count
        if compile_ns := sum(call.compile_ns for call in calls):
            recorder.journal.note("compiling", number, compile_ns)
        if last.caught_up_at:
            times = last.end, last.caught_up_at, last.caught_up_at - last.end
            recorder.journal.add(Section.PHASES, PACKERS[Section.PHASES](*times, number, Phase.CATCHING_UP))
        recorder.add_past_step(first.start, last.end, flags)
        latest_call.result = last.result
        self._turns.open = [call.function for call in calls]
        self._turns.end()
        self._steps += 1

    # The end

    def _finish(self, error: BaseException | None) -> None:
        self._input.stop()
        if self._search and not self._yields_to_another_collector():
            self._search.wait_for_last_call()
            self._record_first_steps(self._search)
        self._end_step(self._returned_at)
        if self._steps:
            self._note_programs()

    def _stop_listening(self) -> None:
        super()._stop_listening()
        self._input.stop()
        latest_call.result = None
        if self._search:
            self._search.close()

    def _stand_down(self) -> None:
        self._end_evaluation()
        self._driver.stop()  # First, since it waits for the latest call's result.
        self._stop_listening()


def _is_behind() -> bool:
    return latest_call.result is not None and is_pending(latest_call.result())
