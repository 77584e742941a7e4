"""The null GPU itself behaves as CUDA does, where the other tests rely on that."""

import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from stepstats import StepStatsCollector
from tests import nullgpu
from tests.support.helpers import MIB, MS


def run_alone(code, **settings):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=nullgpu.environment(**settings), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


def test_sleeping_takes_its_length_and_only_the_host_that_waits_for_it_is_held():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began, busy = time.monotonic_ns(), nullgpu.busy_ns()
    start.record()
    torch.cuda._sleep(30 * MS)
    end.record()
    end.synchronize()
    assert nullgpu.busy_ns() - busy == 30 * MS <= time.monotonic_ns() - began
    assert start.elapsed_time(end) >= 30


def test_each_device_has_its_own_identity_streams_and_records():
    tensors = [torch.ones(4, device=device) for device in ("cuda:0", "cuda:1")]
    with StepStatsCollector(level="kernels") as stats, stats.step():
        for tensor in tensors:
            tensor.neg()
            torch.cuda.synchronize(tensor.device)
    events = stats.trace().device_events
    assert events["device"].tolist() == [0, 1] and len(set(events["stream"])) == 2
    assert len({str(torch.cuda.get_device_properties(device).uuid) for device in (0, 1)}) == 2


def test_a_pageable_copy_blocks_the_host_and_a_pinned_one_is_faster():
    pageable, pinned = torch.ones(MIB), torch.ones(MIB).pin_memory()
    assert pinned.is_pinned() and not pageable.is_pinned()
    durations = []
    for source in (pinned, pageable):
        busy = nullgpu.busy_ns()
        source.to("cuda", non_blocking=True)
        durations.append(nullgpu.busy_ns() - busy)
    assert durations[0] < durations[1] / 2

    torch.cuda._sleep(50 * MS)
    pageable.to("cuda", non_blocking=True)
    assert torch.cuda.current_stream().query()


def test_a_launch_blocks_while_the_queue_is_full():
    x, began = torch.ones(1, device="cuda"), time.monotonic_ns()
    torch.cuda._sleep(500 * MS)
    for _ in range(nullgpu.live_settings().queue_length):
        x.neg_()
    assert time.monotonic_ns() - began >= 500 * MS


def test_memory_runs_out_and_comes_back():
    size = torch.cuda.mem_get_info()[0] * 2 // 3
    first = torch.empty(size, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(size, dtype=torch.uint8, device="cuda")
    del first
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] > size


def test_cudnn_launches_a_kernel_for_each_convolution_and_batch_norm():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).cuda()
    with StepStatsCollector(level="kernels") as stats, stats.step():
        model(torch.ones(2, 3, 8, 8, device="cuda")).sum().backward()
        torch.cuda.synchronize()
    trace = stats.trace()
    kernels = [trace.names.strings[name] for name in trace.device_events["name"]]
    assert [name.removeprefix("null_cudnn") for name in kernels if name.startswith("null_cudnn")] == [
        *("ConvolutionForward", "ConvolutionForward", "BatchNormalizationForwardTrainingEx"),
        *("BatchNormalizationBackwardEx", "ConvolutionBackwardData", *["ConvolutionBackwardFilter"] * 2),
    ]


def test_another_thread_may_query_an_event_during_a_capture_that_is_not_global():
    x, event = torch.ones(1, device="cuda"), torch.cuda.Event()
    event.record()
    captured = nullgpu.kernels_captured()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"), ThreadPoolExecutor() as pool:
        x.neg_()
        assert pool.submit(event.query).result()
    assert nullgpu.kernels_captured() - captured == 1


def test_unsafe_calls_ruin_a_capture_unless_the_thread_is_relaxed():
    """In a process of its own, because PyTorch does not recover from a ruined capture."""
    code = """
        import ctypes
        cuda, event, stream, result = ctypes.CDLL(None), *(ctypes.c_void_p() for _ in range(3))
        cuda.cudaEventCreate(ctypes.byref(event)), cuda.cudaStreamCreate(ctypes.byref(stream))
        calls = [
            lambda: cuda.cudaEventQuery(event),
            lambda: cuda.cudaEventSynchronize(event),
            lambda: cuda.cudaMalloc(ctypes.byref(result), ctypes.c_size_t(8)),
            lambda: cuda.cudaDeviceSynchronize(),
        ]
        for thread_mode in (0, 2):  # Global and relaxed.
            cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(thread_mode)))
            for call in calls:
                cuda.cudaStreamBeginCapture(stream, 0)
                print(call(), cuda.cudaStreamEndCapture(stream, ctypes.byref(result)))
    """
    ruined, allowed = "900 901", "0 0"
    assert run_alone(code).stdout.splitlines() == [*[ruined] * 4, *[allowed] * 3, ruined]
