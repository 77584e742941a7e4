"""Exports of Nsight Systems built by hand. Times are in microseconds."""

import contextlib
import sqlite3

BEGAN = 1_700_000_000 * 10**9
SECRET = "hf_PLANTED0SECRET0TOKEN"

_WORK = "start, end, deviceId, streamId, correlationId, globalPid"
_TABLES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{_WORK}, demangledName, shortName, gridX, gridY, gridZ, blockX, blockY, blockZ",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{_WORK}, bytes, copyKind, srcKind, dstKind",
    "CUPTI_ACTIVITY_KIND_MEMSET": f"{_WORK}, bytes",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": f"{_WORK}, graphId",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, eventType, text, textId, globalTid",
    "StringIds": "id, value",
    "TARGET_INFO_GPU": "id, name",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    "META_DATA_CAPTURE": "name, value",
    "TARGET_INFO_SYSTEM_ENV": "name, value",
    "ProcessStreams": "globalPid, filenameId, contentId",
    "ANALYSIS_FILE": "id, filename, contentId",
}


class Capture:
    """`tables` maps each table to its rows. A table with none is left out, as in a real export."""

    def __init__(self):
        self.tables = {name: [] for name in _TABLES}
        self.pid, self.device, self._correlations, self._strings = 100, 0, {}, {}
        self.tables["TARGET_INFO_SESSION_START_TIME"].append([BEGAN])
        self.tables["TARGET_INFO_GPU"] += [[0, "NVIDIA H100 80GB HBM3"], [1, "NVIDIA H100 80GB HBM3"]]
        for table in ("META_DATA_CAPTURE", "TARGET_INFO_SYSTEM_ENV"):
            self.tables[table].append(["PROCESS_0:ENVIRONMENT_VARIABLE", f"HF_TOKEN={SECRET}"])
        self.tables["ProcessStreams"].append([0, self.string("stdout"), self.string(f"token: {SECRET}")])
        self.tables["ANALYSIS_FILE"].append([0, f"/{SECRET}", self.string(SECRET)])

    def string(self, text):
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self.tables["StringIds"].append([self._strings[text], text])
        return self._strings[text]

    def range(self, text, start, end, thread=0, kind=59, is_registered=False):
        texts = (None, self.string(text)) if is_registered else (text, None)
        self.tables["NVTX_EVENTS"].append([start * 1000, end and end * 1000, kind, *texts, self._thread(thread)])

    def call(self, name, start, end, thread=0):
        """Returns the correlation id, which each process counts for itself."""
        correlation = self._correlations[self.pid] = self._correlations.get(self.pid, 10) + 1
        row = [start * 1000, end * 1000, self._thread(thread), correlation, self.string(name)]
        self.tables["CUPTI_ACTIVITY_KIND_RUNTIME"].append(row)
        return correlation

    def work(self, kind, correlation, start, end, *others):
        row = [start * 1000, end * 1000, self.device, 7, correlation, self._thread(0) >> 24 << 24, *others]
        self.tables[f"CUPTI_ACTIVITY_KIND_{kind}"].append(row)

    def kernel(self, name, launch, start, end, thread=0):
        """With no `launch`, it was launched before the capture."""
        correlation = self.call("cudaLaunchKernel_v7000", launch, launch + 2, thread) if launch else 1
        self.work("KERNEL", correlation, start, end, self.string(name), self.string("short"), 4, 1, 1, 128, 1, 1)

    def write(self, path):
        with contextlib.closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            for name, rows in self.tables.items():
                if rows:
                    connection.execute(f"CREATE TABLE {name} ({_TABLES[name]})")
                    connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        return path

    def _thread(self, thread):
        return (1 << 48) | self.pid << 24 | self.pid + thread


def training(marker="step {}"):
    """Two ranks, with three steps of 1,000 us each. The lower pid has the higher GPU."""
    capture = Capture()
    for capture.pid, capture.device in ((100, 1), (200, 0)):
        capture.range("epoch", 900, None)
        capture.range(SECRET, 950, None, kind=34)  # A mark.
        capture.kernel("earlier", None, 1001, 1005)
        for step in range(3):
            at = 1000 + 1000 * step
            if marker:
                capture.range(marker.format(step + 20), at, at + 999)
            capture.range("data", at + 10, at + 60, is_registered=True)
            capture.work(
                "MEMCPY", capture.call("cudaMemcpyAsync_v3020", at + 20, at + 30), at + 25, at + 45, 64, 1, 0, 2
            )
            capture.range("net", at + 100, at + 300)
            capture.range(f"aten::linear, seq = {step}, op_id = {at}", at + 110, at + 200)
            capture.range(f"aten::addmm, seq = {step}, op_id = {at + 1}, sizes = [[2, 2]]", at + 120, at + 190)
            capture.kernel(f"gemm{capture.device}", at + 130, at + 140, at + 340)
            capture.range("backward", at + 300, at + 600)
            capture.range(f"AddmmBackward0, seq = {step}, op_id = {at + 2}", at + 310, at + 400, thread=1)
            capture.range(f"aten::mm, op_id = {at + 3}", at + 320, at + 390, thread=1)
            capture.kernel("dgrad", at + 330, at + 340, at + 740, thread=1)
            capture.kernel("ncclDevKernel_AllReduce", at + 450, at + 740, at + 840, thread=2)
            capture.range(f"Optimizer.step#SGD.step, op_id = {at + 4}", at + 600, at + 700)
            capture.work("MEMSET", capture.call("cudaMemsetAsync_v3020", at + 610, at + 612), at + 840, at + 850, 8)
            capture.call("cudaStreamSynchronize_v3020", at + 710, at + 855)
    return capture
