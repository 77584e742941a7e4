"""The collector's options for kernel tracing."""

from typing import NamedTuple


class Options(NamedTuple):
    always_trace: bool  # Whether to trace between steps too.
    buffer_bytes: int
    may_detach: bool
    will_trace: bool = False  # Whether steps are traced without the program's asking.
