"""Runs the probes and then the checks, and reports each result as soon as it is known."""

import dataclasses
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepstats import text
from stepstats.doctor import cupti_checks
from stepstats.doctor.catalog import CHECKS, Check
from stepstats.doctor.checking import RUN_FOLDER
from stepstats.doctor.child import OUTCOME_FILE
from stepstats.doctor.privacy import Scrubber
from stepstats.doctor.processes import run_for_at_most
from stepstats.doctor.raw_cupti import FIXTURE_FOLDER
from stepstats.doctor.survey import PROBES
from stepstats.errors import InputError
from stepstats.formats.runlog.frames import SUFFIX

REPORT_FILE = "report.json"

_PROBE_SECONDS = 30
_KEPT_LINES = 40
_SHOWN_LOG_LINES = 12
_STATUSES = "passed", "skipped", "failed", "crashed", "timed out", "not run"


@dataclass
class Result:
    name: str
    status: str  # One of _STATUSES.
    reason: str = ""
    seconds: float = 0
    facts: dict[str, Any] = field(default_factory=dict)  # What a probe found.
    details: list[str] = field(default_factory=list)  # What a check measured.
    log: list[str] = field(default_factory=list)  # The end of its standard error, if it went wrong.

    @property
    def is_problem(self) -> bool:
        return self.status not in ("passed", "skipped")

    def lines(self) -> list[str]:
        status = self.status.upper() if self.is_problem else self.status
        if self.name in PROBES:
            described = self.facts.get("text") or (f"{status}: {self.reason}" if self.is_problem else self.reason)
            first, *rest = described.splitlines()
            head, indent = f"{self.name:<17}{first}", 17
        else:
            head, rest, indent = f"{status:<11}{self.name}", list(self.details), 13
            if self.is_problem:
                rest += self.reason.splitlines()
            elif self.reason:
                head += f": {self.reason}"
        rest += self.log[-_SHOWN_LOG_LINES:]
        return [text.printable(line) for line in (head, *(" " * indent + line for line in rest))]


def choose_checks(names: Sequence[str], *, with_slow: bool) -> list[Check]:
    if unknown := [name for name in names if name not in CHECKS]:
        raise InputError(f"no check is called {unknown[0]}; there are {', '.join(CHECKS)}")
    if names:
        return [check for check in CHECKS.values() if check.name in names]
    return [check for check in CHECKS.values() if with_slow or not check.is_slow]


class Examination:
    """`timeout` replaces each check's own limit, and `deadline` is for all of them together. Both are seconds."""

    def __init__(
        self, checks: list[Check], save_to: Path | None, timeout: float | None = None, deadline: float | None = None
    ) -> None:
        self._checks, self._save_to, self._timeout = checks, save_to, timeout
        self._ends_at = time.monotonic() + (math.inf if deadline is None else deadline)
        self._scrubber = Scrubber()
        self.found: dict[str, Result] = {}
        self.results: list[Result] = []

    def run(self) -> Iterator[Result]:
        for name in PROBES:
            self.found[name] = self._run_child(name, _PROBE_SECONDS)
            self._write_report()
            yield self.found[name]
        for check in self._checks:
            self.results.append(self._run_check(check))
            self._write_report()
            yield self.results[-1]

    @property
    def has_gpu(self) -> bool:
        return "driver" in self.found and self.found["driver"].status == "passed"

    @property
    def is_healthy(self) -> bool:
        everything = *self.found.values(), *self.results
        return len(self.results) == len(self._checks) and not any(result.is_problem for result in everything)

    def conclusion(self) -> str:
        counts = Counter(result.status for result in self.results)
        sentences = [f"Checks: {', '.join(f'{counts[each]} {each}' for each in _STATUSES if counts[each]) or 'none'}."]
        if broken := [name for name, result in self.found.items() if result.is_problem]:
            sentences.append(f"Could not examine: {', '.join(broken)}.")
        if not self.has_gpu:
            sentences.append("No GPU was found, so this says nothing about recording on one.")
        return " ".join(sentences)

    def to_json(self) -> str:
        report = {
            "healthy": self.is_healthy,
            "has_gpu": self.has_gpu,
            "found": {name: dataclasses.asdict(result) for name, result in self.found.items()},
            "checks": [dataclasses.asdict(result) for result in self.results],
            "pending": [check.name for check in self._checks[len(self.results) :]],
        }
        return json.dumps(report, indent=1)

    def _run_check(self, check: Check) -> Result:
        if self._seconds_left() <= 0:
            return Result(check.name, "not run", "the deadline had passed")
        if check.needs_gpu and not self.has_gpu:
            return Result(check.name, "skipped", "no GPU")
        if check.framework and check.framework not in self.found["frameworks"].facts.get("versions", ()):
            return Result(check.name, "skipped", f"{check.framework} is not installed")
        # JAX would otherwise take most of a GPU that someone may be training on.
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        if check.function.__module__ == cupti_checks.__name__:
            # CUPTI leaves the padding of its records as it finds it. With this, malloc() clears the buffers, so the
            # saved ones hold nothing that the process had in memory before.
            variables["MALLOC_PERTURB_"] = "255"
        return self._run_child(check.name, self._timeout or check.timeout_seconds, **variables)

    def _seconds_left(self) -> float:
        return self._ends_at - time.monotonic()

    def _run_child(self, name: str, timeout: float, **variables: str) -> Result:
        if (seconds := min(timeout, self._seconds_left())) <= 0:
            return Result(name, "not run", "the deadline had passed")
        # -P keeps the files of the current folder from hiding modules, so the child must be told where we are.
        paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2]))))
        environment = os.environ | variables | {"PYTHONPATH": paths}
        with tempfile.TemporaryDirectory(prefix="stepstats-doctor-", ignore_cleanup_errors=True) as scratch:
            folder, started_at = Path(scratch), time.monotonic()
            command = [sys.executable, "-P", "-u", "-m", "stepstats.doctor.child", name, scratch, str(seconds)]
            with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
                status = run_for_at_most(seconds, command, environment, stdout, stderr)
            if status is None:
                result = Result(name, "timed out", f"it was stopped after {seconds:.0f} s")
            elif status or not (folder / OUTCOME_FILE).exists():  # A crash on the way out counts too.
                cause = f"the signal {signal.strsignal(-status)}" if status < 0 else f"status {status}"
                result = Result(name, "crashed", f"its process ended with {cause}")
            else:
                result = Result(name, **json.loads((folder / OUTCOME_FILE).read_text()))
            result.seconds = round(time.monotonic() - started_at, 2)
            result.reason = self._scrubber.text(result.reason)
            result.details = self._last_lines(folder / "stdout")
            if result.is_problem:
                result.log = self._last_lines(folder / "stderr")
            if self._save_to:
                self._save_fixtures(folder, name, self._save_to)
        return result

    def _last_lines(self, path: Path) -> list[str]:
        lines = self._scrubber.text(path.read_text(errors="replace")).splitlines()
        # After a crash, Python lists its extension modules, which would push the stack out of sight.
        return [line for line in lines if line.strip() and not line.startswith("Extension modules:")][-_KEPT_LINES:]

    def _save_fixtures(self, folder: Path, name: str, save_to: Path) -> None:
        if (folder / FIXTURE_FOLDER).exists():
            shutil.copytree(folder / FIXTURE_FOLDER, save_to / "cupti" / name)
        for log in (folder / RUN_FOLDER).glob(f"*{SUFFIX}"):
            (save_to / "runs" / name).mkdir(parents=True, exist_ok=True)
            self._scrubber.copy_run_log(log, save_to / "runs" / name / log.name)

    def _write_report(self) -> None:
        if self._save_to:
            partial = self._save_to / f".{REPORT_FILE}"
            partial.write_text(self.to_json())
            partial.replace(self._save_to / REPORT_FILE)
