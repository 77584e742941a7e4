"""Notices jobs on this machine that have stopped moving, and finds out where they are."""

from typing import NamedTuple

import anyio

from stepstats import clock, text
from stepstats.analysis.alerts import Alert
from stepstats.live.collective_hangs import describe_collective_hang
from stepstats.live.jobs import Job
from stepstats.live.processes import JobProcess
from stepstats.live.run import Run
from stepstats.live.stacks import NoStacksError, ThreadStack, UnreadableStacksError, read_stacks

_LONGEST_GAPS = 3
_WORKING_CPU_PERCENT = 10
_EXTRA_PATIENCE = 10
_LOOKS, _LOOK_SECONDS = 5, 0.05
_PROCESSES_AT_ONCE = 8


class _Sighting(NamedTuple):
    text: str  # Its stacks, or why there are none.
    runs_python: bool | None  # Its main thread. None if that cannot be told.
    threads: tuple[ThreadStack, ...] = ()


class Hangs:
    def __init__(self, run: Run, seconds: float) -> None:
        self._run, self._least_ns = run, int(seconds * 1e9)
        self._progress: dict[Job, tuple[object, int]] = {}  # What we last saw of each process, and since when.
        self._excused_at = 0  # When a process was last found to have other work.
        self._is_reported = False
        self._hung: Job | None = None  # The one that the alert names, until it moves or ends.

    async def check(self) -> None:
        now, processes, earlier = clock.now(), self._run.local_processes(), self._progress
        self._progress = {jobs[0]: self._latest_progress(jobs, now) for jobs in processes}
        still_ns = {job: now - since for job, (_, since) in self._progress.items()}
        stuck = [job for job, time in still_ns.items() if min(time, now - self._excused_at) > self._patience(job)]
        if (hung := self._hung) and self._progress.get(hung) != earlier[hung]:
            self._hung = None
            if hung in self._progress or hung.state == "finished":
                self._run.end_alerts("hang", f"process {hung.process.pid}", now, "the job has gone on")
        if not stuck or self._is_reported:
            self._is_reported = bool(stuck)
            return
        sightings = await _look_at_all([job for job, time in still_ns.items() if time > self._least_ns / 2])
        if any(self._has_other_work(job, sighting, still_ns[job]) for job, sighting in sightings.items()):
            self._excused_at = now  # The other ranks may be waiting for that one.
            return
        self._is_reported, first = True, stuck[0]
        self._hung = first
        places = "; ".join(_where(jobs[0]) for jobs in processes)
        message = f"no progress for {text.duration(still_ns[first])}: {places}"
        if collective := self._collective_hang(sightings):
            message += f". {collective[0].upper()}{collective[1:]}"
        details = "\n".join(f"Rank {job.process.rank}\n{sighting.text}" for job, sighting in sightings.items())
        step = first.steps[-1].number + 1 if first.steps else 0
        subject = f"process {first.process.pid}"
        self._run.raise_alerts([Alert("hang", first.process.rank, step, subject, message, now, details)])

    def _collective_hang(self, sightings: dict[Job, _Sighting]) -> str | None:
        if not any(job.notes.get("world_size", 1) > 1 for job in sightings):
            return None
        states = [(job.process.rank, job.state) for job in self._run.jobs.values()]
        running = {rank for rank, state in states if state == "running"}
        world_size = max(job.notes.get("world_size", 1) for job in sightings)
        ended = {rank for rank, state in states if state in ("finished", "dead") and rank < world_size} - running
        stacks = {job.process.rank: each.threads for job, each in sightings.items() if each.threads}
        return describe_collective_hang(stacks, ended)

    def _latest_progress(self, jobs: list[Job], now: int) -> tuple[object, int]:
        seen = [(job.step_count, job.position()) for job in jobs]
        earlier = self._progress.get(jobs[0])
        if earlier and earlier[0] == seen and not all(job.is_between_cells() for job in jobs):
            return earlier
        return seen, now

    def _has_other_work(self, job: Job, sighting: _Sighting, still_ns: int) -> bool:
        """Scoring or tokenising between steps. A wait for the GPU spins too, but in C."""
        position, host = job.position(), self._run.hosts.get((job.process.machine, job.process.pid), {})
        cpu = host.get("cpu_percent", 0)  # None until its second sample.
        if position is None or position.step is not None or (cpu is not None and cpu < _WORKING_CPU_PERCENT):
            return False
        if sighting.runs_python is None:
            return "gpu" not in job.notes or still_ns < _EXTRA_PATIENCE * self._patience(job)
        return sighting.runs_python

    def _patience(self, job: Job) -> float:
        """The first steps compile, and a pause that the job has come back from before is no hang."""
        least_ns = self._least_ns * (1 if job.step_count > 2 else _EXTRA_PATIENCE)
        return max(least_ns, _LONGEST_GAPS * job.longest_gap_ns)


async def _look_at_all(jobs: list[Job]) -> dict[Job, _Sighting]:
    sightings, limiter = {}, anyio.Semaphore(_PROCESSES_AT_ONCE)

    async def look(job: Job) -> None:
        async with limiter:
            sightings[job] = await _look_at(job)

    async with anyio.create_task_group() as tasks:
        for job in jobs:
            tasks.start_soon(look, job)
    return {job: sightings[job] for job in jobs}


async def _look_at(job: Job) -> _Sighting:
    """Several times, to tell Python that runs from Python that waits."""
    # Anyone may have written the log, so its process id is no reason to read a process.
    if JobProcess.writes(job.process.pid, job.path) is False:
        cause = f"process {job.process.pid} is not the job here; start the daemon in the job's container"
        return _Sighting(f"No stacks: {cause}", None)
    looks: list[list[ThreadStack]] = []
    failure: NoStacksError | None = None
    for _ in range(_LOOKS):
        try:
            looks.append(await read_stacks(job.process.pid))
        except UnreadableStacksError as error:
            failure = error
        except NoStacksError as error:
            failure = error
            break
        await anyio.sleep(_LOOK_SECONDS)
    main = [threads[0] for threads in looks if threads]
    if not main:
        return _Sighting(f"No stacks: {failure or 'it runs no Python'}", None)
    runs_python = any(each.owns_gil or each.frames != main[0].frames for each in main)
    return _Sighting("\n".join(thread.text() for thread in looks[-1]), runs_python, tuple(looks[-1]))


def _where(job: Job) -> str:
    position, rank = job.position(), job.process.rank
    if position is None or position.step is None:
        place = f"after step {job.steps[-1].number}" if job.steps else "before its first step"
    else:
        place = f"in step {position.step}"
    return f"rank {rank} is {place}" + (f", in node {position.node}" if position and position.node else "")
