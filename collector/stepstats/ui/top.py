"""The live status in the terminal. Everything goes through `Text`, so that no name is read as markup."""

import itertools
import statistics

from rich.console import Group
from rich.text import Text

from stepstats import text
from stepstats.analysis.alerts import Alert
from stepstats.analysis.figures import Unit
from stepstats.ui.status import GpuStatus, RankStatus, Status
from stepstats.ui.tables import Table

_NOTES = 2
_BARS = "▁▂▃▄▅▆▇█"
_COLORS = {
    **dict.fromkeys(("input wait", "idle for input"), "yellow"),
    **dict.fromkeys(("forward", "copies"), "blue"),
    **dict.fromkeys(("backward", "compute"), "green"),
    **dict.fromkeys(("optimizer", "idle for launches"), "magenta"),
    "between steps": "cyan",
    "exposed communication": "red",
    "idle after syncs": "bright_magenta",
}
_LABEL_WIDTH = 9
_TIME_WIDTH = 9


def screen(status: Status, width: int, height: int) -> Group:
    source = "still reading the logs" if status.is_behind else status.daemon or "no daemon"
    title = " · ".join(filter(None, (status.folder, status.model, source)))
    lines = [_line("stepstats", title, "bold"), _line("Verdict", status.verdict)]
    if status.trend.time_ns:
        lines += _step_lines(status, width - _LABEL_WIDTH - 1)

    # Alerts come first, and the tables get the lines that are left.
    share = max((height - len(lines)) // 5, 1)
    lines += [_line("Alert", alert_line(alert), "dim" if alert.ended_at else "red") for alert in status.alerts[-share:]]
    used = [gpu for gpu in status.gpus if gpu.ranks] or status.gpus
    lines += _limited([_line("GPU", _gpu(gpu)) for gpu in used], share, "GPUs")
    in_trouble_first = sorted(status.ranks, key=lambda rank: rank.is_running)
    lines += _limited([_line(f"Rank {rank.rank}", _rank(rank)) for rank in in_trouble_first], share + 1, "ranks")
    if (hidden := len(status.messages) - _NOTES) > 0:
        lines.append(_line("Note", f"{hidden:,} more, which `stepstats top DIR | cat` prints", "dim"))
    lines += [_line("Note", message, "dim") for message in status.messages[-_NOTES:]]
    if tables := [table for table in (status.node_table(), status.kernel_table()) if table.rows]:
        lines += Text(), *_side_by_side(tables, width)
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines[:height])


def progress_line(status: Status) -> str:
    if not status.ranks:
        return "waiting for a job"
    rank = status.ranks[0]
    return (
        f"steps {rank.steps}, median {Unit.TIME.show(rank.step_ns)}, {text.printable(rank.outcome)}; {status.verdict}"
    )


def alert_line(alert: Alert) -> str:
    over = f" (over since {text.time_of_day(alert.ended_at)})" if alert.ended_at else ""
    return text.printable(f"{text.time_of_day(alert.time)} {alert.kind}{over}: {alert.message}")


def _line(label: str, value: str | Text, style: str = "") -> Text:
    value = Text(text.printable(value), style) if isinstance(value, str) else value
    return Text.assemble((label.ljust(_LABEL_WIDTH) + " ", "bold"), value, no_wrap=True)


def _limited(lines: list[Text], most: int, what: str) -> list[Text]:
    return (
        lines if len(lines) <= most + 1 else [*lines[:most], _line("", f"and {len(lines) - most} more {what}", "dim")]
    )


def _step_lines(status: Status, width: int) -> list[Text]:
    times, facts = status.trend.time_ns, dict(status.facts())
    size = -(-len(times) // width)
    shown = [statistics.fmean(times[start : start + size]) for start in range(0, len(times), size)]
    # The top of the scale ignores a few outliers, which would flatten the rest.
    highest = max(sorted(shown)[len(shown) * 19 // 20], 1)
    trend = "".join(_BARS[min(int(max(each, 0) / highest * (len(_BARS) - 1)), len(_BARS) - 1)] for each in shown)
    bar, legend, total = Text(), Text(), sum(status.split.values())
    for part, time in status.split.items():
        bar.append("█" * round(time / total * width), _COLORS.get(part, "white"))
        if time >= total / 200:
            legend.append(f"{part} {time / total:.0%}  ", _COLORS.get(part, "white"))
    steps = f"{status.ranks[0].steps:,} so far"
    if overhead := status.figures.get("overhead_share"):
        steps += f"; profiler overhead: {Unit.SHARE.show(overhead)}"
    return [
        _line("Steps", steps),
        _line("Step time", facts.get("Step time", "?")),
        _line("Trend", trend, "cyan"),
        _line("GPU split" if status.split_of == "gpu" else "Split", bar),
        _line("", legend),
    ]


def _gpu(gpu: GpuStatus) -> str:
    figures = (
        f"{Unit.PERCENT.show(gpu.utilization)} busy",
        f"{Unit.BYTES.show(gpu.used_bytes)} of {Unit.BYTES.show(gpu.total_bytes)}",
        Unit.MILLIWATTS.show(gpu.milliwatts),
        Unit.CELSIUS.show(gpu.celsius),
        Unit.MEGAHERTZ.show(gpu.megahertz),
    )
    return "  ".join((gpu.uuid[:8], *(f"THROTTLED: {each}" for each in gpu.throttled_by), *figures))


def _rank(rank: RankStatus) -> str:
    figures = [rank.outcome, Unit.TIME.show(rank.step_ns), f"host {Unit.BYTES.show(rank.host_peak_bytes)}"]
    if rank.device_peak_bytes is not None:
        figures.append(f"GPU {text.size(rank.device_peak_bytes)}")
    if rank.cpu_percent is not None:
        figures.append(f"CPU {rank.cpu_percent}%")
    if rank.workers:
        figures.append(f"workers {rank.workers}, {Unit.BYTES.show(rank.workers_resident_bytes)}")
    return "  ".join(figures)


def _side_by_side(tables: list[Table], width: int) -> list[Text]:
    """Each table's names, and the first of its times."""
    columns = []
    for table in tables:
        time = next(index for index, column in enumerate(table.columns) if column.unit == Unit.TIME)
        columns.append([(table.title, table.columns[time].label), *((row[0], row[time]) for row in table.cells())])
    lines: list[Text] = []
    for cells in itertools.zip_longest(*columns, fillvalue=("", "")):
        line = Text(style="" if lines else "bold", no_wrap=True)
        for name, shown in cells:
            cell, shown = Text(name), shown.rjust(_TIME_WIDTH) + "  "
            cell.truncate(min(width // len(columns), 72) - len(shown), overflow="ellipsis", pad=True)
            line.append_text(cell).append(shown)
        lines.append(line)
    return lines
