"""A Summary in the terminal. Everything goes through `Text`, so that no name is read as markup."""

import heapq
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from collector import text
from collector.analysis.node_summary import NodeSummary, TimeInNoNode, path_parts
from collector.analysis.summary import Spread, Summary
from collector.trace.memory_report import MemoryReport

_KERNEL_ROWS = 8
_SOURCE_NAMES = {"cupti": "CUPTI", "cuda_events": "CUDA events, gaps included", "saved": "another tracer"}


def print_summary(summary: Summary, console: Console, *, node_rows: int) -> None:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    for label, value in _facts(summary):
        facts.add_row(label, _plain(value))
    console.print(facts)
    for heading, nodes, rest in (
        ("Node, in a mean step", summary.nodes, summary.time_in_no_node),
        ("Node, in all, outside steps", summary.nodes_outside_steps, None),
    ):
        if nodes:
            console.print()
            console.print(_node_table(heading, nodes, rest, node_rows))
    if summary.kernels:
        console.print()
        console.print(_kernel_table(summary))
    if summary.memory_reports:
        last = summary.memory_reports[-1]
        console.print(Text(f"\nMemory when step {last['step']} of rank {last['rank']} ran out of it", "bold red"))
        console.print(Text(str(MemoryReport.from_json(last))))
    for caveat in _caveats(summary):
        console.print(_plain(f"Note: {caveat}", "yellow"))


def _plain(value: str, style: str = "") -> Text:
    return Text(text.printable(value), style)


def _facts(summary: Summary) -> Iterator[tuple[str, str]]:
    ranks = len({process.rank for process in summary.processes})
    levels = ", ".join(f"{count:,} at {level}" for level, count in summary.steps_by_level.items())
    yield (
        "Steps",
        f"{summary.steps:,}" + (f" on {ranks} ranks" if ranks > 1 else "") + (f" ({levels})" if levels else ""),
    )
    if model := next((process.model for process in summary.processes if process.model), None):
        yield "Model", model
    for label, spread in (
        ("Step time", summary.step_time),
        ("GPU step time", summary.gpu_step_time),
        ("Input wait", summary.input_wait),
    ):
        if spread:
            yield label, _spread(spread)
    if summary.overhead:
        yield "Profiler", f"{text.duration(summary.overhead.p50_ns)} at the boundaries of a median step"

    peaks = (summary.host_peak_bytes, "resident on the host"), (summary.device_peak_bytes, "in CuPy's pool")
    if known := [f"{text.size(size)} {where}" for size, where in peaks if size is not None]:
        yield "Peak memory", ", ".join(known)
    sources = [f"{count:,} steps by {_SOURCE_NAMES[source]}" for source, count in summary.steps_by_gpu_source.items()]
    yield "GPU records", "; ".join(sources) or ("outside steps only" if summary.device_events else "none")
    if summary.device_events:
        busy, unattributed = text.duration(summary.busy_ns), text.duration(summary.unattributed_ns)
        yield ("GPU busy", f"{busy} in {summary.device_events:,} kernels and transfers, {unattributed} in no node")
    if summary.communication_ns:
        exposed = text.duration(summary.exposed_communication_ns)
        yield ("Communication", f"{text.duration(summary.communication_ns)}, {exposed} of it not behind compute")


def _spread(spread: Spread) -> str:
    figures = {"median": spread.p50_ns, "mean": spread.mean_ns, "p99": spread.p99_ns, "max": spread.max_ns}
    return ", ".join(f"{name} {text.duration(value)}" for name, value in figures.items())


def _table(first_column: str, *figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1), caption_justify="left")
    table.add_column(first_column, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    return table


def _node_table(heading: str, nodes: list[NodeSummary], rest: TimeInNoNode | None, rows: int) -> Table:
    has_gpu = any(node.gpu_ns is not None for node in nodes)
    has_memory = any(node.peak_bytes for node in nodes)
    columns = [
        "Calls",
        "Host",
        "Share",
        *(("GPU", "Share") if has_gpu else ()),
        *(("Peak", "Kept") if has_memory else ()),
    ]
    table = _table(heading, *columns)
    whole: list[NodeSummary | TimeInNoNode] = [node for node in nodes if node.depth == 0]
    whole += [rest] if rest else []
    all_host, all_gpu = sum(part.host_ns or 0 for part in whole) or 1, sum(part.gpu_ns or 0 for part in whole) or 1

    def times(part: NodeSummary | TimeInNoNode) -> Iterator[str]:
        for time, total in [(part.host_ns, all_host), (part.gpu_ns, all_gpu)][: 1 + has_gpu]:
            yield from ("?", "") if time is None else (text.duration(time), f"{time / total:.0%}")

    def share(node: NodeSummary) -> float:
        return max((node.host_ns or 0) / all_host, (node.gpu_ns or 0) / all_gpu)

    # A parent weighs at least as much as its child and comes before it, so no child is shown without it.
    shown = {node.name for node in heapq.nlargest(rows, nodes, key=share)}
    for node in nodes:
        if node.name in shown:
            calls = "" if not node.calls else f"{node.calls:,.3g}" if node.calls < 100 else f"{node.calls:,.0f}"
            sizes = (sum(node.peak_bytes.values()), node.persistent_bytes) if has_memory else ()
            name = _plain("  " * min(node.depth, 12) + path_parts(node.name)[-1])
            table.add_row(name, calls, *times(node), *(text.size(size) if size else "" for size in sizes))
    if rest:
        table.add_row("(in no node)", "", *times(rest), style="dim")

    notes = [f"{hidden:,} lighter nodes are left out: see --rows."] if (hidden := len(nodes) - len(shown)) else []
    if any("?" in times(node) for node in nodes if node.name in shown):
        notes.append("?: ran in none of the steps measured for that column.")
    table.caption = " ".join(notes)
    return table


def _kernel_table(summary: Summary) -> Table:
    table = _table("Kernel, over all traced steps", "Calls", "Time")
    for kernel in summary.kernels[:_KERNEL_ROWS]:
        name = _plain(kernel.name.removeprefix("void "))
        name.truncate(56, overflow="ellipsis")
        table.add_row(name, f"{kernel.count:,}", text.duration(kernel.total_ns))
    return table


def _caveats(summary: Summary) -> Iterator[str]:
    if summary.step_time_is_inflated:
        yield "every step was at level ops, which inflates host times"
    for error, count in summary.steps_by_error.items():
        yield f"steps that ended in {error}: {count:,}"
    for count, what in (
        (summary.incomplete_steps, "steps that may lack records"),
        (summary.dropped_records, "GPU records dropped for lack of buffer space"),
        (summary.untimed_events, "GPU records that came without times"),
        (summary.early_events, "GPU records stamped before their launch"),
    ):
        if count:
            yield f"{what}: {count:,}"
    if summary.inferred_ns:
        inferred = text.duration(summary.inferred_ns)
        yield f"GPU time that helper threads launched, given to the node that awaited them: {inferred}"
    yield from summary.messages
