"""Notes each recompilation with its reason and its line, and the lines at which torch.compile breaks a graph."""

import contextlib
from collections.abc import Callable
from typing import Any

from stepstats import torch_private, torch_private_state
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.own_lines import running_lines
from stepstats.frameworks.pytorch.causes import reasons
from stepstats.frameworks.pytorch.causes.probe import Probe
from stepstats.trace.cause_notes import Frames, GraphBreakNote, RecompileNote
from stepstats.trace.model import NO_STEP
from stepstats.trace.own_code import is_own_file

_MOST_RECOMPILATIONS = 512
_MOST_GRAPH_BREAKS = 32


class CompilationProbe(Probe):
    def __init__(self, host: Host, on_start: Callable[[], None]) -> None:
        """`on_start` is called before anything is compiled."""
        super().__init__(host)
        self._on_start = on_start
        self._callers: dict[str, tuple[int, Frames]] = {}  # By compilation: the step, and the program's stack.
        self._noted_until_us = max((each.began_us for each in torch_private_state.compilations()), default=0)
        self._compile_ns = self._recompilations = self._breaks_read = 0
        self._breaks: dict[tuple[str, int], GraphBreakNote] = {}

    def begin_step(self, step: Step) -> None:
        if self._on_compile_start not in (callbacks := torch_private_state.compile_start_callbacks()):
            callbacks.append(self._on_compile_start)

    def end_step(self, step: Step, *, has_failed: bool) -> None:
        self._note_news()

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            torch_private_state.compile_start_callbacks().remove(self._on_compile_start)
        self._note_news()

    def _on_compile_start(self, *arguments: Any) -> None:
        try:
            self._on_start()
            self._note_news()  # Now, since one step can compile more functions than PyTorch keeps figures for.
            if arguments and self._recompilations < _MOST_RECOMPILATIONS:
                self._callers[str(arguments[0].compile_id)] = self._host.steps_begun() - 1, running_lines()
        except Exception as error:
            self._host.report_failure(error)

    def _note_news(self) -> None:
        if (compile_ns := torch_private.compile_ns()) != self._compile_ns:
            self._compile_ns = compile_ns
            self._note_recompilations()
            self._note_graph_breaks()

    def _note_recompilations(self) -> None:
        for each in torch_private_state.compilations():
            if each.began_us <= self._noted_until_us or self._recompilations == _MOST_RECOMPILATIONS:
                continue
            self._noted_until_us, self._recompilations = each.began_us, self._recompilations + 1
            step, callers = self._callers.pop(each.id, (self._host.steps_begun() - 1, []))
            cause, reason = reasons.recompile_reason(each.reason)
            callers = [(file, line, reasons.plain_function(function)) for file, line, function in callers]
            note: RecompileNote = {
                "compile_id": each.id,
                "cause": cause,
                "reason": reason,
                "duration_ns": each.duration_ns,
                "hit_limit": each.was_refused,
                "stack": reasons.guarded_lines(each.reason) + callers,
            }
            self._host.journal.note("recompile", step, note)

    def _note_graph_breaks(self) -> None:
        """Only those at the program's own lines, since it cannot change a library's."""
        breaks, known = torch_private_state.graph_breaks(), len(self._breaks)
        for each in breaks[self._breaks_read if self._breaks_read <= len(breaks) else 0 :]:
            calls = [call for call in reversed(each.user_stack) if is_own_file(call.filename)]
            if calls and calls[0] is each.user_stack[-1] and len(self._breaks) < _MOST_GRAPH_BREAKS:
                stack = [(call.filename, call.lineno or 0, reasons.plain_function(call.name)) for call in calls]
                self._breaks.setdefault(
                    stack[0][:2], {"reason": reasons.graph_break_reason(each.reason), "stack": stack}
                )
        self._breaks_read = len(breaks)
        if len(self._breaks) > known:
            self._host.journal.note("graph_breaks", NO_STEP, list(self._breaks.values()))
