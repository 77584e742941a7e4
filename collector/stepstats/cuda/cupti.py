"""Every call into libcupti. NVIDIA plans to replace several of them with `_v2` forms."""

import ctypes
import functools
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepstats import clock
from stepstats.cuda.native import Bridge
from stepstats.trace.model import DeviceKind

LIBRARY_VARIABLE = "STEPSTATS_CUPTI"

# CUDA 12.4 to 13.x. The next major release may move the fields that we read, one of which is a pointer.
_KNOWN_VERSIONS = range(22, 140000)
# Before CUDA 12.9, declining a buffer can crash CUPTI. The source is Kineto's CuptiActivityApi.cpp.
_FIRST_VERSION_THAT_MAY_BE_DECLINED = 27
_CLOCK_MARGIN_NS = 1_000_000_000
_PTHREAD_IDS = 0
_MULTIPLE_SUBSCRIBERS = 39
_FLUSH_FORCED = 1
_DRIVER_DOMAIN, _RUNTIME_DOMAIN = 1, 2
_COPY, _MEMSET, _DRIVER_CALL, _RUNTIME_CALL, _KERNEL, _PEER_COPY = 1, 2, 4, 5, 10, 22
_MAX_CALLBACK_ID = 1536

_LAUNCHES_KERNEL = re.compile(rb"_*cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)")
_LAUNCHES_OTHER_WORK = re.compile(rb"cu(da)?(Memcpy|Memset)")  # An empty one leaves no record.
_MAKES_OR_LAUNCHES_GRAPH = re.compile(rb"cu(Graph(Launch|Instantiate)|StreamBeginCapture)")
_BEGINS_OR_ENDS_CAPTURE = re.compile(rb"cuStream(Begin|End)Capture")
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_cupti/lib"}


class CuptiError(Exception):
    """CUPTI is missing, or refused a call."""


@functools.cache
def load(driver_major_version: int) -> "Cupti":
    error: Exception | None = None
    for path in _candidates(driver_major_version):
        try:
            return Cupti(ctypes.CDLL(path))
        except OSError as failure:
            error = error or failure
    raise CuptiError(f"libcupti was not found ({error}); the cuda12 and cuda13 extras install it")


def _candidates(driver_major_version: int) -> Iterator[str]:
    # Two copies of CUPTI in one process would both hook the driver, so a loaded one is the only choice.
    if chosen := os.environ.get(LIBRARY_VARIABLE) or _loaded_copy():
        yield chosen
        return
    for major, folder in _WHEEL_FOLDERS.items():
        if major <= driver_major_version:
            name = f"libcupti.so.{major}"
            toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
            folders = [Path(root, folder) for root in sys.path]
            folders += Path(toolkit, "extras/CUPTI/lib64"), Path(toolkit, "lib64")
            yield from (str(place / name) for place in folders if os.path.isfile(place / name))
            yield name


def _loaded_copy() -> str | None:
    found = re.search(rb" (/(?:[^\n]*/)?libcupti[^/\n]*\.so[.\d]*)$", Path("/proc/self/maps").read_bytes(), re.M)
    return os.fsdecode(found[1]) if found else None


class Cupti:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._subscriber: ctypes.c_void_p | None = None
        self._enabled_kinds: list[int] = []
        self._their_thread_ids = ctypes.c_int(_PTHREAD_IDS)

        version = ctypes.c_uint32()
        self._call("cuptiGetVersion", ctypes.byref(version))
        self.version = version.value  # This is the version of CUPTI's API.
        if self.version not in _KNOWN_VERSIONS:
            raise CuptiError(f"CUPTI API version {self.version} is not one of those of CUDA 12.4 to 13")
        self.next_record = library.cuptiActivityGetNextRecord
        self._may_be_declined = self.version >= _FIRST_VERSION_THAT_MAY_BE_DECLINED
        self._has_our_clock, self.clock_registered_at = False, 0

        # Callback ids are added with each release, so they are chosen by name.
        self._names = {domain: dict(self._callback_names(domain)) for domain in (_DRIVER_DOMAIN, _RUNTIME_DOMAIN)}
        driver_calls = self._names[_DRIVER_DOMAIN].items()
        self.kernel_launch_ids = [id_ for id_, name in driver_calls if _LAUNCHES_KERNEL.match(name)]
        self._launch_ids = [id_ for id_, name in driver_calls if _launches_work(name)]
        self.graph_call_ids = [id_ for id_, name in driver_calls if _MAKES_OR_LAUNCHES_GRAPH.match(name)]
        self.capture_call_ids = [id_ for id_, name in driver_calls if _BEGINS_OR_ENDS_CAPTURE.match(name)]

    @property
    def is_subscribed(self) -> bool:
        return self._subscriber is not None

    def kind_launched(self, callback_id: int) -> DeviceKind | None:
        name = self._names[_DRIVER_DOMAIN].get(callback_id, b"")
        if not _launches_work(name):
            return None
        return DeviceKind.COPY if b"Memcpy" in name else DeviceKind.MEMSET if b"Memset" in name else DeviceKind.KERNEL

    def subscribe(self, bridge: Bridge, *, watch_graphs: bool = False) -> bool:
        """Ask for a callback at each launch. False if another client has the one subscriber slot."""
        if self._subscriber is not None:
            return True
        subscriber = ctypes.c_void_p()
        status = self._library.cuptiSubscribe(ctypes.byref(subscriber), bridge.on_launch, None)
        if status == _MULTIPLE_SUBSCRIBERS:
            return False
        self._check("cuptiSubscribe", status)
        self._subscriber = subscriber
        callback_ids = self._launch_ids + self.capture_call_ids
        if watch_graphs:
            callback_ids += self.graph_call_ids
        for callback_id in callback_ids:
            # An id that this driver lacks is refused, and can launch nothing.
            self._library.cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, callback_id)
        return True

    def enable(self, bridge: Bridge) -> None:
        """Start recording. Without a subscription, launches come as API records, which cost more."""
        # Each further registration of a clock can corrupt more records (pytorch/pytorch#192021).
        if not self._has_our_clock or self._tells_another_time():
            self._call("cuptiActivityRegisterTimestampCallback", bridge.clock)
            self._has_our_clock, self.clock_registered_at = True, clock.now()
        bridge.never_decline(None if self._may_be_declined else self.next_record)
        # Another profiler may have taken the buffers since we last ran.
        self._call("cuptiActivityRegisterCallbacks", bridge.on_buffer_requested, bridge.on_buffer_completed)
        if self._subscriber is None:
            # The slot's holder may have asked for the system's thread ids, which no node has.
            self._library.cuptiGetThreadIdType(ctypes.byref(self._their_thread_ids))
            if self._their_thread_ids.value != _PTHREAD_IDS:
                self._call("cuptiSetThreadIdType", _PTHREAD_IDS)
        for kind in (_KERNEL, _COPY, _PEER_COPY, _MEMSET):
            self._enable_kind(kind)
        if self._subscriber is None:
            # Switching on single calls yields no records, so the whole kind goes on and the rest goes off.
            for kind, domain, switch in (
                (_DRIVER_CALL, _DRIVER_DOMAIN, self._library.cuptiActivityEnableDriverApi),
                (_RUNTIME_CALL, _RUNTIME_DOMAIN, self._library.cuptiActivityEnableRuntimeApi),
            ):
                self._enable_kind(kind)
                for callback_id, name in self._names[domain].items():
                    if not _launches_work(name):
                        switch(callback_id, 0)

    def doubt_clock(self) -> None:
        """Another client may have replaced it, so the next enable() registers it again."""
        self._has_our_clock = False

    def stream_id(self, context: ctypes.c_void_p, handle: int) -> int | None:
        """The number that the records of this stream carry."""
        number, get_id = ctypes.c_uint32(), getattr(self._library, "cuptiGetStreamIdEx", None)
        if get_id is None or get_id(context, ctypes.c_void_p(handle), 0, ctypes.byref(number)):
            return None
        return number.value

    def disable(self) -> None:
        """Undo whatever part of enable() was done."""
        while self._enabled_kinds:
            self._library.cuptiActivityDisable(self._enabled_kinds.pop())
        if self._their_thread_ids.value != _PTHREAD_IDS:
            self._library.cuptiSetThreadIdType(self._their_thread_ids)
            self._their_thread_ids.value = _PTHREAD_IDS

    def unsubscribe(self) -> None:
        if self._subscriber is not None:
            self._library.cuptiUnsubscribe(self._subscriber)
            self._subscriber = None

    def finalize(self, bridge: Bridge, get_context: Any) -> bool:
        """Unload CUPTI from the driver. False if the moment was wrong. See detaching.py for when it is safe."""
        [trigger] = (id_ for id_, name in self._names[_DRIVER_DOMAIN].items() if name == b"cuCtxGetCurrent")
        self.flush(forced=True)
        self._call("cuptiEnableCallback", 1, self._subscriber, _DRIVER_DOMAIN, trigger)
        status = bridge.finalize(self._library.cuptiFinalize, get_context, self.graph_call_ids)
        if status == 0:
            self._subscriber, self._has_our_clock = None, False  # They went with the rest.
            return True
        self._call("cuptiEnableCallback", 0, self._subscriber, _DRIVER_DOMAIN, trigger)
        self._check("cuptiFinalize", max(status, 0))
        return False

    def flush(self, *, forced: bool = False) -> None:
        """Never waits. Forcing hands over running kernels without their times, and they never come again."""
        self._call("cuptiActivityFlushAll", _FLUSH_FORCED if forced else 0)

    def take_dropped_count(self) -> int:
        dropped = ctypes.c_size_t()
        self._call("cuptiActivityGetNumDroppedRecords", None, 0, ctypes.byref(dropped))
        return dropped.value

    def timestamp(self) -> int | None:
        """The time on the clock that it uses now."""
        reading, read = ctypes.c_uint64(), getattr(self._library, "cuptiGetTimestamp", None)
        return None if read is None or read(ctypes.byref(reading)) else reading.value

    def _tells_another_time(self) -> bool:
        """Its own clock is the wall clock, and ours is close to that. torch.profiler's is far from both."""
        before = clock.now(), time.time_ns()
        if (reading := self.timestamp()) is None:
            return False
        return not min(before) - _CLOCK_MARGIN_NS < reading < max(clock.now(), time.time_ns()) + _CLOCK_MARGIN_NS

    def _enable_kind(self, kind: int) -> None:
        self._call("cuptiActivityEnable", kind)
        self._enabled_kinds.append(kind)

    def _callback_names(self, domain: int) -> Iterator[tuple[int, bytes]]:
        name = ctypes.c_char_p()
        for callback_id in range(1, _MAX_CALLBACK_ID):
            if self._library.cuptiGetCallbackName(domain, callback_id, ctypes.byref(name)) == 0 and name.value:
                yield callback_id, name.value

    def _call(self, function: str, *arguments: Any) -> None:
        self._check(function, getattr(self._library, function)(*arguments))

    def _check(self, function: str, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._library.cuptiGetResultString(status, ctypes.byref(text))
            raise CuptiError(f"{function} failed with {(text.value or b'error').decode()} ({status})")


@functools.cache
def _launches_work(name: bytes) -> bool:
    return bool(_LAUNCHES_KERNEL.match(name) or _LAUNCHES_OTHER_WORK.match(name))
