"""Step times under changes that have not been made. docs/prediction.md explains the model."""

import dataclasses
import difflib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstats.analysis.prediction.calibration import Region, waits_for_others
from stepstats.analysis.prediction.critical_path import CriticalPath
from stepstats.analysis.prediction.excerpt import read_excerpts
from stepstats.analysis.prediction.job import Job
from stepstats.analysis.prediction.loaders import is_loader_bound
from stepstats.analysis.prediction.ranks import Ranks
from stepstats.analysis.prediction.sample import EXCERPT, Sample, Sampler
from stepstats.analysis.prediction.step_graph import Kind, StepGraph
from stepstats.analysis.prediction.what_if import WhatIf, edges_named, uses_link
from stepstats.errors import InputError
from stepstats.formats.inputs import AnyPath
from stepstats.formats.reading import Reading
from stepstats.trace.launches import Launch, LaunchChoice
from stepstats.trace.model import IMPORTED, GpuSource, Trace


@dataclass
class Prediction:
    """`dataclasses.asdict` of this is the JSON of `stepstats predict`."""

    measured_ns: int
    predicted_ns: int  # The step's time with all the changes.
    replayed_ns: int  # The replay's time with no change, before it is scaled to `measured_ns`.
    changes: dict[str, int]  # The step's time with each change alone.
    options: dict[str, int]  # The same for common changes, if none was asked about.
    steps: list[int]  # The steps that were replayed.
    ranks: list[int]
    critical_path: CriticalPath | None  # The path is that of the step with all the changes.
    remarks: list[str]
    launches: list[Launch] = dataclasses.field(default_factory=list)

    def instead(self, change: str, ns: int) -> "Prediction":
        """Return a copy for a change whose time comes from another model, which gives no critical path."""
        return dataclasses.replace(self, predicted_ns=ns, changes={change: ns}, options={}, critical_path=None)


def predict(
    traces: Trace | Sequence[Trace],
    *,
    faster: Mapping[str, float] | None = None,
    faster_kernels: Mapping[str, float] | None = None,
    no_input_wait: bool = False,
    no_launch_cost: bool = False,
    faster_links: float = 1,
    step: int | None = None,
) -> Prediction:
    """Predict how long a step would take after changes that you have not made yet.

    A factor of 2 means twice as fast. The changes combine.

    Args:
        traces: The `Trace` of one process, or one for each rank.
        faster: A factor for each name of a node, module, phase, op or kernel. It applies on the host and on the GPU.
        faster_kernels: The same, but the factor applies only to the work on the GPU.
        no_input_wait: Suppose that every batch is ready when the loop asks for it.
        no_launch_cost: Suppose that the step is a CUDA graph.
        faster_links: A factor for collectives, and for copies to, from and between GPUs.
        step: The number of the step to replay. By default, the prediction is for a typical step.

    Returns:
        The step's `measured_ns` and `predicted_ns`, its critical path, and the other keys of
        `stepstats predict --json` as attributes.

    Raises:
        InputError: Nothing has one of the names, or the step does not exist.

    Example:
        from stepstats import load, predict

        result = predict(load("runs/example"), faster={"forward": 2})
        print(result.measured_ns, result.predicted_ns)
    """
    what_if = WhatIf(faster or {}, faster_kernels or {}, no_input_wait, no_launch_cost, faster_links)
    reading = Reading([traces] if isinstance(traces, Trace) else traces)
    return _predict(reading, Ranks((trace for _, trace in reading), step), what_if, step)


def predict_files(*inputs: AnyPath, step: int | None = None, launch: LaunchChoice = None, **changes: Any) -> Prediction:
    """Predict a step's time from a run on disk, as `stepstats predict` does.

    This is like `predict(load(*inputs))`, but it reads only a sample of a long log's steps, and holds only a few
    ranks in memory.

    Args:
        inputs: The paths of run folders or files.
        step: As in `predict()`.
        launch: The number of one launch of a run folder, or "all". By default it is the latest.
        changes: The other keyword arguments of `predict()`.

    Returns:
        The same as `predict()`.
    """
    what_if, reading = WhatIf(**changes), Reading(inputs, launch=launch, with_samples=False)
    ranks = Ranks(read_excerpts(reading, step), step)
    try:
        return _predict(reading, ranks, what_if, step)
    except InputError as error:
        raise InputError(f"{inputs[0]}: {error}" if inputs else "no input was given") from error


def _predict(reading: Reading, ranks: Ranks, what_if: WhatIf, step: int | None) -> Prediction:
    samplers = list(map(Sampler, ranks.chosen()))
    loaders = [is_loader_bound(sampler.trace) for sampler in samplers]
    job = Job(_samples(samplers, what_if, step), any(loaders))
    remarks = [*ranks.remarks(), *_remarks(job, samplers, what_if), *_of_input(job, what_if, None in loaders)]

    changes = dict(what_if.each())
    options = {} if changes else dict(_common_changes(job.graphs).each())
    return Prediction(
        measured_ns=round(job.measured_ns),
        predicted_ns=job.time(what_if),
        replayed_ns=round(job.replayed_ns),
        changes={label: job.time(each) for label, each in changes.items()},
        options={label: job.time(each) for label, each in options.items()},
        steps=sorted({graph.number for graph in job.graphs}),
        ranks=[sampler.trace.process.rank for sampler in samplers],
        critical_path=job.critical_path(what_if),
        remarks=[*reading.remarks(), *remarks],
        launches=reading.launches,
    )


def _samples(samplers: Sequence[Sampler], what_if: WhatIf, step: int | None) -> list[Sample]:
    """Choose the most detailed steps that contain every name that the user asked about."""
    first = Sampler.marked_steps if what_if.faster else Sampler.detailed_steps
    for choose in (first, Sampler.ops_steps, Sampler.plain_steps):
        if step is not None:
            samples = [sampler.exactly(np.array([step])) for sampler in samplers]
        else:
            # Ranks can be replayed together only in the same steps.
            candidates = [choose(sampler) for sampler in samplers]
            shared = functools.reduce(np.intersect1d, candidates)
            samples = [
                sampler.calibrated(samplers[0].typical(shared) if len(shared) else sampler.typical(own), waited)
                for sampler, own, waited in zip(samplers, candidates, _waits(samplers), strict=True)
            ]
        graphs = [graph for sample in samples for graph in sample.graphs]
        names = *what_if.faster, *what_if.faster_kernels
        if not (missing := [name for name in names if not any(each.any() for each in edges_named(name, graphs))]):
            return samples
    known = {node.name for sampler in samplers for node in sampler.trace.names.nodes}
    known = {path for name in known for path in itertools.accumulate(name.split("/"), "{}/{}".format)}
    hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(missing[0], known, 1))
    raise InputError(f"no node, module, op, phase or kernel of a typical step is called {missing[0]}{hint}")


def _waits(samplers: Sequence[Sampler]) -> list[dict[Region, float]]:
    if any(len(sampler.trace.device_events) for sampler in samplers):
        return [{} for _ in samplers]
    sends_gradients = all(sampler.trace.bodies("collectives") for sampler in samplers)
    return waits_for_others([sampler.regions for sampler in samplers], sends_gradients)


def _common_changes(graphs: Sequence[StepGraph]) -> WhatIf:
    return WhatIf(
        no_input_wait=any(graph.edges["ns"][graph.edges["kind"] == Kind.INPUT].any() for graph in graphs),
        no_launch_cost=any(len(graph.device_ends) for graph in graphs),
        faster_links=2 if any(uses_link(graph).any() for graph in graphs) else 1,
    )


def _of_input(job: Job, what_if: WhatIf, is_unsure: bool) -> Iterator[str]:
    if job.waits_for_input and not what_if.no_input_wait and what_if != WhatIf():
        if job.is_loader_bound:
            yield "a loader in the background sets the pace, so a faster step only waits longer for it"
        elif is_unsure:
            yield "the wait for input was left as it is: if it is for a loader in the background, it will grow"


def _remarks(job: Job, samplers: Sequence[Sampler], what_if: WhatIf) -> Iterator[str]:
    possible, traces = _common_changes(job.graphs), [sampler.trace for sampler in samplers]
    for body in traces[0].bodies(EXCERPT) if job.samples[0].plain_ns is not None else ():
        yield f"the steps were chosen from an even sample of all {body['steps']:,}"
    if what_if.no_input_wait and not possible.no_input_wait:
        yield "no wait for input was recorded"
    if (what_if.no_launch_cost or what_if.faster_kernels) and not possible.no_launch_cost:
        yield "no kernel was recorded"
    if what_if.faster_links != 1 and possible.faster_links == 1:
        yield "no collective or copy over a link was recorded"
    if not possible.no_launch_cost and any(
        (trace.steps["gpu_ns"] > 0).any() or (trace.steps["gpu_source"] != GpuSource.NONE).any() for trace in traces
    ):
        yield "the GPU's kernels were not traced, so waits for it count as the host's own time"
    if any(graph.trace.steps["incomplete"][0] for graph in job.graphs):
        yield "some records of the replayed steps are missing"
    if any(sample.is_inflated for sample in job.samples):
        is_imported = traces[0].process.level == IMPORTED
        yield f"host times include the cost of {'the profiler that recorded them' if is_imported else 'observing ops'}"
    has_collectives = any((graph.edges["kind"] == Kind.COLLECTIVE).any() for graph in job.graphs)
    if has_collectives and not any(replay.is_joined for replay in job.replays):
        yield "a collective's time includes its wait for other ranks, which were not replayed with it"
