"""Writes this machine's samples, and the run's alerts, to a log in the run folder."""

import dataclasses
import os

import psutil

from stepstats import clock, text
from stepstats.formats.runlog import coordination
from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.log_file import LogFile
from stepstats.formats.runlog.records import encode_line
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.formats.runlog.samples import SamplesReader
from stepstats.live.jobs import Job
from stepstats.live.nvml import Nvml
from stepstats.live.processes import JobProcess
from stepstats.live.run import Run
from stepstats.live.stack_sampler import StackSampler
from stepstats.trace.model import NO_STEP, UNKNOWN, Process

_SLOW_PERIOD_NS = 1_000_000_000


class Sampler:
    def __init__(self, run: Run) -> None:
        self._run, self._journal = run, Journal()
        self._reader = SamplesReader(run.folder)  # Of our own frames, which never come from the file.
        self._log = LogFile(run.folder, f"machine-{coordination.machine_id()}", coordination.SAMPLES_SUFFIX)
        run.skip_samples(self._log.path)
        self._lost_since: int | None = None  # While the log's backlog is full.
        self._nvml = nvml = Nvml(self.report)
        self._described = [
            {"uuid": gpu.uuid, "name": gpu.name, "total_bytes": nvml.total_memory(gpu)} for gpu in nvml.gpus
        ]
        self._introduce()
        self.stacks = StackSampler(run, self._journal)
        self._processes: dict[Job, JobProcess | None] = {}
        self._energy_at = self._hosts_at = self._energy_turn = 0

    @property
    def has_gpus(self) -> bool:
        return bool(self._nvml.gpus)

    @property
    def has_lost_its_folder(self) -> bool:
        return self._log.is_removed

    def report(self, message: str) -> None:
        """Logs the message, unless it has been logged before."""
        self._journal.report(message, message)

    def sample_gpus(self) -> None:
        """One of them gives its energy each second, since that is slow."""
        gpus, turn = self._nvml.gpus, None
        if gpus and clock.now() >= self._energy_at:
            self._energy_at, self._energy_turn = clock.now() + _SLOW_PERIOD_NS, self._energy_turn + 1
            turn = gpus[self._energy_turn % len(gpus)]
        for gpu in gpus:
            figures = self._nvml.sample(gpu, with_energy=gpu is turn)
            row = PACKERS[Section.GPU_SAMPLES](clock.now(), *figures, self._journal.string_id(gpu.uuid))
            self._journal.add(Section.GPU_SAMPLES, row)

    def write(self) -> None:
        """Once a second, and at once for an alert or for the last stacks of a job."""
        if (now := clock.now()) >= self._hosts_at:
            self._hosts_at = now + _SLOW_PERIOD_NS
            self._sample_jobs(now)
        elif not self._run.unlogged_alerts and not self.stacks.has_ended_jobs:
            return
        self._flush()
        if self.stacks.has_ended_jobs:
            self._run.raise_alerts(self._run.slowdowns.ready(is_closing=True))
            self._flush()
            self.stacks.release_readers()

    def close(self) -> None:
        self._nvml.close()
        self._flush()
        self._run.raise_alerts(self._run.slowdowns.ready(is_closing=True))
        self._flush()
        self.stacks.close()
        self._log.close()

    def _introduce(self) -> None:
        process = Process(0, os.getpid(), "daemon", coordination.machine_id(), clock.EPOCH_OFFSET_NS)
        self._journal.add(Section.NAMES, encode_line(**process._asdict()))
        self._journal.note("gpus", NO_STEP, self._described)

    def _flush(self) -> None:
        """While the backlog is full, samples are shown but not kept, and alerts wait in the run."""
        if self._log.error:
            self._log.save()
        if self._lost_since is not None and not self._log.is_full:
            gap = text.duration(clock.now() - self._lost_since)
            self._journal.note("message", NO_STEP, f"{gap} of samples were lost while the folder could not be written")
            self._journal.repeat_names()
            self.stacks.calls.repeat()
            self._introduce()
            self._lost_since = None
        while self._run.unlogged_alerts and not self._log.is_full:
            self._journal.note("alert", NO_STEP, dataclasses.asdict(self._run.unlogged_alerts.popleft()))
        if not (payload := self._journal.take()):
            return
        self._run.add_samples(samples := self._reader.decode([payload]))
        self._run.slowdowns.add(samples, self.stacks.pids)
        if not self._log.is_full:
            self._log.append(payload)
        elif self._lost_since is None:
            self._lost_since = clock.now()
        if error := self._log.error:
            message = f"cannot write to {self._run.folder}: {error.strerror}; samples wait in memory for another try"
            self._journal.report("disk", message)

    def _sample_jobs(self, now: int) -> None:
        jobs = [jobs[0] for jobs in self._run.local_processes()]
        self._processes = {job: self._processes[job] if job in self._processes else _open(job) for job in jobs}
        on_gpus: dict[int, int] = {}
        for gpu in self._nvml.gpus if jobs else ():
            for pid, size in self._nvml.memory_by_process(gpu).items():
                on_gpus[pid] = on_gpus.get(pid, 0) + size
        for job, process in self._processes.items():
            try:
                if process:
                    pid = job.process.pid
                    row = PACKERS[Section.HOST_SAMPLES](now, on_gpus.get(pid, UNKNOWN), *process.sample(now), pid)
                    self._journal.add(Section.HOST_SAMPLES, row)
            except psutil.Error:
                self._processes[job] = None


def _open(job: Job) -> JobProcess | None:
    try:
        return JobProcess(job.process.pid) if JobProcess.writes(job.process.pid, job.path) else None
    except psutil.Error:
        return None
