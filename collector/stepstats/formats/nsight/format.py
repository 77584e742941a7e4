"""Nsight Systems' SQLite export as a format of input."""

from collections.abc import Sequence
from pathlib import Path

from stepstats.errors import InputError
from stepstats.formats.files import SQLITE_MAGIC, format_suffix
from stepstats.formats.format import Format, OnError, Parts
from stepstats.trace.model import Trace


def _claims(path: Path, head: bytes) -> bool:
    return head.startswith(SQLITE_MAGIC) or format_suffix(path) == ".sqlite"


def _in_folder(files: list[Path]) -> list[Path]:
    """x.sqlite.gz beside x.sqlite is the same export."""
    exports = [file for file in files if format_suffix(file) == ".sqlite" and not file.is_dir()]
    return list({file.name.removesuffix(".gz"): file for file in reversed(exports)}.values())[::-1]


def _count_processes(path: Path) -> int:
    from stepstats.formats.nsight.export import opened

    try:
        with opened(path) as export:
            return len(export.processes())
    except (InputError, OSError, MemoryError):  # Reading it will say so, where the caller can leave the file out.
        return 1


def _read_process(path: Path, index: int) -> Trace:
    from stepstats.formats.nsight.reader import read_process

    return read_process(path, index)


def _read(paths: Sequence[Path], _: OnError) -> Trace:
    return _read_process(paths[0], 0)


NSIGHT = Format("an export of Nsight Systems", _claims, _in_folder, _read, parts=Parts(_count_processes, _read_process))
