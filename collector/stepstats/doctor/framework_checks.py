"""The collector beside PyTorch, CuPy and JAX. Each check needs only the framework that its name begins with."""

import importlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import stepstats
from stepstats.cuda.cupti import LIBRARY_VARIABLE
from stepstats.doctor import jobs
from stepstats.doctor.checking import MS, RUN_FOLDER, Skipped, events_of, expect, expect_length, lengths_of, recording
from stepstats.doctor.spinner import KERNEL_NAME, Spinner
from stepstats.trace.model import UNKNOWN, GpuSource

if TYPE_CHECKING:
    from stepstats.analysis.summary.build import Summary

_MIB = 1 << 20
_DETACH_SECONDS = 30
_MODULES = "blocks/0/qkv", "blocks/1/out", "head"


def torch_run_gives_the_step_time(folder: Path) -> None:
    """`stepstats run` on an unchanged script: on the GPU if PyTorch has one, and else on the CPU."""
    command = [sys.executable, "-P", "-m", "stepstats", "run", "--no-daemon", "-o", str(folder / RUN_FOLDER)]
    job = subprocess.run([*command, _copy_jobs(folder)], stdout=subprocess.PIPE, text=True, check=False)
    expect(job.returncode == 0, f"the job ended with status {job.returncode}")
    summary, true_ns = stepstats.summarize_files(folder / RUN_FOLDER), int(job.stdout.split()[-1])
    measured_ns = summary.step_period.p50_ns if summary.step_period else 0
    print(f"a step took {measured_ns / MS:.1f} ms, and {true_ns / MS:.1f} ms by the job's own clock")
    expect(abs(measured_ns - true_ns) <= true_ns * 0.05, "the step time is off by more than 5%")


def torch_events_time_steps_and_nodes(folder: Path) -> None:
    torch = _torch()
    _held = torch.ones(1, device="cuda")  # stepstats finds the job's GPU by where its tensors are.
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        _expect_times_from_events(folder, Spinner(stream.cuda_stream))


def torch_eager_kernels_have_modules(folder: Path) -> None:
    torch = _torch()
    summary = _record_names(folder, torch.cuda.synchronize, "torch_training")
    _expect_both_phases(summary, *_MODULES, "blocks/1/norm")
    peak, explained = torch.cuda.max_memory_allocated(), summary.memory_at_peak
    reported = stepstats.summarize_files(folder / RUN_FOLDER).device_peak_bytes
    expect(reported == peak, f"the run's peak is {reported} bytes, and PyTorch's own is {peak}")
    expect(explained and explained[0]["allocator"] == "GPU_0_torch", "the tensors at the GPU's peak are missing")
    print(f"tensors explain {explained[0]['bytes']:,} of the peak's {peak:,} bytes")
    expect(0.7 < explained[0]["bytes"] / peak <= 1.01, "the tensors at the peak do not add up to it")


def torch_graph_replays_keep_their_modules(folder: Path) -> None:
    _expect_both_phases(_record_names(folder, _torch().cuda.synchronize, "torch_graph"), *_MODULES)


def torch_compiled_kernels_have_modules(folder: Path) -> None:
    _expect_compiled_modules(folder, "default")


def torch_compiled_graphs_keep_their_modules(folder: Path) -> None:
    _expect_compiled_modules(folder, "reduce-overhead")


def torch_profiler_and_stepstats_take_turns(folder: Path) -> None:
    torch = _torch()
    layer, batch = torch.nn.Linear(512, 512).cuda(), torch.ones(512, 512, device="cuda")
    gpu = Spinner(torch.cuda.current_stream().cuda_stream)

    def step() -> None:
        with stats.step():
            with stats.node("spin"):
                gpu.spin(MS)
            with stats.node("backward"):
                layer(batch).sum().backward()

    with recording(folder, level="kernels", frameworks=False) as stats:
        step()
        with torch.profiler.profile() as profile:
            step()
        step()

    trace = stats.trace()
    sources = [GpuSource(source).name for source in trace.steps["gpu_source"]]
    expect(sources == ["CUPTI", "CUDA_EVENTS", "CUPTI"], f"the steps before, under and after it came from {sources}")
    expect(set(events_of(trace, "backward")["step"].tolist()) == {0, 1, 2}, "a step lost its backward")
    expect(not stepstats.summarize(trace).unattributed_ns, "some kernels have no node")
    spins = events_of(trace, "spin")
    for step_number, when in ((0, "before"), (2, "after")):
        expect_length(sum(lengths_of(spins.take(spins["step"] == step_number))), MS, f"{when} torch.profiler")
    expect(sum(event.name == KERNEL_NAME for event in profile.events()) == 1, "torch.profiler lost its kernel")


def torch_detaching_survives_loader_threads(folder: Path) -> None:
    """It makes no CUDA graph, after which detaching would destroy the context."""
    torch = _torch()
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(torch.randn(16384, 256), 64, num_workers=2, pin_memory=True)
    deadline = time.monotonic() + _DETACH_SECONDS
    with recording(folder, level="steps", detach=True, window=1 << 20) as stats:
        while time.monotonic() < deadline:
            for number, batch in enumerate(loader):
                with stats.step("kernels" if number % 16 == 0 else None):
                    optimizer.zero_grad()
                    model(batch.cuda(non_blocking=True)).square().mean().backward()
                    optimizer.step()
    torch.cuda.synchronize()

    trace = stats.trace()
    summary, counts = stepstats.summarize(trace), np.unique(trace.device_events["step"], return_counts=True)[1]
    print(f"{len(counts):,} cycles in {summary.steps:,} steps")
    expect(not summary.messages, "; ".join(summary.messages))
    expect(not summary.incomplete_steps, f"{summary.incomplete_steps} steps are incomplete")
    expect(len(counts) == summary.steps_by_level["kernels"], "a traced step has no records")
    expect(len(set(counts[1:].tolist())) == 1, "equal steps have different numbers of records")


def cupy_events_time_steps_and_nodes(folder: Path) -> None:
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        _expect_times_from_events(folder, Spinner(stream.ptr))


def cupy_kernels_have_lines(folder: Path) -> None:
    import cupy

    summary = _record_names(folder, cupy.cuda.runtime.deviceSynchronize, "cupy_stencil")
    lines = [node.name for node in summary.nodes if node.op and node.gpu_ns]
    expect(len(lines) == 1 and lines[0].startswith("cupy_stencil.step/line "), f"the kernels went to {lines}")


def cupy_copies_and_memory_have_their_sizes(folder: Path) -> None:
    import cupy

    cupy.cuda.runtime.deviceSynchronize()
    host = np.ones(4 * _MIB, np.uint8)
    with recording(folder, level="ops") as stats, stats.step():
        with stats.node("upload"):
            device = cupy.asarray(host)
        with stats.node("zeros"):
            cupy.zeros(8 * _MIB, np.uint8)
        with stats.node("pinned"):
            cupy.cuda.alloc_pinned_memory(2 * _MIB)
        with stats.node("download"):
            device.get()

    trace, model = stats.trace(), stats.build_cost_model()
    for name, size in (("upload", 4 * _MIB), ("zeros", 8 * _MIB), ("download", 4 * _MIB)):
        moved = events_of(trace, name)["bytes"].sum()
        expect(moved == size, f"{name} moved {moved:,} bytes, not {size:,}")
    expect(model["upload"].memory["GPU_0_cupy"].live_bytes == 4 * _MIB, "the uploaded array has the wrong size")
    for name, allocator, size in (("zeros", "GPU_0_cupy", 8 * _MIB), ("pinned", "cupy_pinned", 2 * _MIB)):
        expect(model[name].memory[allocator][:3] == (size, size, 0), f"{name} has {model[name].memory[allocator]}")


def jax_kernels_have_scopes(folder: Path) -> None:
    import jax

    if jax.default_backend() != "gpu":
        raise Skipped("this JAX cannot use a GPU")
    _expect_both_phases(_record_names(folder, lambda: None, "jax_gradient"), "layer0", "layer1", "layer2")


def _torch() -> Any:
    import torch

    if not torch.version.cuda:
        raise Skipped("this PyTorch was built without CUDA")
    torch.cuda.init()
    return torch


def _copy_jobs(folder: Path) -> str:
    return str(shutil.copy(jobs.__file__, folder / "doctor_jobs.py"))


def _expect_times_from_events(folder: Path, gpu: Spinner) -> None:
    """The work is on a stream of the framework's that is not the default one, and CUPTI is out of reach."""
    os.environ[LIBRARY_VARIABLE] = "libcupti-is-withheld-by-this-check.so"
    with recording(folder, level="kernels") as stats:
        for _ in range(7):
            with stats.step(), stats.node("long"):
                gpu.spin(100 * MS)

    trace = stats.trace()
    expect((trace.steps["gpu_source"] == GpuSource.CUDA_EVENTS).all(), "CUDA events did not take over from CUPTI")
    step_ns = statistics.median(trace.steps["gpu_ns"].tolist())
    expect(step_ns != UNKNOWN, "the steps have no GPU time")
    expect_length(step_ns, 100 * MS, "the step")
    expect_length(statistics.median(lengths_of(events_of(trace, "long")) or [0]), 100 * MS, "the node")


def _record_names(folder: Path, wait: Callable[[], object], job: str, **options: str) -> "Summary":
    sys.path.insert(0, str(Path(_copy_jobs(folder)).parent))
    build = getattr(importlib.import_module("doctor_jobs"), job)
    with recording(folder, level="kernels") as stats:
        step = build(**options)
        for _ in range(12):
            with stats.step():
                step()
                wait()

    trace = stats.trace()
    messages = stepstats.summarize(trace).messages
    expect(not messages, "; ".join(messages))
    summary = stepstats.summarize(trace.select_steps(np.arange(2, 12)))
    expect(summary.busy_ns, "no kernel was recorded")
    unnamed, learned = summary.unattributed_ns / summary.busy_ns, summary.learned_ns / summary.busy_ns
    print(f"{unnamed:.2%} of the GPU's time has no name, and {learned:.0%} has a learned one")
    expect(learned and unnamed < 0.01, "less than 99% of the GPU's time has a name")
    return summary


def _expect_both_phases(summary: "Summary", *names: str) -> None:
    phases = {node.name: set(node.gpu_ns_by_phase) for node in summary.nodes}
    for name in names:
        missing = {"forward", "backward"} - phases.get(name, set())
        expect(not missing, f"{name} has no GPU time in {' or '.join(sorted(missing))}")


def _expect_compiled_modules(folder: Path, mode: str) -> None:
    summary = _record_names(folder, _torch().cuda.synchronize, "torch_training", compile_mode=mode)
    _expect_both_phases(summary, *_MODULES)
    ops = [node.op or "" for node in summary.nodes if node.name.startswith("blocks/1/")]
    expect(any(op.startswith("triton") for op in ops), "no Triton kernel was given to its module")
