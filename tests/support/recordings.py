"""The CUPTI recordings, and what each should decode to."""

import ctypes
import gzip
import itertools
import json
import struct
import time

from stepstats.cuda import native
from tests.standins.gpu import LAUNCH_COPY, LAUNCH_GRAPH, LAUNCH_KERNEL, LAUNCH_MEMSET, name_pointer
from tests.support.helpers import DATA

NAMES = sorted(folder.name for folder in (DATA / "cupti").iterdir())
DEVICE_KINDS = {10: 0, 1: 1, 2: 2}  # CUPTI's kind: ours.


class Recording:
    def __init__(self, name):
        def read(file):
            return gzip.decompress((DATA / "cupti" / name / file).read_bytes())

        self.host, self.records = json.loads(read("host.json.gz")), json.loads(read("records.json.gz"))
        self.version = self.host["cupti_version"]
        data, edges = read("buffers.bin.gz"), [0, *itertools.accumulate(self.host["buffer_sizes"])]
        self.buffers = [data[start:end] for start, end in itertools.pairwise(edges)]
        self.device_records = [record for record in self.records if record["kind"] in DEVICE_KINDS]
        self.launches = {record["correlation"]: record for record in self.records if record["kind"] in (4, 5)}

    def kernel_name(self, record):
        if record.get("copy_kind") == 2:  # The recordings copy back to pageable memory, and up from pinned.
            return "Memcpy DtoH (Device -> Pageable)"
        return self.host["strings"][str(record["name_ptr"])] if record["kind"] == 10 else ""

    def span_of(self, record):
        """By brute force: the index of the shortest span that holds the launch on its thread, or -1."""
        launch = self.launches.get(record["correlation"])
        holding = [
            (span["end"] - span["start"], index)
            for index, span in enumerate(self.host["spans"] if launch else ())
            if span["thread"] == launch["thread"] and span["start"] <= launch["start"] <= span["end"]
        ]
        return min(holding)[1] if holding else -1

    def records_of(self, step):
        """In order of launch."""
        own = [record for record in self.device_records if step["start"] <= record["start"] <= step["synced"]]
        return sorted(own, key=lambda record: (record["correlation"], record["start"]))

    def launch(self, gpu, records):
        """Plays the records of one launch on the stand-in, as finished just now."""
        shift, raw = time.monotonic_ns() - max(record["end"] for record in records), []
        for record in records:
            data = bytearray(self.buffers[record["buffer"]][record["offset"] :][: gpu.sizes[record["kind"]]])
            struct.pack_into("<qq", data, 16, record["start"] + shift, record["end"] + shift)
            if record["kind"] == 10:
                struct.pack_into("<Q", data, 104, name_pointer(self.kernel_name(record)).value)
            raw.append(data)
        ids = {10: LAUNCH_KERNEL, 1: LAUNCH_COPY, 2: LAUNCH_MEMSET}
        gpu.launch(LAUNCH_GRAPH if len(raw) > 1 else ids[records[0]["kind"]], *raw)

    def walk(self, next_record):
        for data in self.buffers:
            buffer = ctypes.create_string_buffer(data, len(data))
            yield native.load().walk(next_record, ctypes.addressof(buffer), len(data))

    def check_decoding(self, next_record):
        events, launches = [], []
        for walked in self.walk(next_record):
            assert walked.status == 0
            events += zip(walked.events, walked.name_pointers.tolist(), strict=True)
            launches += walked.launches[["time", "correlation", "thread"]].tolist()

        calls = [record for record in self.records if record["kind"] in (4, 5)]
        assert launches == [(call["start"], call["correlation"], call["thread"]) for call in calls]
        for (event, pointer), record in zip(events, self.device_records, strict=True):
            assert event["kind"] == DEVICE_KINDS[record["kind"]]
            if record.get("copy_kind") == 2:
                assert ctypes.string_at(pointer).decode() == self.kernel_name(record)
            else:
                assert pointer == record.get("name_ptr", 0)
            for field in "start end device stream correlation bytes copy_kind grid block graph_node".split():  # noqa: SIM905
                if field in record:
                    assert event[field].tolist() == record[field], (field, record)
