"""How a collector uses CUPTI."""

from typing import NamedTuple


class Options(NamedTuple):
    always_trace: bool  # Between steps too.
    buffer_bytes: int
    may_detach: bool
    will_trace: bool = False  # Whether steps are traced without the program's asking.
