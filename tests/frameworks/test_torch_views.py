"""The views of real PyTorch runs on the stand-in GPU, where a matrix product takes a nanosecond for each FLOP."""

import pytest

from stepstats import StepStatsCollector
from stepstats.analysis.profile import Profile
from tests.frameworks.models import PRODUCTS, Net, trainer
from tests.frameworks.test_torch_gpu import device  # noqa: F401


@pytest.fixture
def trace(device):  # noqa: F811
    step = trainer(Net())
    with StepStatsCollector() as stats:
        for level in ("steps", "steps", "ops", "kernels", "kernels", "steps", "kernels"):
            with stats.step(level=level):
                step()
    return stats.trace()


@pytest.mark.parametrize("step", [None, 2, 4])
def test_modules_have_their_kernels_whether_observed_or_learned(trace, step):
    whole, backward = (Profile(trace, step=step, phase=phase).view("scope") for phase in (None, "backward"))
    for module, flops in PRODUCTS.items():
        assert (whole[module].total.gpu_forward_ns, whole[module].total.gpu_ns) == (flops, 3 * flops)
        assert backward[module].total.gpu_ns == 2 * flops
        assert whole[module].total.accelerator_exec_micros == 3 * round(flops / 1000)


def test_ops_keep_their_flops_shapes_parameters_and_lines(trace):
    profile = Profile(trace)
    head = profile.view("scope")["head"].total
    assert (head.float_ops, head.executed_flops) == (3 * PRODUCTS["head"],) * 2
    assert head.trainable_parameters == head.parameters == 16 * 5 + 5
    assert profile["head/aten.addmm"].input_shapes == {0: (5,), 1: (8, 16), 2: (16, 5)}
    assert profile.view("op")["aten.addmm"].own.run_count == len(PRODUCTS)
    lines = [entry for entry in profile.view("code") if entry.name.endswith("Net.forward (gradient)")]
    assert sum(entry.total.gpu_ns for entry in lines) == 2 * sum(PRODUCTS.values())
