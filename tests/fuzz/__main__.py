import faulthandler
import random
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.fuzz.targets import TARGETS, limit_memory

CASE_CPU_SECONDS, SPARE_BYTES = 20, 2 << 30


class TooSlow(BaseException):
    pass


def interrupt(*_):
    raise TooSlow


def main(count, *names):
    """Runs that many cases of each target. Prints the first that fails in each place."""
    warnings.simplefilter("error")
    faulthandler.enable()
    signal.signal(signal.SIGVTALRM, interrupt)
    limit_memory(SPARE_BYTES)
    cases, failures = 0, set()
    for turn in range(max(int(count), 1)):
        for name, _, first in (each.partition(":") for each in names or TARGETS):
            seed, cases = int(first or 0) + turn, cases + 1
            print(f"{name}:{seed}".ljust(30), end="\r", file=sys.stderr)  # In case the process dies.
            with tempfile.TemporaryDirectory() as folder:
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, CASE_CPU_SECONDS)
                    TARGETS[name](random.Random(seed), Path(folder))
                except (Exception, TooSlow) as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    ours = [frame for frame in frames if "/collector/" in frame.filename] or frames
                    if (place := (ours[-1].filename, ours[-1].lineno, type(error))) not in failures:
                        failures.add(place)
                        print(f"{name}:{seed} {error!r:.200}\n{''.join(traceback.format_list(ours[-2:]))}", flush=True)
    print(f"{len(failures)} failures in {cases} cases")
    return bool(failures)


sys.exit(main(*sys.argv[1:]))
