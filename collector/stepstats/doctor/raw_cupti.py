"""CUPTI with no collector around it. It keeps the buffers, in the layout of tests/data/cupti."""

import ctypes
import gzip
import json
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepstats import clock
from stepstats.cuda import cupti, native
from stepstats.cuda.driver import Driver
from stepstats.doctor.checking import Failed, expect
from stepstats.doctor.spinner import Spinner
from stepstats.trace.model import DeviceKind

FIXTURE_FOLDER = "cupti"

_KERNEL, _API_CALLS = 10, (4, 5)
_BUFFER_BYTES = 16 << 20
_DELIVERY_SECONDS = 2
# The offset and format of each field, as in NVIDIA's headers. A fixture's records are the answers that our C library
# is tested against, so they must not come from it.
_KERNEL_FIELDS = {
    "start": (16, "q"),
    "end": (24, "q"),
    "device": (40, "I"),
    "stream": (48, "I"),
    "correlation": (92, "I"),
    "name_ptr": (104, "Q"),
    "graph_node": (144, "Q"),
}
_CALL_FIELDS = {"cbid": (4, "I"), "start": (8, "q"), "end": (16, "q"), "thread": (28, "I"), "correlation": (32, "I")}


@contextmanager
def raw_cupti(folder: Path) -> Iterator["RawCupti"]:
    """The fixture is also written when the check fails, which is when it matters most."""
    session = RawCupti()
    try:
        yield session
    finally:
        session.save(folder / FIXTURE_FOLDER)


class RawCupti:
    def __init__(self) -> None:
        self.gpu = Spinner()
        if (bridge := native.load()) is None:
            raise Failed("stepstats was installed without a C compiler")
        self._bridge, self.cupti = bridge, cupti.load(Driver().major_version())
        bridge.limit_memory(_BUFFER_BYTES)
        self.kernels: list[Any] = []  # Rows of DEVICE_EVENT, as our C library read them.
        self.launches: list[Any] = []  # Rows of LAUNCH.
        self._buffers: list[bytes] = []
        self._records: list[dict[str, int]] = []
        self._strings: dict[int, str] = {}
        self._spans: list[dict[str, Any]] = []
        self._started_at = self._stopped_at = clock.now()

    def start(self, *, subscribe: bool = True) -> None:
        if subscribe:
            expect(self.cupti.subscribe(self._bridge), "CUPTI refused the subscription, as if another tool held it")
        self.cupti.enable(self._bridge)

    def stop(self) -> None:
        self.cupti.disable()
        self.cupti.unsubscribe()
        self._stopped_at = clock.now()

    def spin(self, nanoseconds: int) -> None:
        start = clock.now()
        self.gpu.spin(nanoseconds)
        thread = threading.get_ident() & 0xFFFFFFFF
        self._spans.append(
            {"name": "spin", "thread": thread, "start": start, "end": clock.now(), "true_ns": nanoseconds}
        )

    def flush(self) -> None:
        self.cupti.flush()
        for address, size in self._bridge.completed_buffers():
            self._keep(address, size)
            walked = self._bridge.walk(self.cupti.next_record, address, size)
            expect(not walked.status, f"CUPTI could not read its own buffer (error {walked.status})")
            self.kernels += list(walked.events[walked.events["kind"] == DeviceKind.KERNEL])
            self.launches += list(walked.launches)
        calls = self._bridge.take_launches()
        self.launches += [call for call in calls if self.cupti.kind_launched(int(call["callback_id"])) is not None]

    def expect_kernels(self, count: int) -> None:
        """Waits until there are that many in all. The flushes are not forced, because a job's are not."""
        self.gpu.wait()
        deadline = time.monotonic() + _DELIVERY_SECONDS
        self.flush()
        while len(self.kernels) < count and time.monotonic() < deadline:
            time.sleep(0.01)
            self.flush()
        expect(len(self.kernels) == count, f"{len(self.kernels)} records arrived for {count} kernels")

    def save(self, folder: Path) -> None:
        host = {
            "cupti_version": self.cupti.version,
            "buffer_sizes": [len(buffer) for buffer in self._buffers],
            "strings": self._strings,
            "steps": [
                {"label": "check", "start": self._started_at, "host_end": self._stopped_at, "synced": clock.now()}
            ],
            "spans": self._spans,
            "launches": [dict(zip(launch.dtype.names, launch.tolist(), strict=True)) for launch in self.launches],
            "memory": [],
        }
        folder.mkdir()
        (folder / "buffers.bin.gz").write_bytes(gzip.compress(b"".join(self._buffers)))
        for name, contents in (("host", host), ("records", self._records)):
            (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(contents).encode()))

    def _keep(self, address: int, size: int) -> None:
        data, cursor = ctypes.string_at(address, size), ctypes.c_size_t()
        self._buffers.append(data)
        while not self.cupti.next_record(ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.byref(cursor)):
            offset = cursor.value - address
            [kind] = struct.unpack_from("<I", data, offset)
            record = {"buffer": len(self._buffers) - 1, "offset": offset, "kind": kind}
            fields = _KERNEL_FIELDS if kind == _KERNEL else _CALL_FIELDS if kind in _API_CALLS else {}
            for name, (position, code) in fields.items():
                [record[name]] = struct.unpack_from(f"<{code}", data, offset + position)
            if pointer := record.get("name_ptr"):
                self._strings[pointer] = ctypes.string_at(pointer).decode(errors="backslashreplace")
            self._records.append(record)
