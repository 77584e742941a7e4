"""How long steps really took."""

import numpy as np

from collector.trace.model import UNKNOWN, Trace
from collector.trace.table import Array

_MAX_CALLS_IN_FLIGHT = 32  # JAX makes the host wait only beyond this.


def step_times(trace: Trace) -> Array:
    """From each step's start to its end, unless JAX was still working then.

    Such a step lasts until the next begins, or until JAX catches up after the last. While the host runs further
    and further ahead, those times are too short, and the one in which JAX catches up is too long, so they share
    their total. It is UNKNOWN if JAX was never seen to catch up.
    """
    steps = trace.steps
    times: Array = steps["end"] - steps["start"]
    if not steps["ended_behind"].any():
        return times
    following = np.append(steps["start"][1:], max(trace.bodies("caught_up"), default=0))
    periods = np.where(steps["ended_behind"], np.maximum(following - steps["start"], times), times)

    chain = np.cumsum(~steps["began_behind"] | (np.arange(len(steps)) == 0)) - 1
    firsts = np.flatnonzero(np.diff(chain, prepend=-1))
    is_shared = (np.arange(len(steps)) - firsts[chain] < _MAX_CALLS_IN_FLIGHT) | (np.diff(chain, append=-1) != 0)
    shares = (np.bincount(chain, periods * is_shared) / np.bincount(chain, is_shared)).round().astype(np.int64)
    if steps["ended_behind"][-1] and not following[-1]:
        shares[-1] = UNKNOWN
    return np.where(is_shared, shares[chain], periods)
