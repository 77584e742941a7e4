"""One file that cannot be read spoils no other, and is named."""

import os
import shutil

import pytest

from stepstats import InputError, Profile, export, load, predict_files, summarize, summarize_files
from stepstats.formats import inputs
from stepstats.formats.format import Format, unread_format
from stepstats.formats.runlog.frames import FILE_HEADER, MAGIC, frame_header, section_parts
from stepstats.formats.runlog.rows import Section
from stepstats.live.viewer import Viewer
from tests.support.helpers import DATA
from tests.support.kineto_traces import training

RUN = DATA / "format1_ranks" / "run"
MLP = DATA / "tensorflow" / "mlp_train"
HALF_A_ROW = b"".join(section_parts(Section.STEPS, b"12345"))

FAULTS = {
    "empty": lambda path: (path.touch(), os.utime(path, (0, 0))),  # A new one may be of a job that is starting.
    "cut in its header": lambda path: path.write_bytes(MAGIC[:5]),
    "a pipe": os.mkfifo,
    "a dangling link": lambda path: path.symlink_to("nowhere"),
    "a link to itself": lambda path: path.symlink_to(path.name),
    "a folder": lambda path: path.mkdir(),
    "a later format": lambda path: path.write_bytes(MAGIC + b"\2\0\0\0"),
    "malformed": lambda path: path.write_bytes(FILE_HEADER + frame_header(HALF_A_ROW) + HALF_A_ROW),
    "text": lambda path: path.write_text("this is not what its name says"),
}


@pytest.mark.parametrize("name", ["rank2-bad.steplog", "machine-f039dea9-bad.samples"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_the_rest_of_a_run_folder_is_read(tmp_path, fault, name):
    folder = shutil.copytree(RUN, tmp_path / "run")
    FAULTS[fault](folder / name)
    expected = summarize_files(RUN)
    for summary in summarize_files(folder), summarize(load(folder)):
        assert (summary.steps, summary.nodes, summary.alerts) == (expected.steps, expected.nodes, expected.alerts)
        assert len([message for message in summary.messages if name in message]) == 1
    assert name in str(export(folder, "chrome", tmp_path / "out.json"))
    assert name in str([*(profile := Profile.from_files(folder)).remarks, *profile.damage])
    assert predict_files(folder).measured_ns == predict_files(RUN).measured_ns
    watched = Viewer(folder).status()
    assert len(watched.ranks) == 2
    if name.endswith(".steplog"):
        assert name in str(watched.messages)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_log_alone_is_an_error_that_names_it(tmp_path, fault):
    FAULTS[fault](tmp_path / "bad.steplog")
    for path in tmp_path, tmp_path / "bad.steplog":
        with pytest.raises(InputError, match=r"bad\.steplog: "):
            load(path)


def test_samples_that_are_cut_off_are_read_up_to_there(tmp_path):
    folder = shutil.copytree(RUN, tmp_path / "run")
    os.truncate(folder / "machine-example.samples", 5000)
    traces = load(folder)
    assert len(traces[0].samples[0].gpus) and "left out machine-example.samples: " in str(summarize(traces).messages)


@pytest.mark.parametrize("fault", ["empty", "a pipe", "a dangling link", "text"])
def test_the_rest_of_another_tool_s_folder_is_read(tmp_path, fault):
    (tmp_path / "torch").mkdir(), (tmp_path / "tensorflow").mkdir()
    training().write(tmp_path / "torch" / "b.pt.trace.json")
    for number in (1, 2):
        shutil.copy(MLP / f"run_metadata_{number}.pb", tmp_path / "tensorflow")
    for bad in tmp_path / "torch" / "a.pt.trace.json", tmp_path / "tensorflow" / "run_metadata_0.pb":
        FAULTS[fault](bad)
        summary = summarize_files(bad.parent)
        assert summary.steps == 2 and summary.messages[0].startswith(f"left out {bad.name}: ")


def test_a_new_format_needs_only_an_entry(tmp_path, monkeypatch):
    trace = load(RUN)[0]
    added = Format(
        "ours",
        claims=lambda path, head: head.startswith(b"OURS"),
        in_folder=lambda files: [file for file in files if file.suffix == ".ours"],
        read=lambda paths, on_error: trace,
    )
    for each in added, unread_format("a report of theirs", r"\.theirs$", "export it first"):
        monkeypatch.setitem(inputs.FORMATS, each.name, each)
    (tmp_path / "a.theirs").touch()
    with pytest.raises(InputError, match="a report of theirs, which stepstats does not read; export it first"):
        load(tmp_path)
    (tmp_path / "a.ours").write_bytes(b"OURS")
    assert summarize_files(tmp_path).steps == summarize_files(tmp_path / "a.ours").steps == len(trace.steps)
