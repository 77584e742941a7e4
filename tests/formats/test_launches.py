"""Which logs belong to one launch, and which launch each command shows."""

import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from stepstats import InputError, Profile, StepStatsCollector, load, predict, summarize, summarize_files
from stepstats.cli import stepstats
from stepstats.formats.runlog.frames import section_parts
from stepstats.formats.runlog.log_file import LogFile
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.live.run import Run
from stepstats.live.status import status
from stepstats.record.launch import with_launch
from stepstats.trace.model import Process
from tests.support.helpers import DATA

SECOND = 1_000_000_000
EPOCH = 1_800_000_000 * SECOND


def at(seconds):
    return EPOCH + int(seconds * SECOND)


def write_frames(log, *frames):
    for section, contents in frames:
        log.append(b"".join(section_parts(section, contents)))
    log.close()


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Writes the log of a new process that had these variables, and ran from `start` for `seconds`."""
    pids = itertools.count(100)

    def write(rank, start, seconds=5, *, is_old=False, program="train.py", **variables):
        process = Process(rank, pid := next(pids), "steps", "machine", pid)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
            patch.setattr(sys, "argv", [program])
            patch.setattr(multiprocessing.current_process(), "authkey", os.urandom(32))
            fields = with_launch(process._replace(started=at(start)))._asdict()
        if is_old:
            fields = dict(itertools.islice(fields.items(), 5))
        times = (at(start), at(start + seconds / 2)), (at(start + seconds / 2), at(start + seconds))
        write_frames(
            LogFile(tmp_path, f"rank{rank}"),
            (Section.NAMES, encode_line(**fields)),
            *((Section.STEPS, PACKERS[Section.STEPS](*each, -1, -1, -1, n, *[0] * 6)) for n, each in enumerate(times)),
            (Section.NOTES, encode_line(kind="closed", step=-1, body=None)),
        )
        return pid

    return write


def launches_in(folder):
    """The launch of each log, in the order in which the test wrote them."""
    return [trace.launch for trace in sorted(load(folder), key=lambda trace: trace.process.pid)]


def torchrun(agent, restart=0, world_size=2):
    return {
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": restart,
        "TORCHELASTIC_ERROR_FILE": f"/tmp/torchelastic_{agent}/none_x/attempt_{restart}/0/error.json",
        "WORLD_SIZE": world_size,
    }


def srun(step, requeue=0):
    return {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step, "SLURM_NTASKS": 2, "SLURM_RESTART_COUNT": requeue}


IN_ALLOCATION, REQUEUED = {"SLURM_JOB_ID": 7}, {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}
NO_FOLDER = {"TORCHELASTIC_RUN_ID": "none"}

# Each job is its rank, its start in seconds, its variables, and the launch that it must be given.
CASES = {
    "one command twice": [(0, 0, {}, 1), (0, 6, {}, 2)],
    "ranks by hand at once, twice": [(0, 0, {}, 1), (1, 0.1, {}, 1), (1, 6, {}, 2), (0, 6.1, {}, 2)],
    "ranks in turn, twice": [(0, 0, {}, 1), (1, 5.3, {}, 1), (0, 10.6, {}, 2), (1, 15.9, {}, 2)],
    "one rank, then two with rank 1 first": [(0, 0, {}, 1), (1, 9, {}, 2), (0, 9.1, {}, 2)],
    "another rank on another day": [(0, 0, {}, 1), (1, 90_000, {}, 2)],
    "one rank started again": [(0, 0, {}, 1), (1, 0.1, {}, 1), (1, 8, {}, 1)],
    "torchrun twice": [(rank, 6 * n + rank, torchrun(n), n + 1) for n in (0, 1) for rank in (0, 1)],
    "an elastic restart": [(rank, 900 * n + rank, torchrun("a", n), 1) for n in (0, 1) for rank in (0, 1)],
    "a restart that torchrun does not count": [(0, 0, torchrun("a"), 1), (0, 900, torchrun("a"), 1)],
    "a restart with no error file": [
        (0, 0, NO_FOLDER, 1),
        (0, 900, NO_FOLDER | {"TORCHELASTIC_RESTART_COUNT": 1}, 1),
        (0, 906, NO_FOLDER, 2),
    ],
    "two machines, twice": [
        (rank, 400 * n + 200 * rank, torchrun((n, rank)), n + 1) for n in (0, 1) for rank in (0, 1)
    ],
    "a machine is replaced": [
        (0, 0, torchrun("a"), 1),
        (1, 1, torchrun("b"), 1),
        (1, 500, torchrun("c"), 1),
        (0, 501, torchrun("a", 1), 1),
    ],
    "one machine, then two": [(0, 0, torchrun("a", 0, 1), 1), (1, 4, torchrun("c"), 2), (0, 7, torchrun("b"), 2)],
    "two sruns at once": [(0, 0, srun(0), 1), (0, 1, srun(1), 2), (1, 2, srun(0), 1), (1, 3, srun(1), 2)],
    "one srun that runs it twice": [(rank, 6 * n + rank, srun(0), n + 1) for n in (0, 1) for rank in (0, 1)],
    "a requeued srun": [(rank, 9000 * n + rank, srun(n, n), 1) for n in (0, 1) for rank in (0, 1)],
    "twice in an allocation": [(0, 0, IN_ALLOCATION, 1), (0, 6, IN_ALLOCATION, 2)],
    "twice after a requeue": [(0, 0, IN_ALLOCATION, 1), (0, 900, REQUEUED, 1), (0, 906, REQUEUED, 2)],
    "a requeued script of two programs": [
        (0, 0, IN_ALLOCATION, 1),
        (0, 6, IN_ALLOCATION | {"program": "tune.py"}, 2),
        (0, 900, REQUEUED, 1),
    ],
    "a requeued torchrun": [(0, 0, IN_ALLOCATION | torchrun("a", 2), 1), (0, 900, REQUEUED | torchrun("b"), 1)],
    "another job's requeue": [(0, 0, {"SLURM_JOB_ID": 6}, 1), (0, 900, REQUEUED, 2)],
    "two mpiruns at once": [(rank, n + 200 * rank, {"PMIX_NAMESPACE": n}, n + 1) for n in (0, 1) for rank in (0, 1)],
    "stepstats run": [(0, 900 * n, {"STEPSTATS_LAUNCH": f"t{n // 2}"}, n // 2 + 1) for n in range(4)],
    "older logs": [(rank, 6 * n + rank, {"is_old": True}, n + 1) for n in (0, 1) for rank in (0, 1)],
}


@pytest.mark.parametrize("case", CASES)
def test_logs_are_grouped_into_launches(job, tmp_path, case):
    for rank, start, variables, _ in CASES[case]:
        job(rank, start, **variables)
    assert launches_in(tmp_path) == [launch for *_, launch in CASES[case]]


def test_a_rank_that_follows_a_long_one_belongs_with_it(job, tmp_path):
    job(0, 0, 3600), job(1, 3610, 3600)
    assert launches_in(tmp_path) == [1, 1]


def test_the_saved_run_with_a_restarted_rank_is_one_launch():
    summary = summarize_files(DATA / "format1_ranks" / "run")
    assert [(each.ranks, each.restarts) for each in summary.launches] == [(2, 1)]
    assert len(summary.processes) == 3 and [alert["kind"] for alert in summary.alerts] == ["dead process"]


def test_an_alert_belongs_to_its_launch_even_if_it_was_raised_during_the_next(job, tmp_path):
    first, _ = job(0, 0), job(0, 100)
    alerts = [("slowdown", "a", 3), ("dead process", f"process {first}", 101), ("hang", "b", 103)]
    bodies = ({"kind": kind, "subject": subject, "time": at(time)} for kind, subject, time in alerts)
    notes = [encode_line(kind="alert", step=-1, body=each | {"rank": 0, "step": 1, "message": ""}) for each in bodies]
    daemon = encode_line(**Process(0, 9, "daemon", "machine")._asdict())
    log = LogFile(tmp_path, "machine-machine", ".samples")
    write_frames(log, (Section.NAMES, daemon), (Section.NOTES, b"".join(notes)))

    old = ["slowdown", "dead process"]
    for launch, expected in {None: ["hang"], 1: old, "all": [*old, "hang"]}.items():
        for summary in summarize_files(tmp_path, launch=launch), summarize(load(tmp_path, launch=launch)):
            assert [alert["kind"] for alert in summary.alerts] == expected
        (run := Run(tmp_path, launch)).poll()
        assert [alert.kind for alert in status(run).alerts] == expected


def test_a_watcher_moves_on_to_a_new_launch(job, tmp_path):
    job(0, 0), job(1, 0)
    (run := Run(tmp_path)).poll()
    assert len(status(run).ranks) == 2 and not status(run).messages
    newest = job(0, 100)
    run.poll()
    assert [each.process.pid for each in run.ranks()] == [newest] and "covers launch 2" in status(run).messages[0]


SCRIPT = """
import multiprocessing, sys
from stepstats import StepStatsCollector

def train(rank):
    with StepStatsCollector(sys.argv[1], rank=rank, level="steps", daemon=False) as stats:
        for _ in range(int(sys.argv[3])):
            with stats.step(), stats.node(sys.argv[2]):
                sum(range(1000))

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=train, args=(1,))
    child.start(), train(0), child.join()
"""


@pytest.fixture(scope="module")
def twice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twice")
    (folder / "train.py").write_text(SCRIPT)
    for node, steps in (("old_node", "7"), ("new_node", "4")):
        subprocess.run([sys.executable, folder / "train.py", folder / "run", node, steps, "--key=hush"], check=True)
    return folder / "run"


def command(*arguments):
    result = CliRunner().invoke(stepstats, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.slow
def test_real_processes_name_their_launcher_and_no_argument(twice):
    traces = load(twice)
    assert [(trace.process.rank, trace.launch) for trace in traces] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert len({trace.process.launcher for trace in traces}) == 2
    assert not any(word in log.read_bytes() for log in twice.glob("*.steplog") for word in (b"hush", b"train.py"))


def test_python_takes_the_latest_launch_unless_told_otherwise(twice):
    for launch, steps in {None: 4, 1: 7, -2: 7, 2: 4, "all": 11}.items():
        summary = summarize_files(twice, launch=launch)
        assert summary.steps == summarize(load(twice, launch=launch)).steps == steps
        assert any("unlike models" in message for message in summary.messages) == (launch == "all")
    assert [entry.name for entry in Profile(load(twice)).view("scope")][1:] == ["new_node"]
    assert [each.is_covered for each in predict(load(twice)).launches] == [False, True]
    assert summarize(load(twice)[0]).steps == 7
    assert summarize_files(*twice.glob("*.steplog")).steps == 11
    for launch in (0, 3, "latest"):
        with pytest.raises(InputError, match="there are launches 1 to 2"):
            load(twice, launch=launch)


@pytest.mark.parametrize("name", ["summary", "view scope", "predict", "top --once", "export --format chrome -o out"])
def test_each_command_says_which_launch_it_covers(twice, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for option, number, node, other in (((), 2, "new_node", "old_node"), (("--launch", 1), 1, "old_node", "new_node")):
        shown = command(*name.split(), twice, *option).output + "".join(map(Path.read_text, tmp_path.iterdir()))
        assert f"run holds 2 launches, and this covers launch {number}" in shown
        assert node in shown and other not in shown


@pytest.mark.parametrize("name", ["summary", "view scope", "predict"])
def test_the_json_lists_the_launches(twice, name):
    launches = json.loads(command(*name.split(), twice, "--json").stdout)["launches"]
    assert [(each["number"], each["ranks"], each["is_covered"]) for each in launches] == [(1, 2, False), (2, 2, True)]


def test_a_report_says_which_launch_it_covers(twice, tmp_path):
    command("report", twice, "--launch", 1, "-o", tmp_path / "page.html")
    assert "this covers launch 1" in (tmp_path / "page.html").read_text()


def test_diff_compares_two_launches_of_one_folder(twice):
    result = json.loads(command("diff", twice, twice, "--launch", 1, "--launch", 2, "--json").stdout)
    covered = [[each["is_covered"] for each in result[key]] for key in ("launches_before", "launches_after")]
    assert covered == [[True, False], [False, True]]


def test_a_copy_with_other_file_times_has_the_same_launches(twice, tmp_path):
    for log in sorted(twice.glob("*.steplog"), reverse=True):
        shutil.copyfile(log, tmp_path / log.name)
    assert summarize_files(tmp_path).launches == summarize_files(twice).launches


def test_unlike_models_in_one_input_get_a_message(tmp_path):
    class Encoder: ...

    class Decoder: ...

    for name, model in (("a", Encoder), ("b", Decoder), ("c", Encoder)):
        with StepStatsCollector(tmp_path / name, model=model(), daemon=False) as stats, stats.step():
            pass
    unlike = "the input holds unlike models, and their figures are mixed: Encoder; Decoder"
    assert unlike in summarize_files(tmp_path / "a", tmp_path / "b").messages
    assert not any("unlike" in each for each in summarize_files(tmp_path / "a", tmp_path / "c").messages)
