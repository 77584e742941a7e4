"""Lines and tables as HTML for a notebook. It has no script, and every name is escaped."""

import html
from collections.abc import Iterable

from stepstats import text
from stepstats.analysis.figures import Unit
from stepstats.ui.tables import Table

# A notebook would otherwise typeset whatever lies between two dollar signs.
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
_TEXT_STYLE = "text-align:left;white-space:pre-wrap;overflow-wrap:anywhere"
_NUMBER_STYLE = "text-align:right;white-space:nowrap"


def sheet_html(facts: Iterable[tuple[str, str]], tables: Iterable[Table], notes: Iterable[str]) -> str:
    rows = "".join(f"<tr>{_cell('th', label, _NUMBER_STYLE)}{_cell('td', value)}</tr>" for label, value in facts)
    parts = [f"<table>{rows}</table>", *map(table_html, tables), *map(_note, notes)]
    return f'<div class="stepstats {_NO_MATHS}">{"".join(parts)}</div>'


def table_html(table: Table) -> str:
    """As in the terminal, the title heads the first column, and a table with no rows shows nothing."""
    if not table.rows:
        return ""
    styles = [_TEXT_STYLE, *(_TEXT_STYLE if each.unit is Unit.TEXT else _NUMBER_STYLE for each in table.columns[1:])]

    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(_cell(tag, cell, style) for cell, style in zip(cells, styles, strict=True))}</tr>"

    head = row("th", [table.title, *(column.label for column in table.columns[1:])])
    body = "".join(row("td", cells) for cells in table.cells())
    notes = [note for note in table.notes if "see --" not in note]  # A notebook has no options to point to.
    if table.left_out:
        notes.append(f"{table.left_out:,} more rows are left out: see table().")
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{''.join(map(_note, notes))}"


def _cell(tag: str, value: str, style: str = _TEXT_STYLE) -> str:
    return f'<{tag} style="{style}">{html.escape(text.printable(value))}</{tag}>'


def _note(note: str) -> str:
    return f'<p style="opacity:0.7">{html.escape(text.printable(note))}</p>'
