"""These tests run on the null GPU, in this process or in one that they start."""

import sys

import pytest

from stepstats.cuda import cupti
from tests import nullgpu
from tests.frameworks.conftest import pytest_collection_modifyitems  # noqa: F401

CUPTI_PATH = nullgpu.load()


@pytest.fixture(autouse=True)
def stand_in_cupti(nothing_is_left_behind, monkeypatch):
    monkeypatch.setenv(cupti.LIBRARY_VARIABLE, str(CUPTI_PATH))
    monkeypatch.setitem(sys.modules, "cupy", None)  # It has CUDA's runtime built in, so it cannot run on the null GPU.


@pytest.fixture
def configure(monkeypatch):
    """A function that changes settings of this process's null GPU for one test."""

    def change(**settings):
        for name, value in settings.items():
            monkeypatch.setattr(nullgpu.live_settings(), name, value)

    return change


@pytest.fixture
def sized_products(configure):
    """A matrix product takes a nanosecond for each FLOP, so its time says whose it is."""
    configure(flop_ns=1)
