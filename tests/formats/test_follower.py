"""Following a log: in pieces, as it grows, and from near its end."""

import pytest

import stepstats
from stepstats.formats.runlog.follower import LogFollower

STEPS = 60


@pytest.fixture
def log(tmp_path):
    with stepstats.StepStatsCollector(tmp_path, level="steps", daemon=False) as collector:
        for number in range(STEPS):
            with collector.step(), collector.node("early" if number < STEPS - 2 else "late"):
                pass
            collector.trace()  # It writes a frame.
    return next(tmp_path.glob("*.steplog"))


def steps_read(follower, **limits):
    traces = [follower.read(**limits)]
    while follower.is_behind:
        traces.append(follower.read(**limits))
    return [number for trace in traces for number in trace.steps["number"].tolist()]


@pytest.mark.parametrize("limits", [{}, {"most_frames": 1}, {"most_frames": 7}, {"most_bytes": 1}, {"most_bytes": 999}])
def test_every_step_is_read_once_whatever_the_limit(log, limits):
    follower = LogFollower(log)
    assert steps_read(follower, **limits) == list(range(STEPS))
    assert follower.is_closed and follower.offset == log.stat().st_size


def test_a_growing_log_is_followed_through_half_written_frames(log, tmp_path):
    contents, growing, numbers = log.read_bytes(), tmp_path / "growing", []
    follower = LogFollower(growing)
    for size in [*range(0, len(contents), 501), len(contents)]:
        growing.write_bytes(contents[:size])
        numbers += steps_read(follower, most_frames=2)
    assert numbers == list(range(STEPS)) and not follower.frames.damaged_bytes


def test_the_end_of_a_log_is_read_with_the_names_from_its_start(log):
    follower, middle = LogFollower(log), log.stat().st_size // 2
    first = LogFollower(log)
    first.read(most_bytes=middle)
    follower.start_at(middle, first.process, first.names)
    trace = follower.read()
    numbers = trace.steps["number"].tolist()
    assert 0 < numbers[0] < STEPS - 2 and numbers == list(range(numbers[0], STEPS))
    assert {trace.names.nodes[node].name for node in trace.spans["node"]} == {"early", "late"}
    assert trace.steps["incomplete"].tolist() == [True] + [False] * (len(numbers) - 1)
    assert trace.process.level == "steps" and not follower.frames.damaged_bytes
