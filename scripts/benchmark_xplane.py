"""From a large XPlane file to a table of kernels: `stepstats summary` beside XProf, each as a whole process.

    python -m scripts.benchmark_xplane FILE [PYTHON]

FILE is a profile from a GPU. If it is under 100 MB, its events are repeated, later and later, until it is that large.
PYTHON is an interpreter that has xprof, if this one does not.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from scripts.benchmark import row
from scripts.whole_process import measure
from stepstats.formats.files import read_bytes
from stepstats.protos import XSpace

ROUNDS = 3
LEAST_BYTES = 100_000_000
# XProf would otherwise answer from what an earlier round saved beside the file.
PEER = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
table, _ = xspace_to_tool_data([sys.argv[1]], "kernel_stats", {"use_saved_result": False})
print(table.decode() if isinstance(table, bytes) else table)
"""
_ID_STATS = {b"correlation_id", b"group_id", b"step_num", b"run_id", b"_p", b"_c"}


def enlarged(contents: bytes, least_bytes: int) -> bytes:
    """Each copy of an event has ids of its own, as it would have in a longer run."""
    space = XSpace.FromString(contents)
    lines = [(plane, line) for plane in space.planes for line in plane.lines]
    ends = [event.offset_ps + event.duration_ps for _, line in lines for event in line.events]
    event_bytes = sum(line.ByteSize() for _, line in lines)
    copies = -(-max(least_bytes - len(contents), 0) // event_bytes)
    for plane, line in lines:
        id_stats = {key for key, each in plane.stat_metadata.items() if each.name in _ID_STATS}
        originals, period = list(line.events), max(ends)
        ids = [[at for at, stat in enumerate(each.stats) if stat.metadata_id in id_stats] for each in originals]
        for copy in range(1, copies + 1):
            for original, places in zip(originals, ids, strict=True):
                event = line.events.add()
                event.CopyFrom(original)
                event.offset_ps += copy * period
                for stat in (event.stats[at] for at in places):
                    if (field := stat.WhichOneof("value")) in ("int64_value", "uint64_value"):
                        setattr(stat, field, getattr(stat, field) % (1 << 62) + copy * len(ends))
    return space.SerializeToString()


def main(profile: str, peer_python: str = sys.executable) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "host.xplane.pb")
        path.write_bytes(enlarged(read_bytes(Path(profile)), LEAST_BYTES))
        row("the file", f"{path.stat().st_size / 1e6:.0f} MB")
        commands = (sys.executable, "-m", "stepstats", "summary", path, "--json"), (peer_python, "-c", PEER, path)
        # The first round only compiles.
        _, *rounds = [
            [measure(*arguments, python=python, keeps_bytecode=True) for python, *arguments in commands]
            for _ in range(1 + ROUNDS)
        ]

    ours, theirs = (json.loads(run.output) for run in rounds[0])
    if not ours["kernels"] or not theirs["rows"]:
        sys.exit("One of the two found no kernel in this file.")
    seconds = [statistics.median(run.seconds for run in runs) for runs in zip(*rounds, strict=True)]
    for label, time_taken, run in zip(("summary", "XProf's kernel_stats"), seconds, rounds[0], strict=True):
        row(label, f"{time_taken:.2f} s, {run.megabytes:.0f} MB")
    row("summary: times as fast", f"{seconds[1] / seconds[0]:.1f}", "2 or more", seconds[1] >= 2 * seconds[0])


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
