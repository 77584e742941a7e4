"""RunMetadata: one step's records, and the costs of the whole run."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collector.formats.op_graph import has_ops, to_graph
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
            has_nodes = np.isin(steps["number"], np.concatenate([trace.spans["step"] for trace in own]))
            has_kernels = steps["gpu_source"] != GpuSource.NONE
            merits = steps["level"] != Level.OPS, has_nodes | has_kernels, has_kernels, is_sound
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


def step_with_graph(trace: Trace, step: int | None) -> Trace:
    """By default, the latest whole step that has ops, if any has. Raises IndexError."""
    if step is None:
        steps, is_op = trace.steps, trace.names.of_nodes("is_op")[trace.spans["node"]]
        numbers = steps["number"][np.isin(steps["number"], trace.spans["step"][is_op]) & (steps["error"] == 0)]
        step = int(numbers[-1]) if len(numbers) else None
    [selected] = select_step([trace], step)
    if not len(selected.spans):
        raise IndexError("that step has no nodes: ops are recorded in steps at level ops")
    return selected


def to_run_metadata(
    ranks: Sequence[Trace], gpus_of_rank: Callable[[int], Mapping[str, int]], cost_graph: CostGraphDef
) -> RunMetadata:
    """`ranks` holds the same step of each process."""
    writer = StepStatsWriter()
    metadata = RunMetadata(cost_graph=cost_graph)
    for trace in ranks:
        writer.add(trace, gpus_of_rank(trace.process.rank), qualify_hardware=len(ranks) > 1)
        if has_ops(trace):
            metadata.partition_graphs.append(to_graph(trace, gpus_of_rank(trace.process.rank)))
        for graph in trace.graphs:
            for partition in graph.partitions:
                metadata.partition_graphs.add().ParseFromString(partition)
    metadata.step_stats.CopyFrom(writer.message)
    return metadata
