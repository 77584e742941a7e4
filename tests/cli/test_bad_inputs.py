"""Mangled and oversized inputs. `python -m tests.fuzz 500` runs a long campaign."""

import json

import pytest

from tests.support.helpers import run_python


@pytest.mark.slow
def test_mangled_inputs_raise_only_input_errors():
    assert run_python("-m", "tests.fuzz", 1).stdout.startswith("0 failures in")


@pytest.mark.slow
def test_inputs_past_the_limits_are_refused_in_little_memory():
    outcomes = [json.loads(line) for line in run_python("-m", "tests.support.oversized").stderr.splitlines()]
    assert len(outcomes) > 15
    for name, cause, said in outcomes:
        assert said is None if cause is None else said.startswith(f"{name}: ") and cause in said
