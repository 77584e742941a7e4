"""What a format of input must provide. Each format has a module that makes one of these, and a line in inputs.py."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from stepstats.errors import InputError
from stepstats.trace.model import Trace

HEAD_BYTES = 1 << 14

# Is told of a file that cannot be read. It raises the error, unless the file may be left out.
OnError = Callable[[Path, InputError], None]


class Parts(NamedTuple):
    """For a format in which one file can hold several processes."""

    count: Callable[[Path], int]
    read: Callable[[Path, int], Trace]


class Format(NamedTuple):
    """The functions import their readers when they are called, so that a command loads only the one that it needs."""

    name: str
    # Whether a file that the user named is of this format, given its first HEAD_BYTES, unpacked. A pipe gives none.
    claims: Callable[[Path, bytes], bool]
    # This chooses the files to read, given the entries of a folder in order. They include its subfolders.
    in_folder: Callable[[list[Path]], list[Path]]
    # The records of one process. Raises InputError.
    read: Callable[[Sequence[Path], OnError], Trace]
    joins_files: bool = False  # All its files together are one process. Otherwise `read` gets one at a time.
    parts: Parts | None = None
    # Whether the file is sure to state its rank, as far as that can be told without parsing it.
    states_rank: Callable[[Path], bool] = lambda _: False


def unread_format(name: str, file_names: str, advice: str, contents: bytes | None = None) -> Format:
    """A format that we do not read, and know by a pattern in its files' names or at the start of their contents."""
    pattern = re.compile(file_names, re.IGNORECASE)

    def claims(path: Path, head: bytes) -> bool:
        return bool(pattern.search(path.name) or (contents and re.match(contents, head, re.DOTALL)))

    def refuse(paths: Sequence[Path], _: OnError) -> Trace:
        raise InputError(f"{paths[0]}: {name}, which stepstats does not read; {advice}")

    return Format(
        name, claims=claims, in_folder=lambda files: [file for file in files if pattern.search(file.name)], read=refuse
    )
