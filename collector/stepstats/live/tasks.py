"""The daemon's work, as tasks that any anyio, asyncio or trio program can run."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import anyio

from stepstats.analysis.steps.records import StepRecord
from stepstats.formats.runlog import coordination
from stepstats.formats.runlog.daemon_lock import daemon_lock
from stepstats.formats.runlog.frames import SUFFIX
from stepstats.live.hangs import Hangs
from stepstats.live.notifier import Notifier
from stepstats.live.run import Run
from stepstats.live.sampler import Sampler

POLL_SECONDS = 0.5
HANG_SECONDS = 120.0
SAMPLES_PER_SECOND = 10.0

_LAST_STACKS_SECONDS = 3


async def sample(
    folder: str | os.PathLike[str], *, hertz: float = SAMPLES_PER_SECOND, hang_seconds: float = HANG_SECONDS
) -> None:
    """Do the daemon's work in your own event loop: sample this machine, and log the run's alerts.

    It runs until it is cancelled or the folder is removed.

    Args:
        folder: The run folder, in which the samples and alerts are written.
        hertz: How many samples to take in a second.
        hang_seconds: After how long without progress a job is reported as hung.

    Raises:
        InputError: This machine already has a daemon for the run.
    """
    run = Run(Path(folder))
    with daemon_lock(run.folder):
        await watch(run, hertz=hertz, hang_seconds=hang_seconds)


async def finished_steps(folder: str | os.PathLike[str]) -> AsyncIterator[StepRecord]:
    """Yield a `StepRecord` for every step of each job in the run `folder` that is running or starts later.

    It waits for the first job to start, and ends when all jobs have ended.
    """
    run = Run(Path(folder), reads_every_step=True)
    run.left_out = {log.name for log in run.folder.glob(f"*{SUFFIX}") if coordination.is_locked(log) is False}
    while True:
        for step in run.poll():
            yield step
        if run.jobs and not run.is_behind and all(job.state != "running" for job in run.jobs.values()):
            return
        await anyio.sleep(0 if run.is_behind else POLL_SECONDS / 2)


async def watch(run: Run, *, hertz: float, hang_seconds: float, is_done: Callable[[], bool] = bool) -> None:
    sampler = Sampler(run)
    notifier = Notifier(run, sampler.report)
    with contextlib.ExitStack() as stack:
        stack.callback(notifier.send, is_last=True)  # After the sampler's close, which raises the alerts that it held.
        stack.callback(sampler.close)
        try:
            await _keep_watch(run, sampler, notifier, hertz, Hangs(run, hang_seconds), is_done)
        finally:
            with anyio.move_on_after(_LAST_STACKS_SECONDS, shield=True):
                while sampler.stacks.pids:
                    sampler.stacks.look(is_closing=True)
                    await anyio.sleep(sampler.stacks.seconds_to_next_look if sampler.stacks.pids else 0)


async def _keep_watch(
    run: Run, sampler: Sampler, notifier: Notifier, hertz: float, hangs: Hangs, is_done: Callable[[], bool]
) -> None:
    poll_at = sample_at = look_at = anyio.current_time()
    while True:
        now = anyio.current_time()
        if sampler.has_gpus and now >= sample_at:
            sample_at = max(sample_at + 1 / hertz, now)
            sampler.sample_gpus()
        if now >= poll_at:
            run.poll()
            poll_at = now if run.is_behind else max(poll_at + POLL_SECONDS, now)
            if not run.is_behind:
                await hangs.check()
            notifier.send()
            sampler.write()
            if sampler.has_lost_its_folder or (not run.is_behind and is_done()):
                return
        if now >= look_at:
            sampler.stacks.look()
            look_at = now + sampler.stacks.seconds_to_next_look
        await anyio.sleep_until(min(poll_at, look_at, sample_at if sampler.has_gpus else poll_at))
