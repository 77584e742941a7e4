"""`stepstats run` on an unchanged script, in each of the ways in which PyTorch runs a model on a GPU."""

import functools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stepstats import load, summarize
from stepstats.trace.model import COPY_KINDS, Level
from tests import nullgpu
from tests.nullgpu.layers import WIDTH, measure_layers, stack_of_blocks

KERNEL_NS = 100_000  # Long enough for the advice to care about the kernels.
MODES = "eager", "autocast", "graph", "compile", "reduce-overhead"

in_each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run_once(mode):
        folder, script = tmp_path_factory.mktemp(mode) / "run", Path(__file__).with_name("train.py")
        command = [sys.executable, "-m", "stepstats", "run", "-o", folder, script, mode]
        environment = nullgpu.environment(kernel_ns=KERNEL_NS) | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        [trace] = load(folder)
        return SimpleNamespace(trace=trace, summary=summarize(trace), **json.loads(result.stdout))

    return run_once


@in_each_mode
def test_each_modules_gpu_time_is_that_of_its_kernels(run, mode):
    # Each of these layers has the same kernels when it is compiled: one, or two in the backward of a product.
    with torch.autocast("cuda", torch.bfloat16, enabled=mode == "autocast"):
        counts = measure_layers(stack_of_blocks(), torch.zeros(16, WIDTH, device="cuda"), nullgpu.kernels_launched)
    expected = {name: {phase: count * KERNEL_NS for phase, count in each.items()} for name, each in counts.items()}
    assert {node.name: node.gpu_ns_by_phase for node in run(mode).summary.nodes if node.name in counts} == expected


@in_each_mode
def test_a_traced_step_has_all_the_kernels_and_copies_of_its_turn(run, mode):
    job = run(mode)
    steps, events = job.trace.steps, job.trace.device_events
    last_traced = steps["number"][steps["level"] != Level.STEPS][:-1].max()
    own = events.take(events["step"] == last_traced)
    assert (own["end"] - own["start"] == KERNEL_NS).sum() == job.kernels[-1] - job.kernels[-2]
    copies = {COPY_KINDS[kind]: size for kind, size in own.rows("copy_kind", "bytes")}
    assert (copies["HtoD"], copies["DtoH"]) == (16 * WIDTH * 4, 4)  # The batch and the loss.


@in_each_mode
def test_the_step_period_is_that_of_the_jobs_own_clock(run, mode):
    job = run(mode)
    period, turns = job.summary.step_period, np.diff(job.times)
    # The period leaves out warm-up, `ops` steps and the last step.
    is_plain = job.trace.steps["level"][-len(turns) :] != Level.OPS
    same_turns = turns[-len(is_plain) :][is_plain][:-1][-period.samples :]
    assert period.samples >= 0.8 * len(turns)
    assert period.mean_ns == pytest.approx(same_turns.mean(), rel=0.05)


@in_each_mode
def test_the_advice_never_suggests_what_the_job_already_does(run, mode):
    already_done = ["fused=True"]
    if mode in ("graph", "reduce-overhead"):
        already_done += "CUDA graphs", "reduce-overhead"
    if mode == "autocast":
        already_done.append("autocast")
    remedies = " ".join(each.remedy for each in run(mode).summary.advice)
    assert [suggestion for suggestion in already_done if suggestion in remedies] == [], remedies


def test_the_advice_does_not_suggest_pin_memory_to_a_loader_that_pins(run):
    [advice] = (each for each in run("eager").summary.advice if each.kind == "input")
    assert "pin_memory" not in advice.remedy


def test_the_advice_does_suggest_autocast_to_a_job_in_float32(run):
    assert any("autocast" in each.remedy for each in run("eager").summary.advice)


@in_each_mode
def test_nothing_fails_and_only_a_step_that_captures_a_graph_is_incomplete(run, mode):
    job = run(mode)
    assert job.summary.messages == []
    assert not (job.trace.steps["incomplete"] & ~job.trace.steps["captured_graph"]).any()
