"""The daemon's samples of Python stacks and of the CPU: their rows, and the tree of calls that they refer to."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepstats.trace.table import Table


class Role(enum.IntEnum):
    """Whose stack a row holds. Only the rows of TIMED say when it was seen. The others add up a few seconds."""

    TIMED = 0  # The main thread had this stack at `time`, and was not seen with another for `span_us`.
    MAIN = 1  # The main thread again, with how much of the time it ran, and how much it held the GIL.
    THREAD = 2  # Another thread of the job.
    WORKER = 3  # The main thread of a process that the job started.


class Call(NamedTuple):
    """One frame of a stack. A stack is known by the id of its innermost call."""

    caller: int  # A lower id, or 0 for the outermost call.
    file: str
    line: int
    function: str
    # For a line of the user's: a well-known function that it calls, such as "gc.collect"; or else "loop" if it is in a
    # loop that is not the training loop.
    callee: str = ""


CALL = np.dtype([(name, "<u4") for name in ("id", "caller", "file", "line", "function", "callee")])

STACK_SAMPLE = np.dtype(
    [
        ("time", "<i8"),
        ("span_us", "<u4"),
        ("wall_us", "<u4"),  # How much of the span had this stack.
        ("running_us", "<u4"),  # On a core, or waiting for one. This and the next are 0 for TIMED and WORKER.
        ("gil_us", "<u4"),
        ("call", "<u4"),
        ("pid", "<u4"),  # The job's, also for a worker.
        ("thread", "<u4"),  # String: the name of a THREAD.
        ("role", "u1"),
    ]
)

# What the kernel counted for a job in a span. "Waiting" is waiting for a core.
CPU_TIMES = (
    *("running_us", "waiting_us", "disk_us"),  # Of the main thread.
    *("threads_running_us", "threads_waiting_us"),  # Of the job's other threads together.
    *("workers_running_us", "workers_waiting_us", "workers_disk_us"),
    "throttled_us",  # The job's control group had used up its quota.
)
CPU_COUNTS = "busy_threads", "busy_workers", "cores", "quota_millicores"  # The last is 0 without a quota.
CPU_SAMPLE = np.dtype([("time", "<i8"), *((name, "<u4") for name in ("span_us", *CPU_TIMES, *CPU_COUNTS, "pid"))])


@dataclass
class PythonSamples:
    calls: dict[int, Call] = field(default_factory=dict)
    stacks: Table = field(default_factory=lambda: Table.from_tuples(STACK_SAMPLE))
    cpus: Table = field(default_factory=lambda: Table.from_tuples(CPU_SAMPLE))

    def stack(self, call: int) -> list[Call]:
        """Outermost call first. Calls that were in a damaged frame of the log are missing."""
        found = []
        while call in self.calls:
            found.append(self.calls[call])
            call = found[-1].caller
        return found[::-1]
