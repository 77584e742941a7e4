"""One HTML page that holds its own data, script and style, and whose policy lets it ask for nothing else."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from stepstats.analysis.summary.build import Summary, summary_of_reading
from stepstats.analysis.totals.run import Totals
from stepstats.errors import InputError
from stepstats.formats.files import write_bytes
from stepstats.formats.inputs import AnyPath
from stepstats.formats.outputs import spare_inputs
from stepstats.formats.reading import Progress, Reading
from stepstats.text import printable
from stepstats.trace.launches import LaunchChoice
from stepstats.trace.memory_report import MemoryReport
from stepstats.trace.model import Trace
from stepstats.ui import summary_tables
from stepstats.ui.report_flame import flame_nodes
from stepstats.ui.report_series import StepSeries
from stepstats.ui.report_steps import Candidates, memory_over_step, step_timeline
from stepstats.ui.summary_facts import labelled_split, summary_caveats, summary_facts
from stepstats.ui.tables import Table

_SCRIPTS = "report_parts.js", "report_flame.js", "report_timeline.js", "report.js"
_MAX_TEXT = 1000  # Templates make some kernels' names many times as long.
_NAMED_INPUTS = 3
_ALERTS = 20
_MAX_ROWS, _MAX_RANKS = 1000, 16_384


def write_report(
    *inputs: AnyPath | Trace,
    output: AnyPath,
    steps: Sequence[int] = (),
    ranks: Sequence[int] = (),
    title: str | None = None,
    launch: LaunchChoice = None,
    graph: AnyPath | None = None,
    op_log: AnyPath | None = None,
    progress: Progress | None = None,
) -> int:
    """Writes the page for some files, folders or traces, and returns its size in bytes.

    `steps` and `ranks` choose whose timelines it has. The figures are always those of the whole input.
    """
    paths, output = [Path(each) for each in inputs if not isinstance(each, Trace)], Path(output)
    if not inputs:
        raise InputError("a report needs at least one input")
    reading = Reading(inputs, launch=launch, graph=graph, op_log=op_log, progress=progress)
    spare_inputs(output, reading.files)
    page = _page(_contents(reading, _title(paths) if title is None else title, steps, ranks)).encode()
    write_bytes(output, page)
    return len(page)


def _title(paths: list[Path]) -> str:
    """The page is for sharing, and the folders above an input say who and where its user is."""
    names = [Path(os.path.abspath(path)).name for path in paths[:_NAMED_INPUTS]]
    if len(paths) > _NAMED_INPUTS:
        return f"{', '.join(names)} and {len(paths) - _NAMED_INPUTS:,} more"
    return ", ".join(names)


def _contents(reading: Reading, title: str, steps: Sequence[int], ranks: Sequence[int]) -> dict[str, Any]:
    totals, series, candidates = Totals(), StepSeries(), Candidates(steps)
    for process, batch in reading:
        totals.merge(Totals.of(batch, process))
        series.add(process, batch)
        candidates.add(process, batch)
    summary, reading.progress = summary_of_reading(totals, reading), None
    chosen = candidates.chosen(reading, ranks, summary.late_rank.rank if summary.late_rank else None)
    reports = [str(MemoryReport.from_json(dict(each))).replace("\n", ";") for each in summary.memory_reports[-1:]]
    alerts = [f"Alert, {alert['kind']}: {alert['message']}" for alert in summary.alerts[-_ALERTS:]]
    return {
        "title": title,
        "verdict": summary.verdict,
        "split": list(labelled_split(summary.split).items()),
        "split_of": summary.split_of,
        "advice": list(map(asdict, summary.advice)),
        "facts": list(summary_facts(summary)),
        "notes": [*reports, *alerts, *summary_caveats(summary)],
        "steps": series.points(),
        "flame": flame_nodes(summary),
        "timelines": [step_timeline(each) for each in chosen],
        "memory": [view for each in chosen for view in memory_over_step(each)],
        "tables": [table.to_json() for table in _tables(summary) if table.rows],
    }


def _tables(summary: Summary) -> list[Table]:
    return [
        summary_tables.rank_table(summary, _MAX_RANKS),
        *summary_tables.node_tables(summary, _MAX_ROWS, as_tree=False),
        *summary_tables.xla_tables(summary, _MAX_ROWS),
        summary_tables.op_table(summary, _MAX_ROWS),
        summary_tables.kernel_table(summary.kernels),
        summary_tables.phase_table(summary),
        summary_tables.collective_table(summary, _MAX_ROWS),
    ]


def _page(contents: dict[str, Any]) -> str:
    folder = resources.files(__package__)
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    style = (folder / "report.css").read_text("utf-8")
    # With no "<" in it, nothing in the data can end its element or open a comment.
    data = json.dumps(_as_shown(contents), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template((folder / "report.html").read_text("utf-8")).substitute(
        script=script, script_hash=_hash(script), style=style, style_hash=_hash(style), data=data
    )


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _as_shown(value: Any) -> Any:
    if isinstance(value, str):
        short = value if len(value) <= _MAX_TEXT else f"{value[: _MAX_TEXT // 2]}...{value[-_MAX_TEXT // 2 :]}"
        return short if short.isprintable() else printable(short)
    if isinstance(value, dict):
        return {key: _as_shown(each) for key, each in value.items()}
    return list(map(_as_shown, value)) if isinstance(value, list | tuple) else value
