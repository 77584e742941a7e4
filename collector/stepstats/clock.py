"""The clock of every record: nanoseconds since the Unix epoch, but never set back while the process runs."""

import time

EPOCH_OFFSET_NS = time.time_ns() - time.monotonic_ns()


def now() -> int:
    return time.monotonic_ns() + EPOCH_OFFSET_NS
