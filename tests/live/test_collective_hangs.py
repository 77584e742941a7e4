"""What the stacks of hung ranks say about their collectives."""

from stepstats.live.collective_hangs import describe_collective_hang
from stepstats.live.stacks import Frame, ThreadStack

TORCH = "/venv/site-packages/torch"
BACKWARD = Frame("_engine_run_backward", f"{TORCH}/autograd/graph.py", 1)


def thread(*frames):
    return ThreadStack(None, None, False, frames)


def at(line, *library):
    return [thread(*library, Frame("<module>", "/job/train.py", line))]


def collective(name):
    return Frame(name, f"{TORCH}/distributed/distributed_c10d.py", 1), Frame(
        "wrapper", f"{TORCH}/distributed/c10d_logger.py", 1
    )


def test_the_collective_and_the_ranks_that_have_not_joined_it():
    waiting = at(9, *collective("all_reduce"))
    assert describe_collective_hang({0: waiting, 1: at(4), 2: waiting}, [3]) == (
        "ranks 0, 2 wait in all_reduce at train.py:9; rank 1 has not joined, at train.py:4; rank 3 has ended"
    )


def test_ranks_in_different_collectives():
    described = describe_collective_hang({0: at(9, *collective("barrier")), 1: at(5, BACKWARD)}, [])
    assert "rank 0 waits in barrier" in described and described.endswith("these calls may not match")


def test_a_rank_that_is_stuck_in_autograds_own_thread_has_not_joined():
    stuck = [*at(5, BACKWARD), thread(Frame("backward", "/job/ops.py", 30))]
    assert describe_collective_hang({0: at(5, BACKWARD), 1: stuck}, []).endswith("rank 1 has not joined, at ops.py:30")


def test_without_a_collective_in_sight_only_a_minority_is_named():
    assert describe_collective_hang({0: at(9), 1: at(9), 2: at(4)}, []).endswith("but rank 2 is at train.py:4")
    assert describe_collective_hang({0: at(9), 1: at(4)}, []) is None
    assert describe_collective_hang({0: at(9), 1: at(9)}, []) is None
