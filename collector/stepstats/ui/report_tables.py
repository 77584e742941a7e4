"""The report's flame chart and tables, from a Summary."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from stepstats.analysis.summary.build import Summary
from stepstats.analysis.totals.nodes import NodeSummary, TimeInNoNode, path_parts
from stepstats.text import duration
from stepstats.ui.summary import processes_late_first

MAX_NODES = 4000
MAX_ROWS = 1000
MAX_RANKS = 16_384

_OF_RANKS = (
    *("Rank:id", "Remark", "GPU", "Steps:count"),
    *("Step:time", "Input wait:time", "In collectives:time", "GPU peak:bytes"),
)
_OF_NODES = (
    *("Node", "Calls:count", "GPU:time", "Own GPU:time", "Host:time", "Own host:time"),
    *("Forward:time", "Backward:time", "FLOPs:count", "Own peak:bytes"),
)


def flame_nodes(summary: Summary) -> dict[str, Any]:
    """Parents come first. Each row is a depth, a name, and then for the GPU and the host: all, forward, backward."""
    nodes = summary.nodes or summary.nodes_outside_steps
    rows: list[list[Any]] = []
    for node in _heaviest(nodes, MAX_NODES):
        times = *_times(node.gpu_ns, node.gpu_ns_by_phase), *_times(node.host_ns, node.host_ns_by_phase)
        rows.append([node.depth, path_parts(node.name)[-1], *times])
    left_out = len(nodes) - len(rows)
    rest = summary.time_in_no_node if summary.nodes else None
    if rest and rows:
        rows.append([0, "(in no node)", *_times(rest.gpu_ns, {}), *_times(rest.host_ns, {})])
    # The whole also counts the nodes that were left out.
    top: list[NodeSummary | TimeInNoNode] = [*(node for node in nodes if not node.depth), *filter(None, [rest])]
    whole = [sum(each.gpu_ns or 0 for each in top), 0, 0, sum(each.host_ns or 0 for each in top), 0, 0]
    return {"rows": rows, "whole": whole, "left_out": left_out, "of": "a mean step" if summary.nodes else "the run"}


def _times(total: int | None, by_phase: dict[str, int]) -> list[int | None]:
    return [total, by_phase.get("forward", 0), by_phase.get("backward", 0) + by_phase.get("recompute", 0)]


def _heaviest(nodes: list[NodeSummary], count: int) -> list[NodeSummary]:
    """In their order. A parent weighs at least as much as its child and comes before it, so none is an orphan."""
    all_host = sum(node.host_ns or 0 for node in nodes if not node.depth) or 1
    all_gpu = sum(node.gpu_ns or 0 for node in nodes if not node.depth) or 1

    def share(row: int) -> float:
        return max((nodes[row].host_ns or 0) / all_host, (nodes[row].gpu_ns or 0) / all_gpu)

    return [nodes[row] for row in sorted(heapq.nlargest(count, range(len(nodes)), key=share))]


def tables(summary: Summary) -> list[dict[str, Any]]:
    inside, outside = summary.nodes, summary.nodes_outside_steps
    made = [
        _table("ranks", "Ranks, in a mean step", _OF_RANKS, _rank_rows(summary), limit=MAX_RANKS),
        _table("nodes", "Nodes, in a mean step", _OF_NODES, _node_rows(inside), len(inside)),
        _table("outside", "Nodes outside steps, in all", _OF_NODES, _node_rows(outside), len(outside)),
        _table(
            "ops",
            "Ops, in a mean step",
            ("Op", "Calls:count", "GPU:time", "Host:time", "FLOPs:count", "FLOP/s on the GPU:count"),
            (
                (op.op, op.calls, op.gpu_ns, op.host_ns, op.flops, _ratio(op.flops and op.flops * 1e9, op.gpu_ns))
                for op in summary.ops
            ),
        ),
        _table(
            "kernels",
            "Heaviest kernels, over all traced steps",
            ("Kernel", "Calls:count", "Total:time", "Mean:time"),
            (
                (each.name.removeprefix("void "), each.count, each.total_ns, _ratio(each.total_ns, each.count))
                for each in summary.kernels
            ),
        ),
        _table(
            "phases",
            "Phases, in a mean step",
            ("Phase", "GPU:time", "Host:time"),
            ((phase.name.replace("_", " "), phase.gpu_ns, phase.host_ns) for phase in summary.phases),
        ),
        _table(
            "collectives",
            "Collectives of one step",
            ("Node", "Rank:id", "Group", "Members:count", "Size:bytes"),
            (
                (each["node"], each["rank"], each["group"] or None, len(each["ranks"]) or None, each["bytes"])
                for each in summary.collectives
            ),
        ),
    ]
    return [table for table in made if table["rows"]]


def _table(
    key: str, title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]], total: int = 0, limit: int = MAX_ROWS
) -> dict[str, Any]:
    """A column is its heading, and its unit after a colon. One with nothing measured in it is left out."""
    every = list(rows)
    used = [index for index in range(len(columns)) if any(row[index] is not None for row in every)]
    return {
        "id": key,
        "title": title,
        "columns": [columns[index].partition(":")[::2] for index in used],
        "rows": [[row[index] for index in used] for row in every[:limit]],
        "left_out": max(total, len(every)) - len(every[:limit]),
    }


def _node_rows(nodes: list[NodeSummary]) -> Iterable[Sequence[Any]]:
    has_gpu = any(node.gpu_ns for node in nodes)
    for node in sorted(_heaviest(nodes, MAX_ROWS), key=lambda node: (-(node.gpu_ns or 0), -(node.host_ns or 0))):
        by_phase = node.gpu_ns_by_phase if has_gpu else node.host_ns_by_phase
        phases = _times(None, by_phase)[1:] if by_phase else (None, None)
        times = node.gpu_ns, node.self_gpu_ns, node.host_ns, node.self_host_ns
        yield node.name, node.calls or None, *times, *phases, node.flops, sum(node.peak_bytes.values()) or None


def _ratio(amount: float | None, per: int | None) -> int | None:
    return round(amount / per) if amount and per else None


def _rank_rows(summary: Summary) -> Iterable[Sequence[Any]]:
    late = summary.late_rank
    for each in processes_late_first(summary):
        remark = f"late by {duration(late.delay_ns)} a step" if late and late.rank == each.rank else late and ""
        times = each.step_ns, each.input_wait_ns, each.communication_ns
        yield each.rank, remark, each.gpu_name, each.steps, *times, each.device_peak_bytes or None
