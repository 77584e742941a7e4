"""Other projects' traces from real GPUs, against figures that were worked out apart from us."""

import numpy as np
import pytest

from stepstats import load, summarize
from stepstats.trace.model import DeviceKind, Phase
from tests.support.helpers import ROOT

KINETO = ROOT.parent / "shared" / "data" / "kineto"
pytestmark = pytest.mark.skipif(not KINETO.is_dir(), reason="these traces are not ours to include")

# Device events, unlinked, from graphs; then the span, busy time, NCCL and exposed NCCL in microseconds.
COUNTED = {
    "hta/a100_ddp_nccl": (3774, 0, 0, 660_551.005, 157_500.014, 46_876.493, 39_529.327),
    "hta/two_ranks/rank-0": (1204, 0, 0, 1_222_847, 547_656, 396_199, 336_981),
    "hta/two_ranks/rank-1": (1154, 0, 0, 1_231_186, 580_050, 379_053, 303_520),
    "hta/a100_cuda_graphs_nccl": (7747, 872, 345, 1_231_461, 438_424, 187_870, 185_300),
    "hta/v100_nccl_memory": (22_290, 0, 0, 1_732_965, 1_000_613, 357_343, 357_343),
    "tracelens/h100_qwen_0.5b": (1707, 509, 0, 49_652.832, 45_647.300, 0, 0),
    "tracelens/mi300_resnet_act_checkpoint": (3653, 968, 0, 86_567.708, 84_002.056, 71_516.523, 55_371.257),
    "tb_plugin/v100_resnet50_input_bound": (9096, 0, 0, 996_477, 603_558, 0, 0),
    "tracelens/h100_bert_small": (61, 0, 0, 3907.825, 309.438, 0, 0),
    "tracelens/rocm_graph_replay": (434, 0, 421, 10_743.182, 10_717.697, 0, 0),
    "tracelens/mi300_torch_compile": (12, 0, 0, 12_549.032, 12_549.021, 0, 0),
    "tracelens/mi210_gpu_only": (562, 0, 0, 5979.503, 5343.370, 0, 0),
}
OTHERS = {"a100_critical_path": 98, "a100_event_sync_multi_stream": 6, "a100_torch_compile": 1, "mi250_toy_train": 16}


def kernel_time(events, mask):
    return int((events["end"] - events["start"])[mask & (events["kind"] == DeviceKind.KERNEL)].sum())


@pytest.mark.parametrize("name", COUNTED)
@pytest.mark.slow
def test_the_counted_figures(name):
    [trace] = load(KINETO / f"{name}.json.gz")
    summary, events = summarize(trace), trace.device_events
    counts = summary.device_events, (events["launch"] == 0).sum(), np.count_nonzero(events["graph_node"])
    times = summary.span_ns, summary.busy_ns, summary.communication_ns, summary.exposed_communication_ns
    assert counts == COUNTED[name][:3]
    assert [time / 1000 for time in times] == pytest.approx(COUNTED[name][3:], abs=0.1, rel=0)

    if "resnet50" in name:
        by_step = [kernel_time(events, events["step"] == step) // 1000 for step in range(5, 11)]
        assert by_step == [98_598, 98_570, 98_596, 98_623, 98_504, 98_641]
        assert [(op.op, op.calls * 6, round(op.gpu_ns * 6 / 1000)) for op in summary.ops[:3]] == [
            ("aten.cudnn_convolution_backward_weight", 318, 142_461),
            ("aten.cudnn_convolution_backward_input", 312, 130_967),
            ("aten.cudnn_convolution", 318, 126_619),
        ]
    elif "checkpoint" in name:
        assert kernel_time(events, events["phase"] == Phase.RECOMPUTE) == pytest.approx(4_122_238, abs=100)
    elif "ddp" in name:
        collectives = [each for step in trace.bodies("collectives") for each in step]
        assert len(collectives) == 21
        assert ("0", [0, 1], 4 * 2_049_000) in [(each["group"], each["ranks"], each["bytes"]) for each in collectives]


def test_the_rest_open():
    assert {name: summarize(load(KINETO / f"hta/{name}.json.gz")).device_events for name in OTHERS} == OTHERS
    assert [trace.process.rank for trace in load(KINETO / "hta/two_ranks")] == [0, 1]
