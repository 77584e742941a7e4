"""Everything that the live views show, as JSON. The tables are those of `stepstats summary`, over the latest steps."""

import dataclasses
import heapq
import statistics
from collections import Counter
from typing import Any

from stepstats import clock
from stepstats.analysis.alerts import across_ranks
from stepstats.analysis.steps.records import NODE_PREFIX, StepRecord, module_host_times
from stepstats.analysis.summary.build import Summary, summarize
from stepstats.analysis.totals.gpus import THROTTLE_REASONS
from stepstats.live.addresses import daemon_address
from stepstats.live.jobs import Job
from stepstats.live.run import Run
from stepstats.trace.model import LINE_OP, NO_STEP, Level, Note, Trace, if_known

_RECENT_STEPS = 50
_ROWS = 12
_ALERTS = 200
_STALE_NS = 10_000_000_000
_IDLE_GPU_PERCENT = 60


def status(run: Run, *, with_tables: bool = True) -> dict[str, Any]:
    """The trend, the split and the tables are those of the lowest rank."""
    now, jobs = clock.now(), run.ranks()
    ranks = [_rank(job, run, now) for job in jobs]
    gpus = [_gpu(figures, jobs, now) for figures in run.gpus.values()]
    steps = _plain_steps(jobs[0]) if jobs else []
    split = _split(steps[-_RECENT_STEPS:])
    result = {
        "folder": run.folder.absolute().name,
        "time": now,
        "daemon": daemon_address(run.folder),
        "is_behind": run.is_behind,
        "ranks": ranks,
        "gpus": gpus,
        "split": split,
        "trend": {
            "step": [step.number for step in steps],
            "time_ns": [step.time_ns for step in steps],
            "host_peak_bytes": [if_known(step.host_peak_bytes) for step in steps],
            "device_peak_bytes": [if_known(step.device_peak_bytes) for step in steps],
        },
        "alerts": [dataclasses.asdict(alert) for alert in across_ranks(run.alerts, len(jobs))[-_ALERTS:]],
        "messages": [*run.messages, *(job.error for job in run.jobs.values() if job.error)],
    }
    return result | _tables(jobs[0] if jobs else None, gpus) if with_tables else result


def _plain_steps(job: Job) -> list[StepRecord]:
    return [step for step in job.steps if step.level != "ops"] or list(job.steps)


def _rank(job: Job, run: Run, now: int) -> dict[str, Any]:
    steps = _plain_steps(job)[-_RECENT_STEPS:]
    host = run.hosts.get((job.process.machine, job.process.pid), {})
    return {
        "rank": job.process.rank,
        "pid": job.process.pid,
        "state": job.state,
        "steps": job.step_count,
        "total_ns": job.total_ns,
        "last_step_at": job.steps[-1].end if steps else None,
        "step_ns": round(statistics.median(step.time_ns for step in steps)) if steps else None,
        "split": _split(steps),
        "overhead_ns": round(statistics.median(step.overhead_ns for step in steps)) if steps else None,
        "host_peak_bytes": if_known(steps[-1].host_peak_bytes) if steps else None,
        "device_peak_bytes": if_known(steps[-1].device_peak_bytes) if steps else None,
        "dropped_records": job.dropped_records,
        "gpu": job.notes.get("gpu"),
        "host": host if host and now - host["time"] < _STALE_NS else {},
    }


def _gpu(figures: dict[str, Any], jobs: list[Job], now: int) -> dict[str, Any]:
    if now - figures.get("time", 0) > _STALE_NS:
        figures = {key: figures.get(key) for key in ("uuid", "name", "total_bytes")}
    bits = figures.get("throttle") or 0
    return figures | {
        "ranks": [job.process.rank for job in jobs if job.notes.get("gpu") == figures["uuid"]],
        "throttled_by": list(dict.fromkeys(reason for bit, reason in THROTTLE_REASONS.items() if bits & bit)),
    }


def _split(steps: list[StepRecord]) -> dict[str, int]:
    """Of a mean step, by phase. The parts add up."""
    totals: Counter[str] = Counter()
    for step in steps:
        totals.update({part: time for part, time in step.parts.items() if not part.startswith(NODE_PREFIX)})
    del totals["garbage collection"]  # It is inside the others.
    totals["other"] = max(sum(step.time_ns for step in steps) - totals.total(), 0)
    return {part: round(time / len(steps)) for part, time in totals.items() if time}


def _verdict(summary: Summary, gpus: list[dict[str, Any]], uuid: str | None) -> str:
    """Between traced steps, the GPU's utilisation is all that there is to go by."""
    busy = next((gpu.get("utilization") for gpu in gpus if gpu["uuid"] == uuid), None)
    if summary.bound == "unknown" and busy is not None:
        return f"{'host' if busy < _IDLE_GPU_PERCENT else 'compute'}-bound: the GPU is busy {busy}% of the time"
    return summary.verdict


def _tables(job: Job | None, gpus: list[dict[str, Any]]) -> dict[str, Any]:
    if job is None or not (traces := job.traces(_RECENT_STEPS)):
        return {"verdict": "no step has finished yet", "advice": [], "model": None, "nodes": [], "kernels": []}
    traces[-1].notes.append(Note("gpu_name", NO_STEP, job.notes.get("gpu_name")))
    summary = summarize(traces)
    # The time of its own ops is a module's, so that the heaviest is not simply the outermost.
    own: Counter[str] = Counter()
    has_gpu = any(node.gpu_ns for node in summary.nodes)
    homes: dict[int, str] = {}
    for node in summary.nodes:
        is_own_row = node.op in (None, LINE_OP) or not node.depth
        homes[node.depth] = node.name if is_own_row else homes[node.depth - 1]
        own[homes[node.depth]] += (node.self_gpu_ns if has_gpu else node.self_host_ns) or 0
    if not has_gpu:
        _add_python_time(own, traces)
    heaviest = heapq.nlargest(_ROWS, (+own).items(), key=lambda item: item[1])
    return {
        "verdict": _verdict(summary, gpus, job.notes.get("gpu")),
        "advice": list(map(dataclasses.asdict, summary.advice)),
        "model": job.notes.get("model"),
        "nodes": [{"name": name, "time_ns": time, "on": "GPU" if has_gpu else "host"} for name, time in heaviest],
        "kernels": [dataclasses.asdict(kernel) for kernel in summary.kernels[:_ROWS]],
    }


def _add_python_time(own: Counter[str], traces: list[Trace]) -> None:
    """A module that waits or computes in Python is heavy too, which the times of its ops do not show."""
    observed = [
        (int(step), trace) for trace in traces for step in trace.steps["number"][trace.steps["level"] == Level.OPS]
    ]
    if observed:
        step, trace = max(observed, key=lambda each: each[0])
        times = {module: time for module, time in module_host_times(trace, step).items() if own[module]}
        # Between ops there is also our own work, which inflates all modules about alike.
        inflation = statistics.median_low([time / own[module] for module, time in times.items()] or [1])
        for module, time in times.items():
            if time > 2 * inflation * own[module]:
                own[module] = round(time - (inflation - 1) * own[module])
