"""Beside the real TensorFlow, PyTorch, CuPy and CUPTI. Each runs in a process of its own."""

import importlib.metadata

import pytest

from tests.support.helpers import run_code, run_python

pytestmark = pytest.mark.extras


@pytest.mark.parametrize("first", ["stepstats.protos", "tensorflow"])
def test_tensorflow_shows_our_totals(first):
    run_python("-c", f"import {first}, tests.support.with_tensorflow as checks; checks.main()")


def test_tfprof_reads_a_pytorch_step():
    run_python("-c", "import torch._dynamo, tests.support.with_tensorflow as checks; checks.check_pytorch_step()")


def test_torch_profiler_before_during_and_after():
    run_python("-m", "tests.support.with_torch")


@pytest.mark.parametrize(
    ("distribution", "library", "version"),
    [("nvidia-cuda-cupti", "libcupti.so.13", 130001), ("nvidia-cuda-cupti-cu12", "libcupti.so.12", 26)],
)
def test_the_real_libcupti_walks_the_recordings_and_names_the_launch_calls(distribution, library, version):
    [path] = [file.locate() for file in importlib.metadata.files(distribution) if file.name == library]
    code = """
        import ctypes, sys
        from stepstats.cuda.cupti import Cupti
        from tests.support.recordings import NAMES, Recording
        cupti = Cupti(ctypes.CDLL(sys.argv[1]))
        recordings = [each for each in map(Recording, NAMES) if each.version == int(sys.argv[2])]
        assert recordings
        for recording in recordings:
            recording.check_decoding(cupti.next_record)
        assert {307, 442, 477, 514, 652} <= set(cupti.kernel_launch_ids)
        assert {216, 277, 306} <= set(cupti._launch_ids) - set(cupti.kernel_launch_ids)
        assert not {495, 504, 527} & set(cupti._launch_ids)  # Capture, adding a graph node, a host function.
    """
    run_code(code, path, version)


def test_the_stand_in_has_only_names_that_cupy_has_and_the_real_hooks_work():
    run_code("""
        import types, cupy, numpy as np
        from cupy.cuda import memory_hook, pinned_memory
        from stepstats import StepStatsCollector
        from tests.standins.cupy import make_cupy

        def compare(standin, real):
            for name, value in vars(standin).items():
                if not name.startswith("_") and name != "standin":
                    assert hasattr(real, name), name
                    if isinstance(value, type | types.SimpleNamespace):
                        compare(value, getattr(real, name))

        compare(make_cupy(types.SimpleNamespace(synchronize=None)), cupy)
        assert issubclass(cupy.cuda.runtime.CUDARuntimeError, RuntimeError)
        assert isinstance(cupy.cuda.get_allocator().__self__, cupy.cuda.MemoryPool)

        arena = np.empty(1 << 16, np.uint8)
        def allocate(size):
            return pinned_memory.PinnedMemoryPointer(type("Memory", (), {"ptr": arena.ctypes.data, "size": size})(), 0)
        pool = cupy.cuda.PinnedMemoryPool(allocate)

        with StepStatsCollector(level="ops") as stats, stats.step(), stats.node("n"):
            pool.malloc(1000)
            kept = pool.malloc(1000)
            [hook] = memory_hook.get_memory_hooks().values()
            hook.malloc_preprocess(device_id=1, size=500, mem_size=512)
            hook.malloc_postprocess(device_id=1, size=500, mem_size=512, mem_ptr=4096, pmem_id=1)
        memory = stats.build_cost_model()["n"].memory
        assert (memory["cupy_pinned"][:3], memory["GPU_1_cupy"][:3]) == ((2048, 1024, 1024), (512, 512, 512)), memory
        assert not memory_hook.get_memory_hooks()
    """)
