"""The daemon's output, in Prometheus' own checker."""

import json
import re
import subprocess

import pytest

from stepstats import StepStatsCollector
from tests.support.helpers import MS, ROOT, spin
from tests.support.live_helpers import daemon, get, until

pytestmark = pytest.mark.extras

NAME = "<img src=x onerror=\"document.title='broken'\">"


def train(stats, count):
    for _ in stats.iterate(spin(MS) for _ in range(count)):
        with stats.step(), stats.node(NAME):
            spin(MS)


def test_promtool_accepts_the_metrics_and_the_dashboard_uses_only_those(tmp_path):
    with StepStatsCollector(tmp_path) as stats, daemon(tmp_path) as watcher:
        train(stats, 20)
        metrics = until(lambda: 'stepstats_steps_total{rank="0"} 20' in (text := get(watcher.url + "metrics")) and text)
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    panels = json.loads((ROOT / "examples/grafana.json").read_text())["panels"]
    used = {name for panel in panels for name in re.findall(r"stepstats_\w+", panel["targets"][0]["expr"])}
    assert len(used) > 5 and used <= set(re.findall(r"# TYPE (\w+)", metrics))
