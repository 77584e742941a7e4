"""RunMetadata: one step's records, and the costs of the whole run."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collector.formats.step_stats_writer import StepStatsWriter
from collector.protos import CostGraphDef, RunMetadata
from collector.trace.model import GpuSource, Level, Trace


def select_step(traces: Sequence[Trace], step: int | None) -> list[Trace]:
    """That step of each rank that has it. Raises IndexError.

    A negative step counts back from the last that all ranks finished. None is the latest of the steps that
    have the truest times. A rank that was restarted has several traces, which must be in order of time.
    If no trace has steps, their records form one.
    """
    by_rank: defaultdict[int, list[Trace]] = defaultdict(list)
    for trace in traces:
        if len(trace.steps):
            by_rank[trace.process.rank].append(trace)
    if not by_rank:
        if step in (None, 0, -1):
            return list(traces)
        raise IndexError(f"there is no step {step}: no step has finished")

    numbers = [np.concatenate([trace.steps["number"] for trace in own]) for own in by_rank.values()]
    # The steps of one rank stand for all: the first that has the step asked for.
    own = next((own for own, has in zip(by_rank.values(), numbers, strict=True) if step in has), by_rank[min(by_rank)])
    steps = functools.reduce(lambda table, trace: table.followed_by(trace.steps), own[1:], own[0].steps)
    if step is not None and step >= 0:
        rows = np.flatnonzero(steps["number"] == step)[-1:]
    else:
        is_shared = np.logical_and.reduce([np.isin(steps["number"], has) for has in numbers])
        rows = np.flatnonzero(is_shared) if is_shared.any() else np.arange(len(steps))
        if step is None:
            is_sound = ~steps["incomplete"] & (steps["error"] == 0)
            merits = steps["level"] != Level.OPS, steps["gpu_source"] != GpuSource.NONE, is_sound
            rows = rows[np.lexsort([merit[rows] for merit in merits])]
        rows = rows[::-1][-(step or -1) - 1 :][:1]
    if not len(rows):
        first, last = min(has.min() for has in numbers), max(has.max() for has in numbers)
        raise IndexError(f"there is no step {step}: steps {first} to {last} are available")

    number, start = steps["number"][rows], int(steps["start"][rows[0]])
    having = [[trace for trace in own if number[0] in trace.steps["number"]] for own in by_rank.values()]
    return [
        min(own, key=lambda trace: abs(int(trace.of_steps("start", number, 0)[0]) - start)).select_steps(number)
        for own in having
        if own
    ]


def to_run_metadata(
    ranks: Sequence[Trace], gpus_of_rank: Callable[[int], Mapping[str, int]], cost_graph: CostGraphDef
) -> RunMetadata:
    """`ranks` holds the same step of each process."""
    writer = StepStatsWriter()
    metadata = RunMetadata(cost_graph=cost_graph)
    for trace in ranks:
        writer.add(trace, gpus_of_rank(trace.process.rank), qualify_hardware=len(ranks) > 1)
        for graph in trace.graphs:
            for partition in graph.partitions:
                metadata.partition_graphs.add().ParseFromString(partition)
    metadata.step_stats.CopyFrom(writer.message)
    return metadata
