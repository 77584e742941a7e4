"""Totals of neighbouring steps, in a size that does not grow with the run."""

from collections.abc import Collection

from stepstats.trace.table import Groups, Table


class Bins:
    """Rows with the same `attempt`, `bin` and further `keys` become one. If there are too many, the width doubles.

    A column is added up, unless it is among the `maxima`.
    """

    def __init__(self, most_rows: int, keys: Collection[str] = (), maxima: Collection[str] = ()) -> None:
        self.width = 1  # In steps.
        self.rows: Table | None = None
        self._most_rows, self._keys, self._maxima = most_rows, ("attempt", "bin", *keys), maxima

    def add(self, rows: Table) -> None:
        """The `bin` of each row is the number of its step."""
        if not len(rows):
            return
        rows = Table(rows.columns | {"bin": rows["bin"] // self.width})
        self.rows = self._merged(rows if self.rows is None else self.rows.followed_by(rows))
        while len(self.rows) > self._most_rows and self.rows["bin"].max() > 0:
            self.rows, self.width = self.widened(2 * self.width), 2 * self.width

    def widened(self, width: int) -> Table:
        """`width` is a power of two, and no less than the present width."""
        assert self.rows is not None
        return self._merged(Table(self.rows.columns | {"bin": self.rows["bin"] // (width // self.width)}))

    def _merged(self, rows: Table) -> Table:
        groups = Groups(*(rows[key] for key in self._keys))
        reducers = dict.fromkeys(self._keys, groups.first) | dict.fromkeys(self._maxima, groups.max)
        return Table({name: reducers.get(name, groups.sum)(column) for name, column in rows.columns.items()})
