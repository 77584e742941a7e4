"""The log's format, and what survives damage to it."""

import itertools
import re
import struct
import tracemalloc

import numpy as np
import pytest

from stepstats import CostModel, InputError, StepStatsCollector, load, summarize, summarize_files
from stepstats.formats.runlog import frames
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import DTYPES, PACKERS, Section
from tests.support.helpers import DATA, MIB, ROOT, span_counts


def frame(section, contents):
    payload = b"".join(frames.section_parts(section, contents))
    return frames.frame_header(payload) + payload


@pytest.fixture
def log(tmp_path):
    """A log of five steps, and the file's size after its preamble and after each step."""
    with StepStatsCollector(tmp_path / "run", level="steps") as stats:
        ends = [stats.log_path.stat().st_size]
        for _ in range(5):
            with stats.step(), stats.node("n"):
                pass
            ends.append(stats.log_path.stat().st_size)
    return stats.log_path, ends


def test_the_log_reads_back_as_the_live_trace(tmp_path, gpu):
    with StepStatsCollector(tmp_path, rank=3) as stats:
        for _ in range(6):
            with stats.step(), stats.node('a\n"é\udcff', "Op", inputs=["x"], flops=3) as node:
                node.output(np.ones((100, 100)))
                gpu.kernel()

    live, [saved] = stats.trace(), load(tmp_path)
    assert (saved.process, saved.names) == (live.process, live.names)
    assert saved.process.rank == 3
    for table in ("steps", "spans", "outputs", "memory", "allocations", "device_events"):
        assert len(getattr(saved, table))
        np.testing.assert_equal(getattr(saved, table).columns, getattr(live, table).columns)


@pytest.mark.slow
def test_a_log_cut_anywhere_keeps_every_whole_step(log):
    path, ends = log
    contents = path.read_bytes()
    for length in range(len(contents)):
        path.write_bytes(contents[:length])
        if length < ends[0]:
            with pytest.raises(InputError, match="empty, damaged throughout"):
                load(path)
            continue
        [trace] = load(path)
        whole = [end for end in ends if end <= length]
        assert (len(trace.steps), trace.damaged_bytes) == (len(whole) - 1, length - whole[-1])


@pytest.mark.slow
def test_a_flipped_byte_costs_only_its_frame(log):
    path, ends = log
    contents = path.read_bytes()
    bounds = [0, len(frames.FILE_HEADER), *ends, len(contents)]
    for step, (start, end) in enumerate(itertools.pairwise(bounds), -2):
        for position in range(start, end):
            flipped = contents[position] ^ 1 << position % 8
            path.write_bytes(contents[:position] + bytes([flipped]) + contents[position + 1 :])
            if position in (9, 10, 11):
                with pytest.raises(InputError, match="bytes 8 to 11 are damaged"):
                    load(path)
                continue
            [trace] = load(path)
            assert trace.steps["number"].tolist() == [number for number in range(5) if number != step]
            assert trace.spans["step"].tolist() == trace.steps["number"].tolist()
            assert trace.damaged_bytes == end - start and f"skipped {end - start} bytes" in trace.notes[-1].body


def test_a_damaged_length_is_not_read_by(log):
    path, ends = log
    contents = bytearray(path.read_bytes() + frame(15, bytes(9 * MIB)))
    contents[ends[2] + 6] = 0x80
    path.write_bytes(contents)
    reader = frames.FrameReader(path)
    tracemalloc.start()
    try:
        assert len(list(reader.payloads(6))) == 6 and reader.damaged_bytes == ends[3] - ends[2]
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
    assert [len(payload) for payload in reader.payloads()] == [9 * MIB + 4]


def test_bytes_that_were_no_text_are_spelt_out(log):
    path, _ = log
    with path.open("ab") as file:
        file.write(frame(Section.NOTES, encode_line(kind="message", step=1, body="\udcff \\udcff \U0001f600")))
    assert load(path)[0].bodies("message") == ["\\udcff \\udcff \U0001f600"]


def test_a_malformed_note_costs_only_itself(log):
    path, _ = log
    with path.open("ab") as file:
        file.write(frame(Section.NOTES, encode_line(kind="peaks", step=1, body=[{"bytes": "many"}])))
    for summary in (summarize(load(path)), summarize_files(path)):
        assert summary.steps == 5 and ["malformed note" in message for message in summary.messages] == [True]


def test_records_survive_the_loss_of_their_names(log):
    path, ends = log
    contents = path.read_bytes()
    path.write_bytes(contents[: ends[0]] + bytes(ends[1] - ends[0]) + contents[ends[1] :])
    assert span_counts(load(path)[0]) == {"(lost name 1)": 4}


def test_a_reader_follows_a_log_as_it_grows(log):
    path, _ = log
    contents = path.read_bytes()
    whole, reader, followed = list(frames.FrameReader(path).payloads()), frames.FrameReader(path), []
    for length in [*range(0, len(contents), 7), len(contents)]:
        path.write_bytes(contents[:length])
        followed += reader.payloads()
    assert (followed, reader.damaged_bytes, reader.tail_bytes) == (whole, 0, 0)


def test_unknown_sections_are_skipped(log):
    path, _ = log
    with path.open("ab") as file:
        file.write(frame(15, b"later"))
    assert len(load(path)[0].steps) == 5


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (frames.MAGIC + struct.pack("<I", 2), "format 2 needs a newer stepstats"),
        (b"something else entirely", "not a stepstats run log"),
        (b"", "empty"),
        (frames.FILE_HEADER + frame(Section.SPANS, b"odd"), "malformed"),
        (frames.FILE_HEADER + frame(5, PACKERS[Section.SPANS](1, 2, 1, 0, 1 << 31, 0, 0)), "nodes outside the 1048576"),
        # Counting by this phase would have NumPy write outside its memory.
        (frames.FILE_HEADER + frame(0, encode_line(node=1, name="n", phase=2**63 - 1)), "`phase` of a NodeInfo is"),
        (frames.FILE_HEADER + frame(0, encode_line(node=1, name=["n"])), "Expected `str`"),
        (frames.FILE_HEADER + frame(4, PACKERS[Section.GPU_STEPS](0, 0, 0, 9, 0)), "`source` of GPU_STEPS is 9"),
        (frames.FILE_HEADER + frame(Section.SAVED, struct.pack("<iI", 0, 1) + b"\xff"), "is no StepStats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_log_that_cannot_be_read_is_refused_by_name(tmp_path, contents, cause):
    (tmp_path / "a.steplog").write_bytes(contents)
    with pytest.raises(InputError, match=rf"a\.steplog: .*{cause}"):
        load(tmp_path)


def test_a_rank_that_died_at_birth_does_not_spoil_the_run(log):
    path, _ = log
    path.with_name("rank1.steplog").touch()
    path.with_name("._" + path.name).write_bytes(b"\0\5\26\7 resource fork")
    assert [len(trace.steps) for trace in load(path.parent, path)] == [5]


@pytest.mark.parametrize(("start", "end", "steps"), [(0, 5, 5), (30, 31, 5), (0, None, 0)])
def test_a_log_that_is_damaged_at_its_start_keeps_its_rank(log, start, end, steps):
    path, _ = log
    contents = bytearray(path.read_bytes().replace(b'"rank":0', b'"rank":1'))
    contents[start:end] = bytes(len(contents[start:end]))
    path.with_name("rank1-x.steplog").write_bytes(contents)

    traces = load(path.parent)
    assert [(trace.process.rank, len(trace.steps)) for trace in traces] == [(0, 5), (1, steps)]
    assert "rank1-x.steplog: skipped" in traces[1].notes[-1].body


def test_the_specification_lists_each_row_as_it_is_written():
    specification = (ROOT / "docs/run-log.md").read_text()
    for section, dtype in DTYPES.items():
        heading = f"### {section.value}: {section.name} ({dtype.itemsize} bytes)"
        table = specification.split(heading)[1].split("\n#")[0]
        assert re.findall(r"^\| `(\w+)` \| (\S+) \|", table, re.MULTILINE) == [
            (
                name,
                f"{dtype[name].base.kind}{dtype[name].base.itemsize * 8}"
                + "".join(f"[{n}]" for n in dtype[name].shape),
            )
            for name in dtype.names
        ]


def test_a_run_saved_in_format_1_opens_whole():
    """Never regenerate this file: users have runs like it."""
    [trace] = load(DATA / "format1")
    summary, model = summarize(trace), CostModel()
    model.add(trace)

    assert (summary.steps, summary.device_events, summary.busy_ns, summary.damaged_bytes) == (6, 6, 129_000, 0)
    assert (summary.steps_by_error, summary.memory_reports[0]["step"]) == ({"MemoryError": 1}, 5)
    matmul = model["net/matmul"]
    assert (matmul.op, matmul.inputs, matmul.flops, matmul.time.max_ns) == ("MatMul", ("input",), 2048, 40_000)
    assert matmul.memory["GPU_0_cupy"].total_bytes == 1 << 20
    assert (model["input"].outputs[0].shape, model["external"].compute_cost_micros) == ((16, 8), 7)
