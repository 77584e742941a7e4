"""A total of FLOPs says how much of the matrix work it covers."""

import pytest

from stepstats import load, summarize
from stepstats.ui.summary_facts import summary_caveats
from tests.support.kineto_traces import Kineto

SHAPES = {"Input_Dims": [[512, 512], [512, 512]], "Input_type": ["c10::BFloat16"] * 2}


def with_one_matmul():
    kineto = Kineto()
    kineto.annotation("ProfilerStep#1", 0, 1000)
    kineto.op("aten::mm", 10, 110, **SHAPES)
    return kineto


@pytest.mark.parametrize(("replayed", "share"), [("sm90_xmma_gemm_bf16", 0.25), ("nvjet_tst", 0.25), ("gelu", 1)])
def test_matrix_kernels_from_a_graph_have_no_count_so_there_is_no_mfu(tmp_path, replayed, share):
    kineto = with_one_matmul()
    kineto.op("aten::inner_mm", 20, 100)
    kineto.kernel("sm90_xmma_gemm_bf16", 30, 40, 140)
    kineto.call("cudaGraphLaunch", 200, 210)
    kineto.on_gpu(replayed, 220, 520)
    summary = summarize(load(kineto.write(tmp_path / "trace.json")))
    assert (summary.flops, summary.flops_time_share) == (2 * 512**3, share)
    assert (summary.mfu is None) == (share < 1) == any("25.0% of the time" in each for each in summary_caveats(summary))


@pytest.mark.parametrize(("op", "share"), [("aten::convolution", 0.2), ("While", 0.2), ("aten::relu", 1)])
def test_on_the_cpu_the_share_is_of_the_time_of_ops(tmp_path, op, share):
    kineto = with_one_matmul()
    kineto.op(op, 200, 600)
    assert summarize(load(kineto.write(tmp_path / "trace.json"))).flops_time_share == share
