"""The offline commands on a long run and on a wide one, as whole processes. Needs PyTorch."""

import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.benchmark import row
from scripts.native_build import ROOT
from scripts.whole_process import measure
from stepstats import StepStatsCollector
from stepstats.formats.runlog.frames import FILE_HEADER, FrameReader, frame_header, section_parts
from stepstats.formats.runlog.records import Records, encode_line
from stepstats.formats.runlog.rows import Section

_TRAINING = """
import sys, torch
from stepstats import StepStatsCollector
from scripts.workloads import GPT
model, tokens = GPT(64, 16, 2, 4), torch.zeros(1, 8, dtype=torch.long)
optimizer = torch.optim.AdamW(model.parameters())
with StepStatsCollector(sys.argv[1], model=model) as stats:
    for _ in stats.iterate(range(1000)):
        with stats.step():
            model(tokens).sum().backward()
            optimizer.step()
"""


def record_long(folder: Path) -> None:
    with StepStatsCollector(folder, level="steps") as stats:
        for _ in stats.iterate(range(1_000_000)):
            with stats.step():
                for name in ("forward", "backward", "optimizer"):
                    with stats.node(name):
                        pass


def record_wide(folder: Path) -> None:
    """One real PyTorch job, with its `ops` steps, under each of the ranks."""
    subprocess.run([sys.executable, "-c", _TRAINING, folder], cwd=ROOT, check=True)
    [log] = folder.iterdir()
    first, *rest = FrameReader(log).payloads()
    process, frames = Records.decode([first]).read_names()[0], b"".join(frame_header(each) + each for each in rest)
    log.unlink()
    for rank in range(1024):
        head = first + b"".join(section_parts(Section.NAMES, encode_line(**process._replace(rank=rank)._asdict())))
        (folder / f"rank{rank}.steplog").write_bytes(FILE_HEADER + frame_header(head) + head + frames)


def time_command(label: str, seconds: float | None, *arguments: object) -> None:
    elapsed, megabytes, _ = measure("-m", "stepstats", *arguments)
    row(label, f"{elapsed:.1f} s", *((f"under {seconds} s", elapsed < seconds) if seconds else ()))
    row("  memory", f"{megabytes:.0f} MB", "within 1 GB", megabytes < 1000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        long, wide = Path(scratch, "long"), Path(scratch, "wide")
        record_long(long)
        time_command("summary of a million steps", 5, "summary", long)
        time_command("diff of two such runs", None, "diff", long, long)
        time_command("scope view of it", None, "view", "scope", long)
        time_command("report of it", None, "report", long, "-o", Path(scratch, "long.html"))
        record_wide(wide)
        time_command("summary of 1,024 ranks of 1,000 steps", 30, "summary", wide)
        time_command("scope view of them", None, "view", "scope", wide)
