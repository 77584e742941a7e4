"""RunMetadata: one step's records, and the costs of the whole run."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from collector.formats.step_stats_writer import StepStatsWriter
from collector.protos import CostGraphDef, RunMetadata
from collector.trace.model import GpuSource, Trace


def select_step(traces: Sequence[Trace], step: int | None) -> list[Trace]:
    """That step of each rank that has it. A negative step counts from the end; None is the most detailed.

    A rank that was restarted has several traces, and the last that has the step is used. If no trace has
    steps, their records form one. Raises IndexError.
    """
    with_steps = [trace for trace in traces if len(trace.steps)]
    if not with_steps and step in (None, 0, -1):
        return list(traces)
    if not with_steps:
        raise IndexError(f"there is no step {step}: no step has finished")

    latest = {trace.process.rank: trace for trace in with_steps}
    steps = latest[min(latest)].steps
    numbers, number = steps["number"], step
    if step is None:
        is_sound = ~steps["incomplete"] & (steps["error"] == 0)
        number = numbers[np.lexsort((steps["level"], steps["gpu_source"] != GpuSource.NONE, is_sound))[-1]]
    elif -len(numbers) <= step < 0:
        number = numbers[step]
    found = {trace.process.rank: trace for trace in with_steps if number in trace.steps["number"]}
    if not found:
        raise IndexError(f"there is no step {step}: steps {numbers[0]} to {numbers[-1]} are available")
    return [trace.select_steps(np.array([number])) for trace in found.values()]


def to_run_metadata(
    ranks: Sequence[Trace], gpus_of_rank: Callable[[int], Mapping[str, int]], cost_graph: CostGraphDef
) -> RunMetadata:
    """`ranks` holds the same step of each process."""
    writer = StepStatsWriter()
    metadata = RunMetadata(cost_graph=cost_graph)
    for trace in ranks:
        writer.add(trace, gpus_of_rank(trace.process.rank), qualify_hardware=len(ranks) > 1)
        for graph in trace.graphs:
            metadata.partition_graphs.add().ParseFromString(graph)
    metadata.step_stats.CopyFrom(writer.message)
    return metadata
