"""CuPy: names launches for the line of the program that made them.

CuPy has no hook for its operations, and operators such as `+` reach it unseen by a profile function.
So an `ops` step traces the program's lines, and keeps those during which something was launched.
"""

import functools
import sys
import threading
from ctypes import c_size_t
from types import CodeType, FrameType
from typing import Any

import numpy as np

from stepstats import clock, torch_private
from stepstats.cuda.pools import device_pool_use, imported_cupy
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.frameworks.host import Host, Step
from stepstats.frameworks.jax_watcher import is_jax_running
from stepstats.frameworks.phases import PhaseTimer
from stepstats.frameworks.stacks import Stacks, is_python_or_ours
from stepstats.trace.kernel_maps import ObservedOps
from stepstats.trace.model import LINE_OP, Level, NodeInfo
from stepstats.trace.table import Table

_LIBRARIES = frozenset({"cupy", "cupyx", "cupy_backends", "cuda", "numpy", "scipy", "nvmath"})
_MAX_EVENTS = 100_000  # Tracing them takes about a second.
_SPAN = np.dtype([("start", "i8"), ("end", "i8"), ("ident", "u4"), ("node", "i8")])


class CupyWatcher:
    needs_every_step = can_mark_modules = False

    def __init__(self, host: Host) -> None:
        self._host = host
        self._stacks = Stacks(host.journal)
        self._tracer: _LineTracer | None = None

    @property
    def can_name_ops(self) -> bool:
        """We import CuPy ourselves, so only its pool shows that the program uses it."""
        torch, cupy = torch_private.imported_torch(), imported_cupy()
        if cupy is None or is_jax_running() or (torch is not None and torch.cuda.is_initialized()):
            return False
        return self._host.has_gpu_context() and device_pool_use(cupy)[1] > 0

    def begin_step(self, step: Step) -> None:
        if step.level is not Level.OPS or self._tracer or not self.can_name_ops:
            return
        if sys.gettrace() is not None:
            message = "a debugger or coverage tool is tracing Python, so CuPy's kernels are not named for their lines"
            self._host.journal.report("lines", message)
        elif (counter := self._host.launch_counter()) is not None:
            self._tracer = _LineTracer(self._host, step, counter, self._stacks)
            self._tracer.start()

    def end_step(self, step: Step, end: int, *, has_failed: bool) -> None:
        if (tracer := self._tracer) and tracer.step is step:
            self._tracer = None
            tracer.stop()
            tracer.write()

    def read_peaks(self, step: Step) -> None:
        """The recorder reads CuPy's pool itself."""

    def close(self, *, may_wait: bool) -> None:
        if self._tracer:
            self._tracer.stop()


class _LineTracer:
    """Launches inside the program's own nodes have names already, and are left to those."""

    def __init__(self, host: Host, step: Step, counter: c_size_t, stacks: Stacks) -> None:
        self.step = step
        self._host, self._counter, self._stacks = host, counter, stacks
        self._within = host.open_path()
        self._ident = threading.get_ident()
        self._is_program: dict[int, bool] = {}
        self._events_left, self._is_cut_short = _MAX_EVENTS, False
        self._launches, self._since = counter.value, clock.now()
        self._line: tuple[FrameType, int] | None = None  # The one that is running, by its offset.
        self._spans: list[tuple[int, int, tuple[int, ...]]] = []

    def start(self) -> None:
        frame: FrameType | None = sys._getframe()
        while frame:
            if self._belongs_to_program(frame):
                frame.f_trace = self._on_event
                self._line = self._line or (frame, frame.f_lasti)  # A step that we find begins within a line.
            frame = frame.f_back
        sys.settrace(self._on_event)

    def stop(self) -> None:
        """Another thread's hook cannot be taken off from here. It does that itself when it is next called."""
        self._events_left = 0
        if threading.get_ident() == self._ident:
            if sys.gettrace() == self._on_event:
                sys.settrace(None)
            self._end_line(None)
            frame: FrameType | None = sys._getframe()
            while frame:
                if frame.f_trace == self._on_event:
                    frame.f_trace = None
                frame = frame.f_back
        self._line = None

    def write(self) -> None:
        if self._is_cut_short:
            message = f"a step ran over {_MAX_EVENTS:,} lines and calls; CuPy's later kernels are not named"
            self._host.journal.report("lines", message)
        journal, step, ident = self._host.journal, self.step, self._ident & 0xFFFFFFFF
        node_of = functools.cache(self._node)
        rows = [(start, end, ident, node_of(stack)) for start, end, stack in self._spans]
        pack = PACKERS[Section.SPANS]
        for start, end, _, node in rows:
            journal.spans.extend(pack(start, end, end - start, step.number, node, step.thread, step.task))
        self._host.learn_names(
            step.number, ObservedOps(Table.from_tuples(_SPAN, rows), PhaseTimer().table(step.number))
        )

    def _node(self, stack: tuple[int, ...]) -> int:
        journal = self._host.journal
        stack_id = self._stacks.id_of(stack)
        line = journal.names.stacks[stack_id][-1]
        parts = self._within, line.function.replace(".<locals>", ""), f"line {line.line}"
        return journal.node_id(NodeInfo("/".join(filter(None, parts)), LINE_OP, within=self._within, stack=stack_id))

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        try:
            self._events_left -= 1
            if self._events_left < 0:
                self._is_cut_short = True
                self.stop()
                return None
            if event == "call":
                return self._on_event if self._is_unnamed() and self._belongs_to_program(frame) else None
            if event != "exception":
                self._end_line(frame if event == "line" else self._caller(frame))
        except Exception as error:  # It would surface in the program.
            self._events_left = 0
            self._host.report_failure(error)
        return self._on_event

    def _end_line(self, following: FrameType | None) -> None:
        now = clock.now()
        if self._counter.value != self._launches:
            self._launches = self._counter.value
            if self._line:
                frame, offset = self._line
                stack = [id(frame.f_code), offset]
                while caller := self._caller(frame):
                    stack += id(caller.f_code), caller.f_lasti
                    frame = caller
                self._spans.append((self._since, now, tuple(stack)))
        self._line = (following, following.f_lasti) if following and self._is_unnamed() else None
        self._since = clock.now()

    def _is_unnamed(self) -> bool:
        return self._host.open_path() == self._within

    def _caller(self, frame: FrameType) -> FrameType | None:
        caller = frame.f_back
        while caller and not self._belongs_to_program(caller):
            caller = caller.f_back
        return caller

    def _belongs_to_program(self, frame: FrameType) -> bool:
        code: CodeType = frame.f_code
        if (known := self._is_program.get(id(code))) is None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            known = self._is_program[id(code)] = package not in _LIBRARIES and not is_python_or_ours(code.co_filename)
            self._stacks.codes[id(code)] = code
        return known
