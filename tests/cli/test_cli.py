"""The commands, as a user runs them."""

import json
import re

import pytest

from stepstats import StepStatsCollector
from stepstats.protos import CostGraphDef, RunMetadata
from tests.analysis.test_cost_model import corrected_answer, inputs
from tests.standins.gpu import COPY
from tests.support.helpers import DATA, MS, ROOT, records_by_device, spin, stepstats

GPU_NAMES = DATA / "tensorflow/gpu_names"


def summary_of(*paths):
    return json.loads(stepstats("summary", *paths, "--json").stdout)


def exported(message_class, tmp_path, *arguments):
    name = "run-metadata" if message_class is RunMetadata else "cost-graph"
    stepstats("export", *arguments, "--format", name, "-o", tmp_path / "out/export.pb")
    return message_class.FromString((tmp_path / "out/export.pb").read_bytes())


@pytest.mark.slow
def test_the_demo_learns_and_shows_time_and_memory(tmp_path):
    output = stepstats("demo", "-o", tmp_path / "my run", "--steps", 60).stdout

    before, after = map(float, re.search(r"Loss fell from ([\d.]+) to ([\d.]+)", output).groups())
    assert after < before / 4
    assert re.search(r"^forward +1 +[\d.]+ [mu]s +\d+%", output, re.MULTILINE)
    assert re.search(r"^  dense1 .* [\d.]+ MiB", output, re.MULTILINE)
    summary = summary_of(tmp_path / "my run")
    assert summary["steps"] == 60
    top_level = sum(node["host_ns"] for node in summary["nodes"] if node["depth"] == 0)
    assert 0.7 < top_level / summary["step_time"]["mean_ns"] <= 1


@pytest.fixture
def two_ranks(gpu, tmp_path):
    for rank in range(2):
        with StepStatsCollector(tmp_path / "run", rank=rank, budget=0) as stats:
            for _ in range(8):
                with stats.step(), stats.node("net"):
                    with stats.node("matmul"):
                        gpu.kernel("_Z4gemmPf", 100_000 * (rank + 1))
                    gpu.transfer(COPY, 8, 10_000)
    return tmp_path / "run"


def test_summary_of_several_ranks(two_ranks):
    summary = summary_of(two_ranks)
    expected = {"steps": 8, "device_events": 12, "busy_ns": 960_000, "unattributed_ns": 0, "dropped_records": 0}
    assert {key: summary[key] for key in expected} == expected
    assert [device["busy_ns"] for device in summary["devices"]] == [330_000, 630_000]
    assert [(node["name"], node["gpu_ns"]) for node in summary["nodes"]] == [("net", 160_000), ("net/matmul", 150_000)]
    assert summary["kernels"] == [{"name": "gemm(float*)", "count": 6, "total_ns": 900_000}]
    assert "6 steps by CUPTI" in stepstats("summary", two_ranks).stdout


def test_export_picks_a_detailed_step_of_every_rank_and_reads_back(two_ranks, tmp_path):
    metadata = exported(RunMetadata, tmp_path, two_ranks)

    rows = records_by_device(metadata.step_stats)
    for rank, micros in enumerate((100, 200)):
        [kernel] = rows[f"/job:localhost/replica:0/task:{rank}/device:GPU:0/stream:all"]
        assert kernel.op_end_rel_micros == micros
    assert [node.compute_cost for node in metadata.cost_graph.node if node.name == "net/matmul"] == [100, 200]
    again = summary_of(tmp_path / "out/export.pb")
    assert (again["steps"], again["device_events"], again["busy_ns"], again["unattributed_ns"]) == (1, 4, 320_000, 0)
    assert len(exported(RunMetadata, tmp_path, two_ranks, "--step", -1).step_stats.dev_stats) == 2


def test_the_summary_accounts_for_the_whole_step_and_keeps_the_rest_apart(tmp_path):
    with StepStatsCollector(tmp_path, level="steps") as stats:
        with stats.node("load_dataset"):
            spin(30 * MS)
        for _ in range(3):
            with stats.step():
                with stats.node("forward"):
                    pass
                spin(10 * MS)

    summary = summary_of(tmp_path)
    [forward], [loading] = summary["nodes"], summary["nodes_outside_steps"]
    assert forward["host_ns"] + summary["time_in_no_node"]["host_ns"] == pytest.approx(
        summary["step_time"]["mean_ns"], abs=2
    )
    assert loading["host_ns"] >= 30 * MS
    assert re.search(r"^\(in no node\) .* (100|9\d)%", stepstats("summary", tmp_path).stdout, re.MULTILINE)


@pytest.mark.slow
def test_export_chooses_a_plain_step_that_every_rank_has_after_a_restart(tmp_path):
    for name, rank, steps in (("old", 0, 9), ("new", 0, 4), ("new", 1, 3)):
        with StepStatsCollector(tmp_path / "run", rank=rank) as stats:
            for number in range(steps):
                with stats.step(), stats.node(f"{name}{number}"):
                    pass

    def nodes(*arguments):
        rows = records_by_device(exported(RunMetadata, tmp_path, tmp_path / "run", *arguments).step_stats)
        return [record.node_name for records in rows.values() for record in records]

    assert nodes() == ["new1", "new1"]  # Step 2 was at `ops`.
    assert nodes("--step", -1) == ["new2", "new2"]
    assert nodes("--step", -1, "--rank", 0) == ["new3"]
    assert nodes("--step", 8) == ["old8"]


def test_export_of_tensorflows_files(tmp_path):
    assert exported(CostGraphDef, tmp_path, *inputs("multi_device")) == corrected_answer("multi_device")

    original = RunMetadata.FromString(inputs("gpu_names")[1].read_bytes())
    metadata = exported(RunMetadata, tmp_path, *inputs("gpu_names")[:3], "--step", 1, "--graph", GPU_NAMES / "graph.pb")
    assert metadata.step_stats == original.step_stats
    assert {node.name: node.compute_cost for node in metadata.cost_graph.node}["net/three_kernels"] == 132


@pytest.mark.slow
def test_text_and_bare_step_stats_give_the_same_summary(tmp_path):
    text = (GPU_NAMES / "run_metadata_0.pbtxt").read_text()
    (tmp_path / "from windows.pbtxt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "stats").write_bytes(
        RunMetadata.FromString(inputs("gpu_names")[0].read_bytes()).step_stats.SerializeToString()
    )

    summary = summary_of(inputs("gpu_names")[0])
    assert summary == summary_of(tmp_path / "from windows.pbtxt") == summary_of(tmp_path / "stats")
    # 15 kernels on stream 7, one on stream 14 and three copies; and one kernel on each other GPU.
    assert [device["device_events"] for device in summary["devices"]] == [19, 1, 1]


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    names = ["[bold red]x", "\x1b[2Jwipe\nline", "bad\udcffbyte", "a:b:0", "数据", "/leading", "trailing/"]
    with StepStatsCollector(tmp_path / "run") as stats, stats.step():
        for name in names:
            with stats.node(name):
                pass

    output = stepstats("summary", tmp_path / "run").stdout
    assert "\x1b" not in output
    for shown in ("[bold red]x", r"\x1b[2Jwipe\nline", r"bad\udcffbyte", "a:b:0", "数据", "leading", "trailing"):
        assert shown in output
    assert stepstats("summary", tmp_path / "run", PYTHONIOENCODING="ascii").returncode == 0
    assert len(exported(CostGraphDef, tmp_path, tmp_path / "run").node) == len(names)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b'{"traceEvents": []}', "not a trace"),
        (inputs("convnet")[0].read_bytes()[:5000], "cut short"),
        ((GPU_NAMES / "graph.pb").read_bytes(), "not a run log|no step statistics"),
    ],
    ids=["missing", "empty", "json", "truncated", "graph"],
)
@pytest.mark.slow
def test_bad_input_gets_one_line_and_status_2(tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "input.pb").write_bytes(contents)
    result = stepstats("summary", tmp_path / "input.pb", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(rf"stepstats: .*input\.pb: .*({cause}).*\n", result.stderr)


def test_export_refuses_a_missing_step_and_spares_its_input(tmp_path):
    source = tmp_path / "step.pb"
    source.write_bytes(contents := inputs("convnet")[0].read_bytes())
    for arguments, cause in (
        (["-o", source], "refusing"),
        (["-o", tmp_path / "x", "--step", 4], "no step 4"),
        (["-o", tmp_path / "x", "--graph", GPU_NAMES / "graph.pb"], "none of its nodes"),
    ):
        result = stepstats("export", source, "--format", "run-metadata", *arguments, check=False)
        assert result.returncode == 2
        assert cause in result.stderr
    assert source.read_bytes() == contents


def test_run_leaves_a_script_without_pytorch_alone_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'own'")
    (tmp_path / "job.py").write_text("import sys, sitecustomize; print(sitecustomize.mark, 'numpy' in sys.modules)")
    result = stepstats("run", "-o", tmp_path / "run", "-m", "job", PYTHONPATH=f"{tmp_path}:{ROOT}/collector")
    assert result.stdout == "own False\n" and "no training step was found" in result.stderr


def test_run_refuses_a_missing_script(tmp_path):
    missing = stepstats("run", tmp_path / "job.py", check=False)
    assert missing.returncode == 2 and "job.py: No such file" in missing.stderr


@pytest.mark.parametrize("module", ["collector.py", "collector/__init__.py", "src/collector.py"])
def test_a_script_under_run_imports_its_own_module_called_collector(tmp_path, module):
    (tmp_path / module).parent.mkdir(exist_ok=True)
    (tmp_path / module).write_text("mark = 'own'")
    job = "import sys; sys.path.append(sys.path[0] + '/src'); import collector; print(collector.mark)"
    (tmp_path / "job.py").write_text(job)
    assert stepstats("run", "-o", tmp_path / "run", tmp_path / "job.py").stdout == "own\n"
