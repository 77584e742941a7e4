"""What it would save to even out the work of ranks: of one slow rank, of a pipeline's stages, or of each step's data.

A job is a grid of replicas and stages. With M micro-batches, a replica's step takes one micro-batch through every
stage, and the other M - 1 through its slowest stage. The job's step is that of its slowest replica. Each saving is
what that model gives when one kind of difference is taken out.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stepstats.trace.table import Array, Table, position_of

_LEAST_STEPS_TO_CORRELATE = 8
_SLOW_RANK_SHARE = 0.1


@dataclass
class Imbalance:
    stage_ns: list[float]  # The work of each stage in a step, on its median replica.
    slow_rank: int
    slow_rank_saving_ns: int
    stage_saving_ns: int
    data_saving_ns: int
    # Between forward and backward, as they vary from step to step. More data slows both, and most noise only one.
    correlation: float | None


def imbalance(grid: Sequence[Sequence[int]], work: Mapping[int, Table], microbatches: int) -> Imbalance | None:
    """`grid` has each replica's ranks, by stage. `work` has the `forward` and `backward` of some steps of each."""
    ranks = [rank for replica in grid for rank in replica]
    if not all(len(work[rank]) for rank in ranks):
        return None
    tables = _side_by_side([work[rank] for rank in ranks])
    forward, backward = (
        np.array([each[name] for each in tables], float).reshape(len(grid), len(grid[0]), -1)
        for name in ("forward", "backward")
    )
    times = forward + backward + 1  # By replica, stage and step. Never 0, since we divide by it.

    def saving(evened: Array, before: Array = times) -> int:
        return max(round(_step_ns(before, microbatches) - _step_ns(evened, microbatches)), 0)

    means = times.mean(axis=2, keepdims=True)
    usual = np.median(means, axis=0, keepdims=True)
    replica, stage = np.unravel_index((means - usual).argmax(), means.shape[:2])
    with_usual_rank = times.copy()
    if len(grid) > 1:
        with_usual_rank[replica, stage] *= np.median(np.delete(means[:, stage], replica)) / means[replica, stage]
    # What a markedly slow rank costs is not the fault of the data.
    is_slow = saving(with_usual_rank) >= _SLOW_RANK_SHARE * _step_ns(times, microbatches)
    uneven = with_usual_rank if is_slow else times
    return Imbalance(
        stage_ns=usual.ravel().tolist(),
        slow_rank=grid[replica][stage],
        slow_rank_saving_ns=saving(with_usual_rank),
        stage_saving_ns=saving(times * usual.mean() / usual),
        data_saving_ns=saving(uneven.mean(axis=0, keepdims=True), uneven),
        correlation=_correlation(forward[:, 0], backward[:, 0]),
    )


def _side_by_side(tables: list[Table]) -> list[Table]:
    """The same steps of every rank. Ranks trace different steps on the GPU, and then any will do as a sample."""
    fewest = min(map(len, tables))
    shared = functools.reduce(np.intersect1d, (each["number"] for each in tables))
    if len(shared) >= min(fewest, _LEAST_STEPS_TO_CORRELATE):
        return [each.take(position_of(shared, each["number"])) for each in tables]
    return [each.take(np.arange(fewest)) for each in tables]


def _step_ns(times: Array, microbatches: int) -> float:
    by_replica = (times.sum(axis=1) + (microbatches - 1) * times.max(axis=1)) / microbatches
    return float(by_replica.max(axis=0).mean())


def _correlation(forward: Array, backward: Array) -> float | None:
    """Spearman's, so that one pause of a whole process does not decide it."""
    if forward.shape[1] < _LEAST_STEPS_TO_CORRELATE:
        return None
    deviations = [(each - each.mean(axis=1, keepdims=True)).ravel() for each in (forward, backward)]
    if not all(each.any() for each in deviations):
        return None
    return float(np.corrcoef([each.argsort().argsort() for each in deviations])[0, 1])
