"""The binding of cuda/cupti_bridge.c."""

import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from stepstats.clock import EPOCH_OFFSET_NS
from stepstats.cuda.tasks import context_offset
from stepstats.formats.runlog.rows import DTYPES, Section
from stepstats.trace.table import Array

DEVICE_EVENT = DTYPES[Section.DEVICE_EVENTS]
LAUNCH = np.dtype([("time", "i8"), ("correlation", "u4"), ("thread", "u4"), ("task", "u4"), ("callback_id", "u4")])

MAX_LAUNCHES = 1 << 21  # The C library holds no more until they are taken.

_SMALLEST_RECORD_BYTES = 40
_WALKED_DTYPES = DEVICE_EVENT, np.dtype(np.uint64), LAUNCH
_Counts = c_size_t * 2

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "initialize": (None, c_int64, c_void_p, c_size_t),
    "limit_memory": (None, c_size_t),
    "never_decline": (None, c_void_p),
    "launch_count": (c_size_t,),
    "take_launches": (None, c_void_p, c_size_t),
    "delivered_until": (c_int64,),
    "abandon_buffers": (c_size_t, c_int64),
    "take_buffer": (c_void_p, c_void_p),
    "release_buffer": (None, c_void_p),
    "walk": (c_int, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
}


class Walked(NamedTuple):
    events: Array  # DEVICE_EVENT rows, with no name or launch yet.
    name_pointers: Array  # One for each event: into CUPTI's memory, or 0.
    launches: Array  # These come from CUPTI's API records.
    status: int  # It is not 0 if CUPTI could not read the buffer to its end.


@functools.cache
def load() -> "Bridge | None":
    """Return the C library, or None if the package was installed without a C compiler."""
    spec = importlib.util.find_spec("stepstats.cuda._native")
    return Bridge(spec.origin) if spec and spec.origin else None


class Bridge:
    def __init__(self, path: str) -> None:
        # PyDLL keeps the GIL. These calls are short, and winning it back from a busy thread takes 5 ms.
        self._library = library = ctypes.PyDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"stepstats_{name}")
            function.restype, function.argtypes = result, arguments
        # This one lets go of it: cuptiFinalize may wait for the GPU, and the GPU for a stream's callback into Python.
        self._finalize = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(("stepstats_finalize", library))
        offset = context_offset()
        thread_state = None if offset is None else ctypes.pythonapi.PyGILState_GetThisThreadState
        library.stepstats_initialize(EPOCH_OFFSET_NS, thread_state, offset or 0)

        # Sized for the worst case, and so kept: a fresh one would cost more in page faults than the walk.
        self._scratch: list[Array] = [np.empty(0)]
        self._scratch_addresses: list[int] = []

        self.launch_total = c_size_t.in_dll(library, "stepstats_launch_total")
        self.discarded_total = c_size_t.in_dll(library, "stepstats_discarded_total")
        self.clock = library.stepstats_clock
        self.on_launch = library.stepstats_on_launch
        self.on_buffer_requested = library.stepstats_on_buffer_requested
        self.on_buffer_completed = library.stepstats_on_buffer_completed

    def limit_memory(self, size: int) -> None:
        self._library.stepstats_limit_memory(size)

    def never_decline(self, next_record: Any) -> None:
        """Beyond the limit, hand out buffers and count their records with `next_record`. None turns this off."""
        self._library.stepstats_never_decline(next_record)

    def delivered_until(self) -> int:
        until: int = self._library.stepstats_delivered_until()
        return until

    def abandon_buffers(self, requested_before: int) -> int:
        count: int = self._library.stepstats_abandon_buffers(requested_before)
        return count

    def finalize(self, cupti_finalize: Any, get_context: Any, graph_call_ids: list[int]) -> int:
        ids = (ctypes.c_uint32 * (len(graph_call_ids) + 1))(*graph_call_ids)
        status: int = self._finalize(cupti_finalize, get_context, ids)
        return status

    def take_launches(self) -> Array:
        launches = np.empty(self._library.stepstats_launch_count(), LAUNCH)
        self._library.stepstats_take_launches(launches.ctypes.data, len(launches))
        return launches

    def completed_buffers(self) -> Iterator[tuple[int, int]]:
        """The address and size of each buffer that CUPTI has handed back. Each is valid until the next."""
        size = c_size_t()
        while address := self._library.stepstats_take_buffer(ctypes.byref(size)):
            try:
                yield address, size.value
            finally:
                self._library.stepstats_release_buffer(address)

    def walk(self, next_record: Any, address: int, size: int) -> Walked:
        """`next_record` is cuptiActivityGetNextRecord, of the CUPTI that filled the buffer."""
        if (capacity := size // _SMALLEST_RECORD_BYTES + 1) > len(self._scratch[0]):
            self._scratch = [np.empty(capacity, dtype) for dtype in _WALKED_DTYPES]
            self._scratch_addresses = [array.ctypes.data for array in self._scratch]
        counts = _Counts()
        status = self._library.stepstats_walk(next_record, address, size, *self._scratch_addresses, capacity, counts)
        events, name_pointers, launches = self._scratch
        # take() copies whole rows at once, whereas copy() goes field by field.
        rows = np.arange(counts[0])
        return Walked(events.take(rows), name_pointers[: counts[0]].copy(), launches[: counts[1]].copy(), status)
