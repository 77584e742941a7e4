"""Advice ends at the user's own line."""

import io
import json

from rich.console import Console

from stepstats import StepStatsCollector, summarize
from stepstats.analysis.advice.registry import Advice
from stepstats.trace.model import CodeLine
from stepstats.trace.own_code import StackFrame, own_frames
from stepstats.ui.summary import print_summary


def test_only_the_users_frames_are_kept_innermost_first():
    files = [
        "<frozen runpy>",
        "/home/a/train.py",
        "/opt/venv/lib/python3.12/site-packages/transformers/trainer.py",
        "/usr/lib/python3.12/contextlib.py",
        "/home/a/lib/saving.py",
        "<eval_with_key>.3",
    ]
    stack = [CodeLine(file, line, "f", 1) for line, file in enumerate(files)]
    assert own_frames(stack) == [StackFrame("/home/a/lib/saving.py", 4, "f"), StackFrame("/home/a/train.py", 1, "f")]


def test_the_terminal_and_the_json_show_the_stack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with StepStatsCollector(level="steps") as stats, stats.step():
        pass
    summary = summarize(stats.trace())
    stack = [StackFrame(f"{tmp_path}/io.py", 7, "[red]save\x1b"), StackFrame("/other/train.py", 30, "<module>")]
    summary.advice = [Advice("checkpoint", "Saving", 5, "it saves", "Save less.", stack)]
    print_summary(summary, console := Console(file=io.StringIO(), width=120), node_rows=1)
    assert "at io.py:7 in [red]save\\x1b" in console.file.getvalue()
    assert "called from /other/train.py:30 in <module>" in console.file.getvalue()
    innermost = json.loads(json.dumps(summary, default=vars))["advice"][0]["stack"][0]
    assert innermost == {"file": f"{tmp_path}/io.py", "line": 7, "function": "[red]save\x1b"}
