"""The daemon's output, in Chromium and Prometheus' own checker."""

import json
import re
import shutil
import subprocess

import pytest

from stepstats import StepStatsCollector
from tests.helpers import MS, ROOT, spin
from tests.live_helpers import daemon, get, until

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


def test_the_page_follows_the_run_keeps_names_as_text_and_asks_no_one_else(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    with (
        StepStatsCollector(tmp_path) as stats,
        daemon(tmp_path, STEPSTATS_TOKEN="t") as watcher,
        sync_playwright() as driver,
    ):
        page, requests, errors = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(watcher.url + "#t")
        expect(page.locator("#verdict")).to_contain_text("no step has finished")
        train(stats, 30)
        expect(page.locator("#steps")).to_contain_text("30 so far")
        expect(page.locator("#nodes td").first).to_have_text(NAME)
        expect(page.locator("#gpus")).to_contain_text("93%")
        assert len(page.locator("#times polyline").get_attribute("points").split()) == 29  # One is an `ops` step.
        watcher.kill()
        expect(page.locator("#connection")).to_contain_text("not answering")
        assert page.title() == "stepstats" and not errors
        assert all(url.startswith(watcher.url) for url in requests)
