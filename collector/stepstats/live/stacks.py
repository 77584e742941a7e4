"""Asks a job for its Python stacks. record/watched.py answers."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import anyio

from stepstats.formats.runlog.board import ALL_STACKS_SIGNAL, MAIN_STACK_SIGNAL
from stepstats.live.jobs import Job

_ANSWER_SECONDS = 0.5


class Stacks(NamedTuple):
    text: str
    is_responsive: bool  # Its main thread can still run Python.


async def ask_for_stacks(processes: list[list[Job]]) -> list[Stacks]:
    """Each process is given as its running jobs, any of whose boards may get the answer."""
    offsets = [{job: size for job in jobs if (size := job.board_size()) is not None} for jobs in processes]

    def answers() -> list[str]:
        return ["".join(job.stacks(offset) for job, offset in boards.items()) for boards in offsets]

    from_python = [""] * len(processes)
    for number in (ALL_STACKS_SIGNAL, MAIN_STACK_SIGNAL):
        from_python = answers()
        for boards, answer in zip(offsets, from_python, strict=True):
            if boards and not answer:
                _send(next(iter(boards)).process.pid, number)
        await anyio.sleep(_ANSWER_SECONDS)
    return [Stacks(text, bool(early)) for text, early in zip(answers(), from_python, strict=True)]


def _send(pid: int, number: int) -> None:
    """Only if both are caught, since they kill by default; and none is waiting, since another thread would get it."""
    both = 1 << ALL_STACKS_SIGNAL - 1 | 1 << MAIN_STACK_SIGNAL - 1
    with contextlib.suppress(OSError, KeyError):
        lines = (line.partition(b":") for line in Path(f"/proc/{pid}/status").read_bytes().splitlines())
        status = {name: value for name, _, value in lines}
        caught, waiting, blocked = (int(status[name], 16) & both for name in (b"SigCgt", b"ShdPnd", b"SigBlk"))
        if caught == both and not waiting and not blocked:
            os.kill(pid, number)
