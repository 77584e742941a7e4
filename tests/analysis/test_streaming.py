"""Views, reports and exports of a run that is read in many batches equal those of the run read whole."""

import gc
import gzip
import json
import weakref
from collections import Counter

import pytest

from stepstats import Profile, StepStatsCollector, export, load, write_report
from stepstats.exports import single_files
from stepstats.formats import reading
from stepstats.protos import NodeExecStats, PprofProfile
from tests.cli.test_scale import record
from tests.support.helpers import DATA
from tests.support.runs import data_of


@pytest.fixture
def run(gpu, tmp_path, monkeypatch):
    record(tmp_path / "run", 2, gpu)
    monkeypatch.setattr(reading, "BATCH_BYTES", 1500)
    assert len(list(reading.Reading([tmp_path / "run"]))) > 8
    return tmp_path / "run"


def described(profile):
    view = profile.view("scope")
    return "".join(view.to_json()), [entry.peak for entry in view], profile.mean_step


@pytest.mark.slow
def test_views(run):
    for options in ({}, {"step": 7}, {"step": -20}, {"phase": "other"}):
        assert described(Profile.from_files(run, **options)) == described(Profile(load(run), **options))
    assert described(Profile.from_files(run, rank=1)) == described(Profile(load(run)[1]))
    streamed, whole = Profile.from_files(run), Profile(load(run))
    assert streamed["net/layer1"].runs == whole["net/layer1"].runs and len(whole["net/layer1"].runs) == 20
    assert streamed["net/layer1"].figures.gpu_ns == 1000  # Of the six traced steps of a rank, one has it.
    assert described(Profile.from_files(DATA / "format1")) == described(Profile(load(DATA / "format1")))


def test_what_ran_outside_steps_is_one_step_however_many_batches_it_fills(tmp_path, monkeypatch):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for _ in range(5):
            with stats.node("between"), stats.step():
                pass
    monkeypatch.setattr(reading, "BATCH_BYTES", 1)
    assert Profile.from_files(tmp_path, step="outside")["between"].figures.run_count == 5


def test_a_view_keeps_no_batch(run, monkeypatch):
    batches, read = [], reading.read_log_in_batches

    def watched(*arguments):
        for batch in read(*arguments):
            batches.append(weakref.ref(batch.spans["start"]))
            yield batch

    monkeypatch.setattr(reading, "read_log_in_batches", watched)
    profile = Profile.from_files(run)
    gc.collect()
    assert len(profile) == 4 and batches and not any(each() is not None for each in batches)


def test_reports(run, tmp_path):
    for name, inputs in (("streamed", [run]), ("whole", load(run))):
        write_report(*inputs, output=tmp_path / name)
    streamed, whole = data_of(tmp_path / "streamed"), data_of(tmp_path / "whole")
    assert all(streamed[part] == whole[part] for part in ("history", "steps", "trees"))


def contents(path, name):
    if name == "chrome":
        return Counter(json.dumps(event | {"id": 0}) for event in json.loads(path.read_text())["traceEvents"])
    if name == "pprof":
        profile = PprofProfile.FromString(gzip.decompress(path.read_bytes()))
        names = [profile.string_table[function.name] for function in profile.function]
        return sorted(([names[at - 1] for at in each.location_id], list(each.value)) for each in profile.sample)
    return sorted(path.read_text().splitlines())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("chrome", {}),
        ("chrome", {"step": slice(-12, -2)}),
        ("pprof", {}),
        ("profile", {}),
        ("run-metadata", {}),
        ("run-metadata", {"step": -20}),
        ("cost-graph", {}),
        ("graph", {"rank": 1}),
    ],
)
@pytest.mark.slow
def test_exports(run, tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(single_files, "MAX_DEFAULT_RECORDS", 120)
    streamed, whole = tmp_path / "streamed.pbtxt", tmp_path / "whole.pbtxt"
    assert export(run, name, streamed, **options) == export(load(run), name, whole, **options)
    assert contents(streamed, name) == contents(whole, name) and len(contents(whole, name)) > 5


def test_saved_records_keep_their_names_when_batches_are_joined(tmp_path, monkeypatch):
    with StepStatsCollector(tmp_path / "run", level="steps") as stats:
        for number in range(4):
            with stats.step(), stats.node("own"):
                record = NodeExecStats(node_name=f"saved{number}", all_start_micros=1 + number, op_end_rel_micros=1)
                record.memory.add(allocator_name=f"pool{number}", peak_bytes=8)
                stats.save("/cpu:0", record)
    monkeypatch.setattr(reading, "BATCH_BYTES", 1)
    [(_, trace)] = reading.Reading([tmp_path / "run"]).whole()
    names = [trace.names.nodes[node].name for node in trace.spans["node"]]
    uses = [(names[span], trace.names.strings[pool]) for span, pool in trace.memory.rows("span", "allocator")]
    assert names.count("own") == 4 and uses == [(f"saved{number}", f"pool{number}") for number in range(4)]


@pytest.mark.extras
def test_parquet_numbers_spans_through_the_whole_process(run, tmp_path):
    from stepstats import open_tables

    with min(run.glob("*.steplog")).open("ab") as log:
        log.write(b"torn")
    export(run, "parquet", tmp_path / "tables")
    query = "select count(*) from device_events e join spans s using (process, span, node, step)"
    with open_tables(tmp_path / "tables") as tables:
        assert tables.sql(query).fetchall()[0][0] == sum(len(trace.device_events) for trace in load(run)) > 20
        assert tables.sql("select rank, damaged_bytes from processes order by rank").fetchall() == [(0, 4), (1, 0)]
