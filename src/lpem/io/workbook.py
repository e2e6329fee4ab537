"""Excel workbooks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook, CellError

from lpem.data.signals import check_choice
from lpem.io import cells
from lpem.io.arrays import check_archive, readable
from lpem.io.layout import HEAD_LINES, Hints, Row, find_layout
from lpem.io.sheet import as_table
from lpem.io.table import Table


def read_workbook(path: Path, hints: Hints) -> Table:
    """Read the sheet that `hints` names, or the only one with a table of numbers."""
    check_archive(path)
    with readable(path):
        book = CalamineWorkbook.from_path(str(path))
    with book:
        names = book.sheet_names
        if hints.sheet is not None:
            names = [check_choice(hints.sheet, "sheet", names)]
        with readable(path):
            sheets = {name: _rows(book, name) for name in names}
    if len(names) > 1:
        names = [name for name in names if _has_numbers(sheets[name])] or names[:1]
    if len(names) > 1:
        raise ValueError(f"{path} has numbers on the sheets {names}; set the sheet option")
    rows = sheets[names[0]]
    layout = find_layout(path, _head(rows), hints, ".")
    arrays = [_array(column) for column in zip(*rows[layout.start :], strict=True)]
    lines = range(layout.start + 1, len(rows) + 1)
    return as_table(path, arrays, lines, layout, hints, lambda line: any(rows[line - 1]))


def _rows(book: CalamineWorkbook, name: str) -> list[list[Any]]:
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    return sheet.to_python(skip_empty_area=False, preserve_errors=True)


def _head(rows: Sequence[Sequence[Any]]) -> list[Row]:
    return [list(map(_text, row)) for row in rows[:HEAD_LINES]]


def _text(cell: Any) -> str:
    """A true number gets no decimal mark, so that only text has a say in which that is."""
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else "1e0"
    return "nan" if isinstance(cell, CellError) else str(cell)


def _has_numbers(rows: Sequence[Sequence[Any]]) -> bool:
    return sum(cells.Kind.NUMBER in map(cells.kind, row) for row in _head(rows)) > 1


def _array(column: Sequence[Any]) -> Any:
    values = [np.nan if cell == "" or isinstance(cell, CellError) else cell for cell in column]
    return np.array(values, float if set(map(type, values)) <= {float, int, bool} else object)
