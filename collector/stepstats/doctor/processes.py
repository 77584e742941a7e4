"""Runs a command that may hang, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any

SHOW_STACKS = signal.SIGUSR1

_STACKS_SECONDS = 0.5
_DEATH_SECONDS = 2


def exit_in_order_on_signals() -> None:
    """A command has a session of its own, so it is stopped only if we live to do that."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def run_for_at_most(
    seconds: float, command: Sequence[str], environment: Mapping[str, str], stdout: IO[Any], stderr: IO[Any]
) -> int | None:
    """The exit status, or None if the time ran out. Give it files: a descendant could hold a pipe open for ever."""
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(SHOW_STACKS)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STACKS_SECONDS)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in the driver cannot die.
            process.wait(_DEATH_SECONDS)
