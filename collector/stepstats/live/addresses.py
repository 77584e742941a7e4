"""Where a daemon listens."""

import ipaddress
from pathlib import Path

from stepstats.formats.runlog import board


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def daemon_address(folder: Path) -> str | None:
    """That of the run's daemon on this machine, while it runs."""
    path = board.daemon_file(folder)
    try:
        return path.read_text() if board.is_locked(path) else None
    except OSError:
        return None
