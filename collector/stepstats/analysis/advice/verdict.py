"""What limits a step, in one word and in one sentence. docs/analysis.md states the rule."""

from typing import NamedTuple

from stepstats import text
from stepstats.analysis.advice.evidence import Evidence

_BOUND_SHARE = 0.2


class Verdict(NamedTuple):
    bound: str
    sentence: str


def verdict(run: Evidence) -> Verdict:
    if not run.split:
        return Verdict("unknown", "no step has finished")
    wastes = _wastes(run)
    bound = max(wastes, key=lambda name: wastes[name][0])
    time, reason = wastes[bound]
    if time >= _BOUND_SHARE * run.step_ns:
        return Verdict(bound, f"{bound}-bound: {reason}")
    return _on_gpu(run) if run.split_of == "gpu" else _on_host(run)


def _wastes(run: Evidence) -> dict[str, tuple[int, str]]:
    """For each possible bound, the time that it wastes in a step, and the reason that is given for it."""

    def spent(time: int, doing: str) -> tuple[int, str]:
        return time, f"{run.share(time)} of a step is spent {doing}"

    split, between = run.split, run.between_steps_ns
    launching = 0 if run.is_timeline_inflated else split.get("idle_launch", 0) + split.get("idle_sync", 0)
    host_reason = f"the GPU waits for the host for {run.share(launching + between)} of a step"
    if between > launching:
        host_reason = f"{run.share(between)} of the loop's time is spent between steps"
    communicating = "in collectives alone"
    if run.late_rank:
        communicating = f"waiting for other ranks, and rank {run.late_rank.rank} is late"
    wastes = {
        "input": spent(run.input_ns, "waiting for its batch"),
        "host": (launching + between, host_reason),
        "communication": spent(max(split.get("exposed_communication", 0), run.late_ns), communicating),
        "copy": spent(split.get("copies", 0), "in copies alone"),
    }
    # The GPU waits for the host while the host compiles, so compiling takes the place of the vaguer cause.
    if run.recompiling_ns >= max((launching + between) / 2, _BOUND_SHARE * run.step_ns):
        del wastes["host"]
        wastes["compile"] = spent(run.recompiling_ns, "compiling again")
    return wastes


def _on_gpu(run: Evidence) -> Verdict:
    computing = f"the GPU computes for {run.share(run.split['compute'])} of a step"
    if run.split["compute"] >= run.step_ns / 2:
        return Verdict("compute", f"compute-bound: {computing}")
    cause = "recording ops slows the host" if run.is_timeline_inflated else "the records do not show why it is idle"
    return Verdict("unknown", f"{computing}; {cause}")


def _on_host(run: Evidence) -> Verdict:
    part, sentence = max(run.split, key=run.split.__getitem__), f"a step takes {text.duration(run.step_ns)}"
    if part in ("other", "between_steps"):
        return Verdict("unknown", sentence)
    sentence += f", {run.share(run.split[part])} of it in {part}"
    return Verdict("unknown", sentence) if run.has_gpu else Verdict("compute", f"compute-bound: {sentence}")
