"""DDP and FSDP on two gloo processes."""

import textwrap

import pytest
import torch

from stepstats import load, summarize
from tests.frameworks.models import PRODUCTS, Net, flops_by_module, scaled
from tests.support.helpers import run_python

fsdp_on_the_cpu = pytest.mark.skipif(torch.__version__ < "2.8", reason="it needs a GPU there")

JOB = """
    import contextlib, sys
    import torch
    from stepstats import StepStatsCollector
    from tests.frameworks.models import Net, seeded, trainer

    def wrapped(model, kind):
        if kind == "ddp":
            model.register_buffer("running_mean", torch.zeros(3))
            return torch.nn.parallel.DistributedDataParallel(model)
        from torch.distributed.fsdp import fully_shard
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    @seeded
    def train(rank, kind, stats):
        model = wrapped(Net(), kind)
        torch.manual_seed(rank)
        step, losses = trainer(model), []
        for _ in range(5):
            with stats.step() if stats else contextlib.nullcontext():
                losses.append(step().item())
        return losses

    def main(rank, folder, kind):
        with StepStatsCollector(f"{folder}/run") as stats:  # Before there is a rank to know.
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
            observed = train(rank, kind, stats)
        with StepStatsCollector(f"{folder}/later") as later:
            assert later.log_path.name.startswith(f"rank{rank}-")
        assert observed == train(rank, kind, None)
        torch.distributed.destroy_process_group()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, tuple(sys.argv[1:]), nprocs=2)
"""


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=fsdp_on_the_cpu)])
def test_ranks_collectives_and_names(tmp_path, kind):
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    run_python(tmp_path / "job.py", tmp_path, kind, GLOO_SOCKET_IFNAME="lo")

    traces = load(tmp_path / "run")
    summary = summarize(traces)
    assert [(each.rank, each.world_size, each.steps) for each in summary.processes] == [(0, 2, 5), (1, 2, 5)]
    assert not summary.messages
    for trace in traces:
        assert flops_by_module(trace) == {"forward": PRODUCTS, "backward": scaled(PRODUCTS, 2)}
    parameters = sum(each.numel() for each in Net().parameters())
    assert summary.trainable_parameters[""] == parameters

    own = [each for each in summary.collectives if each["rank"] == 1]
    assert {tuple(each["ranks"]) for each in own} == {(0, 1)} and all(each["group"] for each in own)
    if kind == "ddp":
        sent = [("communication/c10d.broadcast_", 4 * 3), ("communication/c10d.allreduce_", 4 * parameters)]
        assert [(each["node"], each["bytes"]) for each in own] == sent
    else:
        block = 4 * summary.trainable_parameters["blocks/1"]
        found = [(each["node"].split("/c10d")[0], "gather" in each["op"]) for each in own if each["bytes"] == block]
        assert found == [("blocks/1", True), ("communication", True), ("communication", False)]
    assert summary.memory_at_peak[0]["by_kind"]["optimizer_state"] >= parameters * (8 if kind == "ddp" else 4)
