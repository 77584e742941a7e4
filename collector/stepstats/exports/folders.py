"""The exports that are folders, written one process at a time."""

import contextlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepstats.analysis.costs.model import CostModel
from stepstats.errors import InputError
from stepstats.exports.request import Request, by_process
from stepstats.exports.tensorflow import telling_steps
from stepstats.formats.tensorflow.op_graph import has_ops, to_graph
from stepstats.formats.tensorflow.run_metadata import select_step, step_with_graph, to_run_metadata
from stepstats.protos import CostGraphDef, GraphDef, RunMetadata
from stepstats.trace.model import Trace

_EVENT_FILE = "events.out.tfevents.stepstats"
_MAX_STEPS_WITH_METADATA = 10  # TensorBoard lists each in a menu.


def write_parquet(request: Request) -> None:
    from stepstats.formats.parquet import PARTS, write_process

    with _replacing(request, PARTS) as folder:
        for process, batches in enumerate(by_process(request.batches())):
            write_process(batches, process, folder)


def write_tensorboard(request: Request) -> None:
    from stepstats.formats.tensorflow.tensorboard import graph_events, opening_event, scalar_events

    seen: Counter[int] = Counter()
    with _replacing(request, _EVENT_FILE, f"rank*/{_EVENT_FILE}") as folder:
        for batches in by_process(request.batches()):
            first = next(batches)
            rank, costs, kept, count = first.process.rank, CostModel(), None, 0
            seen[rank] += 1
            run = folder / (f"rank{rank}" if seen[rank] == 1 else f"rank{rank}-{seen[rank]}")
            run.mkdir()
            with (run / _EVENT_FILE).open("wb") as file:
                file.write(opening_event(first))
                for batch in itertools.chain([first], batches):
                    file.writelines(scalar_events(batch))
                    if len(batch.device_events):
                        costs.add(batch)
                    kept, count = telling_steps(kept, batch, _MAX_STEPS_WITH_METADATA), count + len(batch.steps)
                has_each = request.step is not None or count <= _MAX_STEPS_WITH_METADATA
                file.writelines(graph_events(first, *_graph_and_metadata(kept or first, costs, has_each=has_each)))
        if seen.total() == 1:
            (run / _EVENT_FILE).rename(folder / _EVENT_FILE)


@contextlib.contextmanager
def _replacing(request: Request, *patterns: str) -> Iterator[Path]:
    """A folder to write in. If all goes well its files replace an earlier export's, which would mix with them."""

    def files_in(folder: Path) -> list[Path]:
        return [file for pattern in patterns for file in folder.glob(pattern)]

    output = request.output
    is_new = not os.path.exists(output)
    try:
        for file in files_in(output):
            request.spare_inputs(file)
        if output.is_file():
            raise InputError(f"{output}: is a file, and this format is a folder")
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output) as scratch:
            yield Path(scratch)
            for file in files_in(output):
                file.unlink()
            for file in files_in(Path(scratch)):
                target = output / file.relative_to(scratch)
                target.parent.mkdir(exist_ok=True)
                file.rename(target)
    except OSError as error:
        raise InputError(f"{output}: {error.strerror or error}") from error
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # It is empty only after a failure.
                output.rmdir()


def _graph_and_metadata(
    trace: Trace, costs: CostModel, *, has_each: bool
) -> tuple[GraphDef | None, dict[int, RunMetadata]]:
    if not len(trace.spans):
        return (GraphDef.FromString(trace.source_graph) if trace.source_graph else None), {}
    try:
        with_graph = step_with_graph(trace, None)
    except IndexError:  # Its nodes all ran outside steps.
        with_graph = trace
    steps = [with_graph, *select_step([trace], None)]
    if has_each:
        numbers = np.intersect1d(trace.steps["number"], trace.spans["step"])[-_MAX_STEPS_WITH_METADATA:]
        steps = [trace.select_steps(np.array([number])) for number in numbers] or steps
    by_number = {int(step.steps["number"][:1].sum()): step for step in steps}

    gpus = costs.gpus
    metadata = {number: to_run_metadata([by_number[number]], gpus, CostGraphDef()) for number in sorted(by_number)}
    if trace.source_graph:
        return GraphDef.FromString(trace.source_graph), metadata
    if with_graph.graphs and not has_ops(with_graph):
        return _merged(with_graph.graphs[0].partitions), metadata
    return to_graph(with_graph, gpus(trace.process.rank)), metadata


def _merged(partitions: tuple[bytes, ...]) -> GraphDef:
    """Protobuf merges messages that are laid end to end. Each partition repeats the functions that it calls."""
    graph = GraphDef.FromString(b"".join(partitions))
    functions = {function.signature.name: function.SerializeToString() for function in graph.library.function}
    del graph.library.function[:]
    for function in functions.values():
        graph.library.function.add().ParseFromString(function)
    return graph
