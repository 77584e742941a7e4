"""Which steps a figure is taken from. Every command chooses them here, so that all commands agree."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stepstats.trace.activities import DECODE, EVAL, PREFILL, TRAIN
from stepstats.trace.model import MOST_WARM_UP_STEPS, WARM_UP_STEPS, DeviceKind, GpuSource, NodeInfo, Phase, Trace
from stepstats.trace.steps import is_inflated
from stepstats.trace.table import Array, Table

_KIND_ORDER = {EVAL: 0, PREFILL: 1, DECODE: 3, TRAIN: 4}  # Any other kind has 2.
_SLOW_START_FACTOR, _SLOW_START_NS = 10, 100_000_000
_GRADES_OF_ONE_KIND = 1 << 10


class Chosen(NamedTuple):
    """The best steps of one part of a run, such as a batch of a log, or a rank."""

    numbers: Array  # In order.
    # Higher is better, and 0 means no steps. The whole run uses the steps of the parts with the highest grade.
    grade: int = 0

    def includes(self, step_numbers: Array) -> Array:
        numbers = self.numbers
        if (
            len(numbers) and numbers[-1] - numbers[0] == len(numbers) - 1
        ):  # They have no gap, so this quick test will do.
            is_within: Array = (step_numbers >= numbers[0]) & (step_numbers <= numbers[-1])
            return is_within
        return _is_among(step_numbers, numbers)


class MeasuredSteps(NamedTuple):
    finished: Chosen  # For `step_time` and our own overhead. They include the warm-up.
    host: Chosen  # For the host times of phases and of the program's own nodes.
    turns: Chosen  # Those of `host` whose turn of the loop has ended: for the period, its split and the input wait.
    ops: Chosen  # For the host times of ops, which only `ops` steps have.
    modules: Chosen  # For the host times of modules, which the marks of traced steps give.
    gpu: Chosen  # For the times of kernels.
    timeline: Chosen  # For what the GPU was waiting for, which needs every kernel and a host that we did not slow.


def steps_with_contents(trace: Trace) -> Table:
    """`trace.steps`, with the columns that `choose_steps` needs: which kinds of record each step has."""
    numbers, events = trace.steps["number"], trace.device_events
    has_ops = _is_among(numbers, spans_of(trace, lambda node: node.is_op)["step"])
    has_framework = has_ops.any() or (trace.phases["phase"] == Phase.FORWARD).any() or bool(trace.bodies("compiling"))
    kinds, kind_of_step = np.unique(trace.steps["kind"], return_inverse=True)
    ranks = np.array([kind_rank(trace.names.strings[kind] or TRAIN) for kind in kinds.tolist()], np.int64)
    contents = {
        "kind_rank": ranks[kind_of_step],
        "has_ops": has_ops,
        "has_marks": _is_among(numbers, trace.marks["step"]),
        "has_kernels": _is_among(numbers, events["step"][events["kind"] != DeviceKind.INTERVAL]),
        "has_framework": np.full(len(numbers), has_framework),
    }
    return Table(trace.steps.columns | contents)


def kind_rank(kind: str) -> int:
    """A run's figures are those of its main kind of step, which is the one with the highest rank."""
    return _KIND_ORDER.get(kind, 2) << 16 | zlib.crc32(kind.encode()) & 0xFFFF


def spans_of(trace: Trace, is_wanted: Callable[[NodeInfo], object]) -> Table:
    """The `step`, `start` and `end` of each span of the wanted nodes. Only nodes that have a span are tested."""
    spans, nodes = trace.spans, trace.names.nodes
    wanted = np.zeros(len(nodes), bool)
    wanted[[node for node in np.bincount(spans["node"]).nonzero()[0].tolist() if is_wanted(nodes[node])]] = True
    return Table({name: spans[name] for name in ("step", "start", "end")}).take(wanted[spans["node"]])


def measured_steps(trace: Trace) -> MeasuredSteps:
    return choose_steps(steps_with_contents(trace))


def choose_steps(steps: Table) -> MeasuredSteps:
    """Among those of the main kind."""
    rank = int(steps["kind_rank"].max(initial=0))
    is_main = steps["kind_rank"] == rank
    measured = _choose_in_one_kind(steps if is_main.all() else steps.take(is_main))
    return MeasuredSteps(
        *(Chosen(each.numbers, each.grade and each.grade + rank * _GRADES_OF_ONE_KIND) for each in measured)
    )


def _choose_in_one_kind(steps: Table) -> MeasuredSteps:
    numbers, captures = steps["number"], steps["captured_graph"]
    # A step that captures a CUDA graph runs only part of its kernels, and the steps before it run other kernels.
    first_after_captures = int(numbers[captures & (numbers < MOST_WARM_UP_STEPS)].max(initial=-1)) + 1
    is_settled = ~captures & (numbers >= first_after_captures)
    # A framework's first steps compile and allocate, and can take longer than all the rest.
    is_warm = numbers >= max(WARM_UP_STEPS if steps["has_framework"].any() else 0, first_after_captures)
    is_warm &= ~_is_slow_start(steps)
    succeeded, is_plain, is_complete = steps["error"] == 0, ~is_inflated(steps), ~steps["incomplete"]
    has_whole_turn, every = steps["turn_end"] > 0, np.ones(len(steps), bool)
    is_traced, has_kernel_times = steps["gpu_source"] != GpuSource.NONE, steps["gpu_source"] != GpuSource.CUDA_EVENTS
    return MeasuredSteps(
        finished=_best(numbers, succeeded, is_plain),
        host=_best(numbers, every, succeeded, is_plain, is_warm),
        turns=_best(numbers, every, succeeded, is_plain, is_warm, has_whole_turn),
        ops=_best(numbers, steps["has_ops"], succeeded),
        modules=_best(numbers, steps["has_marks"], succeeded, is_plain, is_warm, is_settled),
        gpu=_best(numbers, is_traced, is_complete, has_kernel_times, succeeded, is_settled),
        timeline=_best(
            numbers, steps["has_kernels"], is_plain, is_complete, succeeded, is_warm, is_settled, has_whole_turn
        ),
    )


def _is_slow_start(steps: Table) -> Array:
    """With no framework too, the first step is warm-up if it took far longer than the others."""
    is_first: Array = steps["number"] == 0
    if len(steps) < 3 or not is_first.any():
        return np.zeros(len(steps), bool)
    times = steps["end"] - steps["start"] + steps["input_wait_ns"].clip(0)
    result: Array = is_first & (times > max(_SLOW_START_FACTOR * np.median(times), _SLOW_START_NS))
    return result


def _is_among(values: Array, among: Array) -> Array:
    """The daemon calls this for a few steps at a time, where the setting up in `np.isin` is most of the cost."""
    return np.isin(values, among) if len(among) and len(values) else np.zeros(len(values), bool)


def _best(numbers: Array, is_chosen: Array, *preferences: Array) -> Chosen:
    """Applies each preference in turn, unless that would leave no step at all."""
    if not is_chosen.any():
        return Chosen(numbers[:0])
    grade = 1
    for preference in preferences:
        grade *= 2
        if (narrowed := is_chosen & preference).any():
            is_chosen, grade = narrowed, grade + 1
    return Chosen(numbers[is_chosen], grade)
