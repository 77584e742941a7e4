"""Recognises an error that says that memory ran out. Of its message, only the size that was asked for is kept."""

import re
import traceback

from stepstats.trace.cause_notes import OutOfMemoryNote
from stepstats.trace.own_code import is_own_file

_MOST_CAUSES = 8
_MOST_FRAMES = 16
_OUT_OF_MEMORY_TYPE = re.compile(r"OutOfMemory|ResourceExhausted")
_OUT_OF_MEMORY_TEXT = re.compile(r"out of memory|can't allocate memory|RESOURCE_EXHAUSTED|_ALLOC_FAILED", re.IGNORECASE)
_REQUEST = re.compile(r"allocat(?:e|ing) (\d[\d,]{0,24}(?:\.\d*)?) ?(bytes|[KMGTP]iB)")
_UNITS = "bytes", "KiB", "MiB", "GiB", "TiB", "PiB"


def out_of_memory_error(error: BaseException | None) -> BaseException | None:
    """This error or one that caused it. Frameworks raise their own types for it, some of them a plain RuntimeError."""
    for _ in range(_MOST_CAUSES):
        if error is None:
            break
        if isinstance(error, BaseExceptionGroup):
            return next((found for found in map(out_of_memory_error, error.exceptions) if found is not None), None)
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY_TYPE.search(type(error).__name__):
            return error
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY_TEXT.search(str(error)):
            return error
        error = error.__cause__
    return None


def describe_exhaustion(error: BaseException) -> OutOfMemoryNote:
    message, requested = str(error), None
    if found := _REQUEST.search(message):
        requested = min(round(float(found[1].replace(",", "")) * 1024 ** _UNITS.index(found[2])), (1 << 63) - 1)
    calls = [(frame.f_code, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]
    stack = [(code.co_filename, line, code.co_qualname) for code, line in calls[::-1] if is_own_file(code.co_filename)]
    is_on_host = "DefaultCPUAllocator" in message or not _OUT_OF_MEMORY_TEXT.search(message)
    return {"is_on_gpu": not is_on_host, "requested_bytes": requested, "stack": stack[:_MOST_FRAMES]}
