"""Where a daemon listens."""

import ipaddress
from pathlib import Path

from stepstats.formats.runlog.daemon_lock import running_daemon


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def daemon_address(folder: Path) -> str | None:
    """That of this user's daemon for the run on this machine, while it runs."""
    daemon = running_daemon(folder)
    return None if daemon is None else daemon[0]
