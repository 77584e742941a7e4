"""Watching a run while it goes on. Nothing here starts a thread, and it all runs on asyncio and on trio."""

from stepstats.analysis.steps.records import StepRecord
from stepstats.live.tasks import finished_steps, sample

__all__ = ["StepRecord", "finished_steps", "sample"]
