"""What the host ran: steps, ops and annotations, how they nest, and which forward op each backward op is for."""

import re
from typing import NamedTuple

import numpy as np

from stepstats.formats.building import open_at
from stepstats.formats.torch_trace.events import Category, Events, numbered
from stepstats.formats.torch_trace.nesting import flag, holding, nearest, nested, untangled
from stepstats.trace.intervals import innermost
from stepstats.trace.model import NO_STEP
from stepstats.trace.ops.names import DDP_REDUCER, EVALUATE
from stepstats.trace.table import Array, Groups, Table, lookup, position_of

COLLECTIVE = r"(nccl|rccl|gloo|mpi|ucc|xccl):"

_STEP = r"ProfilerStep#[0-9]{1,15}$"
_LOADER = r"enumerate\(DataLoader\)#"
_OPTIMIZER = r"Optimizer\.step#"
_WRAPPER = r"(Distributed)?DataParallel\.forward$"
# PyTorch's own annotations, which say what phase it is and are no nodes.
_MARKERS = rf"{_STEP}|{_LOADER}|{_OPTIMIZER}|{_WRAPPER}|Optimizer\.zero_grad#"
_ASYNCHRONOUS = rf"{COLLECTIVE}|\w+ccl:|rpc_(async|remote)"
_PLUMBING = r"record_param_comms$|## Call CompiledFxGraph"
_BACKWARD = rf"{EVALUATE}|{re.escape(DDP_REDUCER)}|torch::autograd::|\w+Backward\d*$"


class Host(NamedTuple):
    steps: Table  # number, start, end
    are_steps_marked: bool
    lane: int  # The training loop runs on it.
    loaders: Table
    optimizers: Table
    wrappers: Table  # DDP's forward.
    # Ops and annotations, nested. `root` is the autograd node that an op is part of, and `origin` that node's forward.
    spans: Table

    def step_at(self, times: Array) -> Array:
        return lookup(self.steps["number"], open_at(self.steps, times), NO_STEP)


def read_host(events: Events, bare_launches: Table) -> Host:
    """`bare_launches` are calls to make ops of, unless an op made them."""
    every = events.of(Category.OP, Category.ANNOTATION)
    markers = every.take(events.named(every, _STEP))
    spans = every.take(~events.named(every, f"{_MARKERS}|{_PLUMBING}"))
    spans["is_op"] = (spans["category"] == Category.OP) | events.named(spans, COLLECTIVE)
    bare_launches = bare_launches.take(holding(spans.take(spans["is_op"]), bare_launches) < 0)
    bare_launches["is_op"] = np.ones(len(bare_launches), bool)
    spans = nested(spans.followed_by(bare_launches))
    spans = _without_echoes(events, untangled(spans, events.named(spans, _ASYNCHRONOUS)))
    spans["sequence"] = events.integers(spans, "sequence")
    _find_backward(events, spans)

    # A marker is on the thread that called step(), which need not be the one that does the work.
    work = spans["lane"][spans["root"] < 0]
    lanes = markers["lane"] if np.isin(markers["lane"], work).any() else work if len(work) else markers["lane"]
    lane = int(np.bincount(lanes, minlength=1).argmax())

    def marked(pattern: str) -> Table:
        return every.take(events.named(every, pattern) & (every["lane"] == lane))

    steps = _marked_steps(events, markers) if len(markers) else _one_step(events)
    host = Host(steps, bool(len(markers)), lane, marked(_LOADER), marked(_OPTIMIZER), marked(_WRAPPER), spans)
    spans["step"] = host.step_at(spans["start"])
    # An annotation around several steps is part of none.
    ends = np.sort(steps["end"])
    steps_ended = np.searchsorted(ends, spans["end"], "right") - np.searchsorted(ends, spans["start"], "right")
    spans["step"][~spans["is_op"] & (steps_ended > 1)] = NO_STEP
    return host


def _marked_steps(events: Events, markers: Table) -> Table:
    numbers = np.array([int(events.names[name].partition("#")[2]) for name in markers["name"].tolist()])
    groups = Groups(numbers)
    starts = -groups.max(-markers["start"])
    return Table({"number": groups.first(numbers), "start": starts, "end": groups.max(markers["end"])})


def _one_step(events: Events) -> Table:
    work = events.of(Category.OP, Category.ANNOTATION, Category.CALL, Category.KERNEL, Category.COPY, Category.MEMSET)
    work = work.take(work["start"] > 0) if work["start"].any() else work
    ends = {"start": work["start"].min(keepdims=True), "end": work["end"].max(keepdims=True)}
    return Table({"number": np.zeros(1, np.int64), **ends})


def _without_echoes(events: Events, spans: Table) -> Table:
    """The engine wraps each autograd node in an event of the same name, which also covers its hooks."""
    plain, _ = numbered(name.removeprefix(EVALUATE) for name in events.names)
    names, parents = plain[spans["name"]], spans["parent"]
    is_kept = ~(flag(events.named(spans, re.escape(EVALUATE)), parents) & (lookup(names, parents, -1) == names))
    spans["parent"] = lookup(np.cumsum(is_kept) - 1, lookup(nearest(parents, is_kept), parents, -1), -1)
    return spans.take(is_kept)


def _find_backward(events: Events, spans: Table) -> None:
    threads = events.integers(spans, "forward_thread")
    is_root = spans["is_op"] & ((threads > 0) | events.named(spans, _BACKWARD))
    spans["root"] = nearest(spans["parent"], is_root)
    origins = np.full(len(spans), -1)
    forward = np.flatnonzero(spans["is_op"] & ~is_root & (spans["sequence"] >= 0))
    for thread in np.unique(threads[is_root]).tolist():
        roots = np.flatnonzero(is_root & (threads == thread) & (spans["sequence"] >= 0))
        origins[roots] = _by_sequence(spans, forward, roots)
    ends, beginnings = _flows(events, spans)
    roots = lookup(spans["root"], ends, -1)
    is_new = (roots >= 0) & (lookup(origins, roots, 0) < 0) & (lookup(spans["root"], beginnings, 0) < 0)
    origins[roots[is_new]] = beginnings[is_new]
    spans["origin"] = lookup(origins, spans["root"], -1)


def _by_sequence(spans: Table, forward: Array, roots: Array) -> Array:
    """An op is stamped with the number that the next autograd node will get, so the last with a number made it.

    Each thread counts for itself, and a node knows its thread by an id that the trace ties to no lane. So these
    nodes, which share that id, get the lane that explains the most of them.
    """
    best = np.full(len(roots), -1)
    for lane in np.unique(spans["lane"][forward]).tolist():
        ops = forward[spans["lane"][forward] == lane]
        forever = np.full(len(ops), np.iinfo(np.int64).max)
        numbers, starts = spans["sequence"], spans["start"]
        # Rows break the ties between equal starts, in favour of the inner op.
        found = innermost(numbers[ops], starts[ops], forever - np.arange(len(ops)), numbers[roots], starts[roots])
        if (found >= 0).sum() > (best >= 0).sum():
            best = lookup(ops, found, -1)
    return best


def _flows(events: Events, spans: Table) -> tuple[Array, Array]:
    """The spans at the two ends of each arrow from a forward op to its backward."""
    flows = events.of(Category.BACKWARD_FLOW)
    ids, _ = numbered(events.fields(flows, "id"))
    is_beginning = np.array([phase == "s" for phase in events.fields(flows, "ph")], bool)
    at = holding(spans, flows)
    return at[~is_beginning], lookup(at[is_beginning], position_of(ids[~is_beginning], ids[is_beginning]), -1)
