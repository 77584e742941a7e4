"""One RunMetadata step of 100,000 nodes to a timeline, beside TensorFlow's. All are whole processes."""

import importlib.util
import json
import statistics
import tempfile
from pathlib import Path

from scripts.benchmark import row
from scripts.benchmark_views import NODES, write_chain
from scripts.whole_process import measure

ROUNDS = 3

TENSORFLOW = """
import sys
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import timeline

metadata = config_pb2.RunMetadata.FromString(open(sys.argv[1], "rb").read())
open(sys.argv[2], "w").write(timeline.Timeline(metadata.step_stats).generate_chrome_trace_format())
"""


def drawn(path: Path, category: str) -> tuple[int, int]:
    """The number of slices, and their microseconds."""
    durations = [event["dur"] for event in json.loads(path.read_bytes())["traceEvents"] if event.get("cat") == category]
    return len(durations), round(sum(durations))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, [step] = write_chain(folder, steps=1)
        commands: dict[str, list[str | Path]] = {
            kind: ["-m", "stepstats", "export", step, "--format", kind, "-o", folder / kind]
            for kind in ("chrome", "perfetto")
        }
        if importlib.util.find_spec("tensorflow"):
            commands["TensorFlow"] = ["-c", TENSORFLOW, step, folder / "TensorFlow"]
        rounds = [{kind: measure(*command)[:2] for kind, command in commands.items()} for _ in range(ROUNDS)]
        seconds = {kind: statistics.median(each[kind][0] for each in rounds) for kind in commands}
        for kind in commands:
            label = f"{NODES:,} nodes to a timeline, {kind} ({(folder / kind).stat().st_size / 1e6:.0f} MB file)"
            row(label, f"{seconds[kind]:.2f} s, {rounds[0][kind][1]:.0f} MB")
        if "TensorFlow" in commands:
            assert drawn(folder / "chrome", "node") == drawn(folder / "TensorFlow", "Op")
            ratio = seconds["TensorFlow"] / seconds["chrome"]
            row("  chrome, times as fast as TensorFlow", f"{ratio:.1f}", "5 or more", ratio >= 5)


if __name__ == "__main__":
    main()
