"""Rules that hold for whatever any command prints or writes."""

import gzip
import os
import shutil
import subprocess

import pytest

from tests.fuzz.targets import FORMATS, RUN, command
from tests.support.helpers import environment
from tests.support.live_helpers import daemon, get, job, until

SECRET = "hunter2"
JOB = """
    import sys, time
    from stepstats import StepStatsCollector
    with StepStatsCollector(sys.argv[1], level="ops") as stats:
        for number in range(6):
            try:
                with stats.step(), stats.node("a\\x1b[2J[/b]"), stats.node("\\udcff\\x9b0m\\x07"):
                    if number == 2:
                        raise MemoryError(sys.argv[-1])
            except MemoryError:
                pass
        sys.stdin.read()
"""


def printed_by_every_command(run, folder):
    views = [("view", view, run) for view in ("scope", "op", "graph", "code")]
    tables = [("summary", run), ("diff", run, run), ("predict", run), *views]
    writers = [("export", run, "--format", name, "-o", folder / name) for name in FORMATS]
    others = [("top", run, "--once"), ("report", run, "-o", folder / "page.html")]
    return {each: command(*each) for each in (*tables, *((*each, "--json") for each in tables), *writers, *others)}


@pytest.mark.slow
def test_in_every_log_export_page_and_terminal(tmp_path):
    run, options = tmp_path / "run", {"stdin": subprocess.PIPE, "env": environment(API_TOKEN=SECRET)}
    with daemon(run, API_TOKEN=SECRET) as watcher, job(JOB, run, f"--token={SECRET}", **options) as trainer:
        until(lambda: any(rank["steps"] == 6 and rank["host"] for rank in watcher.status()["ranks"]))
        served = [
            get(watcher.url + page) for page in ("", "now.json", "run.json", "steps.json", "status.json", "metrics")
        ]
        trainer.communicate()
    printed = printed_by_every_command(run, tmp_path / "out")
    assert [arguments for arguments, output in printed.items() if output is None] == []
    assert not {"\x1b", "\x9b", "\x07"} & set("".join(printed.values())) and "[2J[/b]" in printed["summary", run]

    files = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    contents = [gzip.decompress(each) if each.startswith(b"\x1f\x8b") else each for each in files]
    assert len(files) > len(FORMATS) + 2
    assert SECRET.encode() not in b"".join(contents) and SECRET not in "".join([*served, *printed.values()])


@pytest.mark.parametrize("name", ["a run [1]*? \u5b9f\u9a8c %s", os.fsdecode(b"-\xff'\"\\\n.gz")])
def test_a_run_reads_the_same_under_any_path(tmp_path, name):
    copy = shutil.copytree(RUN, tmp_path / name)
    for arguments in (("summary",), ("view", "scope"), ("predict",)):
        assert command(*arguments, copy, "--json") == command(*arguments, RUN, "--json") is not None
    for arguments in (("report",), ("export", "--format", "tensorboard"), ("export", "--format", "perfetto")):
        assert command(*arguments, copy, "-o", copy / arguments[-1] / name) is not None
