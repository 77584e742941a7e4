import os
import sys
import tracemalloc

import pytest

from scripts.native_build import ensure_built
from stepstats.cuda import cupti, detaching
from tests.standins.cupy import make_cupy
from tests.standins.gpu import Gpu, libraries


def pytest_collection_modifyitems(items):
    """A test that hangs fails by itself, and does not hold up the others."""
    for item in items:
        item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session", autouse=True)
def native_library():
    ensure_built()
    yield
    if libraries.cache_info().currsize:
        libraries()[2].cleanup()


@pytest.fixture(autouse=True)
def nothing_is_left_behind(caplog, monkeypatch):
    """Also fails a test in which the collector swallowed an error of its own, unless the test clears the log."""
    for variable in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", cupti.LIBRARY_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    yield
    assert not tracemalloc.is_tracing()
    assert not [record for record in caplog.get_records("call") if "internal error" in record.getMessage()]


@pytest.fixture
def gpu(monkeypatch):
    """A process in which CUDA is initialised, with CUPTI and without CuPy."""
    monkeypatch.setitem(sys.modules, "cupy", None)
    device = Gpu()
    monkeypatch.setenv(cupti.LIBRARY_VARIABLE, os.path.join(libraries()[2].name, "libcupti.so.13"))
    cupti.load.cache_clear()
    monkeypatch.setattr(detaching, "_obstacle", None)
    yield device
    device.unplug()


@pytest.fixture
def cupy(gpu, monkeypatch):
    module = make_cupy(gpu)
    monkeypatch.setitem(sys.modules, "cupy", module)
    yield module
    module.standin.thread.device = 0
    assert not module.standin.thread.hooks
    assert not module.standin.capture_is_ruined
