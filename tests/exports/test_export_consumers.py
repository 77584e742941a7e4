"""Each export, read back by the tool that it is for."""

import re
import subprocess

import pytest

from stepstats import InputError, load
from stepstats.exports import export
from stepstats.formats.parquet import open_tables
from stepstats.trace.model import DeviceKind
from tests.exports.test_exports import AWKWARD_FLOWS, AWKWARD_SLICES, MLP, awkward_trace
from tests.support.drawn_traces import ORIGIN
from tests.support.helpers import DATA, ROOT, run_code
from tests.support.trace_processor import query

pytestmark = pytest.mark.extras

KINETO = ROOT.parent / "shared/data/kineto"
PROBLEMS = "select name, value from stats where value > 0 and severity != 'info'"
FLOWS = "from flow join slice launch on launch.id = slice_out join slice kernel on kernel.id = slice_in"


def pprof(path, *options):
    return subprocess.run(["go", "tool", "pprof", *options, path], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("name", "file", "origin"), [("perfetto", "out", ORIGIN), ("chrome", "out.json.gz", 0)])
def test_in_perfettos_trace_processor(tmp_path, name, file, origin):
    export([awkward_trace(0), awkward_trace(1)], name, tmp_path / file)

    problems, slices, flows, launchers, counters, arguments, processes = query(
        tmp_path / file,
        PROBLEMS,
        f"select name, ts - {origin}, dur from slice where category in ('node', 'gpu')",
        f"select kernel.name, launch.ts - {origin} {FLOWS} where launch.name = 'launch'",
        f"select node.name {FLOWS} join slice node on node.id = launch.parent_id where kernel.name like 'gemm%'",
        f"select ts - {origin}, value from counter join counter_track t on t.id = track_id where name like 'util%'",
        "select key, display_value from args join slice using (arg_set_id) where name = 'early' group by 1",
        "select name from process where name is not null",
    )
    assert problems == []
    assert sorted(each[1:] for each in slices) == sorted(each[1:] for each in AWKWARD_SLICES * 2)
    # Its reader of JSON leaves some escapes as they are written.
    assert all(name == "chrome" and "\\" in each[0] for each in set(slices) - set(AWKWARD_SLICES))
    assert sorted(flows) == sorted([*AWKWARD_FLOWS.items()] * 2)
    assert launchers == [("net/matmul",)] * 2
    assert counters == [(100_000, 55)] * 2
    assert {("node", "net"), ("before_launch_ns", "3000")} < {(key.split(".")[-1], value) for key, value in arguments}
    assert {("rank 0 (pid 100)",), ("rank 1 (pid 101) GPU 0",)} < set(processes)


@pytest.mark.parametrize("name", ["perfetto", "chrome"])
@pytest.mark.parametrize(
    "source",
    [
        DATA / "tensorflow/gpu_names/run_metadata_0.pb",
        KINETO / "hta/two_ranks",
        KINETO / "hta/a100_cuda_graphs_nccl.json.gz",
        KINETO / "tracelens/h100_qwen_0.5b.json.gz",
        KINETO / "tracelens/rocm_graph_replay.json.gz",
    ],
    ids=lambda source: source.name,
)
def test_the_trace_processor_drops_nothing_of_other_tools_files(tmp_path, name, source):
    if not source.exists():
        pytest.skip("needs the shared PyTorch traces")
    traces = load(source)
    export(traces, name, tmp_path / "out")

    problems, totals, [(flows,)] = query(
        tmp_path / "out",
        PROBLEMS,
        "select category, count(*), sum(dur) from slice group by 1",
        f"select count(*) {FLOWS} where launch.category = 'launch' and kernel.category = 'gpu'",
    )
    assert problems == []
    for category, attribute in (("node", "spans"), ("gpu", "device_events"), ("wait", "waits")):
        tables = [getattr(trace, attribute) for trace in traces]
        if count := sum(map(len, tables)):
            assert (category, count, sum(int((each["end"] - each["start"]).sum()) for each in tables)) in totals
    assert flows == sum((trace.device_events["launch"] > 0).sum() for trace in traces)


def test_go_tool_pprof(tmp_path):
    export([awkward_trace(0), awkward_trace(1)], "pprof", path := tmp_path / "out")

    on_gpu = pprof(path, "-top", "-unit=us", "-tagfocus=rank=^1$")
    assert re.search(r"^ +60us .* gemm\(float\*\)$", on_gpu, re.MULTILINE)
    assert re.search(r"^ +0 .* 130us .* net$", on_gpu, re.MULTILINE)
    on_host = pprof(path, "-top", "-unit=us", "-sample_index=host", "-nodefraction=0")
    assert "of 2000us total" in on_host and "数据" in on_host and "\x1b" not in on_host


def test_tensorboards_event_accumulator(tmp_path):
    export([awkward_trace(0), awkward_trace(1)], "tensorboard", tmp_path / "ours")
    export(sorted(MLP.glob("run_metadata_?.pb")), "tensorboard", tmp_path / "theirs")
    code = """
        import sys
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        ours, theirs = (EventAccumulator(f"{sys.argv[1]}/{run}").Reload() for run in ("ours/rank1", "theirs"))

        assert [(each.step, each.value) for each in ours.Scalars("step/input_wait_ms")] == [(0, 2)]
        assert "net/matmul" in [node.name for node in ours.Graph().node]
        records = [each for row in ours.RunMetadata("step 0").step_stats.dev_stats for each in row.node_stats]
        assert [each.all_end_rel_micros for each in records if each.node_name == "net"] == [490]

        assert theirs.Tags()["run_metadata"] == ["step 0", "step 1", "step 2"]
        assert len(theirs.Scalars("step/time_ms")) == 3 and "MatMul" in [node.op for node in theirs.Graph().node]
    """
    run_code(code, tmp_path)


def test_tensorflows_profiler(tmp_path):
    export(awkward_trace(), "profile", tmp_path / "ours")
    steps = sorted(MLP.glob("run_metadata_?.pb"))
    export(steps, "profile", tmp_path / "theirs", graph=MLP / "graph.pb", op_log=MLP / "op_log.pb")
    code = """
        import sys
        import tensorflow
        from tensorflow.core.profiler import tfprof_options_pb2, tfprof_output_pb2
        from tensorflow.python.util import _pywrap_tfprof as tfprof

        def scopes(path):
            everything = {f"{kind}_regexes": [".*"] for kind in ("account_type", "start_name", "show_name")}
            options = tfprof_options_pb2.OptionsProto(max_depth=9, step=-1, output="none", **everything)
            tfprof.ProfilerFromFile(path.encode())
            root = tfprof_output_pb2.GraphNodeProto.FromString(tfprof.Profile(b"scope", options.SerializeToString()))
            tfprof.DeleteProfiler()
            return root

        ours, theirs, answer = map(scopes, sys.argv[1:])
        [net] = [child for child in ours.children if child.name == "net"]
        assert (net.total_cpu_exec_micros, net.total_float_ops) == (490, 1 << 40) and net.total_accelerator_exec_micros
        for figure in ("exec_micros", "requested_bytes", "float_ops", "parameters"):
            assert getattr(theirs, f"total_{figure}") == getattr(answer, f"total_{figure}") > 0, figure
    """
    run_code(code, tmp_path / "ours", tmp_path / "theirs", MLP / "profile.pb")


@pytest.mark.parametrize("folder", ["plain", 'it\'s "rank=7" [a]*?; --'])
def test_duckdb(tmp_path, folder):
    export([awkward_trace(rank) for rank in range(3)], "parquet", tmp_path / folder)
    export([awkward_trace(0), awkward_trace(1)], "parquet", tmp_path / folder)

    with open_tables(tmp_path / folder) as tables:

        def rows(statement):
            return tables.sql(statement).fetchall()

        assert rows("select rank, pid from processes order by 1") == [(0, 100), (1, 101)]
        assert rows("select level, input_wait_ns, gpu_ns from steps") == [("kernels", 2_000_000, None)] * 2
        spans = rows(f"select node, start_ns - {ORIGIN}, duration_ns from spans where rank = 1")
        kernels = rows(f"select name, start_ns - {ORIGIN}, duration_ns from device_events where rank = 1")
        assert set(spans + kernels) ^ set(AWKWARD_SLICES) == {("untimed", 300_000, 0), ("untimed", None, None)}
        joined = "device_events k join spans s using (process, span)"
        assert rows(f"select s.node, flops, grid from {joined} where name like 'gemm%'")[1:] == [
            ("net/matmul", 1 << 40, [4, 2, 1])
        ]
        assert rows("select node, bytes from allocations where rank = 0") == [("net/matmul", n) for n in (512, -512)]
        assert rows("select gpu, count(utilization), max(celsius) from gpu_samples group by 1") == [("ours", 4, None)]
        assert rows("select count(*) from waits") == [(0,)]
        assert rows("select current_setting('autoinstall_known_extensions')") == [(False,)]


def test_duckdb_on_tensorflows_files_and_on_no_export(tmp_path):
    [trace] = load(*DATA.glob("tensorflow/gpu_names/run_metadata_?.pb"))
    with pytest.raises(InputError, match="no Parquet export"):
        open_tables(tmp_path)
    export(trace, "parquet", tmp_path)

    kernels = trace.device_events.take(trace.device_events["kind"] == DeviceKind.KERNEL)
    with open_tables(tmp_path) as tables:
        [(total,)] = tables.sql("select sum(duration_ns) from device_events where kind = 'kernel'").fetchall()
        outputs = tables.sql("select dtype, shape from outputs").fetchall()
    assert total == (kernels["end"] - kernels["start"]).sum()
    assert [shape for _, shape in outputs] == [dims[:rank] for dims, rank in trace.outputs.rows("dims", "rank")]
    assert outputs[0][0] == "float"
