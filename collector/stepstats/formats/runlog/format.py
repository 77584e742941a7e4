"""Run logs as a format of input."""

from stepstats.formats.format import Format
from stepstats.formats.runlog.frames import MAGIC, SUFFIX
from stepstats.formats.runlog.reader import read_log

RUN_LOG = Format(
    "a run log",
    claims=lambda path, head: path.suffix == SUFFIX or head.startswith(MAGIC),
    in_folder=lambda files: [file for file in files if file.suffix == SUFFIX],
    read=lambda paths, _: read_log(paths[0]),
)
