"""Advice about things that hold up some steps and not others."""

from stepstats.analysis.advice.evidence import Evidence
from stepstats.analysis.advice.registry import Advice, rule


@rule
def throttling(run: Evidence) -> Advice | None:
    if not (throttled := [gpu for gpu in run.gpus if gpu.throttled_steps]):
        return None
    worst = max(throttled, key=lambda gpu: (gpu.throttling_ns or 0, len(gpu.throttled_steps)))
    evidence = f"GPU {worst.uuid} was throttled in {len(worst.throttled_steps):,} steps"
    return Advice("throttling", "Throttling", worst.throttling_ns, evidence, "Check its cooling and its power supply.")
