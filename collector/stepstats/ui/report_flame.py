"""The data of the report's flame chart."""

from stepstats.analysis.summary.build import Summary
from stepstats.analysis.totals.nodes import path_parts
from stepstats.ui.summary_tables import IN_NO_NODE, heaviest_nodes, pass_times, whole_times

MAX_NODES = 4000


def flame_nodes(summary: Summary) -> dict[str, object]:
    """Parents come first. Each row is a depth, a name, and then for the GPU and the host: all, forward, backward."""
    nodes = summary.nodes or summary.nodes_outside_steps
    rest = summary.time_in_no_node if summary.nodes else None
    all_host, all_gpu = whole_times(nodes, rest)  # These also count the nodes that are left out.
    rows: list[list[object]] = []
    for node in heaviest_nodes(nodes, all_host or 1, all_gpu or 1, MAX_NODES):
        times = node.gpu_ns, *pass_times(node.gpu_ns_by_phase), node.host_ns, *pass_times(node.host_ns_by_phase)
        rows.append([node.depth, path_parts(node.name)[-1], *times])
    left_out = len(nodes) - len(rows)
    if rest and rows:
        rows.append([0, IN_NO_NODE, rest.gpu_ns, 0, 0, rest.host_ns, 0, 0])
    whole = [all_gpu, 0, 0, all_host, 0, 0]
    return {"rows": rows, "whole": whole, "left_out": left_out, "of": "a mean step" if summary.nodes else "the run"}
