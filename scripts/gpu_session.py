"""Everything that needs a real GPU, in two calls: `checks`, and then `overhead`. No network, no install.

Each call ends within its deadline, does the most important work first, and writes each result as it comes.
"""

import argparse
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

# Until the bundle is active, only the standard library can be imported.
from scripts import bundle
from scripts.native_build import ROOT, ensure_built

DEADLINE_SECONDS = 450  # With the time to stop what hangs and to save the results, that is under 8 minutes.
OVERHEAD_SECONDS = 2

_LAST_ROWS_SECONDS = 10


def checks(output: Path, scratch: Path, seconds_left: float, names: list[str]) -> bool:
    from stepstats.doctor.examination import Examination, choose_checks

    examination = Examination(choose_checks(names, with_slow=True), scratch, deadline=seconds_left)
    with open(output / "checks.txt", "w", buffering=1) as log:

        def say(lines: str) -> None:
            print(lines, flush=True)
            print(lines, file=log)

        for result in examination.run():
            say("\n".join(result.lines()))
            (output / "checks.json").write_text(examination.to_json())
            # One file is easier to bring back than a tree of them.
            with tarfile.open(output / "fixtures.partial", "w:gz") as archive:
                archive.add(scratch, "fixtures", filter=_without_owner)
            (output / "fixtures.partial").replace(output / "fixtures.tar.gz")
        say(examination.conclusion())
    return examination.is_healthy and examination.has_gpu


def _without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def overhead(output: Path, seconds_left: float, workloads: list[str], seconds: float) -> bool:
    """The script keeps to its deadline by itself. If it hangs all the same, it is killed with its contenders."""
    from stepstats.doctor.processes import run_for_at_most

    command = [sys.executable, "-u", "-m", "scripts.overhead", "--seconds", str(seconds), "--deadline"]
    command += [str(max(seconds_left - _LAST_ROWS_SECONDS, 0)), "--", *workloads]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join((os.environ.get("PYTHONPATH", ""), str(ROOT)))}
    print(f"The table grows in {output / 'overhead.txt'}, and errors go to overhead.log beside it.", flush=True)
    with open(output / "overhead.txt", "a") as table, open(output / "overhead.log", "a") as log:
        status = run_for_at_most(seconds_left, command, environment, table, log)
        if status is None:
            print("Stopped at the deadline.", file=table)
        elif status:
            print(f"The table is not complete (status {status}). Any errors are in overhead.log.", file=table)
    print((output / "overhead.txt").read_text(), end="")
    return status == 0


def main() -> None:
    started_at = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("checks", "overhead"))
    parser.add_argument("output", type=Path, help="the folder for the results")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="these checks or workloads")
    parser.add_argument("--deadline", type=float, default=DEADLINE_SECONDS, help="in seconds, for this call")
    parser.add_argument("--seconds", type=float, default=OVERHEAD_SECONDS, help="of steps for each contender")
    parser.add_argument("--bundle", type=Path, default=bundle.BUNDLE, help="the folder that scripts.bundle filled")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as wheels, tempfile.TemporaryDirectory() as scratch:
        try:
            print(f"Using {bundle.activate(options.bundle, Path(wheels))} wheels from the bundle.", flush=True)
        except bundle.BundleError as error:
            sys.exit(str(error))
        from stepstats.doctor.processes import exit_in_order_on_signals
        from stepstats.errors import InputError

        exit_in_order_on_signals()
        ensure_built()
        seconds_left = options.deadline - (time.monotonic() - started_at)
        try:
            if options.part == "checks":
                is_good = checks(options.output, Path(scratch), seconds_left, options.only)
            else:
                is_good = overhead(options.output, seconds_left, options.only, options.seconds)
        except InputError as error:
            parser.error(str(error))
    sys.exit(0 if is_good else 1)


if __name__ == "__main__":
    main()
