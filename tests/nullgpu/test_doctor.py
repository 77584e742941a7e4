"""The doctor's checks of PyTorch pass on the null GPU, and fail when it misbehaves."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from stepstats.doctor import jobs, spinner
from stepstats.doctor.catalog import CHECKS
from stepstats.doctor.checking import Failed
from tests import doctor_standins, nullgpu

# torch.profiler uses the real CUPTI, which cannot run on the null GPU.
NEEDS_REAL_CUPTI = "torch_profiler_and_stepstats_take_turns"
NAMES = [name for name, check in CHECKS.items() if check.framework == "torch" and name != NEEDS_REAL_CUPTI]
NO_CUPTI = {"STEPSTATS_CUPTI": "libcupti-is-missing.so"}
FAULTS = [
    ("torch_events_time_steps_and_nodes", {"NULLGPU_SPIN_FACTOR": "2"}, "the step is off"),
    ("torch_eager_kernels_have_modules", NO_CUPTI, "libcupti was not found"),
    ("torch_graph_replays_keep_their_modules", NO_CUPTI, "libcupti was not found"),
    ("torch_compiled_kernels_have_modules", NO_CUPTI, "libcupti was not found"),
    ("torch_compiled_graphs_keep_their_modules", NO_CUPTI, "libcupti was not found"),
    ("torch_detaching_survives_loader_threads", NO_CUPTI, "libcupti was not found"),
]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return doctor_standins.without_cupy(tmp_path_factory.mktemp("hidden"), nullgpu.environment())


def outcome(name, folder, environment):
    subprocess.run([sys.executable, "-m", "stepstats.doctor.child", name, folder, "600"], env=environment, check=True)
    return json.loads((folder / "outcome.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_check_passes(machine, tmp_path, name):
    assert outcome(name, tmp_path, machine) == {"status": "passed"}


@pytest.mark.parametrize(("name", "variables", "said"), FAULTS)
def test_a_check_fails_on_its_fault(machine, tmp_path, name, variables, said):
    assert said in outcome(name, tmp_path, machine | variables)["reason"]


def test_the_check_of_run_fails_when_the_two_clocks_differ(machine, tmp_path, monkeypatch):
    slower = Path(jobs.__file__).read_text().replace("(turns[3:-1])", "(turns[3:-1]) * 3 // 2")
    (job := tmp_path / "job.py").write_text(slower)
    monkeypatch.setattr(jobs, "__file__", str(job))
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Failed, match="off by more than 5%"):
        CHECKS["torch_run_gives_the_step_time"].function(tmp_path)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_nvidias_assembler_accepts_the_spinning_kernel(tmp_path, architecture):
    """No stand-in reads its code."""
    (tmp_path / "spin.ptx").write_bytes(spinner._PTX)
    assembler = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    subprocess.run([assembler, f"-arch={architecture}", "spin.ptx", "-o", "spin.cubin"], cwd=tmp_path, check=True)
    assert spinner.KERNEL_NAME.encode() in (tmp_path / "spin.cubin").read_bytes()
