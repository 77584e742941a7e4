"""The scripts for a real GPU keep to their deadline, go on past what dies or hangs, and use the bundle."""

import json
import math
import os
import platform
import tarfile
import time
import zipfile

import pytest

from scripts import bundle, overhead
from scripts.racers import Racers
from stepstats.doctor.catalog import CHECKS
from tests.support.helpers import run_python

CPU_CHECK = "cpu_steps_are_saved_and_read_back"


def serve(pipe, name, workload):
    """Each step claims to take 10 ms, or 11 ms for auto. After the warm-up, some contenders die or hang."""
    answered = 0
    while count := pipe.recv():
        answered += 1
        if answered > 3 and name == workload:
            os._exit(1)
        if answered > 3 and name == "hangs":
            time.sleep(600)
        pipe.send(count * (0.011 if name == "auto" else 0.01))
    pipe.send(0)


@pytest.mark.slow
def test_a_dead_contender_has_a_row_and_the_others_their_figures(monkeypatch, capsys):
    monkeypatch.setattr(overhead, "serve", serve)
    assert not overhead.overheads("floor", ["auto", "floor", "kernels"], True, 0.3, math.inf)
    rows = {row.split()[0]: row.split()[1:] for row in capsys.readouterr().out.splitlines()}
    assert rows["floor"] == ["died"] and rows["auto"] == ["+10.00%", "at", "most", "1%", "MISSED"]
    assert rows["kernels"] == ["+0.00%", "floor", "+", "3"]  # With no floor, the target is neither met nor missed.

    assert not overhead.overheads(overhead.BASELINE, ["auto"], True, 0.3, math.inf)
    assert "nothing could be compared" in capsys.readouterr().out


@pytest.mark.slow
def test_a_hung_contender_is_taken_out():
    with Racers(serve, ["hangs", "sound"], "") as racers:
        for _ in range(3):
            assert racers.ask(racers.names, 1, 120) == {"hangs": 0.01, "sound": 0.01}
        assert racers.ask(["hangs"], 1, 0.1) == {} and racers.lost == {"hangs": "timed out"}
        assert racers.ask(["hangs", "sound"], 1, 120) == {"sound": 0.01}


def test_the_plan_has_each_contender_once_and_keeps_kernels_beside_their_floor():
    plan = overhead.plan(list(overhead.ON_GPU), True)
    assert [workload for workload, _ in plan[:2]] == ["gpt_tiny", "gpt_124m"]
    for workload in overhead.ON_GPU:
        races = [names for each, names in plan if each == workload]
        assert [name for names in races for name in names] == plan[0][1]
        assert all(("kernels" in names) == ("floor" in names) for names in races)


def session(tmp_path, part, *arguments):
    command = "-m", "scripts.gpu_session", part, tmp_path / "out", "--bundle", tmp_path / "bundle"
    return run_python(*command, *arguments, check=False)


def test_a_bundle_for_another_python_is_refused_with_the_remedy(tmp_path):
    bundle.folder_for(tmp_path / "bundle", "3.0", platform.machine()).mkdir(parents=True)
    assert f"scripts.bundle --python {bundle.THIS_PYTHON}" in session(tmp_path, "checks").stderr


@pytest.mark.slow
def test_the_checks_import_from_the_bundle_and_leave_three_files(tmp_path):
    (folder := bundle.folder_for(tmp_path / "bundle", bundle.THIS_PYTHON, platform.machine())).mkdir(parents=True)
    with zipfile.ZipFile(folder / "pycxxfilt-9-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pycxxfilt.py", "raise RuntimeError('the bundled copy')")
    assert session(tmp_path, "checks", "--only", CPU_CHECK).returncode == 1

    assert sorted(os.listdir(tmp_path / "out")) == ["checks.json", "checks.txt", "fixtures.tar.gz"]
    [check] = json.loads((tmp_path / "out/checks.json").read_text())["checks"]
    assert check["reason"] == "RuntimeError: the bundled copy"
    with tarfile.open(tmp_path / "out/fixtures.tar.gz") as archive:
        assert any(name.endswith(".steplog") for name in archive.getnames())
        assert {entry.uname for entry in archive} == {""}


@pytest.mark.slow
def test_both_calls_stop_at_the_deadline(tmp_path):
    assert f"{len(CHECKS)} not run" in session(tmp_path, "checks", "--deadline", 0).stdout
    assert "Stopped at the deadline" in session(tmp_path, "overhead", "--deadline", 0).stdout
