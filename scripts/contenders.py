"""The profilers that the overhead benchmark compares. Each runs blocks of steps, in a process of its own."""

import contextlib
import ctypes
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from stepstats import StepStatsCollector, clock

Step = Callable[[], object]
Block = Callable[[int], object]  # Runs that many steps, and whatever work they leave.

OURS: dict[str, dict[str, Any]] = {
    "auto": {},
    "auto, detach": {"detach": True},
    "steps": {"level": "steps"},
    "kernels": {"level": "kernels"},
}


class CuptiFloor:
    """CUPTI recording kernels, copies and memsets into buffers that nobody decodes. Yields the flush."""

    KINDS = (10, 1, 2)

    def __init__(self, library: ctypes.CDLL) -> None:
        from stepstats.cuda import native

        self._cupti, self._bridge = library, native.load()

    def __enter__(self) -> Callable[[], None]:
        assert self._bridge
        self._bridge.limit_memory(256 << 20)
        self._cupti.cuptiActivityRegisterCallbacks(self._bridge.on_buffer_requested, self._bridge.on_buffer_completed)
        for kind in self.KINDS:
            assert self._cupti.cuptiActivityEnable(kind) == 0
        return self._flush

    def __exit__(self, *_: object) -> None:
        for kind in self.KINDS:
            self._cupti.cuptiActivityDisable(kind)
        self._flush()

    def _flush(self) -> None:
        assert self._bridge
        self._cupti.cuptiActivityFlushAll(0)
        for _ in self._bridge.completed_buffers():
            pass


@contextlib.contextmanager
def contender(name: str, build: Callable[[], tuple[Any, Step, Step]]) -> Iterator[Block]:
    """Leaving it does the work that is put off until the end of a run."""
    with tempfile.TemporaryDirectory() as folder:
        if name in OURS:
            with StepStatsCollector(folder, **OURS[name]) as stats:  # First, so that it sees a graph's capture.
                yield _ours(stats, *build()[1:])
            return
        _, step, sync = build()

        def plain(count: int, after_step: Step = int) -> None:
            for _ in range(count):
                step()
                after_step()
            sync()

        plain(3)
        if name == "torch.profiler":
            yield lambda count: _profiled(plain, count)
        elif name == "Proton":
            import triton.profiler as proton

            proton.start(f"{folder}/proton")
            yield plain
            proton.finalize()
        elif name == "floor":
            with _real_floor() as flush:
                yield lambda count: plain(count, flush)
        else:
            if name == "idle floor":
                with _real_floor() as flush:
                    plain(1, flush)
            yield plain


def forget_pause(stats: StepStatsCollector, nanoseconds: int) -> None:
    """The other contenders' turns must not earn us any budget, nor make a reading of the gauges due."""
    stats._recorder._light_until_time += nanoseconds
    if schedule := stats._recorder._schedule:
        schedule._span.began_at += nanoseconds


def _ours(stats: StepStatsCollector, step: Step, sync: Step) -> Block:
    paused_at = clock.now()

    def block(count: int) -> None:
        nonlocal paused_at
        forget_pause(stats, clock.now() - paused_at)
        for _ in range(count):
            with stats.step():
                step()
        sync()
        paused_at = clock.now()

    return block


def _profiled(plain: Block, count: int) -> None:
    """Stopping is counted. Building a table, which takes far longer, has a row of its own."""
    import torch

    with torch.profiler.profile():
        plain(count)


def _real_floor() -> CuptiFloor:
    from stepstats.cuda import cupti
    from stepstats.cuda.driver import Driver

    return CuptiFloor(cupti.load(Driver().major_version())._library)


def seconds(work: Step) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
