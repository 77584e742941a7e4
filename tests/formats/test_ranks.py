"""The ranks of files that do not state one."""

from stepstats import load, summarize_files
from stepstats.formats.reading import Reading
from tests.support.kineto_traces import Kineto
from tests.support.nsight_exports import training


def write_worker(path, pid, step, at):
    kineto = Kineto()
    del kineto.document["distributedInfo"]
    kineto.add("user_annotation", f"ProfilerStep#{step}", at, at + 1000, pid=pid)
    kineto.add("cpu_op", "aten::mm", at + 10, at + 900, pid=pid)
    kineto.write(path)


def test_workers_that_ran_together_are_ranks_and_keep_them_in_later_cycles(tmp_path):
    for name, pid, step, at in [("a1", 10, 1, 0), ("b1", 11, 1, 50), ("c2", 11, 2, 5050), ("d2", 10, 2, 5000)]:
        write_worker(tmp_path / f"{name}.json", pid, step, at)
    summary = summarize_files(tmp_path)
    assert [(each.rank, each.pid, each.steps) for each in summary.processes] == [(0, 10, 2), (1, 11, 2)]
    assert [batch.process.rank for batch in Reading([tmp_path]).batches(2)] == [1]
    assert [batch.process.rank for _, batch in Reading([tmp_path]).part(2, 4)] == [1, 0]


def test_processes_that_ran_one_after_the_other_are_one_rank(tmp_path):
    write_worker(tmp_path / "a.json", 10, 1, 0)
    write_worker(tmp_path / "b.json", 11, 1, 5000)
    assert [trace.process.rank for trace in load(tmp_path)] == [0, 0]


def test_exports_of_nsight_from_two_machines_do_not_share_ranks(tmp_path):
    for machine in (0, 1):
        capture = training()
        capture.tables["TARGET_INFO_SESSION_START_TIME"][0][0] += 1000 * machine
        capture.write(tmp_path / f"machine{machine}.sqlite")
    assert [trace.process.rank for trace in load(tmp_path)] == [0, 1, 2, 3]
