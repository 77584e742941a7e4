"""Two Gloo ranks, of which one holds the other up."""

import contextlib
import textwrap

import pytest
import torch

from stepstats import summarize_files
from tests.support.helpers import MS, environment
from tests.support.live_helpers import daemon, python, until

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo has no Flight Recorder there")

START = """\
import sys, time, torch, torch.distributed as dist
from torch import nn
from stepstats import StepStatsCollector
folder, rank = sys.argv[1], int(sys.argv[2])
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
stats = StepStatsCollector(f"{folder}/run")
"""


@contextlib.contextmanager
def two_ranks(folder, code, **variables):
    (folder / "job.py").write_text(START + textwrap.dedent(code))
    options = {"env": environment(GLOO_SOCKET_IFNAME="lo", **variables)}
    with (
        python(folder / "job.py", folder, 0, **options) as first,
        python(folder / "job.py", folder, 1, **options) as last,
    ):
        yield first, last


def summary_of(folder, code, **variables):
    with two_ranks(folder, code + "stats.close(); dist.barrier(); dist.destroy_process_group()", **variables) as ranks:
        assert [each.wait(300) for each in ranks] == [0, 0]
    return summarize_files(folder / "run")


def test_a_rank_that_is_late_inside_ddps_backward(tmp_path):
    code = """\
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    for _ in range(12):
        with stats.step():
            result = model(torch.ones(8))
            result.register_hook(lambda _: time.sleep(0.3 * rank))
            result.sum().backward()
    """
    summary = summary_of(tmp_path, code)
    assert (summary.late_rank.rank, summary.late_rank.cause) == (1, "backward")
    assert 200 * MS < summary.late_rank.delay_ns <= summary.step_period.mean_ns


def test_distributed_debugging_is_named(tmp_path):
    code = """\
    for _ in range(8):
        with stats.step():
            dist.all_reduce(torch.ones(1))
    """
    advice = summary_of(tmp_path, code, TORCH_DISTRIBUTED_DEBUG="DETAIL", TORCH_CPP_LOG_LEVEL="ERROR").advice[0]
    assert advice.remedy == "Unset TORCH_DISTRIBUTED_DEBUG."


TRACED = """\
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x
    split = {"layers.2": pipelining.SplitPoint.BEGINNING}
    stage = pipelining.pipeline(Net(), (torch.ones(2, 8),), split_spec=split).build_stage(rank, torch.device("cpu"))
"""
BY_HAND = """\
    part = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    part[1].register_forward_hook(lambda *_: time.sleep(0.1 * rank))
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
"""


@pytest.mark.parametrize("stage", [TRACED, BY_HAND], ids=["traced", "by_hand"])
def test_a_pipelines_model_is_counted_once(tmp_path, stage):
    loop = """\
    schedule = pipelining.ScheduleGPipe(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(8):
        with stats.step():
            schedule.step(torch.ones(8, 8)) if rank == 0 else schedule.step(target=torch.ones(8, 8))
    """
    summary = summary_of(tmp_path, "    from torch.distributed import pipelining\n" + stage + loop)
    assert summary.trainable_parameters[""] == 4 * 72 and not summary.messages
    layers = [each for each in summary.nodes if each.name.endswith("aten.addmm")]
    assert len(layers) == 4
    if stage is BY_HAND:
        heavy = next(each for each in summary.advice if each.kind == "heavy_stage")
        assert (heavy.title, heavy.stack[0].line) == ("Pipeline stage 1 is heavy", 11)


def test_a_hang_names_the_collective_and_the_rank_that_has_not_joined(tmp_path):
    code = """\
    for number in range(9):
        with stats.step():
            time.sleep(600 if (number, rank) == (7, 1) else 0.01)
            dist.all_reduce(torch.ones(1))
    """
    (tmp_path / "run").mkdir()
    with daemon(tmp_path / "run", "--hang-seconds", 3) as watcher, two_ranks(tmp_path, code):
        [alert] = until(lambda: [each for each in watcher.status()["alerts"] if each["kind"] == "hang"], 180)
    assert alert["message"].endswith("Rank 0 waits in all_reduce at job.py:11; rank 1 has not joined, at job.py:10")
