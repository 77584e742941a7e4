"""One model of a table. `terminal.py` draws it in the terminal, and the page draws its JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepstats import text
from stepstats.analysis.figures import Unit, figures_of
from stepstats.analysis.totals.spreads import Spread


class Column(NamedTuple):
    label: str
    unit: Unit = Unit.TEXT
    unknown: str = ""  # What stands in a cell whose value is None.
    is_spare: bool = False  # A narrow terminal leaves it out, to make room for the names.
    is_detail: bool = False  # Only the report has room for it.


@dataclass
class Table:
    """The first column names the rows. Values are plain numbers, which each renderer shows in the column's unit."""

    key: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]
    left_out: int = 0  # Rows that did not fit.
    notes: list[str] = field(default_factory=list)
    has_long_names: bool = False  # The terminal cuts them short, and does not wrap them.

    def __post_init__(self) -> None:
        """A column with nothing measured in it says nothing, so it is left out."""
        used = [index for index in range(len(self.columns)) if any(row[index] is not None for row in self.rows)]
        self.columns = [self.columns[index] for index in used]
        self.rows = [[row[index] for index in used] for row in self.rows]

    def cells(self) -> list[list[str]]:
        """The rows as text."""
        return [
            [
                column.unknown if value is None else text.printable(column.unit.show(value))
                for column, value in zip(self.columns, row, strict=True)
            ]
            for row in self.rows
        ]

    def to_json(self) -> dict[str, object]:
        """For the page, which shows the `cells` and sorts them by the values in `rows`."""
        return {
            "id": self.key,
            "title": self.title,
            "columns": [(column.label, column.unit) for column in self.columns],
            "rows": [list(map(_sort_value, row)) for row in self.rows],
            "cells": self.cells(),
            "left_out": self.left_out,
            "notes": [note for note in self.notes if "see --" not in note],  # The page has no options to point to.
        }


def _sort_value(value: Any) -> Any:
    return value.p50_ns if isinstance(value, Spread) else value


def figure_columns(record_type: type, *, unknown: str = "") -> list[Column]:
    """A column for each figure that a type of record declares."""
    return [Column(each.label, each.unit, unknown) for each in figures_of(record_type) if each.is_listed]


def figure_values(record: Any) -> Iterable[Any]:
    return (getattr(record, each.key) for each in figures_of(record.__class__) if each.is_listed)
