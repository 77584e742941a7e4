"""The GPU's work, the calls that launched it, and the calls that waited for it."""

import re

import msgspec
import numpy as np

from stepstats.formats.building import BLOCKING_CALL, GRAPH_LAUNCH, open_at
from stepstats.formats.torch_trace.events import Category, Events
from stepstats.formats.torch_trace.host import Host
from stepstats.formats.torch_trace.nesting import holding
from stepstats.trace.model import COPY_KINDS, DEVICE_EVENT, NO_NODE, NO_STEP, DeviceKind, Phase
from stepstats.trace.table import Array, Groups, Table, lookup, position_of

_DIRECTION = re.compile(r"\b[HDAP]to[HDAP]\b")


def link(events: Events) -> tuple[Table, Table]:
    """The GPU's events, each with its row among the `call`s or -1, and those calls."""
    work, calls = events.of(Category.KERNEL, Category.COPY, Category.MEMSET), events.of(Category.CALL)
    work = work.take(np.argsort(work["start"], kind="stable"))
    work["correlation"], calls["correlation"] = (events.integers(each, "correlation") for each in (work, calls))
    work["call"] = np.where(work["correlation"] >= 0, position_of(work["correlation"], calls["correlation"]), -1)
    return work, calls


def place_calls(events: Events, host: Host, calls: Table) -> None:
    """Gives each call its `span` and `step`."""
    spans = host.spans
    calls["span"], calls["step"] = holding(spans, calls), host.step_at(calls["start"])
    # Some releases know a thread by another number in the runtime's records. Those still name their op.
    strays = np.flatnonzero(~np.isin(calls["lane"], spans["lane"]))
    if len(strays) and len(spans):
        ids, starts = events.integers(calls.take(strays), "external_id"), calls["start"][strays]
        named = position_of(ids, events.integers(spans, "external_id"))
        is_during = (spans["start"][named] <= starts) & (starts <= spans["end"][named])
        calls["span"][strays] = np.where((ids > 0) & is_during, named, -1)
    # What a step launches outside its nodes is not the work of an annotation around that step.
    calls["span"][(lookup(spans["step"], calls["span"], 0) == NO_STEP) & (calls["step"] != NO_STEP)] = -1


def device_events(events: Events, host: Host, work: Table, calls: Table, phases: Table) -> Table:
    """`name` is still an index into the events' names."""
    table = Table({name: np.zeros(len(work), DEVICE_EVENT[name]) for name in DEVICE_EVENT.names or ()})
    call, spans = work["call"], host.spans
    kinds = work["category"] - Category.KERNEL
    span = lookup(calls["span"], call, -1)
    launch = lookup(calls["start"], call, 0)
    in_op = lookup(spans["is_op"], span, 0) > 0
    phase_at_launch = lookup(phases["phase"], open_at(phases, launch), Phase.OTHER)
    directions = np.array([_copy_kind(name) if name.startswith("Memcpy") else 0 for name in events.names])
    columns = {
        "start": work["start"],
        "end": work["end"],
        "launch": launch,
        "kind": kinds,
        "copy_kind": np.where(kinds == DeviceKind.COPY, directions[work["name"]], 0),
        "name": work["name"],
        "device": _number(events, work, "device", "pid"),
        "stream": _number(events, work, "stream", "tid"),
        "bytes": events.integers(work, "size"),
        "grid": _triples(events, work, "grid"),
        "block": _triples(events, work, "block"),
        "correlation": np.maximum(work["correlation"], 0),
        "graph_node": _graph_nodes(events, work, calls),
        "step": np.where(call >= 0, lookup(calls["step"], call, NO_STEP), _steps_of_unlinked(host, work, calls)),
        "node": lookup(spans["node"], span, NO_NODE),
        "span": span,
        "on_stream_all": kinds == DeviceKind.KERNEL,
        "phase": np.where(in_op, lookup(spans["phase"], span, 0), phase_at_launch),
    }
    for name, column in columns.items():
        table[name][:] = column
    return table


def blocking_calls(events: Events, work: Table, calls: Table) -> Table:
    """A copy into pageable memory returns only when it is done, even from cudaMemcpyAsync. `.item()` can wait there."""
    waits = events.named(calls, BLOCKING_CALL)
    copies = work["call"][events.named(work, r"Memcpy DtoH .*Pageable") & (work["call"] >= 0)]
    waits[copies] |= ~events.named(calls.take(copies), GRAPH_LAUNCH)
    calls = calls.take(waits)
    calls = calls.take(np.lexsort((-calls["end"], calls["start"], calls["lane"])))
    # A call to the runtime can hold the same call to the driver.
    is_inner = (np.diff(calls["lane"], prepend=-1) == 0) & (calls["end"] <= np.roll(calls["end"], 1))
    return calls.take(~is_inner)


def _copy_kind(name: str) -> int:
    found = _DIRECTION.search(name)
    return COPY_KINDS.index(found[0]) if found and found[0] in COPY_KINDS else 0


def _steps_of_unlinked(host: Host, work: Table, calls: Table) -> Array:
    """By when they ran, except those that were launched before the profiler started, in a step that it did not see."""
    if not host.are_steps_marked:
        return np.zeros(len(work), np.int64)
    is_older = (work["correlation"] >= 0) & (work["correlation"] < (calls["correlation"].min() if len(calls) else 0))
    return np.where(is_older, NO_STEP, host.step_at(work["start"]))


def _graph_nodes(events: Events, work: Table, calls: Table) -> Array:
    """Where the trace has no id for a graph's node, its place in the launch stands in."""
    given = np.fromiter(events.arguments(work, "graph_node"), np.uint64, len(work))
    is_replayed = lookup(events.named(calls, GRAPH_LAUNCH), work["call"], 0) > 0
    places = np.where(is_replayed, Groups(work["call"]).running_sum(is_replayed), 0)
    return np.where(given > 0, given, places.astype(np.uint64))


def _number(events: Events, work: Table, argument: str, otherwise: str) -> Array:
    """The GPU is the event's process, and the stream its thread, which old traces spell "stream 7"."""
    given = events.integers(work, argument)
    labels = map(str, events.fields(work.take(given < 0), otherwise))
    given[given < 0] = [int(found[0]) if (found := re.search("[0-9]{1,9}", label)) else 0 for label in labels]
    return given


def _triples(events: Events, work: Table, argument: str) -> Array:
    which, texts = events.texts(work, argument)
    values = [msgspec.json.decode(text) for text in texts]
    triples = [value if isinstance(value, list) and len(value) == 3 else (0, 0, 0) for value in values]
    result: Array = np.array(triples, np.int64).reshape(-1, 3)[which]
    return result
