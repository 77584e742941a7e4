"""Gives a result a short text form, a rich form for notebooks, and tables for data frames.

The forms are made in `stepstats.ui`, which the packages that define results may not import. So the top-level package,
which knows every layer, supplies `load_forms`.
"""

from collections.abc import Callable
from typing import Any

Columns = dict[str, list[Any]]

load_forms: Callable[[], Any] = object  # Replaced as `stepstats` is imported, and so before any result exists.


class Displayed:
    """A dataclass needs `repr=False`, and this must be its first base."""

    def __repr__(self) -> str:
        return str(load_forms().as_text(self))

    def _repr_html_(self) -> str:
        return str(load_forms().as_html(self))

    def table(self, name: str | None = None) -> Columns:
        """A table as a dict of columns, which `pandas.DataFrame` and `polars.DataFrame` take as it is.

        Without a `name`, it is the main table. Times are in nanoseconds, and None means "not measured".
        Raises ValueError, with the names to choose from, if there is no such table.
        """
        columns: Columns = load_forms().as_columns(self, name)
        return columns
