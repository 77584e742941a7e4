"""The doctor's checks of CuPy and JAX, which the null GPU cannot run. tests/nullgpu has those of PyTorch."""

import sys
from types import SimpleNamespace

import pytest

from stepstats.cuda.cupti import LIBRARY_VARIABLE
from stepstats.doctor import framework_checks
from stepstats.doctor.checking import MS, Failed
from tests.doctor_standins import cupy_arrays
from tests.support.helpers import run_code


@pytest.fixture
def arrays(cupy, gpu, monkeypatch):
    for module in ("tests.standins.cupy", "tests.standins.gpu", cupy_arrays.__name__):  # They stand for CuPy's frames.
        monkeypatch.setitem(vars(sys.modules[module]), "__name__", "cupy.standin")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda **faults: cupy_arrays.install(cupy, gpu, **faults)
    sys.modules.pop("doctor_jobs", None)


def test_the_check_of_lines_passes_and_fails_without_cupti(arrays, tmp_path, monkeypatch):
    arrays()
    framework_checks.cupy_kernels_have_lines(tmp_path)
    monkeypatch.setattr("stepstats.cuda.native.load", lambda: None)
    with pytest.raises(Failed, match="without a C compiler"):
        framework_checks.cupy_kernels_have_lines(tmp_path)


def test_the_check_of_copies_passes_and_fails_on_a_wrong_size(arrays, tmp_path):
    arrays()
    framework_checks.cupy_copies_and_memory_have_their_sizes(tmp_path)
    arrays(bytes_lost=1)
    with pytest.raises(Failed, match="download moved"):
        framework_checks.cupy_copies_and_memory_have_their_sizes(tmp_path)


@pytest.mark.slow
def test_the_check_of_events_passes_and_fails_on_a_wrong_length(cupy, tmp_path, monkeypatch):
    kernel, extra_ns = cupy.RawKernel("", "spin"), 0
    spinner = SimpleNamespace(spin=lambda length: kernel((1,), (1,), (length + extra_ns,)))
    monkeypatch.setattr(framework_checks, "Spinner", lambda _stream: spinner)
    monkeypatch.setenv(LIBRARY_VARIABLE, "")  # The check changes it, and this puts it back.
    framework_checks.cupy_events_time_steps_and_nodes(tmp_path)
    extra_ns = 5 * MS
    with pytest.raises(Failed, match="the step is off"):
        framework_checks.cupy_events_time_steps_and_nodes(tmp_path)


@pytest.mark.extras
def test_the_check_of_jax_fails_when_the_work_runs_on_no_gpu(tmp_path):
    code = """
        import pathlib, sys, jax
        from stepstats.doctor import framework_checks
        jax.default_backend = lambda: "gpu"
        framework_checks.jax_kernels_have_scopes(pathlib.Path(sys.argv[1]))
    """
    assert "Failed: no kernel was recorded" in run_code(code, tmp_path, check=False).stderr
