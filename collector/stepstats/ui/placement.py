"""A placement in the terminal. Everything goes through `Text`, so that no name is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepstats import text
from stepstats.graph.placement import Cluster, PipelinePlan, Placement


def print_placement(placement: Placement, console: Console) -> None:
    _print_facts(placement, "", console)
    rows = (
        (load.device, f"{load.nodes:,}", text.duration(load.busy_ns), *_memory(load.peak_bytes, device.memory_bytes))
        for load, device in zip(placement.loads, placement.cluster.devices, strict=True)
    )
    console.print(_table(("Device", "Nodes", "Busy", "Memory", "Limit"), rows))
    if placement.over_bytes:
        lacking = ", ".join(
            f"{text.size(each.over_bytes)} on {each.device}" for each in placement.loads if each.over_bytes
        )
        _say(console, f"No placement was found that fits. This one, the nearest, lacks {lacking}.", "bold red")
    _print_notes(placement.notes, console)


def print_pipeline(plan: PipelinePlan, console: Console) -> None:
    _print_facts(
        plan, f" with {plan.microbatches} microbatches ({plan.schedule}); times from {plan.time_source}", console
    )
    pairs = list(zip(plan.stages, plan.cluster.devices, strict=False))
    times = ((stage.device, stage.first_module, text.duration(stage.time_ns)) for stage in plan.stages)
    console.print(_table(("Stage", "Begins at", "Busy"), times, names=2))
    headings = "Stage", "Weights", "Grads", "Optimizer", "Activations", "Temp", "Memory", "Limit"
    sizes = ((s.device, *map(text.size, s.memory), *_memory(s.peak_bytes, d.memory_bytes)) for s, d in pairs)
    console.print(_table(headings, sizes))

    if plan.over_bytes:
        lacking = ", ".join(f"{text.size(each.over_bytes)} on {each.device}" for each in plan.stages if each.over_bytes)
        _say(console, f"# No split fits. This one, the nearest, lacks {lacking}.", "bold red")
    _say(console, "from torch.distributed.pipelining import SplitPoint")
    _print_dict("split_spec", (f"{name!r}: SplitPoint.BEGINNING" for name in plan.split_points), console)
    console.print()
    needs = ", ".join(
        f"{text.size(size)} on {s.device}" for size, s in zip(plan.device_map_bytes, plan.stages, strict=True)
    )
    _say(console, f"# For Hugging Face, which runs the whole batch at once: {needs}.")
    if plan.device_map_over_bytes:
        lacking = text.size(plan.device_map_over_bytes)
        _say(console, f"# No device_map fits. This one, the nearest, lacks {lacking} on one device.", "bold red")
    _print_dict("device_map", (f"{name!r}: {device!r}" for name, device in plan.device_map.items()), console)
    _print_notes(plan.notes, console)


def _print_facts(result: Placement | PipelinePlan, conditions: str, console: Console) -> None:
    _say(console, f"Predicted step  {text.duration(result.step_ns)}{conditions}", "bold")
    _say(console, f"On one device   {text.duration(result.one_device_ns)}, if it had the memory")
    _say(console, f"Assumed links   {_links(result.cluster)}")


def _links(cluster: Cluster) -> str:
    link, others = cluster.link, f", apart from {len(cluster.links)} given" * bool(cluster.links)
    return f"{link.bytes_per_second / 1e9:.4g} GB/s after {text.duration(link.latency_ns)}{others}"


def _memory(peak: int, limit: int | None) -> tuple[str, str]:
    return text.size(peak), "none" if limit is None else text.size(limit)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < names else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(text.printable(cell)) for cell in row))
    return table


def _print_dict(name: str, entries: Iterable[str], console: Console) -> None:
    for line in (f"{name} = {{", *(f"    {entry}," for entry in entries), "}"):
        _say(console, line)


def _print_notes(notes: Iterable[str], console: Console) -> None:
    for note in notes:
        _say(console, f"# Note: {note}", "yellow")


def _say(console: Console, line: str, style: str = "") -> None:
    """Never wrapped, so that it can be pasted."""
    console.print(Text(text.printable(line), style), soft_wrap=True)
