"""Tables and lines in the terminal. Everything goes through `Text`, so that no name is read as markup."""

from collections.abc import Iterable, Sequence

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from stepstats import text
from stepstats.analysis.figures import Unit
from stepstats.ui.tables import Table

_MIN_NAME_WIDTH = 32
_GAP = 2


def plain(value: str, style: str = "") -> Text:
    return Text(text.printable(value), style)


def print_facts(facts: Iterable[tuple[str, str]], console: Console) -> None:
    grid = rich.table.Table.grid(padding=(0, _GAP))
    grid.add_column(style="bold", no_wrap=True)
    for label, value in facts:
        grid.add_row(label, plain(value))
    console.print(grid)


def print_notes(notes: Iterable[str], console: Console) -> None:
    for note in notes:
        console.print(plain(f"Note: {note}", "yellow"))


def empty_table(heading: str) -> rich.table.Table:
    """In our style, with a first column for the names."""
    drawn = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1), caption_justify="left"
    )
    drawn.add_column(plain(heading), overflow="fold")
    return drawn


def print_table(table: Table, console: Console, *, styles: Sequence[str] = ()) -> None:
    """The title heads the first column. `styles` has one for each row. A table with no rows prints nothing."""
    if not table.rows:
        return
    names, *cells = zip(*table.cells(), strict=True)
    columns = [(each, own) for each, own in zip(table.columns[1:], cells, strict=True) if not each.is_detail]

    def room_for_names() -> int:
        return console.width - sum(_GAP + max(map(len, (column.label, *own))) for column, own in columns)

    dropped = []
    for spare in reversed([each for each in columns if each[0].is_spare]):
        if room_for_names() < min(max(map(len, names)), _MIN_NAME_WIDTH):
            columns.remove(spare)
            dropped.append(spare[0].label)

    drawn, name_width = empty_table(table.title), max(room_for_names(), _MIN_NAME_WIDTH)
    for column, _ in columns:
        if column.unit == Unit.TEXT:
            drawn.add_column(plain(column.label), overflow="fold")
        else:
            drawn.add_column(plain(column.label), justify="right", no_wrap=True)
    for row, name in enumerate(map(Text, names)):
        if table.has_long_names:
            name.truncate(name_width, overflow="ellipsis")
        drawn.add_row(name, *(Text(own[row]) for _, own in columns), style=styles[row] if styles else None)
    notes = [*table.notes, f"A wider terminal also shows {', '.join(dropped)}."] if dropped else table.notes
    drawn.caption = Text(" ".join(notes), "table.caption")
    console.print(drawn)


def print_tables(tables: Iterable[Table], console: Console) -> None:
    """With an empty line before each."""
    for table in tables:
        if table.rows:
            console.print()
            print_table(table, console)
