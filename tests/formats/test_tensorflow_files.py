import gzip

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from stepstats import InputError, load
from stepstats.formats.tensorflow import step_stats_reader, step_stats_records
from stepstats.formats.tensorflow.files import read_graph, read_op_log, write_message
from stepstats.formats.tensorflow.message_columns import Columns
from stepstats.protos import GraphDef, NodeExecStats, OpLogProto, ProfileProto, RunMetadata
from tests.fuzz.targets import command
from tests.support.helpers import DATA, node_names, stepstats

MLP = DATA / "tensorflow/mlp_train"
STEPS = sorted(MLP.glob("run_metadata_?.pb"))
INT64 = st.integers(-(2**63), 2**62)


def columns(trace):
    tables = "steps", "spans", "outputs", "memory", "allocations", "device_events"
    return trace.names, {
        (table, name): column.tolist() for table in tables for name, column in getattr(trace, table).columns.items()
    }


def one_record(device="/cpu:0", **fields):
    metadata = RunMetadata()
    record = metadata.step_stats.dev_stats.add(device=device).node_stats.add(**{"all_start_micros": 1} | fields)
    return metadata, record


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.text("aé:", max_size=3), INT64, st.lists(INT64, max_size=3), st.integers(0, 3)), max_size=5)
)
def test_columns_hold_what_protobuf_parses(rows):
    messages = []
    for name, start, ids, outputs in rows:
        record = NodeExecStats(node_name=name, all_start_micros=start, output=[{"slot": i} for i in range(outputs)])
        record.memory_stats.persistent_tensor_alloc_ids.extend(ids)
        messages.append(record.SerializeToString())
    listed = "memory_stats.persistent_tensor_alloc_ids"
    found = Columns(NodeExecStats, messages, "node_name", "all_start_micros", listed, "output")
    assert found.texts("node_name").tolist() == [row[0].encode() for row in rows]
    assert found.numbers("all_start_micros").tolist() == [row[1] for row in rows]
    assert list(zip(*found.all_numbers(listed), strict=True)) == [(n, i) for i, row in enumerate(rows) for n in row[2]]
    assert found.all_messages("output")[1].tolist() == [i for i, row in enumerate(rows) for _ in range(row[3])]


def test_records_are_the_same_in_any_size_of_piece(monkeypatch):
    files = [*STEPS, *sorted(DATA.glob("tensorflow/gpu_names/run_metadata_?.pb"))]
    [whole] = load(*files)
    monkeypatch.setattr(step_stats_reader, "_CHUNK_RECORDS", 7)
    monkeypatch.setattr(step_stats_records, "_BATCH_BYTES", 1)
    [pieces] = load(*files)
    assert node_names(pieces, pieces.spans) == node_names(whole, whole.spans)
    assert node_names(pieces, pieces.device_events) == node_names(whole, whole.device_events)
    for table, column in (("outputs", "dims"), ("outputs", "span"), ("memory", "span"), ("spans", "end")):
        assert getattr(pieces, table)[column].tolist() == getattr(whole, table)[column].tolist()
    history = [sorted(each.allocations.rows("time", "span", "bytes", "in_use_bytes")) for each in (whole, pieces)]
    assert history[0] == history[1] != []


def test_contents_decide_whatever_the_name(tmp_path):
    metadata = RunMetadata.FromString(STEPS[1].read_bytes())
    written = text_format.MessageToString(metadata)
    forms = {
        "binary.pbtxt": metadata.SerializeToString(),
        "text.pb": b"\xef\xbb\xbf# A comment\r\n" + written.replace("\n", "\r\n").encode(),
        "bare": gzip.compress(metadata.step_stats.SerializeToString()),
        "bare_text": gzip.compress(text_format.MessageToBytes(metadata.step_stats, as_one_line=True)),
    }
    for name, contents in forms.items():
        (tmp_path / name).write_bytes(contents)
        assert columns(*load(tmp_path / name)) == columns(*load(STEPS[1])), name


def test_an_event_file_gives_its_steps_and_its_graph():
    assert columns(*load(MLP / "events_v1.tfevents")) == columns(*load(STEPS[1]))
    assert [node.name for node in read_graph(MLP / "events_v1.tfevents").node] == [
        node.name for node in read_graph(MLP / "graph.pb").node
    ]


def test_a_graph_and_an_op_log_may_be_among_the_inputs():
    [trace] = load(MLP / "op_log.pb", *STEPS, MLP / "graph.pb")
    assert len(trace.steps) == 3
    assert GraphDef.FromString(trace.source_graph) == read_graph(MLP / "graph.pb")
    assert OpLogProto.FromString(trace.op_log) == read_op_log(MLP / "op_log.pb")


def test_a_profile_keeps_its_step_numbers_unless_they_are_taken(tmp_path):
    profile = ProfileProto()
    profile.nodes[0].name, profile.nodes[0].op = "a", "A"
    for step in (100, 5):
        profile.nodes[0].execs[step].cpu_execs["/cpu:0"].times.add(int64_values=[step, 2])
    write_message(profile, path := tmp_path / "profile.pbtxt.gz")
    assert load(path)[0].steps["number"].tolist() == [5, 100]
    assert load(path, path)[0].steps["number"].tolist() == [5, 100, 101, 102]

    profile.nodes[0].execs[5].cpu_execs["/cpu:0"].times.add(int64_values=[1])
    write_message(profile, path)
    with pytest.raises(InputError, match=r"profile\.pbtxt\.gz: the profile is malformed"):
        load(path)


@pytest.mark.parametrize(
    ("read", "name"),
    [(read_graph, name) for name in ("op_log.pb", "cost_graph.pb", "run_metadata_1.pb")]
    + [(read_op_log, name) for name in ("graph.pb", "cost_graph.pb", "run_metadata_1.pb")]
    + [(load, name) for name in ("graph.pb", "op_log.pb", "cost_graph.pb", "tfprof/scope.pb")],
)
def test_one_message_is_not_taken_for_another(read, name):
    with pytest.raises(InputError, match=name):
        read(MLP / name)


@pytest.mark.parametrize("device", ["/cpu:0", "/gpu:0/stream:all", "/host:CPU"])
def test_times_that_overflow_name_their_file(tmp_path, device):
    write_message(one_record(device, node_name="late", all_start_micros=17 * 10**17)[0], tmp_path / "late.pb")
    with pytest.raises(InputError, match=r"late\.pb: the record of 'late' .* nanoseconds"):
        load(STEPS[0], tmp_path / "late.pb")


def test_text_that_is_nested_too_deeply_is_refused(tmp_path):
    nested = 'attr { key: "f" value { func { ' * 400 + "}}} " * 400
    (tmp_path / "deep.pbtxt").write_text(f'node {{ name: "a" op: "A" {nested} }}')
    with pytest.raises(InputError, match=r"deep\.pbtxt: .*(deep|depth)"):
        read_graph(tmp_path / "deep.pbtxt")


def test_a_name_in_another_script_is_written_as_text_and_read_back(tmp_path):
    graph = GraphDef(node=[{"name": "\u5c42/\u00e9", "op": "NoOp"}])
    write_message(graph, tmp_path / "graph.pbtxt")
    assert read_graph(tmp_path / "graph.pbtxt") == graph


def test_protobufs_pure_python_runtime_reads_the_same(tmp_path):
    step = RunMetadata.FromString(STEPS[0].read_bytes())
    step.step_stats.dev_stats[0].node_stats[0].node_name = "spoilt"
    (path := tmp_path / "step.pb").write_bytes(step.SerializeToString().replace(b"spoilt", b"spo\xfflt"))
    printed = stepstats("summary", path, "--json", PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION="python").stdout
    assert printed == command("summary", path, "--json")


def test_a_name_that_is_not_utf_8_is_spelt_out(tmp_path):
    metadata, _ = one_record(node_name="bad_?", timeline_label="bad_? = Op()")
    metadata.step_stats.dev_stats[0].thread_names[0] = "main_?"
    (tmp_path / "step.pb").write_bytes(metadata.SerializeToString().replace(b"_?", b"_\xff"))
    [trace] = load(tmp_path / "step.pb")
    assert trace.names.nodes[1][:2] == (r"bad_\xff", "Op") and trace.names.threads[1].name == r"main_\xff"
