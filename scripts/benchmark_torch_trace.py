"""`stepstats summary` of a PyTorch trace beside HolisticTraceAnalysis, each as a whole process.

    python -m scripts.benchmark_torch_trace TRACE [PYTHON]

PYTHON is an interpreter that has HolisticTraceAnalysis, if this one does not.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.benchmark import row
from scripts.native_build import ROOT

ROUNDS = 5
# Its nearest to a summary, and one of its cheapest analyses.
PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False))
"""


def measure(command: list[str | Path], cache: Path) -> tuple[float, float]:
    """Seconds and peak megabytes. Both sides get compiled bytecode, as they have once installed."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(cache), "PYTHONDONTWRITEBYTECODE": ""}
    started = time.monotonic()
    with subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {command}")
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6


def main(trace: str, peer_python: str = sys.executable) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name, "traces"), Path(name, "bytecode")
        folder.mkdir()
        shutil.copy(trace, folder)
        ours: list[str | Path] = [sys.executable, "-m", "collector", "summary", folder]
        report: list[str | Path] = [*ours[:3], "report", folder, "-o", Path(name, "report.html")]
        commands: list[list[str | Path]] = [ours, report, [peer_python, "-c", PEER, folder]]
        # The first round only compiles.
        _, *rounds = [[measure(command, cache) for command in commands] for _ in range(1 + ROUNDS)]

    seconds, sizes = (
        [statistics.median(run[at] for run in runs) for runs in zip(*rounds, strict=True)] for at in (0, 1)
    )
    for label, time_taken, size in zip(("summary", "report", "HolisticTraceAnalysis"), seconds, sizes, strict=True):
        row(label, f"{time_taken:.2f} s, {size:.0f} MB")
    row("summary: times as fast", f"{seconds[2] / seconds[0]:.1f}", "5 or more", seconds[2] >= 5 * seconds[0])
    row("  share of its memory", f"{sizes[0] / sizes[2]:.0%}", "less", sizes[0] < sizes[2])


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
