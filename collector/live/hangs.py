"""Notices jobs on this machine that have stopped moving, and asks them where they are."""

import anyio

from collector import clock, text
from collector.analysis.alerts import Alert
from collector.live.jobs import Job
from collector.live.run import Run

_LONGEST_GAPS = 3
_STACK_WAIT_SECONDS = 0.2


class Hangs:
    def __init__(self, run: Run, seconds: float) -> None:
        self._run, self._least_ns = run, int(seconds * 1e9)
        self._progress: dict[Job, tuple[object, int]] = {}  # What we last saw of each job, and since when.
        self._is_reported = False

    async def check(self) -> None:
        now, jobs = clock.now(), [job for job in self._run.ranks() if job.state == "running" and job.is_local]
        stuck = [job for job in jobs if self._still_for(job, now) > self._patience(job)]
        if not stuck or self._is_reported:
            self._is_reported = bool(stuck)
            return
        self._is_reported = True
        # Reading the stacks of a process that is running Python is not safe, so only those at rest are asked.
        resting = [job for job in jobs if self._still_for(job, now) > self._least_ns / 2]
        offsets = {job: job.ask_for_stacks() for job in resting}
        await anyio.sleep(_STACK_WAIT_SECONDS)
        stacks = (f"Rank {job.process.rank}\n{job.stacks(at)}" for job, at in offsets.items() if at is not None)
        first = stuck[0]
        message = f"no progress for {text.duration(self._still_for(first, now))}: {'; '.join(map(_where, jobs))}"
        step = first.steps[-1].number + 1 if first.steps else 0
        subject = f"process {first.process.pid}"
        self._run.raise_alerts([Alert("hang", first.process.rank, step, subject, message, now, "\n".join(stacks))])

    def _still_for(self, job: Job, now: int) -> int:
        seen = job.step_count, job.position()
        if job not in self._progress or self._progress[job][0] != seen:
            self._progress[job] = seen, now
        return now - self._progress[job][1]

    def _patience(self, job: Job) -> float:
        """The first steps compile, and a pause that the job has come back from before is no hang."""
        return max(self._least_ns * (1 if job.step_count > 2 else 10), _LONGEST_GAPS * job.longest_gap_ns)


def _where(job: Job) -> str:
    position, rank = job.position(), job.process.rank
    if position is None or position.step is None:
        place = f"after step {job.steps[-1].number}" if job.steps else "before its first step"
    else:
        place = f"in step {position.step}"
    return f"rank {rank} is {place}" + (f", in node {position.node}" if position and position.node else "")
