"""The manual is true: its snippets and commands run, its links lead somewhere, and it has every option."""

import ast
import gzip
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

from scripts import generate_reference
from stepstats import load
from stepstats.cli import stepstats as command_line
from stepstats.formats.tensorflow.files import read_graph, write_message
from stepstats.trace.model import Level
from tests.support import kineto_traces
from tests.support.helpers import DATA, ROOT, environment, run_code, stepstats

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LIVE_PAGE = ROOT / "docs/live.md"
JOB = """
import pathlib, sys, time
from stepstats import StepStatsCollector
with StepStatsCollector("runs/a", level="steps") as stats:
    print(flush=True)
    while not pathlib.Path("stop").exists():
        with stats.step(), stats.node("work"):
            time.sleep(0.02)
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """Those that make an environment are run by .ci/run."""
    return [line for block in blocks(page, "sh") for line in block.splitlines() if "venv" not in line]


def start(command, folder):
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(["bash", "-c", f"exec {command}"], cwd=folder, env=environment(PATH=path), **pipes)


def needs_extras(page):
    return re.search(r"^import (torch|jax)$|open_tables\(", "".join(blocks(page, "python")), re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.extras] if needs_extras(page) else [])
        for page in PAGES
        if blocks(page, "python")
    ],
)
@pytest.mark.slow
def test_the_python_runs(tmp_path, page):
    run_code(f"import os; os.chdir({str(tmp_path)!r})\n" + "\n".join(blocks(page, "python")))


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the manual's commands suppose that their reader has."""
    folder, recorded = tmp_path_factory.mktemp("manual"), DATA / "tensorflow/mlp_train"
    shutil.copytree(ROOT / "examples", folder / "examples")
    copies = {"tfprof_log": "op_log.pb"} | {f"step_{n}.pb": f"run_metadata_{n}.pb" for n in (0, 1)}
    for name, source in copies.items():
        shutil.copy(recorded / source, folder / name)
    shutil.copy(ROOT / "examples/train.py", folder)
    graph = read_graph(recorded / "graph.pb")
    for node in graph.node:
        node.device = "/job:localhost/replica:0/task:0/device:CPU:0"
    for name in ("graph.pb", "graph.pbtxt"):
        write_message(graph, folder / name)
    (folder / "trace.pt.trace.json.gz").write_bytes(gzip.compress(kineto_traces.training().text().encode()))
    stepstats("run", "--no-daemon", "-o", folder / "runs/a", folder / "train.py")
    shutil.copytree(folder / "runs/a", folder / "runs/b")
    return folder


@pytest.mark.extras
@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page) and page != LIVE_PAGE], ids=lambda page: page.name
)
def test_the_commands_run(tmp_path, readers_files, page):
    shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    if any("-o runs/a" in command for command in commands(page)):
        shutil.rmtree(tmp_path / "runs/a")
    for command in commands(page):
        with start(command, tmp_path) as process:
            printed, _ = process.communicate(timeout=300)
        is_gate_shut = "--fail-over" in command and process.returncode == 1  # As it may be on a busy machine.
        assert (process.returncode == 0 or is_gate_shut) and "Traceback" not in printed, (command, printed)


@pytest.mark.slow
def test_the_commands_that_watch_a_job_run(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    serve, watch, ask = commands(LIVE_PAGE)
    with start("python job.py", tmp_path) as job:
        job.stdout.readline()
        with start(serve, tmp_path) as daemon, start(watch, tmp_path) as top:
            try:
                with urllib.request.urlopen(daemon.stdout.readline().split()[-1]) as page:
                    assert b"stepstats" in page.read()
                with start(ask, tmp_path) as request:
                    assert "asked 1 running job" in request.communicate()[0]
                deadline = time.monotonic() + 60
                while Level.OPS not in load(tmp_path / "runs/a")[0].steps["level"]:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
            finally:
                (tmp_path / "stop").touch()
                daemon.terminate()
            assert "step" in top.communicate(timeout=60)[0]
    assert (job.returncode, top.returncode, daemon.returncode) == (0, 0, 0)


def test_the_first_page_names_the_slow_line_of_its_example():
    [number] = set(re.findall(r"slow_input\.py:(\d+) in RemoteImages", (ROOT / "docs/getting-started.md").read_text()))
    assert "time.sleep" in (ROOT / "examples/slow_input.py").read_text().splitlines()[int(number) - 1]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("def f(size): pass", "f has no docstring"), ('def f(size): "Do it."', "does not explain `size`")],
)
def test_the_reference_refuses_a_function_that_is_not_explained(source, complaint):
    with pytest.raises(generate_reference.MissingDocumentation, match=complaint):
        list(generate_reference.describe_function("f", ast.parse(source).body[0]))


def test_ci_runs_the_readmes_test_command():
    [command] = [line for block in blocks(PAGES[0], "sh") for line in block.splitlines() if "pytest" in line]
    assert command in (ROOT / ".ci/run").read_text()


def test_the_manual_has_every_option_and_no_other():
    manual = "".join(page.read_text() for page in PAGES)
    for name, command in command_line.commands.items():
        options = [each.opts + each.secondary_opts for each in command.params if each.opts[0].startswith("-")]
        known = {spelling for each in options for spelling in each}
        for usage in re.findall(rf"`stepstats {name} ([^`]*)`", manual):
            assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)) <= known, usage
        for spellings in options:
            family = ["--min-FIGURE"] if name == "view" and spellings[0].startswith("--min-") else []
            assert any(re.search(rf"[`\[ ]{each}\b(?!-)", manual) for each in spellings + family), (name, spellings)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
