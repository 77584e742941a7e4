"""Tells from the stacks of hung ranks which collective they wait in, and which ranks have not joined it.

The Flight Recorder knows this too, but only the job could read it, and a hung job runs none of our code.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from stepstats.live.stacks import Frame, ThreadStack
from stepstats.trace.own_code import is_own_file

_COLLECTIVES = re.compile(r"/torch/distributed/(distributed_c10d|_functional_collectives)\.py$")
_DISTRIBUTED = re.compile(r"/torch/(distributed/|nn/parallel/distributed\.py$)")
_AUTOGRAD = re.compile(r"/torch/autograd/graph\.py$")
_MOST_RANKS_LISTED = 8


def describe_collective_hang(stacks: Mapping[int, Sequence[ThreadStack]], ended: Iterable[int]) -> str | None:
    """`stacks` has each rank's threads, the main one first. `ended` are the ranks whose processes are gone."""
    places: defaultdict[tuple[str | None, str], list[int]] = defaultdict(list)
    for rank, threads in sorted(stacks.items()):
        places[_collective(threads), _own_line(threads)].append(rank)
    waiting = [
        f"{_ranks(ranks, 'waits', 'wait')} in {collective} at {line}"
        for (collective, line), ranks in places.items()
        if collective
    ]
    if not waiting:
        return _odd_ones_out({line: ranks for (_, line), ranks in places.items()})
    absent = [
        f"{_ranks(ranks, 'has', 'have')} not joined, at {line}"
        for (collective, line), ranks in places.items()
        if not collective
    ]
    if ended := sorted(ended):
        absent.append(f"{_ranks(ended, 'has', 'have')} ended")
    if not absent and len(waiting) > 1:
        absent.append("these calls may not match")
    return "; ".join(waiting + absent)


def _odd_ones_out(ranks_by_line: dict[str, list[int]]) -> str | None:
    """NCCL returns at once, so its ranks wait later, at whichever line next needs the GPU."""
    usual = max(ranks_by_line, key=lambda line: len(ranks_by_line[line]), default="")
    others = {line: ranks for line, ranks in ranks_by_line.items() if line != usual}
    if not others or len(ranks_by_line[usual]) <= sum(map(len, others.values())):
        return None
    elsewhere = "; ".join(f"{_ranks(ranks, 'is', 'are')} at {line}" for line, ranks in others.items())
    return f"most ranks are at {usual}, perhaps waiting for a collective, but {elsewhere}"


def _collective(threads: Sequence[ThreadStack]) -> str | None:
    library = list(itertools.takewhile(lambda frame: not is_own_file(frame.file), _working_frames(threads)))
    calls = [each.function for each in library if _COLLECTIVES.search(each.file) and not each.function.startswith("_")]
    if calls:
        return calls[-1]
    if library and _DISTRIBUTED.search(library[0].file):
        return f"a collective of {library[0].function}"
    if library and _AUTOGRAD.search(library[0].file):
        return "the exchange of gradients in backward"
    return None


def _working_frames(threads: Sequence[ThreadStack]) -> tuple[Frame, ...]:
    """On a GPU, the Python that backward calls runs in another thread."""
    main = threads[0].frames
    if main and _AUTOGRAD.search(main[0].file):
        for thread in threads[1:]:
            if thread.frames and not thread.frames[-1].file.endswith("/threading.py"):
                return thread.frames + main
    return main


def _own_line(threads: Sequence[ThreadStack]) -> str:
    frame = next((each for each in _working_frames(threads) if is_own_file(each.file)), None)
    return f"{frame.file.rpartition('/')[2]}:{frame.line}" if frame else "no line of yours"


def _ranks(ranks: Sequence[int], singular: str, plural: str) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} {singular}"
    listed = ", ".join(map(str, ranks[:_MOST_RANKS_LISTED]))
    if len(ranks) > _MOST_RANKS_LISTED:
        listed += f" and {len(ranks) - _MOST_RANKS_LISTED} more"
    return f"ranks {listed} {plural}"
