"""From the cells below a sheet's heading to a table: which rows are samples, and column names."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpem.io.cells import Kind, kind
from lpem.io.layout import COMMENT, Hints, Layout, Row
from lpem.io.table import Column, Table, unit_of

_SUMMARY = re.compile(r"(?i)\s*(total|sum|mean|average|min|max)\W*")


def as_table(
    path: Path,
    arrays: Sequence[NDArray[Any]],
    lines: range | NDArray[np.intp],
    layout: Layout,
    hints: Hints,
    written: Callable[[int], bool],
) -> Table:
    """Name the columns in `arrays`, whose rows stood on these `lines`.

    `written(line)` tells a row of NaN that were spelled out, which is a sample, from an empty one.
    """
    gaps: list[int] = []
    if arrays[0].dtype.kind == "O" or not _filled(arrays[0]).all():
        rows, gaps = _samples(path, arrays, np.asarray(lines), written)
        arrays, lines = [array[rows] for array in arrays], np.asarray(lines)[rows]
    columns, name = [], ""
    for index, array in enumerate(arrays):
        if given := _cell(layout.names, index):
            name = given
        elif not (filled := _filled(array)).any():
            name = ""  # a blank header cell continues the name before it, but not across a gap
        elif layout.names and index >= len(layout.names):
            raise ValueError(
                f"{path}, line {lines[filled.argmax()]}: more cells than the "
                f"{len(layout.names)} names of the header, so it is unclear which belongs to which"
            )
        columns.append(
            Column(name, array, unit_of(name) or _cell(layout.units, index).strip("[]()"))
        )
    return Table(path, columns, lines, gaps, layout.decimal, hints.decimal is not None)


def has_sample(row: Row) -> bool:
    """Whether `row` is more than words."""
    kinds = set(map(kind, row))
    return Kind.NUMBER in kinds or Kind.WORD not in kinds


def _samples(
    path: Path, arrays: Sequence[NDArray[Any]], lines: Any, written: Callable[[int], bool]
) -> tuple[NDArray[np.intp], list[int]]:
    """The rows that are not empty, comments or closing words; and the empty lines among them."""
    kept = reduce(np.logical_or, map(_filled, arrays))
    kept[~kept] = [written(line) for line in lines[~kept].tolist()]
    blank = ~kept
    if arrays[0].dtype.kind == "O":
        kept &= [not (isinstance(cell, str) and COMMENT.match(cell)) for cell in arrays[0]]
    end = len(kept)
    while end and not (kept[end - 1] and has_sample([str(array[end - 1]) for array in arrays])):
        end -= 1
    if end and (label := _SUMMARY.fullmatch(str(arrays[0][end - 1]))):
        raise ValueError(
            f"{path}, line {lines[end - 1]}: the row {label[1]!r} is no sample; delete it"
        )
    return np.flatnonzero(kept[:end]), lines[:end][blank[:end]].tolist()


def _filled(array: NDArray[Any]) -> NDArray[np.bool_]:
    if array.dtype.kind != "O":
        return array == array  # neither NaN nor NaT
    filled = (c.strip() != "" if isinstance(c, str) else c is not None and c == c for c in array)
    return np.fromiter(filled, bool, len(array))


def _cell(row: Row, index: int) -> str:
    return row[index] if index < len(row) else ""
