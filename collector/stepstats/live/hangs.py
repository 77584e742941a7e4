"""Notices jobs on this machine that have stopped moving, and asks them where they are."""

from stepstats import clock, text
from stepstats.analysis.alerts import Alert
from stepstats.live.jobs import Job
from stepstats.live.run import Run
from stepstats.live.stacks import Stacks, ask_for_stacks

_LONGEST_GAPS = 3
_WORKING_CPU_PERCENT = 10


class Hangs:
    def __init__(self, run: Run, seconds: float) -> None:
        self._run, self._least_ns = run, int(seconds * 1e9)
        self._progress: dict[Job, tuple[object, int]] = {}  # What we last saw of each process, and since when.
        self._is_reported = False

    async def check(self) -> None:
        now, processes = clock.now(), self._run.local_processes()
        stuck = [jobs[0] for jobs in processes if self._still_for(jobs, now) > self._patience(jobs[0])]
        if not stuck or self._is_reported:
            self._is_reported = bool(stuck)
            return
        resting = [jobs for jobs in processes if self._still_for(jobs, now) > self._least_ns / 2]
        stacks = dict(zip((jobs[0] for jobs in resting), await ask_for_stacks(resting), strict=True))
        if any(self._has_other_work(job, answer) for job, answer in stacks.items()):  # The rest may wait for it.
            self._progress.clear()
            return
        self._is_reported, first = True, stuck[0]
        places = "; ".join(_where(jobs[0]) for jobs in processes)
        message = f"no progress for {text.duration(now - self._progress[first][1])}: {places}"
        details = "\n".join(f"Rank {job.process.rank}\n{answer.text}" for job, answer in stacks.items() if answer.text)
        step = first.steps[-1].number + 1 if first.steps else 0
        subject = f"process {first.process.pid}"
        self._run.raise_alerts([Alert("hang", first.process.rank, step, subject, message, now, details)])

    def _still_for(self, jobs: list[Job], now: int) -> int:
        seen = [(job.step_count, job.position()) for job in jobs]
        if jobs[0] not in self._progress or self._progress[jobs[0]][0] != seen:
            self._progress[jobs[0]] = seen, now
        return now - self._progress[jobs[0]][1]

    def _has_other_work(self, job: Job, stacks: Stacks) -> bool:
        """Scoring or tokenising between steps. A wait for the GPU spins too, but in C."""
        position, host = job.position(), self._run.hosts.get((job.process.machine, job.process.pid), {})
        is_between_steps = position is not None and position.step is None
        cpu = host.get("cpu_percent", 0)  # None until its second sample.
        return is_between_steps and stacks.is_responsive and (cpu is None or cpu >= _WORKING_CPU_PERCENT)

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
