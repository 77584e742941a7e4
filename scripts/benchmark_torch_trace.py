"""`stepstats summary` of a PyTorch trace beside HolisticTraceAnalysis, each as a whole process.

    python -m scripts.benchmark_torch_trace TRACE [PYTHON]

PYTHON is an interpreter that has HolisticTraceAnalysis, if this one does not.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from scripts.benchmark import row
from scripts.whole_process import measure

ROUNDS = 5
# Its nearest to a summary, and one of its cheapest analyses.
PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False))
"""


def main(trace: str, peer_python: str = sys.executable) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "traces")
        folder.mkdir()
        shutil.copy(trace, folder)
        commands = (
            (sys.executable, "-m", "stepstats", "summary", folder),
            (sys.executable, "-m", "stepstats", "report", folder, "-o", Path(name, "report.html")),
            (peer_python, "-c", PEER, folder),
        )
        # The first round only compiles.
        _, *rounds = [
            [measure(*arguments, python=python, keeps_bytecode=True)[:2] for python, *arguments in commands]
            for _ in range(1 + ROUNDS)
        ]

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
