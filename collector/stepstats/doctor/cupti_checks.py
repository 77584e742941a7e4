"""What stepstats assumes about CUPTI, asked of CUPTI itself."""

import threading
from pathlib import Path

from stepstats import clock
from stepstats.cuda.driver import Driver
from stepstats.doctor.checking import MS, Failed, Skipped, expect, expect_length
from stepstats.doctor.raw_cupti import RawCupti, raw_cupti
from stepstats.doctor.spinner import Spinner

_CYCLES = 100
# CUPTI converts the GPU's clock to ours, which is not exact.
_CLOCK_ERROR_NS = 100_000


def records_in_flight_arrive_after_disabling(folder: Path) -> None:
    """Tracing stops at the end of a step, while the GPU is still running that step."""
    with raw_cupti(folder) as session:
        session.start()
        session.spin(500 * MS)
        session.spin(MS)  # This one has not even started.
        was_busy = session.gpu.is_busy()
        session.stop()
        session.flush()
        if not was_busy:
            raise Skipped("the kernels had finished when their launch returned, as under CUDA_LAUNCH_BLOCKING")
        expect(session.gpu.is_busy(), "disabling or flushing waited for the GPU")
        session.expect_kernels(2)
        _expect_lengths(session, 500 * MS, MS)


def subscribing_can_be_repeated(folder: Path) -> None:
    """Each traced step subscribes anew, and what runs between them must leave no record."""
    with raw_cupti(folder) as session:
        for cycle in range(_CYCLES):
            session.start()
            session.spin(100_000)
            session.stop()
            session.gpu.spin(1000)
            session.expect_kernels(cycle + 1)
        _expect_one_launch_each(session)
        worst = max((int(kernel["end"] - kernel["start"]) for kernel in session.kernels), key=lambda n: abs(n - 1e5))
        print(f"{_CYCLES} cycles; the furthest kernel took {worst / 1000:.2f} us for 100 us")
        expect(worst >= 98_000, "a kernel's record is shorter than the kernel")


def graph_kernels_carry_the_launch_id(folder: Path) -> None:
    """The correlation id is the only link from a replay's kernels to their step."""
    with raw_cupti(folder) as session:
        with session.gpu.capture():  # Before CUPTI is on, as in a job whose capture was not traced.
            session.gpu.spin(100_000)
            session.gpu.spin(200_000)
        session.start()
        for _ in range(3):
            session.gpu.replay()
        session.stop()
        session.expect_kernels(6)
        kernels = sorted(session.kernels, key=lambda kernel: kernel["start"])
        launched = [int(launch["correlation"]) for launch in session.launches]
        carried = [int(kernel["correlation"]) for kernel in kernels]
        print(f"the launches have the ids {launched}, and their kernels {carried}")
        expect(carried == sorted(launched * 2), "the kernels of a replay do not carry the id of its launch")
        nodes = [int(kernel["graph_node"]) for kernel in kernels]
        expect(all(nodes) and nodes[0] != nodes[1] and nodes == nodes[:2] * 3, f"the graph's node ids are {nodes}")


def flushing_during_a_capture_is_safe(folder: Path) -> None:
    """A step can end while the job captures a graph. If that spoilt the capture, the job would die."""
    with raw_cupti(folder) as session:
        session.start()
        session.spin(MS)
        with session.gpu.capture():
            session.gpu.spin(100_000)
            session.flush()
            session.stop()
            session.flush()
            session.start()
            session.gpu.spin(200_000)
        session.gpu.replay()
        session.stop()
        session.expect_kernels(3)
        _expect_lengths(session, MS, 100_000, 200_000)


def launch_records_replace_a_subscription(folder: Path) -> None:
    """After torch.profiler has run, it keeps the one subscription, and launches must come as records."""
    with raw_cupti(folder) as session:
        session.start(subscribe=False)
        for _ in range(5):
            session.spin(100_000)
        session.stop()
        session.expect_kernels(5)
        _expect_one_launch_each(session)


def the_clock_is_registered_once(folder: Path) -> None:
    """It is registered again whenever CUPTI tells another time, and each registration can corrupt records."""
    with raw_cupti(folder) as session:
        registrations = set()
        for cycle in range(3):
            session.start()
            registrations.add(session.cupti.clock_registered_at)
            session.spin(100_000)
            session.stop()
            session.expect_kernels(cycle + 1)
        if (reading := session.cupti.timestamp()) is None:
            raise Failed("cuptiGetTimestamp gave no time, so another profiler's clock would go unnoticed")
        print(f"CUPTI's time is {(reading - clock.now()) / MS:+.3f} ms from ours")
        expect(len(registrations) == 1, f"3 traced steps registered the clock {len(registrations)} times")


def streams_have_the_numbers_of_their_records(folder: Path) -> None:
    """The number tells whether a step's CUDA events were on the stream that did its work."""
    with raw_cupti(folder) as session:
        default_stream = Spinner(stream=0)
        if (context := Driver().context_on(0)) is None:
            raise Failed("the driver names no context for this thread")
        session.start()
        numbers = []
        for spinner in (session.gpu, default_stream):
            spinner.spin(100_000)
            spinner.wait()
            numbers.append(session.cupti.stream_id(context, spinner.stream))
        session.stop()
        session.expect_kernels(2)
        carried = [int(kernel["stream"]) for kernel in sorted(session.kernels, key=lambda kernel: kernel["start"])]
        expect(numbers == carried, f"cuptiGetStreamIdEx gave {numbers} for streams whose records have {carried}")


def _expect_lengths(session: RawCupti, *lengths_ns: int) -> None:
    kernels = sorted(session.kernels, key=lambda kernel: kernel["start"])
    for number, (kernel, length) in enumerate(zip(kernels, lengths_ns, strict=True), 1):
        expect_length(int(kernel["end"] - kernel["start"]), length, f"kernel {number}")


def _expect_one_launch_each(session: RawCupti) -> None:
    launches = {int(launch["correlation"]): launch for launch in session.launches}
    expect(len(launches) == len(session.kernels), f"{len(session.kernels)} kernels had {len(launches)} launches")
    delays = []
    for kernel in session.kernels:
        expect(int(kernel["correlation"]) in launches, "a kernel's id is that of no launch")
        launch = launches[int(kernel["correlation"])]
        expect(launch["thread"] == threading.get_ident() & 0xFFFFFFFF, "a launch names another thread")
        delays.append(int(kernel["start"] - launch["time"]))
    print(f"kernels start {min(delays) / 1000:.1f} to {max(delays) / 1000:.1f} us after their launch")
    expect(min(delays) > -_CLOCK_ERROR_NS and max(delays) < 10_000 * MS, "kernels and launches are on different clocks")
