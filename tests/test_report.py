"""The report: its data, and the page in headless Chromium."""

import json
import re
import shutil

import numpy as np
import pytest

from stepstats import InputError, StepStatsCollector, load, summarize
from stepstats.trace.model import SPAN, STEP, UNKNOWN, NodeInfo, Process, ThreadInfo, Trace
from stepstats.trace.table import Table
from stepstats.ui.report import write_report
from tests.helpers import DATA, MS, stepstats
from tests.kineto_traces import Kineto, training

HOSTILE = "<img src=x onerror=\"document.title='taken'\"><!--<script>&amp;$data\x1b[31m\u202e"
SHOWN = HOSTILE[:-6] + "\\x1b[31m\\u202e"
STEPS_OF_TENSORFLOW = sorted(DATA.glob("tensorflow/gpu_names/run_metadata_?.pb"))


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text(), re.DOTALL)[1])


@pytest.fixture
def ranks(tmp_path):
    (folder := tmp_path / "job").mkdir()
    for rank in (0, 1, 2):
        kineto = training(rank)
        for at in (4900, 5900):
            kineto.annotation(HOSTILE, at, at + 80)
            kineto.kernel("</script>" + HOSTILE, at + 10, at + 20, at + 70)
        kineto.write(folder / f"{rank}.json")
    return folder


def huge_trace(steps=200_000, nodes=30_000):
    trace = Trace(Process(0, 1, "auto"), steps=Table.from_structured(np.zeros(steps, STEP)))
    for column in ("input_wait_ns", "gpu_ns", "host_peak_bytes", "device_peak_bytes"):
        trace.steps[column][:] = UNKNOWN
    trace.steps["number"] = np.arange(steps)
    trace.steps["start"] = 10**18 + 1000 * MS * trace.steps["number"]
    trace.steps["end"] = trace.steps["start"] + np.where(trace.steps["number"] == 123_456, 900 * MS, 10 * MS)
    trace.names.threads.append(ThreadInfo("main"))
    trace.names.nodes += [NodeInfo(f"layer{node // 100}/op{node}") for node in range(nodes)]
    spans = trace.spans = Table.from_structured(np.zeros(nodes, SPAN))
    spans["step"][:], spans["thread"][:], spans["flops"][:] = 123_456, 1, UNKNOWN
    spans["node"] = spans["self_ns"] = np.arange(1, nodes + 1)
    spans["end"] = trace.steps["start"][123_456] + np.cumsum(spans["self_ns"])
    spans["start"] = spans["end"] - spans["self_ns"]
    return trace


def test_the_command_writes_the_summary_s_figures_and_nothing_of_the_machine(ranks, tmp_path):
    stepstats("report", ranks, "-o", tmp_path / "new/out.html", API_TOKEN="SECRET")
    page, data, summary = (
        (tmp_path / "new/out.html").read_text(),
        data_of(tmp_path / "new/out.html"),
        summarize(load(ranks)),
    )
    assert (data["title"], data["verdict"]) == ("job", summary.verdict)
    assert [time for _, time in data["split"]] == [time for time in summary.split.values() if time]
    assert [each["label"] for each in data["timelines"]][::2] == [
        "rank 0, step 4 (typical)",
        "rank 1, step 4 (typical)",
    ]
    assert (data["memory"][0]["peak"], data["memory"][0]["bytes"]) == (8000, [6000, 8000, 6000, 5000])
    assert dict(data["memory"][0]["owners"])["Net_0/Linear_1/aten.addmm"] == 2000
    assert all(sum(size for _, size in view["owners"]) == 8000 for view in data["memory"])
    assert not any(text in page for text in ("SECRET", str(tmp_path), "<img", "\x1b", "\u202e"))


def test_the_late_rank_comes_first_and_is_drawn(tmp_path):
    for rank in range(4):
        kineto = training(rank, range(2, 8))
        for event in kineto.events:
            if event["name"].startswith("ncclDev"):
                event["dur"] = 5 if rank == 3 else 190
        kineto.write(tmp_path / f"{rank}.json")
    write_report(tmp_path, output=tmp_path / "out.html")
    data = data_of(tmp_path / "out.html")
    assert [row[:2] for row in data["tables"][0]["rows"][:2]] == [[3, "late by 185 us a step"], [0, ""]]
    assert {each["label"][:6] for each in data["timelines"]} == {"rank 0", "rank 3"}


def test_steps_and_ranks_can_be_chosen(ranks, tmp_path):
    write_report(ranks, output=tmp_path / "out.html", steps=[5], ranks=[2])
    assert [each["label"] for each in data_of(tmp_path / "out.html")["timelines"]] == ["rank 2, step 5"]
    for options, message in (({"steps": [6]}, "no step 6"), ({"ranks": [3]}, "no rank 3")):
        with pytest.raises(InputError, match=message):
            write_report(ranks, output=tmp_path / "other.html", **options)
    assert not (tmp_path / "other.html").exists()


def test_it_never_writes_over_an_input(ranks, tmp_path):
    before = (ranks / "1.json").read_bytes()
    (tmp_path / "link.html").symlink_to(ranks / "1.json")
    for output in (ranks / "1.json", tmp_path / "link.html", tmp_path / "any.steplog"):
        with pytest.raises(InputError, match="refusing to write over"):
            write_report(ranks, output=output)
    assert (ranks / "1.json").read_bytes() == before


def test_a_huge_run_gives_a_small_page_that_keeps_its_extremes_and_counts_what_it_left_out(tmp_path):
    assert write_report(huge_trace(), output=tmp_path / "out.html") < 1_500_000
    data = data_of(tmp_path / "out.html")
    assert (max(data["steps"]["most"]), min(data["steps"]["least"])) == (900 * MS, 10 * MS)
    slowest = next(each for each in data["timelines"] if each["label"] == "step 123456 (slowest)")
    assert slowest["left_out"] + sum(len(track["start"]) for track in slowest["tracks"]) == 30_001
    assert min(slowest["tracks"][1]["length"]) == slowest["left_out"] + 1
    assert data["flame"]["left_out"] + len(data["flame"]["rows"]) - 1 == 30_300
    depths = [0] + [row[0] for row in data["flame"]["rows"]]
    assert max(np.diff(depths)) == 1


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Also fails the test if the page logs an error, as a breach of its policy would, or asks for anything."""
    context, events = browser.new_context(offline=True, viewport={"width": 1280, "height": 2400}), []
    path = tmp_path / "out.html"

    def open_report(*inputs):
        write_report(*inputs, output=path)
        page = context.new_page()
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("pageerror", lambda error: events.append(error.stack))
        page.goto(path.as_uri())
        assert not re.search(r"NaN|undefined|Infinity|null", page.inner_text("body") + page.inner_html("main"))
        return page

    yield open_report
    context.close()
    assert not events


def sections(page):
    return {section.get_attribute("id") for section in page.locator("section:visible").all()}


@pytest.mark.extras
def test_names_stay_text_everywhere(show, ranks):
    page = show(ranks)
    assert page.inner_text("#verdict").lower() == summarize(load(ranks)).verdict.lower()
    assert sections(page) >= {"advice", "steps", "flame", "timeline", "memory", "owners", "ranks", "ops", "kernels"}
    assert SHOWN in page.locator("#nodes td").all_text_contents()
    assert "</script>" + SHOWN in page.locator("#kernels td").all_text_contents()
    page.locator("#flame").get_by_role("button", name="<img").hover()
    assert page.text_content("#tip").startswith(SHOWN)
    assert page.title() == "job - stepstats" and not page.locator("img").count()


@pytest.mark.extras
def test_the_policy_stops_any_other_script(browser, ranks, tmp_path):
    write_report(ranks, output=tmp_path / "out.html")
    text = (tmp_path / "out.html").read_text()
    (tmp_path / "out.html").write_text(text.replace("</body>", "<script>document.title = 'taken'</script></body>"))
    page = browser.new_page(offline=True)
    page.goto((tmp_path / "out.html").as_uri())
    assert page.title() == "job - stepstats"


@pytest.mark.extras
def test_the_flame_chart_zooms_and_changes_clocks(show, ranks):
    page = show(ranks)

    def frame(name):
        return page.locator("#flame").get_by_role("button", name=name, exact=True)

    def share(name):
        return frame(name).bounding_box()["width"] / frame("all of a mean step").bounding_box()["width"]

    assert share("Linear_1") == pytest.approx(120 / 285, abs=0.002)
    frame("Net_0").click()
    assert share("Linear_1") == pytest.approx(120 / 150, abs=0.002) and not frame("optimizer").count()
    page.select_option("#flame select", "Host time")
    assert share("Linear_1") == pytest.approx(1 / 2, abs=0.002)
    frame("all of a mean step").click()
    assert share("Net_0") == pytest.approx(340 / 1000, abs=0.002)
    page.fill("#flame input", "linear_0")
    assert [frame(f"Linear_{layer}").get_attribute("class") for layer in (0, 1)] == ["", "unmatched"]


@pytest.mark.extras
def test_the_timeline_describes_zooms_and_moves(show, ranks):
    page = show(ranks)
    canvas = page.locator("#timeline canvas")
    box = canvas.bounding_box()
    collective = {"x": 170 + 0.76 * (box["width"] - 170), "y": box["height"] - 13}
    canvas.hover(position=collective)
    assert page.text_content("#tip").split("\n")[:3] == [
        "ncclDevKernel_AllReduce",
        "70 us, from 730 us",
        "in communication/nccl.all_reduce",
    ]
    pixel = "(canvas, { x, y }) => [...canvas.getContext('2d').getImageData(x, y + 6, 1, 1).data]"
    assert canvas.evaluate(pixel, collective) == [0xEF, 0x8A, 0x7A, 255]
    canvas.dblclick(position=collective)
    assert page.inner_text("#timeline output") == "77 us shown"
    canvas.press("w")
    assert page.inner_text("#timeline output") == "53.9 us shown"
    page.mouse.down()
    page.mouse.move(box["x"] + 10, box["y"] + collective["y"])
    page.mouse.up()
    assert canvas.evaluate(pixel, collective) != [0xEF, 0x8A, 0x7A, 255]
    page.click("#timeline button")
    assert page.inner_text("#timeline output") == "1 ms shown"
    for width in (100, 420):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("dispatchEvent(new Event('resize'))")
    assert page.evaluate("document.documentElement.scrollWidth") == 420


@pytest.mark.extras
def test_tables_sort_by_value_and_filter(show, ranks):
    page = show(ranks)

    def column(table, number):
        return page.locator(f"#{table} td:nth-child({number})").all_text_contents()

    page.locator("#kernels").get_by_role("button", name="Total").click()
    assert column("kernels", 3) == ["900 us", "420 us", "300 us", "30 us"]
    page.locator("#kernels").get_by_role("button", name="Total").click()
    assert column("kernels", 3) == ["30 us", "300 us", "420 us", "900 us"]
    assert len(column("nodes", 1)) == 12 and column("ranks", 1) == ["0", "1", "2"]
    page.locator("#nodes").get_by_role("button", name="Show all").click()
    assert len(column("nodes", 1)) == len(summarize(load(ranks)).nodes)
    page.fill("#nodes input", "aten.mm")
    assert column("nodes", 1) == [f"Net_0/Linear_{layer}/aten.addmm/aten.mm" for layer in (1, 0)]


@pytest.mark.extras
def test_every_kind_of_input_shows_what_it_has(show, tmp_path):
    page = show(*STEPS_OF_TENSORFLOW)
    assert sections(page) >= {"steps", "flame", "timeline", "memory", "owners", "nodes", "kernels"}
    assert page.inner_text("#timeline output").endswith(" ms shown")
    assert "net/three_kernels" in page.inner_text("#owners")
    assert sections(show(DATA / "format1")) >= {"steps", "peaks", "flame", "timeline", "memory", "kernels"}

    kineto = Kineto()
    kineto.on_gpu("alone", 0, 10)
    assert sections(show(kineto.write(tmp_path / "gpu.json"))) & {"timeline", "memory", "ranks"} == {"timeline"}
    with StepStatsCollector() as stats, stats.node("no steps"):
        pass
    assert sections(show(stats.trace())) & {"steps", "flame", "outside"} == {"flame", "outside"}
    with StepStatsCollector(tmp_path / "nothing"):
        pass
    assert not sections(show(tmp_path / "nothing")) & {"steps", "flame", "timeline"}

    page = show(huge_trace())
    assert "the slowest took 900 ms" in page.inner_text("#steps")
    assert "lighter nodes are not in this page" in page.inner_text("#flame")
    page.select_option("#timeline select", "step 123456 (slowest)")
    assert "15,001 short slices are not in this page" in page.inner_text("#timeline")
