"""Writes what an observer saw in an `ops` step to the log."""

import numpy as np

from stepstats.formats.runlog.journal import Journal
from stepstats.formats.runlog.rows import PACKERS, Section
from stepstats.frameworks.host import Step
from stepstats.frameworks.pytorch.modules import ModuleIndex
from stepstats.frameworks.pytorch.ops import SOURCE, OpObserver
from stepstats.frameworks.pytorch.storages import describe_peak
from stepstats.trace.dtypes import layout
from stepstats.trace.model import NO_NODE, ThreadInfo
from stepstats.trace.naming import ANY, ancestry
from stepstats.trace.table import Table

_pack_span, _pack_flops, _pack_output = PACKERS[Section.SPANS], PACKERS[Section.FLOPS], PACKERS[Section.OUTPUTS]
_pack_allocation = PACKERS[Section.ALLOCATIONS]


def write_ops(observer: OpObserver, step: Step, index: ModuleIndex, journal: Journal) -> None:
    lanes = {
        ident: (journal.id_of_thread(ThreadInfo("autograd", thread.native_id, ident & 0xFFFFFFFF, True)), 0)
        for ident, thread in observer.threads.items()
        if ident != observer.ident
    } | {observer.ident: (step.thread, step.task)}
    number, string_id = step.number, journal.string_id
    spans, flops, outputs, collectives = [], [], [], []
    for op in observer.ops:
        node, start = op.node, op.start
        spans.append(_pack_span(start, op.end, op.end - start - op.paused_ns, number, node, *lanes[op.ident]))
        if op.flops is not None:
            flops.append(_pack_flops(number, node, start, op.flops))
        for slot, (dtype, shape, block) in enumerate(op.outputs):
            size, described = layout(dtype, shape)
            serial, allocator = (block.serial, string_id(block.allocator)) if block else (0, 0)
            outputs.append(_pack_output(number, node, start, size, serial, allocator, slot, *described))
        if op.collective:
            collectives.append({"node": op.name, "op": op.type.name, **op.collective._asdict()})
    journal.spans.extend(b"".join(spans))
    journal.add(Section.FLOPS, b"".join(flops))
    journal.add(Section.OUTPUTS, b"".join(outputs))
    if collectives:
        journal.note("collectives", number, collectives)

    in_use, allocations = observer.storages.at_start(), []
    for time, block, size, _ in observer.storages.changes:
        in_use[block.allocator] = level = in_use[block.allocator] + size
        owner = (block.maker.node, block.maker.start) if block.maker else (NO_NODE, 0)
        allocations.append(_pack_allocation(number, *owner, time, size, level, string_id(block.allocator), True))
    journal.add(Section.ALLOCATIONS, b"".join(allocations))
    if not observer.was_cut_short:
        journal.note("peaks", number, [describe_peak(peak, index) for peak in observer.storages.peaks()])
        if unused := index.tensor_names(without={op.parameter for op in observer.ops if op.type is SOURCE}):
            journal.note("unused", number, unused)


def op_table(observer: OpObserver) -> Table:
    ops = observer.ops
    columns = zip(*((op.start, op.end, op.ident & 0xFFFFFFFF, op.node) for op in ops), strict=True) if ops else [()] * 4
    return Table(
        {name: np.array(each, np.int64) for name, each in zip(("start", "end", "ident", "node"), columns, strict=True)}
    )


def with_doubts(ops: Table, observer: OpObserver, index: ModuleIndex, journal: Journal) -> Table:
    """A step that chose an idle twin of a module would launch the same kernels, so those can teach only so much."""
    have_run = {path for op in observer.ops if op.module for path in ancestry(op.module)}
    doubtful = set(index.interchangeable(have_run))
    for row, op in enumerate(observer.ops if doubtful else ()):
        if op.module and (unsure := doubtful.intersection(ancestry(op.module))):
            parts, offset = op.name.split("/"), op.forward_within.count("/") + bool(op.forward_within)
            for path in unsure:
                parts[min(offset + path.count("/"), len(parts) - 1)] = ANY
            info = journal.names.nodes[op.node]
            ops["node"][row] = journal.node_id(info._replace(name="/".join(parts), inputs=(), modules=()))
    return ops
