"""Real PyTorch jobs with planted faults. The alerts are those that any daemon reaches from their logs."""

import textwrap
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from stepstats import StepStatsCollector, load, summarize
from stepstats.live.status import status
from tests.support.helpers import MIB, run_python
from tests.support.live_helpers import alerts_of, caught_up


class Layer(nn.Linear):
    delay = 0

    def forward(self, x):
        time.sleep(self.delay)
        return super().forward(x)


class Data(Dataset):
    delay = 0

    def __len__(self):
        return 100_000

    def __getitem__(self, _):
        time.sleep(self.delay)
        return torch.ones(32)


def train(folder, steps, before_step):
    model, data = nn.Sequential(nn.Linear(32, 32), Layer(32, 32), nn.Linear(32, 1)), Data()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with StepStatsCollector(folder) as stats:
        for number, batch in zip(range(steps), DataLoader(data), strict=False):
            before_step(number, stats, model, data)
            with stats.step():
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
    return alerts_of(folder)


def test_a_slow_loader(tmp_path):
    found = train(tmp_path, 340, lambda number, stats, model, data: setattr(data, "delay", 0.03 * (number >= 200)))
    assert found == [("regression", "input wait")]


def test_a_layer_that_turns_slow_is_traced_and_named(tmp_path):
    found = train(tmp_path, 340, lambda number, stats, model, data: setattr(model[1], "delay", 0.03 * (number >= 200)))
    assert found == [("regression", "forward"), ("regression", "module 1")]
    assert caught_up(tmp_path).alerts[0].step == pytest.approx(200, abs=3)
    assert {node.name: node.time_ns for node in status(caught_up(tmp_path)).nodes}["1"] > 15_000_000


def test_a_leak(tmp_path):
    kept = []
    assert train(tmp_path, 300, lambda *_: kept.append(torch.ones(MIB // 4))) == [("leak", "host memory")]


def test_a_healthy_job_with_evaluation_and_checkpoints_gets_no_alert(tmp_path):
    def now_and_then(number, stats, model, data):
        if number % 2500 == 1000:
            for _ in range(100):
                with stats.step(), torch.no_grad():
                    model(torch.ones(20_000, 32))
        if number == 6000:
            with stats.step():
                model(torch.ones(32)).backward()
                torch.save(model.state_dict(), tmp_path / "checkpoint.pt")
                time.sleep(1.2)

    assert train(tmp_path / "run", 10_000, now_and_then) == []


def test_a_sleeping_rank_among_four(tmp_path):
    code = """
        import sys, time, torch
        from stepstats import StepStatsCollector

        def main(rank, folder):
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
            with StepStatsCollector(f"{folder}/run") as stats:
                for _ in range(50):
                    with stats.step():
                        time.sleep(0.04 * (rank == 2))
                        model(torch.ones(8)).sum().backward()
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=4)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(code))
    run_python(tmp_path / "job.py", tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert alerts_of(tmp_path / "run") == [("late rank", "rank 2")]
    summary = summarize(load(tmp_path / "run"))
    assert (summary.late_rank.rank, summary.bound, summary.advice[0].kind) == (2, "communication", "late_rank")
