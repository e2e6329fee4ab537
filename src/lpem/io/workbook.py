"""Excel workbooks."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from lpem.io import cells
from lpem.io.arrays import check_archive, readable
from lpem.io.layout import HEAD_LINES, Hints, Row, as_table, find_layout
from lpem.io.table import Table
from lpem.signals import check_choice


def read_workbook(path: Path, hints: Hints) -> Table:
    """Read the sheet that `hints` names, or the only one with a table of numbers."""
    check_archive(path)
    with readable(path):
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    heads = {name: _head(frame) for name, frame in sheets.items()}
    if hints.sheet is not None:
        name = check_choice(hints.sheet, "sheet", sheets)
    else:
        names = [name for name, head in heads.items() if _numeric_rows(head) > 1] or list(sheets)[
            :1
        ]
        if len(names) > 1:
            raise ValueError(f"{path} has numbers on the sheets {names}; set the sheet option")
        name = names[0]
    layout = find_layout(path, heads[name], hints, ".")
    body = sheets[name].iloc[layout.start :]
    frame = body.mask(body == "").infer_objects()
    return as_table(path, frame, layout, hints, lambda row: bool((body.iloc[row] != "").any()))


def _head(frame: pd.DataFrame) -> list[Row]:
    """The first rows as text. A true number gets no decimal mark, so that only text has a say."""
    return [
        ["" if pd.isna(cell) else "1e0" if isinstance(cell, float) else str(cell) for cell in row]
        for row in frame.head(HEAD_LINES).itertuples(index=False)
    ]


def _numeric_rows(head: list[Row]) -> int:
    return sum(cells.Kind.NUMBER in map(cells.kind, row) for row in head)
