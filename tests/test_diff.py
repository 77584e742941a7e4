import json

import numpy as np
import pytest

from collector import InputError, StepStatsCollector, compare
from collector.trace.model import Trace
from tests.helpers import MS, spin, stepstats
from tests.timelines import US, timeline


def noisy(seed, gemm=4000, slower=0, steps=60):
    trace = timeline(20_000, [("gemm", 0, 0, gemm), ("relu", 0, 6000, 7000)], steps=steps)
    random = np.random.default_rng(seed)
    trace.steps["end"] += ((random.normal(0, 500, steps) - 10_000 + slower) * US).astype(int)
    trace.device_events["end"] += (random.normal(0, 150, 2 * steps) * US).astype(int)
    return [trace]


def test_noise_is_no_change():
    comparisons = [compare(noisy(seed), noisy(seed + 100)) for seed in range(30)]
    assert not any(each.kernels or each.gpu_modules or each.is_slower_by(0.05) for each in comparisons)
    assert sum(each.is_significant for each in comparisons) <= 2


def test_a_slower_kernel_is_named_with_its_node():
    comparison = compare(noisy(1), noisy(2, gemm=5000, slower=1000))
    assert comparison.change == pytest.approx(0.1, abs=0.03)
    assert comparison.is_slower_by(0.05) and not comparison.is_slower_by(0.2)
    assert [each.name for each in comparison.kernels + comparison.gpu_modules] == ["gemm", "net"]
    assert comparison.kernels[0].change_ns == pytest.approx(1000 * US, rel=0.1)


def test_single_steps_have_no_known_noise_and_none_cannot_be_compared():
    comparison = compare(noisy(1, steps=1), noisy(1, slower=3000, steps=1))
    assert comparison.step.noise_ns is None and comparison.is_slower_by(0.1) and "single step" in comparison.notes[0]
    with pytest.raises(InputError, match="no finished step"):
        compare(noisy(1), [Trace()])


def test_the_gate(tmp_path):
    for name, milliseconds in (("a", 1), ("b", 20)):
        with StepStatsCollector(tmp_path / name, level="steps") as stats:
            for _ in range(16):
                with stats.step(), stats.node("[red]\x1b[2J"):
                    spin(milliseconds * MS)
    slower = stepstats("diff", tmp_path / "a", tmp_path / "b", "--fail-over", "5%", check=False)
    assert slower.returncode == 1 and "% slower" in slower.stdout and "[red]\\x1b[2J" in slower.stdout
    faster = json.loads(stepstats("diff", tmp_path / "b", tmp_path / "a", "--fail-over", "5", "--json").stdout)
    assert faster["change"] < -0.5 and faster["host_modules"][0]["change_ns"] < -10 * MS
    unclear = stepstats("diff", tmp_path / "a", tmp_path / "b", "--fail-over", "0.05", check=False)
    assert unclear.returncode == 2 and "give a percentage" in unclear.stderr
