"""The live status in the terminal. Everything goes through `Text`, so that no name is read as markup."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

from rich.console import Group
from rich.text import Text

from stepstats import text

Status = dict[str, Any]

_BARS = "▁▂▃▄▅▆▇█"
_COLORS = {"input wait": "yellow", "forward": "blue", "backward": "green", "optimizer": "magenta", "other": "white"}
_LABEL_WIDTH = 9


def screen(status: Status, width: int, height: int) -> Group:
    ranks, alerts = status["ranks"], status["alerts"]
    source = "still reading the logs" if status["is_behind"] else status["daemon"] or "no daemon"
    title = " · ".join(filter(None, (status["folder"], status["model"], source)))
    lines = [_line("stepstats", title, "bold"), _line("Verdict", status["verdict"])]
    if ranks and (times := status["trend"]["time_ns"]):
        lines += _step_lines(ranks[0], times, status["split"], width - _LABEL_WIDTH - 1)

    # Alerts first, and the tables get what is left.
    share = max((height - len(lines)) // 5, 1)
    lines += [_line("Alert", alert_line(alert), "red") for alert in alerts[-share:]] or [_line("Alerts", "none")]
    used = [gpu for gpu in status["gpus"] if gpu["ranks"]] or status["gpus"]
    lines += _limited([_line("GPU", _gpu(gpu)) for gpu in used], share, "GPUs")
    in_trouble_first = sorted(ranks, key=lambda rank: rank["state"] == "running")
    lines += _limited([_line(f"Rank {rank['rank']}", _rank(rank)) for rank in in_trouble_first], share + 1, "ranks")
    lines += [_line("Note", message, "dim") for message in status["messages"][-1:]]
    if status["nodes"] or status["kernels"]:
        lines += Text(), *_tables(status, width, height - len(lines) - 2)
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Group(*lines[:height])


def progress_line(status: Status) -> str:
    if not status["ranks"]:
        return "waiting for a job"
    rank = status["ranks"][0]
    return (
        f"steps {rank['steps']}, median {_shown(text.duration, rank['step_ns'])}, {rank['state']}; {status['verdict']}"
    )


def alert_line(alert: dict[str, Any]) -> str:
    when = time.strftime("%H:%M:%S", time.localtime(alert["time"] / 1e9))
    return text.printable(f"{when} {alert['kind']}: {alert['message']}")


def _line(label: str, value: str | Text, style: str = "") -> Text:
    value = Text(text.printable(value), style) if isinstance(value, str) else value
    return Text.assemble((label.ljust(_LABEL_WIDTH) + " ", "bold"), value, no_wrap=True)


def _limited(lines: list[Text], most: int, what: str) -> list[Text]:
    return (
        lines if len(lines) <= most + 1 else [*lines[:most], _line("", f"and {len(lines) - most} more {what}", "dim")]
    )


def _shown(show: Callable[[Any], str], value: Any) -> str:
    return "?" if value is None else show(value)


def _step_lines(rank: dict[str, Any], times: list[int], split: dict[str, int], width: int) -> list[Text]:
    # The top of the scale ignores a few outliers, which would flatten the rest.
    size, total = -(-len(times) // width), sum(split.values()) or 1
    shown = [statistics.fmean(times[start : start + size]) for start in range(0, len(times), size)]
    highest = max(sorted(shown)[len(shown) * 19 // 20], 1)
    trend = "".join(_BARS[min(int(max(each, 0) / highest * (len(_BARS) - 1)), len(_BARS) - 1)] for each in shown)
    cost = f"stepstats takes {rank['overhead_ns'] / max(rank['step_ns'], 1):.1%} at its ends"
    bar, legend = Text(), Text()
    for part in (part for part in _COLORS if part in split):
        bar.append("█" * round(split[part] / total * width), _COLORS[part])
        legend.append(f"{part} {split[part] / total:.0%}  ", _COLORS[part])
    step = f"{rank['steps']:,} so far, median {text.duration(rank['step_ns'])}; {cost}"
    return [_line("Steps", step), _line("Trend", trend, "cyan"), _line("Split", bar), _line("", legend)]


def _gpu(gpu: dict[str, Any]) -> str:
    figures = (
        _shown("{}% busy".format, gpu.get("utilization")),
        f"{_shown(text.size, gpu.get('used_bytes'))} of {_shown(text.size, gpu.get('total_bytes'))}",
        _shown(lambda milliwatts: f"{milliwatts / 1000:.0f} W", gpu.get("milliwatts")),
        _shown("{} °C".format, gpu.get("celsius")),
        _shown("{} MHz".format, gpu.get("megahertz")),
    )
    return "  ".join((gpu["uuid"][:8], *(f"THROTTLED: {each}" for each in gpu["throttled_by"]), *figures))


def _rank(rank: dict[str, Any]) -> str:
    host = rank["host"]
    figures = [
        rank["state"],
        _shown(text.duration, rank["step_ns"]),
        f"host {_shown(text.size, rank['host_peak_bytes'])}",
    ]
    if rank["device_peak_bytes"] is not None:
        figures.append(f"GPU {text.size(rank['device_peak_bytes'])}")
    if host.get("cpu_percent") is not None:
        figures.append(f"CPU {host['cpu_percent']}%")
    if host.get("workers"):
        figures.append(f"workers {host['workers']}, {text.size(host['workers_resident_bytes'])}")
    return "  ".join(figures)


def _tables(status: Status, width: int, rows: int) -> list[Text]:
    columns = []
    if nodes := status["nodes"]:
        columns.append(
            [(f"Heaviest nodes, own {nodes[0]['on']} time", None), *((n["name"], n["time_ns"]) for n in nodes)]
        )
    if kernels := status["kernels"]:
        columns.append([("Heaviest kernels, recent total", None), *((k["name"], k["total_ns"]) for k in kernels)])
    name_width = min(width // len(columns) - 11, 60)
    lines: list[Text] = []
    for cells in itertools.islice(itertools.zip_longest(*columns, fillvalue=("", None)), max(rows + 1, 0)):
        line = Text(style="" if lines else "bold", no_wrap=True)
        for name, nanoseconds in cells:
            cell = Text(text.printable(name))
            cell.truncate(name_width, overflow="ellipsis", pad=True)
            line.append_text(cell).append(f"{'' if nanoseconds is None else text.duration(nanoseconds):>9}  ")
        lines.append(line)
    return lines
