"""Whether a loader that works in the background sets the pace. If so, a faster step only waits longer for it."""

import numpy as np

from stepstats.trace.model import Trace

WORKERS = "loader_workers"  # The kind of note.

_LEAST_SHARE = 0.25  # This is a share of a step's work. A shorter wait may be no more than the handing over of a batch.
_LEAST_PAIRS = 16
_CERTAINTY = 4  # Standard errors.


def is_loader_bound(trace: Trace) -> bool | None:
    """None if the records do not tell. The steps need the columns of `with_step_times`."""
    steps = trace.steps
    waits, work = steps["input_wait_ns"][1:].clip(0), float(np.median(steps["work_ns"]))
    if not waits.any():
        return False
    if (shown := _absorbs_delays(trace)) is not None:
        return shown
    if not (counts := [each for each in trace.bodies(WORKERS) if type(each) is int]):
        return None
    if max(counts) <= 0:
        return False
    # Workers that cannot keep up make one step wait in each round of them. A new epoch does so more rarely.
    size = min(max(counts), len(waits))
    rounds = waits[len(waits) % size :].reshape(-1, size).mean(axis=1)
    return True if np.median(rounds) >= _LEAST_SHARE * work else None


def _absorbs_delays(trace: Trace) -> bool | None:
    """Its batches come when they come, so whatever a step takes longer, the next waits less: a slope of -1, not 0."""
    steps = trace.steps
    waits, asked = steps["input_wait_ns"], steps["start"] - steps["input_before_ns"]
    busy, following = np.diff(asked) - waits[:-1], waits[1:]
    is_telling = (np.diff(steps["number"]) == 1) & (following > 0) & (waits[:-1] >= 0)
    busy, following = busy[is_telling].astype(float), following[is_telling].astype(float)
    if len(busy) < _LEAST_PAIRS:
        return None
    # A checkpoint, say, takes longer than any wait could make up for.
    is_usual = (busy <= np.median(busy) + following.mean()) & (following <= 4 * np.percentile(following, 90))
    busy, following = busy[is_usual] - busy[is_usual].mean(), following[is_usual] - following[is_usual].mean()
    if not (spread := busy @ busy):
        return None
    slope = busy @ following / spread
    margin = _CERTAINTY * np.sqrt(np.mean((following - slope * busy) ** 2) / spread)
    is_near = abs(slope + 1) <= 0.5
    return bool(is_near) if (abs(slope) > margin if is_near else slope + 1 > margin) else None
