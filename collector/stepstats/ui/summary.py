"""A Summary in the terminal. Everything goes through `Text`, so that no name is read as markup."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepstats import text
from stepstats.analysis.advice.findings import Advice
from stepstats.analysis.summary.build import ProcessSummary, Summary
from stepstats.analysis.totals.nodes import NodeSummary, TimeInNoNode, path_parts
from stepstats.analysis.totals.spreads import Spread
from stepstats.trace.memory_report import MemoryReport
from stepstats.trace.model import LINE_OP

_KERNEL_ROWS = _OP_ROWS = _RANK_ROWS = _ALERT_ROWS = 8
_PEAK_OWNERS = 5
_MIN_NAME_WIDTH = 32
_BACKWARD = ("backward", "recompute")
PART_NAMES = {
    "exposed_communication": "exposed communication",
    "idle_input": "idle for input",
    "idle_launch": "idle for launches",
    "idle_sync": "idle after syncs",
    "between_steps": "between steps",
    "idle_other": "otherwise idle",
    "input": "input wait",
}
_SOURCE_NAMES = {"cupti": "CUPTI", "cuda_events": "CUDA events, gaps included", "saved": "another tracer"}


def print_summary(summary: Summary, console: Console, *, node_rows: int) -> None:
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold", no_wrap=True)
    for label, value in summary_facts(summary):
        facts.add_row(label, _plain(value))
    console.print(facts)
    if summary.advice:
        console.print()
        console.print(_advice_table(summary.advice))
    if processes := processes_late_first(summary):
        console.print()
        console.print(_rank_table(processes))
    for heading, nodes, rest in (
        ("Node, in a mean step", summary.nodes, summary.time_in_no_node),
        ("Node, in all, outside steps", summary.nodes_outside_steps, None),
    ):
        if nodes:
            console.print()
            console.print(_node_table(heading, nodes, rest, node_rows, console.width))
    if summary.ops:
        console.print()
        console.print(_op_table(summary))
    if summary.memory_at_peak:
        console.print()
        console.print(_peak_table(summary.memory_at_peak[0]))
    if summary.kernels:
        console.print()
        console.print(_kernel_table(summary, console.width))
    if summary.memory_reports:
        last = summary.memory_reports[-1]
        console.print(Text(f"\nMemory when step {last['step']} of rank {last['rank']} ran out of it", "bold red"))
        console.print(Text(str(MemoryReport.from_json(last))))
    for alert in summary.alerts[-_ALERT_ROWS:]:
        console.print(_plain(f"Alert, {alert['kind']}: {alert['message']}", "red"))
    for caveat in summary_caveats(summary):
        console.print(_plain(f"Note: {caveat}", "yellow"))


def _plain(value: str, style: str = "") -> Text:
    return Text(text.printable(value), style)


def summary_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "Verdict", summary.verdict
    if summary.split and 0.995 * (total := sum(summary.split.values())) > summary.split.get("other", 0):
        parts = (
            f"{PART_NAMES.get(part, part)} {time / total:.0%}"
            for part, time in summary.split.items()
            if time >= total / 200
        )
        yield (
            "Split, GPU" if summary.split_of == "gpu" else "Split, host",
            f"{text.duration(total)}: {', '.join(parts)}",
        )
    ranks = len({process.rank for process in summary.processes})
    steps = f"{summary.steps:,}"
    if ranks > 1:
        steps += f" on {ranks:,} ranks, {sum(process.steps for process in summary.processes):,} in all"
    if levels := ", ".join(f"{count:,} at {level}" for level, count in summary.steps_by_level.items()):
        steps += f" ({levels})"
    if summary.step_period and summary.step_period.samples < sum(process.steps for process in summary.processes):
        steps += f"; timed: {summary.step_period.samples:,}"
    yield "Steps", steps
    model = [process.model for process in summary.processes if process.model][:1]
    if parameters := summary.trainable_parameters.get(""):
        model.append(f"{parameters:,} trainable parameters")
    if model:
        yield "Model", ", ".join(model)
    for label, spread in (
        ("Step time" + ", at most" * summary.step_time_is_upper_bound, summary.step_period),
        ("GPU step time", summary.gpu_step_time),
    ):
        if spread:
            yield label, _spread(spread)
    if wait := summary.input_wait:  # The split has its mean.
        yield (
            "Input wait",
            f"median {text.duration(wait.p50_ns)}, max {text.duration(wait.max_ns)}; part of the step time",
        )
    for label, times in (
        ("Phases, host", {phase.name: phase.host_ns for phase in summary.phases}),
        ("Phases, GPU", {phase.name: phase.gpu_ns for phase in summary.phases}),
    ):
        if known := [f"{name.replace('_', ' ')} {text.duration(time)}" for name, time in times.items() if time]:
            yield label, ", ".join(known)
    if summary.flops:
        unknown = len(summary.ops_without_flops)
        yield (
            "FLOPs",
            f"{text.count(summary.flops)} a step"
            + (f", without {unknown} types of op that have no formula" * bool(unknown)),
        )
    if summary.mfu is not None:
        yield "MFU", f"{summary.mfu:.1%} of the GPU's dense 16-bit peak"
    if own := [each for each in summary.collectives if each["rank"] == summary.collectives[0]["rank"]]:
        kinds = ", ".join(sorted({each["op"].rpartition(".")[2].strip("_") for each in own}))
        yield "Collectives", f"{len(own):,} a step, of {text.size(sum(each['bytes'] for each in own))} in all ({kinds})"
    if summary.overhead:
        yield "Profiler", f"{text.duration(summary.overhead.p50_ns)} at the boundaries of a median step"

    peaks = (summary.host_peak_bytes, "resident on the host"), (summary.device_peak_bytes, "on the GPU")
    if known := [f"{text.size(size)} {where}" for size, where in peaks if size is not None]:
        yield "Peak memory", ", ".join(known)
    sources = [
        f"{count:,} step{'s' * (count != 1)} by {_SOURCE_NAMES[source]}"
        for source, count in summary.steps_by_gpu_source.items()
    ]
    yield "GPU records", "; ".join(sources) or ("outside steps only" if summary.device_events else "none")
    if summary.device_events:
        busy, unattributed = text.duration(summary.busy_ns), text.duration(summary.unattributed_ns)
        yield ("GPU busy", f"{busy} in {summary.device_events:,} kernels and transfers, {unattributed} in no node")
    if joules := [gpu.joules_per_step for gpu in summary.gpus if gpu.joules_per_step is not None]:
        yield "Energy", f"{sum(joules):,.{0 if sum(joules) >= 100 else 2}f} J a step on {len(joules)} of the GPUs"
    if throttled := {step for gpu in summary.gpus for step in gpu.throttled_steps}:
        yield "Throttled", f"in {len(throttled):,} steps, from step {min(throttled)}"
    if summary.communication_ns:
        exposed = text.duration(summary.exposed_communication_ns)
        yield ("Communication", f"{text.duration(summary.communication_ns)}, {exposed} of it not behind compute")


def _spread(spread: Spread) -> str:
    figures = {"median": spread.p50_ns, "mean": spread.mean_ns, "p99": spread.p99_ns, "max": spread.max_ns}
    return ", ".join(f"{name} {text.duration(value)}" for name, value in figures.items())


def figure_table(first_column: str, *figures: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1), caption_justify="left")
    table.add_column(_plain(first_column), overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    return table


def _advice_table(advice: list[Advice]) -> Table:
    table = figure_table("Advice, most to gain first", "Saves a step")
    for each in advice:
        lines = Text.assemble((each.title, "bold"), _plain(f": {each.evidence}. "), _plain(each.remedy, "cyan"))
        table.add_row(lines, "?" if each.saving_ns is None else f"~{text.duration(each.saving_ns)}")
    return table


def processes_late_first(summary: Summary) -> list[ProcessSummary]:
    """None if there is only one rank."""
    late, has_ranks = summary.late_rank, len({each.rank for each in summary.processes}) > 1
    return sorted(summary.processes, key=lambda each: late is None or each.rank != late.rank) if has_ranks else []


def _rank_table(processes: list[ProcessSummary]) -> Table:
    shown = processes[:_RANK_ROWS]
    columns = {
        heading: ["" if time is None else text.duration(time) for time in times]
        for heading, figure in (
            ("Step", "step_ns"),
            ("Input wait", "input_wait_ns"),
            ("In collectives", "communication_ns"),
        )
        if any(times := [getattr(each, figure) for each in shown])
    }
    table = figure_table("Rank, in a mean step", *columns)
    for each, *cells in zip(shown, *columns.values(), strict=True):
        table.add_row(str(each.rank), *cells)
    table.caption = f"{len(processes) - len(shown):,} more: see --json, or a report." * (len(processes) > len(shown))
    return table


def fitting_table(
    heading: str, labels: list[str], cells: dict[str, list[str]], spare: Sequence[str], width: int
) -> Table:
    """On a narrow terminal the names matter more than the `spare` columns, which are given up from the last."""
    room = width - min(max(map(len, labels)), _MIN_NAME_WIDTH)
    kept, spare, dropped = dict(cells), [each for each in spare if each in cells], []
    while spare and sum(2 + max(map(len, [name, *column])) for name, column in kept.items()) > room:
        dropped.append(spare.pop())
        del kept[dropped[-1]]
    table = figure_table(heading, *kept)
    for row in zip(labels, *kept.values(), strict=True):
        table.add_row(*map(_plain, row))
    table.caption = f"A wider terminal also shows {', '.join(dropped)}." * bool(dropped)
    return table


def _node_table(heading: str, nodes: list[NodeSummary], rest: TimeInNoNode | None, rows: int, width: int) -> Table:
    has_gpu = any(node.gpu_ns is not None for node in nodes)
    has_phases = any(node.host_ns_by_phase or node.gpu_ns_by_phase for node in nodes)
    # Ops have a table of their own, and so has their memory.
    listed = [node for node in nodes if node.op in (None, LINE_OP) or not node.depth]
    has_memory = not has_phases and any(node.peak_bytes for node in nodes)
    columns = [
        "Calls",
        "Host",
        "Host share" if has_gpu else "Share",
        *(("GPU", "Share") if has_gpu else ()),
        *(("Forward", "Backward") if has_phases else ()),
        *(("Peak", "Kept") if has_memory else ()),
    ]
    whole: list[NodeSummary | TimeInNoNode] = [node for node in nodes if node.depth == 0]
    whole += [rest] if rest else []
    all_host, all_gpu = sum(part.host_ns or 0 for part in whole) or 1, sum(part.gpu_ns or 0 for part in whole) or 1

    def times(part: NodeSummary | TimeInNoNode) -> Iterator[str]:
        for time, total in [(part.host_ns, all_host), (part.gpu_ns, all_gpu)][: 1 + has_gpu]:
            yield from ("?", "") if time is None else (text.duration(time), f"{time / total:.0%}")

    def phases(node: NodeSummary) -> list[str]:
        by_phase = node.gpu_ns_by_phase if has_gpu else node.host_ns_by_phase
        both = by_phase.get("forward", 0), sum(by_phase.get(phase, 0) for phase in _BACKWARD)
        return [text.duration(time) if time else "" for time in both if has_phases]

    def share(node: NodeSummary) -> float:
        return max((node.host_ns or 0) / all_host, (node.gpu_ns or 0) / all_gpu)

    # A parent weighs at least as much as its child and comes before it, so no child is shown without it.
    shown = {node.name for node in heapq.nlargest(rows, listed, key=share)}
    lines = []
    for node in nodes:
        if node.name in shown:
            calls = "" if not node.calls else f"{node.calls:,.3g}" if node.calls < 100 else f"{node.calls:,.0f}"
            sizes = (sum(node.peak_bytes.values()), node.persistent_bytes) if has_memory else ()
            name = "  " * min(node.depth, 12) + path_parts(node.name)[-1]
            lines.append(
                [name, calls, *times(node), *phases(node), *(text.size(size) if size else "" for size in sizes)]
            )
    if rest:
        lines.append(["(in no node)", "", *times(rest)])
    labels, *cells = map(list, itertools.zip_longest(*lines, fillvalue=""))
    used = {name: column for name, column in zip(columns, cells, strict=True) if any(column)}
    table = fitting_table(heading, labels, used, ("Calls", "Host share"), width)

    notes = [f"{hidden:,} lighter nodes are left out: see --rows."] if (hidden := len(listed) - len(shown)) else []
    if any("?" in column for column in cells):
        notes.append("?: ran in none of the steps measured for that column.")
    table.caption = " ".join(filter(None, [*notes, str(table.caption)]))
    return table


def _op_table(summary: Summary) -> Table:
    has_gpu = any(op.gpu_ns is not None for op in summary.ops)
    table = figure_table("Op, in a mean step", "Calls", "Host", *["GPU"] * has_gpu, "FLOPs")
    for op in summary.ops[:_OP_ROWS]:
        times = ("?" if time is None else text.duration(time) for time in (op.host_ns, op.gpu_ns)[: 1 + has_gpu])
        flops = "?" if op.flops is None else text.count(op.flops)
        table.add_row(_plain(op.op), "?" if op.calls is None else f"{op.calls:,.0f}", *times, flops)
    return table


def _peak_table(peak: dict[str, Any]) -> Table:
    heading = f"At the peak of step {peak['step']} in {peak['allocator']}"
    table = figure_table(heading, text.size(peak["bytes"]))
    for kind, size in Counter(peak["by_kind"]).most_common():
        table.add_row(_plain(kind.replace("_", " ")), text.size(size))
    table.add_section()
    owners = Counter(
        {module or "(the model itself)": sum(kinds.values()) for module, kinds in peak["by_module"].items()}
    )
    for module, size in owners.most_common(_PEAK_OWNERS):
        table.add_row(_plain(module), text.size(size))
    return table


def kernel_label(name: str, width: int) -> Text:
    label = _plain(name.removeprefix("void "))
    label.truncate(max(width, _MIN_NAME_WIDTH), overflow="ellipsis")
    return label


def _kernel_table(summary: Summary, width: int) -> Table:
    table = figure_table("Kernel, over all traced steps", "Calls", "Time")
    for kernel in summary.kernels[:_KERNEL_ROWS]:
        table.add_row(kernel_label(kernel.name, width - 24), f"{kernel.count:,}", text.duration(kernel.total_ns))
    return table


def summary_caveats(summary: Summary) -> Iterator[str]:
    if summary.step_time_is_inflated:
        yield "every step was at level ops, which inflates host times"
    elif (count := summary.steps_by_level.get("ops")) and any(op.host_ns for op in summary.ops):
        steps = f"{count:,} step{'s' * (count != 1)}"
        yield f"the host times of ops and modules are from {steps} at level ops, which inflates them"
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
    if summary.learned_ns:
        yield f"GPU time whose names are inferred from the order of kernels: {text.duration(summary.learned_ns)}"
    if summary.steps_outlasted_by_jax:
        count = summary.steps_outlasted_by_jax
        yield f"JAX works on after a step's Python has ended, so {count:,} steps are timed until it had caught up"
    yield from summary.messages
