"""What `stepstats run` does with the run folder. The folder may hang, so only other processes touch it."""

import os
import select
import subprocess
import sys
from typing import Any

from stepstats.record.background import python_environment

SETTINGS_VARIABLE = "STEPSTATS_RUN"
NO_STEPS = "stepstats: no training step was found; see StepStatsCollector for other loops"

_SECONDS_AT_START, _SECONDS_AT_END = 0.3, 5
_SECONDS_FOR_SUMMARY = 60  # A folder can list its files, and yet hang when they are read.
# It runs in the background, so that the job is not left with a child that it does not know of.
_PROBE = """(
    if [ -d "$1" ]; then [ -n "$(ls -A "$1")" ] && echo used || echo empty
    elif [ -e "$1" ]; then echo file
    else echo empty; fi
) &"""


def is_a_file(folder: str) -> bool:
    return _state_of(folder, _SECONDS_AT_START) == "file"


def show_summary(settings: dict[str, Any]) -> None:
    """In a process of its own, since this one is shutting down, and may be short of memory."""
    folder = settings["folder"]
    state = _state_of(folder, _SECONDS_AT_END)
    if state is None:
        print(f"stepstats: {folder} does not answer, so there is no summary", file=sys.stderr)
        return
    if state != "used":
        print(NO_STEPS, file=sys.stderr)
        return
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    environment = {name: value for name, value in python_environment().items() if name != SETTINGS_VARIABLE}
    arguments = folder, settings["token"], str(settings["started"])
    command = sys.executable, "-P", "-m", "stepstats.cli.closing_summary", *arguments
    try:
        # The job's own folder may have been removed.
        subprocess.run(command, cwd="/", env=environment, stdout=2, check=False, timeout=_SECONDS_FOR_SUMMARY)
    except subprocess.TimeoutExpired:
        print(f"stepstats: reading {folder} takes too long to wait for; `stepstats summary` shows it", file=sys.stderr)


def _state_of(folder: str, seconds: float) -> str | None:
    """One of "used", "empty" and "file", or None if there is no answer in time."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _PROBE, "sh", folder],
        env=os.environ | {"PATH": os.defpath},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as probe:
        assert probe.stdout is not None
        answer = select.poll()
        answer.register(probe.stdout)
        return probe.stdout.readline().decode().strip() if answer.poll(seconds * 1000) else None
