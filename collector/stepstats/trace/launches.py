"""A launch is one run of a command, with all its ranks and restarts. A run folder can hold several."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# A launch's number, which counts from the end if it is negative. None stands for the latest launch.
LaunchChoice = int | Literal["all"] | None


@dataclass(frozen=True)
class Launch:
    number: int  # It counts from 1, in the order in which the launches of the folder started.
    started: int
    ranks: int
    restarts: int
    is_covered: bool  # Whether the figures include it.


def launch_remarks(launches: Sequence[Launch], folder: str) -> list[str]:
    """What to tell the user about the launches of one folder, which is nothing if there is only one."""
    if len(launches) < 2:
        return []
    holds = f"{folder} holds {len(launches):,} launches"
    covered = [launch for launch in launches if launch.is_covered]
    if len(covered) > 1:
        which = "all of them" if len(covered) == len(launches) else ", ".join(str(each.number) for each in covered)
        return [f"{holds}, and this covers {which} together; --launch N chooses one"]
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(covered[0].started // 1_000_000_000))
    return [f"{holds}, and this covers launch {covered[0].number}, started {started}; --launch N|all chooses others"]
