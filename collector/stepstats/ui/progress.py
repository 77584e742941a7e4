"""Shows how far long work has got."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 0.5


@contextlib.contextmanager
def progress_line(label: str) -> Iterator[Callable[[float], None]]:
    """On standard error, if that is a terminal. It is gone afterwards."""
    started, is_shown = time.monotonic(), False

    def show(share: float) -> None:
        nonlocal is_shown
        if share and (elapsed := time.monotonic() - started) > _QUIET_SECONDS and sys.stderr.isatty():
            is_shown = True
            print(
                f"\r{label}: {share:.0%}, about {elapsed / share - elapsed:.0f} s left\x1b[K",
                end="",
                file=sys.stderr,
                flush=True,
            )

    try:
        yield show
    finally:
        if is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
