"""Timelines, pprof, TensorBoard and the choice of steps. test_export_consumers.py has the tools that read them."""

import gzip
import json
import shutil
import sys
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepstats import InputError, StepStatsCollector, load
from stepstats.cli.export import FORMATS as COMMAND_FORMATS
from stepstats.exports import FORMATS, export, single_files
from stepstats.formats.column_encoding import integers, messages
from stepstats.formats.runlog.rows import DTYPES, Section
from stepstats.formats.tensorflow.event_files import events_in, framed, is_event_file, run_metadata_in
from stepstats.formats.timeline.lanes import assign_lanes
from stepstats.protos import Event, GraphDef, PerfettoTrace, PprofProfile, RunMetadata
from stepstats.trace.model import DeviceKind, Level, Note, Phase, Process, Samples
from stepstats.trace.table import Table
from tests.support.drawn_traces import ORIGIN, Drawing
from tests.support.helpers import DATA, stepstats

ODD_NAMES = ['a"b\\c', "x:y:0", "</script>'; --", "\x1b[2Jwipe\nline", r"bad\xffbyte", "数据"]
MLP = DATA / "tensorflow/mlp_train"
# The name, start and duration of each node and kernel of awkward_trace(), in nanoseconds from its origin.
AWKWARD_SLICES = [
    ("net", 10_000, 490_000),
    ("net/matmul", 20_000, 80_000),
    ("task a", 600_000, 100_000),
    ("task b", 650_000, 100_001),
    ("gemm(float*)", 40_000, 60_000),
    ("overlaps", 90_000, 60_000),
    ("inside", 95_000, 2_000),
    ("early", 200_000, 10_000),
    ("untimed", 300_000, 0),
    ("Memcpy HtoD", 800_000, 5_000),
    *((name, 900_000 + 10_000 * i, 5_000) for i, name in enumerate(ODD_NAMES)),
]
AWKWARD_FLOWS = {"gemm(float*)": 30_000, "overlaps": 35_000, "inside": 35_000, "early": 200_000, "untimed": 300_000}


def awkward_trace(rank=0):
    """Scenarios 6, 12 and 13."""
    drawing = Drawing(rank)
    drawing.step(0, 1000, level=Level.KERNELS, input_wait_ns=2_000_000, host_peak_bytes=3 << 20)
    drawing.phase(Phase.FORWARD, 5, 505)
    net, matmul = drawing.span("net", 10, 500, self_ns=410_000), drawing.span("net/matmul", 20, 100, flops=1 << 40)
    drawing.span("task a", 600, 700)
    drawing.span("task b", 650, 750.001)
    for index, name in enumerate(ODD_NAMES):
        drawing.span(name, 900 + 10 * index, 905 + 10 * index)
    drawing.kernel("_Z4gemmPf", 40, 100, 30, matmul, grid=(4, 2, 1), phase=Phase.FORWARD)
    drawing.kernel("overlaps", 90, 150, 35, matmul)
    drawing.kernel("inside", 95, 97, 35)
    drawing.kernel("early", 200, 210, 203, net)
    drawing.kernel("untimed", None, None, 300, net)
    drawing.kernel("", 800, 805, kind=DeviceKind.COPY, copy_kind=1, bytes=64, stream=9)
    drawing.allocation("GPU_0", 25, 512, 512, matmul)
    drawing.allocation("GPU_0", 450, -512, 0, matmul)

    # The daemon's clock is 7 ns ahead. One sample lacks a reading, one is of another GPU, and one is an hour later.
    gpus = Table.from_structured(np.full(4, -1, DTYPES[Section.GPU_SAMPLES]))
    gpus["time"][:] = ORIGIN + 7 + np.array([100_000, 200_000, 300_000, 3600 * 10**9])
    gpus["utilization"][:], gpus["gpu"][:] = [55, -1, 77, 99], [1, 1, 2, 1]
    hosts = Table.from_tuples(DTYPES[Section.HOST_SAMPLES])
    daemon = Process(machine="machine", clock_offset=7)
    drawing.trace.samples.append(Samples(daemon, ["", "ours", "other"], gpus, hosts, []))
    drawing.trace.notes.append(Note("gpu", -1, "ours"))
    return drawing.trace


def read_chrome(path):
    """Slices as (category, name, start, duration, track), arrows as {target: source's time}, and counters."""
    contents = json.loads(path.read_bytes())
    slices, counters, flows = [], [], defaultdict(list)
    for event in contents["traceEvents"]:
        time = round(event.get("ts", 0) * 1000) + contents["baseTimeNanoseconds"] - ORIGIN
        if event["ph"] == "X":
            slices.append((event["cat"], event["name"], time, round(event["dur"] * 1000), event["tid"]))
        elif event["ph"] == "C":
            counters.append((event["name"], time, *event["args"].values()))
        elif event["ph"] in "sf":
            flows[event["id"]].append(time if event["ph"] == "s" else slices[-1][1])
    return slices, {target: source for source, target in flows.values()}, counters


def read_perfetto(path):
    packets, event_type = PerfettoTrace.FromString(path.read_bytes()).packet, PerfettoTrace.TrackEvent
    interned = packets[0].interned_data
    names, categories = (
        {each.iid: each.name for each in of} for of in (interned.event_names, interned.event_categories)
    )
    tracks = {packet.track_descriptor.uuid: packet.track_descriptor.name for packet in packets}
    slices, counters, sources, flows, stacks = [], [], {}, {}, defaultdict(list)
    for packet in packets:
        event, time = packet.track_event, packet.timestamp - ORIGIN
        if event.type in (event_type.SLICE_BEGIN, event_type.INSTANT):
            stacks[event.track_uuid].append((categories[event.category_iids[0]], names[event.name_iid], time))
            sources |= dict.fromkeys(event.flow_ids, time)
            for flow in event.terminating_flow_ids:
                flows[names[event.name_iid]] = sources[flow]
        if event.type in (event_type.SLICE_END, event_type.INSTANT):
            opened = stacks[event.track_uuid].pop()
            slices.append((*opened, time - opened[2], event.track_uuid))
        if event.type == event_type.COUNTER:
            counters.append((tracks[event.track_uuid], time, event.counter_value))
    assert not any(stacks.values())
    return slices, flows, counters


def read_pprof(path):
    """{(type, stack): value}."""
    profile, values = PprofProfile.FromString(gzip.decompress(path.read_bytes())), Counter()
    names = {function.id: profile.string_table[function.name] for function in profile.function}
    frames = {location.id: names[location.line[0].function_id] for location in profile.location}
    for sample in profile.sample:
        for kind, value in zip(profile.sample_type, sample.value, strict=True):
            values[profile.string_table[kind.type], *(frames[each] for each in reversed(sample.location_id))] += value
    return +values


def crossings(intervals):
    return [(a, b) for a in intervals for b in intervals if a[0] < b[0] < a[1] < b[1]]


@pytest.mark.parametrize(("name", "read"), [("chrome", read_chrome), ("perfetto", read_perfetto)])
def test_timelines_keep_overlapping_early_untimed_and_oddly_named_records(tmp_path, name, read):
    assert export(awkward_trace(), name, tmp_path / "out") == []

    slices, flows, counters = read(tmp_path / "out")
    assert sorted(each[1:4] for each in slices if each[0] in ("node", "gpu")) == sorted(AWKWARD_SLICES)
    assert {("step", "step 0", 0, 1_000_000), ("phase", "forward", 5000, 500_000)} < {each[:4] for each in slices}
    assert flows == AWKWARD_FLOWS
    for track in {each[4] for each in slices}:
        assert not crossings([(start, start + length) for *_, start, length, own in slices if own == track])
    assert sorted(counters) == [
        ("memory in GPU_0", 25_000, 512),
        ("memory in GPU_0", 450_000, 0),
        ("step's peak resident memory", 0, 3 << 20),
        ("utilization", 100_000, 55),
    ]


@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=40), st.booleans())
def test_no_lane_has_intervals_that_cross(pairs, may_nest):
    starts, ends = np.array([start for start, _ in pairs], int), np.array([sum(pair) for pair in pairs], int)
    lanes = assign_lanes(starts, ends, may_nest=may_nest)
    for lane in set(lanes.tolist()):
        own = sorted(zip(starts[lanes == lane], ends[lanes == lane], strict=True))
        assert not crossings(own)
        assert may_nest or sum(end - start for start, end in own) <= max(end for _, end in own) - own[0][0]


def test_thousands_of_tasks_that_all_cross_get_a_lane_each():
    starts = np.arange(20_000)
    assert len(set(assign_lanes(starts, starts + len(starts), may_nest=True).tolist())) == len(starts)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=9))
def test_columns_encode_as_protobuf_reads_them(values):
    column, event, packet = np.array(values), PerfettoTrace.TrackEvent, PerfettoTrace.Packet
    fields = [integers(event, "counter_value", column)] * 20, integers(event, "flow_ids", column).where(column > 0)
    encoded = messages(PerfettoTrace, "packet", messages(packet, "track_event", *fields[0], fields[1]))
    events = [each.track_event for each in PerfettoTrace.FromString(encoded.to_bytes()).packet]
    assert [(each.counter_value, list(each.flow_ids)) for each in events] == [(v, [v] if v > 0 else []) for v in values]


def test_pprof_has_a_mean_step_with_kernels_under_their_nodes(tmp_path):
    export([awkward_trace(0), awkward_trace(1)], "pprof", tmp_path / "out.pb.gz")

    values = read_pprof(tmp_path / "out.pb.gz")
    assert values["gpu", "net", "net/matmul", "gemm(float*)"] == 2 * 60_000
    assert values["gpu", "(in no node)", "Memcpy HtoD"] == 2 * 5000
    assert (values["host", "net"], values["flops", "net", "net/matmul"]) == (2 * 410_000, 2 << 40)
    assert sum(value for key, value in values.items() if key[0] == "host") == 2 * 1_000_000
    assert ("host", r"\x1b[2Jwipe\nline") in values
    assert "allocated" not in {key[0] for key in values}


def test_tensorboard_has_a_run_for_each_rank_and_replaces_an_earlier_export(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    export([awkward_trace(rank) for rank in range(3)], "tensorboard", tmp_path)
    assert sorted(file.parent.name for file in tmp_path.rglob("*tfevents*")) == ["rank0", "rank1", "rank2"]
    export(awkward_trace(), "tensorboard", tmp_path)

    [file] = tmp_path.rglob("*tfevents*")
    events = list(events_in(file.read_bytes(), file))
    [graph] = [GraphDef.FromString(event.graph_def) for event in events if event.graph_def]
    assert "net/matmul" in [node.name for node in graph.node]
    assert {value.tag: value.simple_value for event in events for value in event.summary.value} == pytest.approx(
        {
            "step/time_ms": 1,
            "step/input_wait_ms": 2,
            "step/kernel_time_ms": 0.132,
            "memory/host_peak_mib": 3,
            "phase/forward_ms": 0.5,
        }
    )
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_event_files_of_both_styles_are_read_and_damage_is_named(tmp_path):
    old, new = MLP / "events_v1.tfevents", DATA / "tensorflow/function_partition/events_v2.tfevents"
    [metadata] = map(RunMetadata.FromString, run_metadata_in(contents := old.read_bytes(), old))
    assert metadata.step_stats.dev_stats and is_event_file(contents)
    assert [bool(RunMetadata.FromString(each).function_graphs) for each in run_metadata_in(new.read_bytes(), new)] == [
        True
    ] * 2
    assert not any(map(is_event_file, (b"", contents[:11], (MLP / "graph.pb").read_bytes())))

    for damaged, cause in (
        (contents[:-1], "cut short"),
        (contents + b"\x01\x02", "cut short"),
        (contents[:500] + b"?" + contents[501:], "damaged"),
        (contents + bytes(40), "damaged"),
        (framed(Event(file_version="brain.Event:2")), "no run metadata"),
    ):
        with pytest.raises(InputError, match=rf"events_v1.*{cause}"):
            list(run_metadata_in(damaged, old))


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for rank in range(2):
        with StepStatsCollector(folder, rank=rank, level="steps") as stats:
            for number in range(50 + rank):
                with stats.step(level="ops" if number == 3 else None), stats.node("work"):
                    pass
    return folder


def steps_shown(path):
    return Counter(int(each[1].split()[1]) for each in read_chrome(path)[0] if each[0] == "step")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [*range(50), *range(51)]),
        ({"step": 7}, [7, 7]),
        ({"step": 50}, [50]),
        ({"step": -1}, [49, 49]),
        ({"step": slice(8, 10)}, [8, 9, 8, 9]),
        ({"step": slice(-2, None), "rank": 1}, [49, 50]),
    ],
)
def test_steps_are_chosen_by_number_and_range(long_run, tmp_path, options, expected):
    export(long_run, "chrome", tmp_path / "out", **options)
    assert steps_shown(tmp_path / "out") == Counter(expected)


def test_a_long_run_keeps_its_latest_and_its_detailed_steps_and_says_so(long_run, tmp_path, monkeypatch):
    monkeypatch.setattr(single_files, "MAX_DEFAULT_RECORDS", 40)
    [remark] = export(long_run, "chrome", tmp_path / "out")
    shown = steps_shown(tmp_path / "out")
    assert (shown[3], shown[49], shown[50], shown[30]) == (2, 2, 1, 0)
    assert f"kept {shown.total()} of 101 steps" in remark

    assert export(long_run, "chrome", tmp_path / "out", step=slice(None)) == []
    assert steps_shown(tmp_path / "out").total() == 101


def test_the_command_takes_ranges_and_gzips(long_run, tmp_path):
    assert list(FORMATS) == COMMAND_FORMATS
    stepstats("export", long_run, "--format", "chrome", "-o", tmp_path / "a b.json.gz", "--step", "-3:-1", "--rank", 0)
    (tmp_path / "plain").write_bytes(gzip.decompress((tmp_path / "a b.json.gz").read_bytes()))
    assert steps_shown(tmp_path / "plain") == Counter([47, 48])


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(long_run, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("mine")
    for name, output, options, cause in (
        ("chrome", "out", {"step": slice(90, 99)}, "no step in 90:99"),
        ("perfetto", "out", {"step": 90}, "no step 90"),
        ("pprof", "out", {"rank": 5}, "on rank 5"),
        ("run-metadata", "out", {"step": slice(1, 3)}, "not a range"),
        ("tensorboard", "file", {}, "is a file"),
        ("tensorboard", "out", {"rank": 5}, "on rank 5"),
        ("chrome", "file/out", {}, "file/out"),
        ("parquet", long_run, {}, "refusing"),
        ("chrome", next(long_run.iterdir()), {}, "refusing"),
        ("svg", "out", {}, "not a format"),
    ):
        with pytest.raises(InputError, match=cause):
            export(long_run, name, tmp_path / output, **options)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"stepstats\[parquet\]"):
        export(long_run, "parquet", tmp_path / "out")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "mine")]


def test_a_file_in_a_folder_of_inputs_is_spared(tmp_path):
    source = tmp_path / "events.out.tfevents.stepstats"
    shutil.copy(MLP / "events_v1.tfevents", source)
    for inputs, name, output in ((tmp_path, "chrome", source), (source, "tensorboard", tmp_path)):
        with pytest.raises(InputError, match="refusing"):
            export(inputs, name, output)
    assert source.read_bytes() == (MLP / "events_v1.tfevents").read_bytes()


def test_our_event_file_loads_again_with_the_same_nodes(tmp_path):
    [original] = load(*sorted(MLP.glob("run_metadata_?.pb")))
    export(original, "tensorboard", tmp_path)
    [again] = load(*tmp_path.iterdir())
    assert (len(again.steps), again.spans["self_ns"].sum()) == (3, original.spans["self_ns"].sum())


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "parquet"])
def test_odd_names_survive_and_no_secret_gets_out(tmp_path, monkeypatch, name):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    monkeypatch.setattr(sys, "argv", ["train.py", "--token=hunter2"])
    with StepStatsCollector(tmp_path / "run", level="ops") as stats, stats.step():
        for node in (*ODD_NAMES, "lone\udcff"):
            with stats.node(node):
                pass
    export(tmp_path / "run", name, tmp_path / "out/export")

    [contents] = [file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()]
    contents = gzip.decompress(contents) if name == "pprof" else contents
    assert "数据".encode() in contents and b"hunter2" not in contents
