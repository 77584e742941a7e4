"""Most short steps take a cheaper path after the first 64, and must be recorded just as well."""

import _thread
import threading
from collections import Counter

import numpy as np
import pytest

from stepstats import StepStatsCollector, load, summarize
from stepstats.record import recorder, store
from stepstats.trace.model import UNKNOWN
from tests.support.helpers import MIB, span_counts


@pytest.fixture
def stats(tmp_path, monkeypatch):
    """A collector whose next steps are light."""
    monkeypatch.setattr(recorder, "FULL_STEP_PERIOD_NS", 10**12)
    with StepStatsCollector(tmp_path, level="steps") as stats:
        for _ in range(64):
            with stats.step():
                pass
        yield stats


def later_steps(folder):
    [trace] = load(folder)
    return trace.select_steps(trace.steps["number"][64:])


def test_a_light_step_makes_no_system_call_of_ours_and_is_in_the_log_at_once(stats, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("os.pread", "os.write", "os.writev", "os.stat", "resource.getrusage"):
            patch.setattr(name, None)
        for _ in stats.iterate(range(100)):
            with stats.step() as step:
                assert step._step.is_light
    steps = later_steps(tmp_path).steps
    assert steps["number"].tolist() == list(range(64, 164))
    assert UNKNOWN not in steps["input_wait_ns"] and UNKNOWN not in steps["host_peak_bytes"]


def test_light_steps_keep_their_nodes_and_errors(stats, tmp_path):
    class Operand:
        __neg__ = staticmethod(_thread.interrupt_main)

    with stats.step(), stats.node("new name"):
        pass
    with pytest.raises(KeyError), stats.step(), stats.node("fails"):
        raise KeyError
    with pytest.raises(KeyboardInterrupt), stats.step():
        _ = -Operand()
    trace = later_steps(tmp_path)
    assert span_counts(trace) == {"new name": 1, "fails": 1} and trace.spans["step"].tolist() == [64, 65]
    assert summarize(trace).steps_by_error == {"KeyError": 1, "Interrupted": 1}


def test_a_step_that_overlaps_a_light_one_keeps_its_own_nodes(stats, tmp_path):
    def other():
        with stats.step(), stats.node("theirs"):
            pass

    with stats.step():
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        with stats.node("ours"):
            pass
    trace = later_steps(tmp_path)
    assert Counter(zip(span_counts(trace), trace.spans["step"].tolist(), strict=True)) == {
        ("theirs", 65): 1,
        ("ours", 64): 1,
    }


def test_a_peak_in_a_light_step_is_not_lost(stats, tmp_path):
    before = load(tmp_path)[0].steps["host_peak_bytes"].max()
    size = stats._recorder.memory._resident.high_water_mark() - before + 64 * MIB
    with stats.step():
        np.ones(size, np.uint8)
    stats.close()
    assert summarize(load(tmp_path)).host_peak_bytes >= before + size - 8 * MIB


def test_ctrl_c_while_light_steps_join_the_window_loses_none_of_them(stats, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    for _ in range(100):
        with stats.step():
            pass
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "zip", interrupt, raising=False)
        stats.trace()
    assert len(stats.trace().steps) == 164
