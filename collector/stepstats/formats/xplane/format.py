"""XPlane files, and the folder that the profiler leaves, as a format of input."""

import re
from collections.abc import Sequence
from pathlib import Path

from stepstats.formats.format import Format, OnError
from stepstats.trace.model import NO_STEP, Note, Trace

_FILE_NAME = re.compile(r".*\.xplane\.pb(\.gz)?$", re.IGNORECASE)
# The file has no signature. This is its first plane: a length, perhaps an id, and a name.
_FIRST_PLANE = re.compile(
    rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f](\x08[\x80-\xff]{0,9}[\x00-\x7f])?\x12[\x00-\x7f](/host:|/device:|Task Env)"
)
# From each folder that a user may name to the files. Keras puts its profiles under `train`.
_BELOW = "*/plugins/profile/*/*", "plugins/profile/*/*", "profile/*/*", "*/*"


def _claims(path: Path, head: bytes) -> bool:
    return bool(_FILE_NAME.match(path.name) or _FIRST_PLANE.match(head))


def _in_folder(entries: list[Path]) -> list[Path]:
    """The folder's own files, or else those of the latest profile below it. A profile's folder is named by its time."""
    if (files := _one_for_each_host(entries)) or not entries:
        return files
    folder = entries[0].parent
    patterns = _BELOW if folder.resolve().name == "profile" else _BELOW[:-1]
    found = [file for pattern in patterns for file in folder.glob(pattern) if _is_xplane(file)]
    if not found:
        return []
    latest = max((file.parent for file in found), key=lambda profile: (profile.name, profile))
    return _one_for_each_host(sorted(file for file in found if file.parent == latest))


def _is_xplane(file: Path) -> bool:
    return bool(_FILE_NAME.match(file.name)) and not file.name.startswith(".") and not file.is_dir()


def _one_for_each_host(files: list[Path]) -> list[Path]:
    """x.xplane.pb.gz beside x.xplane.pb is the same profile."""
    by_host = {file.name.removesuffix(".gz"): file for file in reversed(files) if _is_xplane(file)}
    return list(reversed(by_host.values()))


def _rank(path: Path) -> int:
    """A file does not hold its rank. In a profile's folder, the hosts are counted in the order of their names."""
    folder = path.absolute().parent
    if folder.parent.name != "profile":
        return 0

    def order(name: str) -> str:
        return re.sub("[0-9]+", lambda digits: digits[0].zfill(24), name.removesuffix(".gz"))

    hosts = {order(file.name) for file in folder.iterdir() if _is_xplane(file)}
    return sum(host < order(path.name) for host in hosts)


def _read(paths: Sequence[Path], _: OnError) -> Trace:
    from stepstats.formats.xplane.reader import read_xplane

    trace, folder = read_xplane(paths[0], _rank(paths[0])), paths[0].absolute().parent
    if folder.parent.name == "profile":
        profiles = {file.parent for file in folder.parent.glob("*/*") if _is_xplane(file)}
        if len(profiles) > 1:
            message = f"This is the profile {folder.name}, one of {len(profiles)}. To read another, name its folder."
            trace.notes.append(Note("message", NO_STEP, message))
    return trace


XPLANE = Format("an XPlane file", _claims, _in_folder, _read)
