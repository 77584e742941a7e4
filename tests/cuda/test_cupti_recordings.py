"""Real buffers from an H100, through the real C library."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from stepstats import StepStatsCollector, load
from stepstats.cuda import checks
from stepstats.cuda.launches import PendingLaunches, joined
from stepstats.trace.attribution import attribute
from stepstats.trace.model import ThreadInfo
from stepstats.trace.table import Table, lookup, position_of
from tests.standins.gpu import OtherProfiler
from tests.support.helpers import node_names
from tests.support.recordings import NAMES, Recording


@pytest.fixture(params=NAMES)
def recording(request, gpu):
    recording = Recording(request.param)
    gpu.reset(recording.version)
    return recording


def test_every_record_decodes(recording, gpu):
    recording.check_decoding(gpu.cupti.cuptiActivityGetNextRecord)


@pytest.mark.slow
def test_every_launched_record_lands_on_its_span_at_the_recorded_times(recording, gpu):
    walked = list(recording.walk(gpu.cupti.cuptiActivityGetNextRecord))
    events = Table.from_structured(np.concatenate([each.events for each in walked]))
    launches = Table.from_structured(np.concatenate([each.launches for each in walked]))
    rows = position_of(events["correlation"], launches["correlation"])
    events["launch"], events["thread"] = lookup(launches["time"], rows, 0), lookup(launches["thread"], rows, 0)

    spans, steps = recording.host["spans"], recording.host["steps"]
    idents = [0, *{span["thread"] for span in spans} | set(launches["thread"].tolist())]

    def step_of(record):
        return next(i for i, step in enumerate(steps) if step["start"] <= record["start"] <= step["synced"])

    layout = np.dtype([(name, "i8") for name in ("start", "end", "thread", "task", "step", "number")])
    owners = attribute(
        events,
        Table.from_tuples(layout, [(s["start"], s["end"], idents.index(s["thread"]), 0, step_of(s), 0) for s in spans]),
        Table.from_tuples(layout, [(s["start"], s["synced"], 0, 0, 0, i) for i, s in enumerate(steps)]),
        [ThreadInfo("", ident=ident) for ident in idents],
    )

    assert owners.span.tolist() == [recording.span_of(record) for record in recording.device_records]
    assert owners.step.tolist() == [step_of(record) for record in recording.device_records]


def replay(recording, gpu, stats):
    """Opens each recorded span as a node, on a thread of its own, and makes each launch at its place among them."""
    groups = defaultdict(list)
    for record in recording.device_records:
        if record["correlation"] in recording.launches:
            groups[record["correlation"]].append(record)

    actions = []
    for index, span in enumerate(recording.host["spans"]):
        node = stats.node(str(index))
        actions.append((span["start"], span["thread"], node.__enter__, ()))
        actions.append((span["end"], span["thread"], node.__exit__, (None, None, None)))
    for correlation, records in groups.items():
        call = recording.launches[correlation]
        actions.append((call["start"], call["thread"], recording.launch, (gpu, records)))
    for step in recording.host["steps"]:
        context = stats.step()
        actions += [(step["start"], 0, context.__enter__, ()), (step["host_end"], 0, context.__exit__, (None,) * 3)]

    threads = {action[1]: ThreadPoolExecutor(1) for action in actions}
    for thread in threads.values():
        thread.submit(int).result()
    for _, thread, function, arguments in sorted(actions, key=lambda action: action[0]):
        threads[thread].submit(function, *arguments).result()
    for thread in threads.values():
        thread.shutdown()
    return [record for records in groups.values() for record in records]


@pytest.mark.parametrize("launches_come_from", ["callbacks", "api_records"])
@pytest.mark.slow
def test_a_live_replay_puts_every_record_on_its_node(recording, gpu, tmp_path, monkeypatch, launches_come_from):
    if launches_come_from == "api_records":
        monkeypatch.setattr("stepstats.cuda.other_profilers.TorchProfilerWatch.may_hold_slot_idly", lambda self: True)
        earlier = OtherProfiler(gpu)
        earlier.start()
        earlier.stop()
    with StepStatsCollector(tmp_path, level="kernels") as stats:
        replayed = replay(recording, gpu, stats)

    [trace] = load(tmp_path)
    events = trace.device_events
    spans = [int(name.rpartition("/")[2] or -1) for name in node_names(trace, events)]
    kernels = [trace.names.strings[name] for name in events["name"]]
    assert sorted(zip(spans, kernels, events["stream"], events["end"] - events["start"], strict=True)) == sorted(
        (recording.span_of(record), recording.kernel_name(record), record["stream"], record["end"] - record["start"])
        for record in replayed
    )
    assert len(replayed) > 30
    assert not trace.steps["incomplete"].any() and not trace.bodies("message")


def test_each_recorded_step_passes_the_checks_at_its_recorded_times(recording, gpu, monkeypatch):
    walked = list(recording.walk(gpu.cupti.cuptiActivityGetNextRecord))
    events, launches = joined([each.events for each in walked]), PendingLaunches()
    launches.add(joined([each.launches for each in walked]))
    launches.link(events)
    for step in recording.host["steps"]:
        if step["launch_records"]:
            monkeypatch.setattr(checks, "clock", SimpleNamespace(now=lambda step=step: step["synced"]))
            own = events[(events["start"] >= step["start"]) & (events["start"] <= step["synced"])]
            assert own["launch"].all() and checks.check_times(own) is None
            # Events around the step would be no further apart than this.
            assert checks.compare_with_events(own, step["synced"] - step["start"], own["stream"][0]) == (True, None)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("cupy_streams")])
def test_recorded_spin_kernels_cost_their_known_length(name, gpu):
    recording = Recording(name)
    gpu.reset(recording.version)
    with StepStatsCollector(level="kernels") as stats:
        replay(recording, gpu, stats)

    model = stats.build_cost_model()
    known = {str(i): span["true_ns"] for i, span in enumerate(recording.host["spans"]) if "true_ns" in span}
    assert len(known) == 15
    for node, true_ns in known.items():
        assert model[node].source == "stream:all"
        assert model[node].time.max_ns == pytest.approx(true_ns, abs=2000, rel=0.01)
