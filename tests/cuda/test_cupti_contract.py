"""What NVIDIA's headers promise or allow, beyond what was seen on one GPU."""

import ctypes
import importlib.metadata
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from stepstats import StepStatsCollector, clock
from stepstats.cuda import tracer
from stepstats.trace.model import GpuSource
from tests.standins.gpu import OtherProfiler
from tests.support.helpers import MS, ROOT, kernel_owners

STANDINS = Path(__file__).parents[1] / "standins"


@pytest.mark.parametrize(("version", "is_known"), [(21, False), (22, True), (139999, True), (140000, False)])
def test_only_a_cupti_whose_records_we_know_is_used(gpu, cupy, caplog, version, is_known):
    gpu.cupti.standin_reset(version, *map(ctypes.c_size_t, (216, 96, 88)))
    with StepStatsCollector(level="kernels") as stats, stats.step():
        gpu.kernel()
    assert stats.trace().steps["gpu_source"].tolist() == [GpuSource.CUPTI if is_known else GpuSource.CUDA_EVENTS]
    assert (f"version {version} is not one of" in caplog.text) != is_known


def test_no_empty_buffer_is_left_for_the_next_client_to_fill(gpu):
    with StepStatsCollector(level="kernels"):
        gpu.cupti.standin_request_buffer()
    other = OtherProfiler(gpu)
    other.start()
    gpu.kernel()
    other.stop()
    assert (other.kernels, other.foreign_buffers) == (1, 0)


def test_a_buffer_is_waited_for_from_the_flush_and_not_from_its_first_record(gpu, monkeypatch):
    real_now, delay = clock.now, 0
    monkeypatch.setattr(tracer, "clock", SimpleNamespace(now=lambda: real_now() + delay))
    with StepStatsCollector(level="kernels") as stats:
        with stats.step():
            gpu.kernel()
            delay = 2 * tracer._BUFFER_TIMEOUT_NS
            gpu.kernel("running", 50 * MS)
        stats.trace()
        delay = 0
    assert (len(stats.trace().device_events), stats.trace().steps["incomplete"].tolist()) == (2, [False])


def test_a_buffer_that_another_profiler_took_is_given_up(gpu, monkeypatch):
    monkeypatch.setattr(tracer, "_BUFFER_TIMEOUT_NS", 0)
    other = OtherProfiler(gpu)
    with StepStatsCollector(level="steps") as stats:
        with stats.step("kernels"):
            gpu.kernel("stolen")
            other.start()
            other.stop()
        for _ in range(3):
            with stats.step("kernels"):
                gpu.kernel(times=(1, 2))
        assert stats.trace().steps["incomplete"].tolist() == [True, False, False, False]


def test_another_clients_kind_of_thread_id_is_set_aside_and_put_back(gpu, monkeypatch):
    monkeypatch.setattr("stepstats.cuda.other_profilers.TorchProfilerWatch.may_hold_slot_idly", lambda self: True)
    earlier, kind = OtherProfiler(gpu), ctypes.c_int()
    earlier.start()
    earlier.stop()
    with StepStatsCollector(level="kernels") as stats, stats.node("work"):
        gpu.kernel()
    gpu.cupti.cuptiGetThreadIdType(ctypes.byref(kind))
    assert (kernel_owners(stats.trace()), kind.value) == ([("kernel", "work", -1)], 1)


def test_a_cupy_that_fails_to_import_does_not_cost_us_cupti(gpu, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('libnvrtc.so.13: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy")
    with StepStatsCollector(level="kernels") as stats, stats.step(), stats.node("work"):
        gpu.kernel()
    assert kernel_owners(stats.trace()) == [("kernel", "work", 0)]


def check_layouts(headers, folder):
    """The headers of CUPTI's wheels include the toolkit's, of which only some names are needed."""
    for name in ("builtin_types.h", "cuda.h"):
        (folder / name).touch()
    command = ["cc", "-I", headers, "-I", folder, "-I", ROOT / "cuda", STANDINS / "layouts.c", "-o", folder / "layouts"]
    subprocess.run(command, check=True)
    subprocess.run([folder / "layouts"], check=True)


@pytest.mark.extras
@pytest.mark.parametrize("distribution", ["nvidia-cuda-cupti", "nvidia-cuda-cupti-cu12"])
def test_offsets_and_constants_are_those_of_the_headers(tmp_path, distribution):
    [header] = [file.locate() for file in importlib.metadata.files(distribution) if file.name == "cupti_activity.h"]
    check_layouts(header.parent, tmp_path)


SANITIZERS = ["address,undefined", "thread"]


def stress(sanitizer, folder, *flags):
    def build(*arguments):
        return subprocess.run(["cc", "-g", "-O1", "-pthread", *arguments], cwd=folder, capture_output=True, text=True)

    def run():
        return subprocess.run([folder / "a.out"], capture_output=True, text=True, timeout=300)

    sanitize = f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"
    (folder / "nothing.c").write_text("int main(void) { return 0; }")
    if (probe := build(*sanitize, "nothing.c")).returncode or (probe := run()).returncode:
        pytest.skip(f"-fsanitize={sanitizer} cannot run here: {probe.stderr.strip()[:200] or probe.returncode}")
    # Like the real ones, these two are not instrumented.
    assert not build("-c", "-fno-strict-aliasing", "-fPIC", STANDINS / "libcupti.c", STANDINS / "libcuda.c").returncode
    built = build(*sanitize, *flags, "-I", ROOT / "cuda", STANDINS / "stress.c", "libcupti.o", "libcuda.o", "-ldl")
    assert not built.returncode, built.stderr
    if "FATAL: ThreadSanitizer" in (result := run()).stderr:  # It depends on where the kernel maps the program.
        pytest.skip(result.stderr.strip()[:200])
    return result


@pytest.mark.extras
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_c_library_under_sanitizers(tmp_path, sanitizer):
    result = stress(sanitizer, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.extras
@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [(SANITIZERS[0], "-DSHORT_BUFFERS", "heap-buffer-overflow"), (SANITIZERS[1], "-DNO_LOCKS", "data race")],
)
def test_the_sanitizers_notice_a_planted_fault(tmp_path, sanitizer, fault, report):
    assert report in stress(sanitizer, tmp_path, fault).stderr
