"""tfprof's filters and orders."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

ANYTHING = (".*",)
VIEWS = "scope", "op", "graph", "code"
# The figure that each order, and each min_ option, goes by.
FIGURES = {
    "micros": "exec_micros",
    "accelerator_micros": "accelerator_exec_micros",
    "cpu_micros": "cpu_exec_micros",
    "bytes": "requested_bytes",
    "peak_bytes": "peak_bytes",
    "residual_bytes": "residual_bytes",
    "output_bytes": "output_bytes",
    "params": "parameters",
    "float_ops": "float_ops",
    "occurrence": "run_count",
}
ORDERS = "cost", "name", *FIGURES


@dataclass(frozen=True, kw_only=True)
class Options:
    """The names are tfprof's, but the defaults cut nothing. A pattern has to match a whole name."""

    order_by: str = "cost"  # GPU time in a mean step, and then host time.
    max_depth: int | None = None
    account_type_regexes: Sequence[str] = ANYTHING
    start_name_regexes: Sequence[str] = ANYTHING
    show_name_regexes: Sequence[str] = ANYTHING
    hide_name_regexes: Sequence[str] = ()
    trim_name_regexes: Sequence[str] = ()
    account_displayed_op_only: bool = False
    min_micros: int = 0
    min_accelerator_micros: int = 0
    min_cpu_micros: int = 0
    min_bytes: int = 0
    min_peak_bytes: int = 0
    min_residual_bytes: int = 0
    min_output_bytes: int = 0
    min_params: int = 0
    min_float_ops: int = 0
    min_occurrence: int = 0

    def __post_init__(self) -> None:
        if self.order_by not in ORDERS:
            raise ValueError(f"order_by is {self.order_by!r}, not one of {', '.join(ORDERS)}")
        for field in fields(self):
            if field.name.endswith("_regexes"):
                patterns = getattr(self, field.name)
                object.__setattr__(self, field.name, (patterns,) if isinstance(patterns, str) else tuple(patterns))
                matcher(getattr(self, field.name))


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether any of them matches a whole text. Raises ValueError for one that is no regular expression."""
    matches = []
    for pattern in patterns:
        try:
            matches.append(re.compile(pattern, re.DOTALL).fullmatch)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error
    return lambda text: any(match(text) for match in matches)
