"""Reads a process's Python stacks from outside, with py-spy. The process gets no signal, and is never stopped."""

import functools
import importlib.metadata
import os
import subprocess
import tempfile
from typing import IO

import anyio
import msgspec

from stepstats.formats.runlog import coordination

_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.01
_SHOWN_FRAMES = 100


class Frame(msgspec.Struct, frozen=True):
    function: str = msgspec.field(name="name")
    file: str = msgspec.field(name="filename")
    line: int


class ThreadStack(msgspec.Struct, frozen=True):
    name: str | None = msgspec.field(name="thread_name")
    native_id: int | None = msgspec.field(name="os_thread_id")
    owns_gil: bool
    frames: tuple[Frame, ...]  # Innermost first.

    def text(self) -> str:
        lines = [f"Thread {self.name or self.native_id} (most recent call first):"]
        lines += (f'  File "{each.file}", line {each.line} in {each.function}' for each in self.frames[:_SHOWN_FRAMES])
        if len(self.frames) > _SHOWN_FRAMES:
            lines.append(f"  and {len(self.frames) - _SHOWN_FRAMES} more")
        return "\n".join(lines)


class NoStacksError(Exception):
    """Its message says why, and what would help."""


class UnreadableStacksError(NoStacksError):
    """The memory could be read, but made no sense. Stacks that change meanwhile cause that, so another try may work."""


async def read_stacks(pid: int) -> list[ThreadStack]:
    """Of every thread, the main one first. Raises NoStacksError."""
    require_access(pid)
    try:
        output = await _output_of([py_spy(), "dump", "--nonblocking", "--json", "--pid", str(pid)])
        threads = msgspec.json.decode(output, type=list[ThreadStack])
    except TimeoutError as error:
        raise NoStacksError(f"py-spy did not finish in {_PATIENCE_SECONDS} s") from error
    except OSError as error:
        raise NoStacksError(f"py-spy cannot be run: {error.strerror}") from error
    except ValueError as error:
        raise UnreadableStacksError(f"py-spy's answer cannot be read: {error}") from error
    threads.reverse()  # It lists the newest thread first, and cannot always tell their native ids.
    return sorted(threads, key=lambda thread: thread.native_id != pid)


def require_access(pid: int) -> None:
    """Raises NoStacksError."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))  # It takes the same right as py-spy needs.
    except PermissionError as error:
        raise NoStacksError(_refusal()) from error
    except OSError as error:
        raise NoStacksError(f"process {pid} cannot be read: {error.strerror}") from error


def py_spy_failure(errors: IO[bytes]) -> UnreadableStacksError:
    """From what it wrote to its standard error."""
    errors.seek(0)
    cause = errors.readline().decode(errors="replace").strip().removeprefix("Error: ")
    return UnreadableStacksError(f"py-spy failed ({cause}); a newer py-spy may know this version of Python")


@functools.cache
def py_spy() -> str:
    """The one that was installed with us, whether or not it is on PATH."""
    for distribution in importlib.metadata.distributions(name="py-spy"):
        for file in distribution.files or ():
            if file.name == "py-spy":
                return str(file.locate())
    raise NoStacksError("py-spy is not installed; run `pip install py-spy`")


async def _output_of(command: list[str]) -> bytes:
    """Not anyio.run_process, for which asyncio would start a thread."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors) as process:
            try:
                with anyio.fail_after(_PATIENCE_SECONDS):
                    while process.poll() is None:
                        await anyio.sleep(_POLL_SECONDS)
            finally:
                process.kill()
        if process.returncode:
            raise py_spy_failure(errors)
        output.seek(0)
        return output.read()


def _refusal() -> str:
    scope = coordination.yama_scope()
    if scope == 1:
        return (
            "Yama lets the daemon read only a job that has allowed it, which a job does at its next step. Use "
            "`stepstats run`, or start `stepstats daemon` before the hang, as the job's user and with its Python; "
            "or set kernel.yama.ptrace_scope to 0"
        )
    if scope == 2:
        return "kernel.yama.ptrace_scope is 2; set it to 1, or give the daemon CAP_SYS_PTRACE"
    if scope == 3:
        return "kernel.yama.ptrace_scope is 3, which forbids reading any process; set it to 1 and reboot"
    return (
        "the system does not let the daemon read the job's memory; run it as the job's user, or give it "
        "CAP_SYS_PTRACE (in Docker, --cap-add SYS_PTRACE)"
    )
