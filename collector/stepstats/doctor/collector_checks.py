"""The collector, on work whose length is known. These need no framework."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import stepstats
from stepstats.cuda.driver import Driver
from stepstats.doctor.checking import MS, RUN_FOLDER, Skipped, events_of, expect, expect_length, lengths_of, recording
from stepstats.doctor.spinner import Spinner
from stepstats.trace.model import GpuSource

_SPIN_LENGTHS_NS = (2_000, 10_000, 100_000, MS, 20 * MS)
_STEPS = 5


def cpu_steps_are_saved_and_read_back(folder: Path) -> None:
    from stepstats.trace.labels import demangled

    bounds = []
    with recording(folder) as stats:
        for _ in range(_STEPS):
            start = time.monotonic_ns()
            with stats.step(), stats.node("sleep"):
                time.sleep(0.02)
            bounds.append(time.monotonic_ns() - start)

    [trace] = stepstats.load(folder / RUN_FOLDER)
    summary, lengths = stepstats.summarize(trace), lengths_of(trace.spans)
    expect(summary.steps == len(lengths) == _STEPS, f"{summary.steps} of {_STEPS} steps were read back")
    print(f"a sleep of 20 ms took {statistics.median(lengths) / MS:.2f} ms")
    for length, bound in zip(lengths, bounds, strict=True):
        expect(20 * MS <= length <= bound, "a node's time disagrees with the clock")
    expect(demangled("_Z4spiny").startswith("spin"), "the names of C++ kernels are not decoded")


def kernels_have_their_length_node_and_stream(folder: Path) -> None:
    spinners = [Spinner(), Spinner()]

    def lane(index: int) -> None:
        spinners[index].enter_thread()
        with stats.node(f"lane{index}"):
            for length in _SPIN_LENGTHS_NS:
                with stats.node(str(length)):
                    spinners[index].spin(length)

    with recording(folder, level="kernels") as stats, ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for _ in range(_STEPS):  # The longest kernels outlive their step.
            with stats.step():
                for future in (first.submit(lane, 0), second.submit(lane, 1)):
                    future.result()

    trace = stats.trace()
    _expect_whole_steps(trace)
    streams: list[set[int]] = [set(), set()]
    for index in range(2):
        for length in _SPIN_LENGTHS_NS:
            events = events_of(trace, name := f"lane{index}/{length}")
            expect(sorted(events["step"]) == list(range(_STEPS)), f"{name} does not have one kernel in each step")
            expect_length(statistics.median(lengths_of(events)), length, name)
            streams[index].update(events["stream"].tolist())
    expect(len(streams[0]) == len(streams[1]) == 1 and streams[0] != streams[1], f"the lanes' streams are {streams}")


def steps_never_wait_for_the_gpu(folder: Path) -> None:
    gpu = Spinner()
    with recording(folder, level="steps") as stats:
        with stats.step("kernels"):  # Attaching for the first time is slow.
            gpu.spin(1000)
        with stats.step("kernels"), stats.node("long"):
            gpu.spin(2000 * MS)
        for number in range(6):
            with stats.step("kernels" if number % 2 else None):
                gpu.spin(1000)
        expect(gpu.is_busy(), "the steps ended only after a kernel of 2 s that the first of them launched")

    trace = stats.trace()
    expect(not trace.steps["incomplete"].any(), "a step whose records came late is incomplete")
    expect_length(sum(lengths_of(events_of(trace, "long"))), 2000 * MS, "the long kernel")


def graphs_outlive_the_collector(folder: Path) -> None:
    gpu = Spinner()
    with recording(folder, level="kernels") as stats:
        with stats.step():
            gpu.spin(50 * MS)
        with gpu.capture(), stats.step(), stats.node("capture"):
            gpu.spin(100_000)
            gpu.spin(200_000)
        for _ in range(3):
            with stats.step(), stats.node("replay"):
                gpu.replay()
    gpu.replay()
    gpu.wait()

    lengths = lengths_of(events_of(stats.trace(), "replay"))
    expect(len(lengths) == 6, f"three replays of two kernels gave {len(lengths)} records")
    expect_length(statistics.mean(lengths), 150_000, "the mean replayed kernel")


def full_buffers_lose_a_known_count(folder: Path) -> None:
    gpu, launches = Spinner(), 5000
    with recording(folder, level="kernels", gpu_buffer_bytes=1) as stats, stats.step():
        for _ in range(launches):
            gpu.spin(0)

    trace = stats.trace()
    kept, dropped = len(trace.device_events), stepstats.summarize(trace).dropped_records
    print(f"{kept} records kept and {dropped} dropped, of {launches}")
    expect(dropped and trace.steps["incomplete"].all(), "the loss was not noticed")
    expect(kept + dropped == launches, "the count of lost records is wrong")


def nvml_knows_the_gpu(_folder: Path) -> None:
    """The daemon finds a job's GPU in NVML by its UUID."""
    from stepstats.live.nvml import Nvml

    Spinner()
    device, nvml = Driver().device(), Nvml(print)
    if not nvml.gpus:
        raise Skipped("NVML shows no GPU")
    matches = [gpu for gpu in nvml.gpus if device and gpu.uuid == device[0]]
    expect(matches, f"none of NVML's {len(nvml.gpus)} GPUs has the UUID that the driver gives")


def _expect_whole_steps(trace: "stepstats.Trace") -> None:
    expect((trace.steps["gpu_source"] == GpuSource.CUPTI).all(), "CUPTI did not trace every step")
    expect(not trace.steps["incomplete"].any(), "a step is incomplete")
