"""A simulated GPU behind the stand-in libraries. Work on a stream runs in order, in real time."""

import ctypes
import functools
import struct
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

LAUNCH_KERNEL, LAUNCH_COPY, LAUNCH_MEMSET, LAUNCH_GRAPH = 307, 306, 216, 514
BEGIN_CAPTURE, END_CAPTURE = 539, 519
CORRUPT_AFTER_NEW_CLOCK, WRONG_GRAPH_CORRELATION, OUT_OF_DEVICE_BUFFERS = 1, 2, 4  # For standin_provoke().
KERNEL, COPY, MEMSET, PEER_COPY = 10, 1, 2, 22

# API version: the sizes of kernel, copy and memset records.
RECORD_SIZES = {26: (208, 96, 88), 130001: (216, 96, 88), 130501: (248, 112, 104)}


@functools.cache
def libraries():
    """Builds and loads both, once. Returns (driver, cupti, the folder that holds them)."""
    folder = tempfile.TemporaryDirectory()
    loaded = []
    for source, name in (("libcuda.c", "libcuda.so.1"), ("libcupti.c", "libcupti.so.13")):
        output = Path(folder.name, name)
        flags = ["-shared", "-fPIC", "-O2", "-fno-strict-aliasing", f"-Wl,-soname,{name}"]
        subprocess.run(["cc", *flags, "-o", output, Path(__file__).with_name(source)], check=True)
        loaded.append(ctypes.CDLL(str(output)))
    return *loaded, folder


@functools.cache
def name_pointer(name):
    """Like CUPTI's, these stay valid for the life of the process."""
    return ctypes.cast(ctypes.create_string_buffer(name if isinstance(name, bytes) else name.encode()), ctypes.c_void_p)


class Gpu:
    def __init__(self, version=130001):
        self.driver, self.cupti, _ = libraries()
        self.reset(version)
        self.driver.standin_report_calls(self.cupti.standin_call)
        self.driver.standin_set_initialized(1)

    def reset(self, version):
        self.sizes = dict(zip((KERNEL, COPY, MEMSET), RECORD_SIZES[version], strict=True)) | {PEER_COPY: 96}
        self.cupti.standin_reset(version, *map(ctypes.c_size_t, RECORD_SIZES[version]))
        self.busy_until = defaultdict(int)  # By device and stream.

    def unplug(self):
        self.driver.standin_set_initialized(0)
        self.driver.standin_drop_context(0)

    def synchronize(self):
        time.sleep(max(max(self.busy_until.values(), default=0) - time.monotonic_ns(), 0) / 1e9 + 1e-5)

    def launch(self, callback_id, *records):
        self.cupti.standin_launch(callback_id, b"".join(records), ctypes.c_size_t(len(records)))

    def schedule(self, duration, device=0, stream=7):
        start = max(self.busy_until[device, stream], time.monotonic_ns() + 200_000)
        self.busy_until[device, stream] = start + duration
        return start, start + duration

    def kernel_record(self, name, duration=1000, *, device=0, stream=7, times=None):
        record = bytearray(self.sizes[KERNEL])
        struct.pack_into("<I", record, 0, KERNEL)
        struct.pack_into("<qq", record, 16, *(times or self.schedule(duration, device, stream)))
        struct.pack_into("<9I", record, 40, device, 1, stream, 4, 2, 1, 128, 1, 1)
        struct.pack_into("<Q", record, 104, name_pointer(name).value)
        return record

    def kernel(self, name="kernel", duration=1000, **options):
        """Its `times` may be those of the clock, or small numbers for a kernel that has finished at its launch."""
        record = self.kernel_record(name, duration, **options)
        if options.get("times", (0, 0))[0] > 1_000_000:
            self.cupti.standin_launch_with_exact_times(LAUNCH_KERNEL, bytes(record), ctypes.c_size_t(1))
        else:
            self.launch(LAUNCH_KERNEL, record)

    def graph(self, kernels):
        """Replays one. `kernels` are (name, duration)."""
        records = [self.kernel_record(*kernel) for kernel in kernels]
        for node, record in enumerate(records):
            struct.pack_into("<Q", record, 144, 2 << 32 | node)
        self.launch(LAUNCH_GRAPH, *records)

    def transfer(self, kind, size, duration=1000, *, direction=1, device=0, stream=7):
        record = bytearray(self.sizes[kind])
        times = self.schedule(duration, device, stream)
        struct.pack_into("<IB3xqqqIII", record, 0, kind, direction, size, *times, device, 1, stream)
        self.launch(LAUNCH_MEMSET if kind == MEMSET else LAUNCH_COPY, record)

    def burst(self, count, names=30):
        """A function that launches `count` kernels of 1 us from C, to keep Python out of the picture."""
        records = b"".join(self.kernel_record(f"kernel{i % names}", times=(1, 1)) for i in range(count))
        buffer = ctypes.create_string_buffer(records)
        return functools.partial(self.cupti.standin_launch_each, LAUNCH_KERNEL, buffer, ctypes.c_size_t(count))


class OtherProfiler:
    """Another CUPTI client. Like torch.profiler, it takes the buffers without asking and keeps the subscriber slot."""

    def __init__(self, gpu):
        self._gpu, self._buffers = gpu, {}
        self.kernels = self.foreign_buffers = 0
        size_pointer = ctypes.POINTER(ctypes.c_size_t)
        self._on_request = ctypes.CFUNCTYPE(None, size_pointer, size_pointer, size_pointer)(self._request)
        self._on_complete = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 5)(self._complete)

    def start(self):
        cupti, self._gpu.client = self._gpu.cupti, self  # CUPTI keeps pointers to our callbacks.
        cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), cupti.standin_calls, None)
        cupti.standin_use_cycle_counter()
        cupti.cuptiSetThreadIdType(1)
        cupti.cuptiActivityRegisterCallbacks(self._on_request, self._on_complete)
        cupti.cuptiActivityEnable(KERNEL)

    def stop(self):
        self._gpu.synchronize()
        self._gpu.cupti.cuptiActivityDisable(KERNEL)
        self._gpu.cupti.cuptiActivityFlushAll(1)

    def _request(self, address, size, _):
        buffer = ctypes.create_string_buffer(1 << 16)
        address[0], size[0] = ctypes.addressof(buffer), len(buffer)
        self._buffers[address[0]] = buffer

    def _complete(self, _context, _stream, address, _size, valid):
        if self._buffers.pop(address, None) is None:
            self.foreign_buffers += 1
        else:
            self.kernels += valid // self._gpu.sizes[KERNEL]
