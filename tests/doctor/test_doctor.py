"""`stepstats doctor` passes on a sound GPU, and each check fails on a GPU with the fault that it looks for."""

import getpass
import gzip
import json
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest

from stepstats import StepStatsCollector, load
from stepstats.doctor import collector_checks
from stepstats.doctor.catalog import CHECKS
from stepstats.doctor.checking import Failed
from stepstats.doctor.examination import Examination, Result
from stepstats.doctor.privacy import Scrubber
from stepstats.doctor.survey import PROBES
from stepstats.trace.model import NO_STEP, CodeLine
from tests import doctor_standins
from tests.standins import nvml
from tests.support import recordings
from tests.support.helpers import environment, run_python, stepstats

CPU_CHECK = "cpu_steps_are_saved_and_read_back"
NVML_CHECK = "nvml_knows_the_gpu"
SECRET = "hunter2-planted-secret"
# The check, a fault of faulty_gpu.c, and a part of what the check then says.
FAULTS = [
    ("records_in_flight_arrive_after_disabling", "disabling_loses_running_kernels", "kernel 1 is off"),
    ("subscribing_can_be_repeated", "one_subscription", "refused the subscription"),
    ("graph_kernels_carry_the_launch_id", "graph_has_other_ids", "do not carry the id"),
    ("flushing_during_a_capture_is_safe", "flushing_spoils_captures", "cuStreamEndCapture failed"),
    ("launch_records_replace_a_subscription", "no_launch_records", "5 kernels had 0 launches"),
    ("the_clock_is_registered_once", "tells_ticks", "registered the clock 3 times"),
    ("the_clock_is_registered_once", "tells_no_time", "gave no time"),
    ("streams_have_the_numbers_of_their_records", "one_stream", "for streams whose records have [13, 13]"),
    ("kernels_have_their_length_node_and_stream", "double_lengths", "is off by more than"),
    ("kernels_have_their_length_node_and_stream", "one_stream", "the lanes' streams are"),
    ("steps_never_wait_for_the_gpu", "flushing_waits", "ended only after a kernel"),
    ("graphs_outlive_the_collector", "graph_loses_a_kernel", "three replays of two kernels gave"),
    ("full_buffers_lose_a_known_count", "miscounts_drops", "the count of lost records is wrong"),
]
GPU_CHECKS = sorted({name for name, *_ in FAULTS})


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return doctor_standins.faulty_gpu(tmp_path_factory.mktemp("gpu"))


def doctor(*arguments, **variables):
    result = stepstats("doctor", "--json", *arguments, check=False, **variables)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["healthy"] else 1)
    return report, result.stderr


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def contents_of(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files}


def test_the_four_assumptions_come_first_and_every_check_of_cupti_has_a_fault():
    assert list(CHECKS)[:4] == [name for name, *_ in FAULTS[:4]]
    assert {name for name, check in CHECKS.items() if not check.framework} == {*GPU_CHECKS, CPU_CHECK, NVML_CHECK}


@pytest.mark.slow
def test_with_no_gpu_the_cpu_is_checked_and_the_status_is_0(machine):
    report, printed = doctor(CPU_CHECK, *GPU_CHECKS, FAULT="no_device", **machine)
    assert statuses(report) == dict.fromkeys(GPU_CHECKS, "skipped") | {CPU_CHECK: "passed"}
    assert report["healthy"] and not report["has_gpu"] and list(report["found"]) == list(PROBES)
    assert "No GPU was found" in printed


@pytest.mark.slow
def test_bad_input_is_named(tmp_path):
    (tmp_path / "mine.txt").touch()
    for arguments, cause in [
        (["nothing"], "no check is called nothing"),
        (["--save", tmp_path], "new or empty folder"),
        (["--save", tmp_path / "mine.txt"], "File exists"),
    ]:
        result = stepstats("doctor", *arguments, check=False)
        assert result.returncode == 2 and cause in result.stderr


@pytest.mark.slow
def test_a_sound_gpu_passes_and_its_fixtures_load_as_recordings(machine, tmp_path, gpu, monkeypatch):
    report, _ = doctor("--save", tmp_path, *GPU_CHECKS, **machine)
    assert statuses(report) == dict.fromkeys(GPU_CHECKS, "passed"), report["checks"]
    assert report["found"]["driver"]["facts"]["gpus"] == [{"name": "NVIDIA H100 80GB HBM3", "capability": "9.0"}]
    assert not any("declines" in fault for fault in report["found"]["cupti"]["facts"]["known_faults"])
    assert json.loads((tmp_path / "report.json").read_text()) == report

    monkeypatch.setattr(recordings, "DATA", tmp_path)
    folders = list((tmp_path / "cupti").iterdir())
    assert len(folders) == 7
    for folder in folders:
        recordings.Recording(folder.name).check_decoding(gpu.cupti.cuptiActivityGetNextRecord)
    with_launches = recordings.Recording("launch_records_replace_a_subscription")
    assert [with_launches.span_of(record) for record in with_launches.device_records] == list(range(5))
    [trace] = load(tmp_path / "runs/kernels_have_their_length_node_and_stream")
    assert len(trace.device_events) == 50


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fault", "said"), FAULTS)
def test_a_check_fails_on_its_fault(machine, tmp_path, name, fault, said):
    run_python("-m", "stepstats.doctor.child", name, tmp_path, 120, FAULT=fault, **machine)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert outcome["status"] == "failed" and said in outcome["reason"]


def test_the_cpu_check_fails_when_nodes_are_too_short(tmp_path, monkeypatch):
    monkeypatch.setattr(
        collector_checks, "lengths_of", lambda spans: ((spans["end"] - spans["start"]) // 1000).tolist()
    )
    with pytest.raises(Failed, match="disagrees with the clock"):
        CHECKS[CPU_CHECK].function(tmp_path)


def test_the_nvml_check_fails_when_no_uuid_matches(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(collector_checks, "Spinner", lambda: None)  # The fixture has made the context.
    nvml.install(monkeypatch.setattr)
    CHECKS[NVML_CHECK].function(tmp_path)
    monkeypatch.setattr(nvml, "CUDA_UUID", "another")
    nvml.install(monkeypatch.setattr)
    with pytest.raises(Failed, match="has the UUID"):
        CHECKS[NVML_CHECK].function(tmp_path)


@pytest.mark.slow
def test_a_broken_driver_is_a_problem_and_an_old_cupti_has_its_fault_listed(machine):
    report, printed = doctor(CPU_CHECK, FAULT="broken_driver", **machine)
    assert not report["healthy"] and "cuInit failed" in printed and statuses(report) == {CPU_CHECK: "passed"}
    assert "declines to give it a buffer" in doctor(CPU_CHECK, FAULT="old_cupti", **machine)[1]


def is_gone(pid_file):
    deadline = time.monotonic() + 30
    try:
        while psutil.Process(int(pid_file.read_text())).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
    return True


@pytest.mark.slow
def test_a_hang_is_killed_with_its_children_and_the_next_check_runs(machine, tmp_path):
    hanging, pid_file = "subscribing_can_be_repeated", tmp_path / "pid"
    report, printed = doctor("--timeout", 10, hanging, CPU_CHECK, FAULT="hang", PID_FILE=str(pid_file), **machine)
    assert statuses(report) == {hanging: "timed out", CPU_CHECK: "passed"}
    assert "in subscribe" in printed and is_gone(pid_file)


@pytest.mark.slow
def test_results_are_written_as_they_come_and_terminating_stops_the_check(machine, tmp_path):
    hanging, pid_file = "graphs_outlive_the_collector", tmp_path / "pid"
    command = [sys.executable, "-m", "stepstats", "doctor", "--save", tmp_path / "out", CPU_CHECK, hanging]
    variables = environment(FAULT="hang", PID_FILE=str(pid_file), **machine)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        while not (pid_file.exists() and pid_file.read_text()):
            assert process.poll() is None
            time.sleep(0.05)
        report = json.loads((tmp_path / "out/report.json").read_text())
        process.terminate()
        assert CPU_CHECK in process.communicate()[0]
    assert statuses(report) == {CPU_CHECK: "passed"} and report["pending"] == [hanging] and not report["healthy"]
    assert is_gone(pid_file)


def test_nothing_starts_after_the_deadline():
    examination = Examination([CHECKS[CPU_CHECK]], None, deadline=0)
    assert {result.status for result in examination.run()} == {"not run"} and not examination.is_healthy


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "missing_cupti", "none"])
def test_nothing_that_is_saved_or_printed_tells_who_ran_it(machine, tmp_path, fault):
    (scratch := tmp_path / "home of planted-user").mkdir()
    variables = machine | {"FAULT": fault, "TOKEN": SECRET, "USER": "planted-user", "TMPDIR": str(scratch)}
    variables["LAST_WORDS"] = f"{getpass.getuser()}@{socket.gethostname()} has {SECRET}"
    if fault == "missing_cupti":  # The collector quotes this path in a message, which goes into the run log.
        variables["STEPSTATS_CUPTI"] = f"{scratch}/{SECRET}.so"
    names = "graph_kernels_carry_the_launch_id", "graphs_outlive_the_collector"
    report, printed = doctor("--save", tmp_path / SECRET, *names, **variables)

    assert set(statuses(report).values()) == {{"crash": "crashed", "missing_cupti": "failed", "none": "passed"}[fault]}
    saved = contents_of(tmp_path / SECRET)
    assert any(path.suffix == ".steplog" for path in saved)
    for place, contents in (saved | {"printed": printed.encode()}).items():
        for private in (
            SECRET,
            "planted-user",
            str(tmp_path),
            sys.prefix,
            nvml.CUDA_UUID,
            socket.gethostname() + " has",
        ):
            assert private.encode() not in contents, (place, private)


def test_a_scrubbed_log_keeps_its_records_and_loses_its_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("HOME", "/home/Ada Planted")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.example")
    with StepStatsCollector(tmp_path / "run") as stats:
        with stats.step(), stats.node("blocks"), stats.node("0/qkv"):
            pass
        journal = stats._recorder.journal
        journal.stack_id((CodeLine("/home/Ada Planted/work/train.py", 7, "main", 1),))
        journal.note("message", NO_STEP, f"node7 could not read /mnt/team/data.bin with {SECRET}")
    [log] = (tmp_path / "run").glob("*.steplog")
    (tmp_path / "copy").mkdir()
    Scrubber().copy_run_log(log, shutil.copy(log, tmp_path / "copy"))

    [before], [after] = load(tmp_path / "run"), load(tmp_path / "copy")
    assert after.names.nodes == before.names.nodes and after.spans["end"].tolist() == before.spans["end"].tolist()
    assert before.process.machine and not after.process.machine
    assert [line.file for line in after.names.stacks[1]] == ["train.py"]
    assert [note.body for note in after.notes if note.kind == "message"] == [
        "<hidden> could not read data.bin with <hidden>"
    ]


def test_output_cannot_drive_the_terminal():
    assert "\x1b" not in "".join(Result(CPU_CHECK, "failed", "\x1b[2J", details=["\x1b"], log=["\x1b"]).lines())
