"""Other projects' XPlane files and Nsight exports, against figures that were worked out apart from us."""

import pytest

from stepstats import load, summarize
from stepstats.trace.intervals import union_length
from stepstats.trace.model import DeviceKind
from tests.support.helpers import ROOT

SHARED = ROOT.parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not (SHARED / "xplane").is_dir(), reason="these files are not ours to include")

AMD, V100 = "xplane/amd_jax_attention.xplane.pb", "xplane/v100_tf2_bert.xplane.pb.gz"
TPU, CPU = "xplane/tpu_v6e_offload.xplane.pb.gz", "xplane/cpu_jax_mlp.xplane.pb"
BEFORE, AFTER = "nsys/mfu_2gpu_before.sqlite", "nsys/mfu_2gpu_after.sqlite"

# For each GPU: its kernels, their busy time in nanoseconds, and its copies.
COUNTED = {
    AMD: {0: (150, 12_133_127, 0)},
    V100: {1: (0, 0, 19), 4: (665, 14_825_385, 94), 6: (665, 14_865_363, 113)},
    BEFORE: {0: (1993, 270_863_484, 510), 1: (2017, 264_324_724, 510)},
    AFTER: {0: (1793, 237_473_368, 452), 1: (1794, 251_362_038, 452)},
}


def span(table):
    return table["end"].max() - table["start"].min()


@pytest.mark.parametrize("name", COUNTED)
def test_each_gpu_has_the_kernels_that_were_counted(name):
    found = {}
    for trace in load(SHARED / name):
        events = trace.device_events
        for device in set(events["device"].tolist()):
            own = events.take(events["device"] == device)
            kernels, copies = own.take(own["kind"] == DeviceKind.KERNEL), (own["kind"] == DeviceKind.COPY).sum()
            found[device] = len(kernels), union_length(kernels["start"], kernels["end"]), copies
    assert found == COUNTED[name]


@pytest.mark.parametrize(("name", "launched"), [(BEFORE, 3986), (AFTER, 3577)])
def test_kernels_find_their_launches_within_their_own_process(name, launched):
    events = [trace.device_events for trace in load(SHARED / name)]
    assert sum(((each["kind"] == DeviceKind.KERNEL) & (each["launch"] > 0)).sum() for each in events) == launched
    assert all((each["launch"] <= each["start"]).all() for each in events)


def test_the_tpus_and_the_cpu_have_the_ops_that_were_counted():
    devices = summarize(load(SHARED / TPU)).devices
    assert [device.device_events for device in devices] == [1504, 1503, 1503, 1503]
    # The file counts in picoseconds.
    assert (devices[0].span_ns, devices[0].busy_ns) == (92_477_083_033, pytest.approx(78_784_927_636, abs=10))
    [trace] = load(SHARED / CPU)
    assert trace.spans["step"].tolist().count(4) == 10 and len(trace.steps) == 5
    busy = union_length(trace.spans["start"], trace.spans["end"])
    assert (len(trace.spans), span(trace.spans), busy) == (50, 18_937_287, 8_525_399)


def test_the_figures_are_those_of_xprof():
    """From XProf 2.24.4's kernel_stats, hlo_stats and memory_profile."""
    for name, total in ((AMD, 12_133_585), (V100, 29_690_748)):
        events = load(SHARED / name)[0].device_events
        assert (events["end"] - events["start"])[events["kind"] == DeviceKind.KERNEL].sum() == total
    assert load(SHARED / AMD)[0].steps["device_peak_bytes"].tolist() == [663_228_416]
    # XProf times a TPU's ops by the TPU's own clock, and we by the file's timeline, which is set to the host's.
    ops = {op.op: op.gpu_ns for op in summarize(load(SHARED / TPU)).ops}
    assert sum(ops.values()) == pytest.approx(315_117_903_706, rel=0.0001)
    assert ops["reduce_sum"] == pytest.approx(1_460_345_259, rel=0.0001)
