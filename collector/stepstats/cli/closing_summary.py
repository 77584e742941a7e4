"""The summary at the end of `stepstats run`, in a process of its own. The folder may hold other launches too.

The arguments are the folder, the launch's token, and the time at which the command started.
"""

import contextlib
import sys
from pathlib import Path

from stepstats.cli import main
from stepstats.errors import InputError
from stepstats.formats.runlog.frames import SUFFIX
from stepstats.formats.runlog.heads import read_head
from stepstats.formats.runlog.launches import choose_launch
from stepstats.integrations.run_folder import NO_STEPS
from stepstats.record.launch import launcher_of_run


def own_launch(folder: Path, token: str, started: int) -> int | None:
    """Its number, or None if the command recorded nothing."""
    logs = []
    for path in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(OSError, InputError):  # The summary names those that it cannot read.
            logs.append(read_head(path))
    own = [log for log in logs if log.process.launcher == launcher_of_run(token)]
    # The ranks of torchrun name it as their launcher, so only their time tells.
    own = own or [log for log in logs if log.started >= started and not log.is_blank]
    if not own:
        return None
    return choose_launch(folder, logs).number_of(max(own, key=lambda log: log.started).path)


if __name__ == "__main__":
    folder, token, started = sys.argv[1:]
    if (number := own_launch(Path(folder), token, int(started))) is None:
        print(NO_STEPS, file=sys.stderr)
    else:
        print(flush=True)
        sys.argv[1:] = "summary", folder, "--launch", str(number)
        main()
