"""Where the samples begin in a sheet of cells, and which row above them names the columns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lpem.io import cells
from lpem.io.cells import Kind
from lpem.io.table import MAX_COLUMNS, Column, Table, bare, folded, unit_of

if TYPE_CHECKING:
    import pandas as pd

Row: TypeAlias = Sequence[str]

#: The layout is judged from this many first lines.
HEAD_LINES = 400
_UNIT = re.compile(r"[(\[].*[)\]]|[mkµunp]?[sVAWN]|(?i:sec|seconds?|volts?|min|h|%|-|.?C)")
_COMMENT = re.compile(r"\s*(?:#(?![A-Z/0]{3,}[!?]?$)|%|//)")
_SUMMARY = re.compile(r"(?i)\s*(total|sum|mean|average|min|max)\W*")


@dataclass(frozen=True)
class Hints:
    """What the user said about a file. None leaves the choice to the reader."""

    #: The columns that were asked for by name, and how many were asked for in all.
    names: Sequence[str]
    count: int
    header: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    encoding: str = "utf-8-sig"


@dataclass(frozen=True)
class Layout:
    """The samples begin at row `start`. `names` and `units` are empty if the sheet has none."""

    start: int
    width: int
    names: Row
    units: Row
    decimal: str


def find_layout(path: Path, rows: Sequence[Row], hints: Hints, usual_decimal: str) -> Layout:
    """Judge the first `rows` of a sheet."""
    start = _first_sample(path, rows, hints)
    samples = [row for row in rows[start:] if not is_comment(row)]
    width = max(map(len, samples))
    if width > MAX_COLUMNS:
        raise ValueError(
            f"{path} has {width} columns; the limit is {MAX_COLUMNS}, and time runs down the rows"
        )
    above = [_uncommented(row) for row in rows[:start]]
    if hints.header is None:
        header = _header(above, max(map(_used, samples)), hints.names)
    else:
        header = hints.header - 1 if hints.header else None
    names = [] if header is None else above[header]
    beside = [] if header is None else above[header + 1 :] + above[max(header - 1, 0) : header]
    units = next((row for row in beside if any(map(_UNIT.fullmatch, row))), [])
    decimal = hints.decimal
    if decimal is None:
        decimal, doubtful = cells.decimal_mark((c for row in samples for c in row), usual_decimal)
        if doubtful is not None:
            line = next(i for i, row in enumerate(rows, 1) if i > start and doubtful in row)
            raise ValueError(f"{path}, line {line}: {cells.two_ways(doubtful)}")
    return Layout(start, max(width, len(names)), names, units, decimal)


def as_table(
    path: Path, frame: pd.DataFrame, layout: Layout, hints: Hints, written: Callable[[int], bool]
) -> Table:
    """Name the columns of `frame`, which holds a row for each line from `layout.start` on.

    `written(row)` tells a row of NaN that were spelled out, which is a sample, from an empty one.
    """
    arrays = [frame[label].to_numpy() for label in frame]
    for array in arrays:  # pandas lends its columns read-only, but nobody else holds this frame
        if array.dtype.kind == "f":
            array.setflags(write=True)
    filled = [_filled(frame[label]) for label in frame]
    kept = np.logical_or.reduce(filled)
    for row in np.flatnonzero(~kept).tolist():
        kept[row] = written(row)
    blank = ~kept
    if arrays[0].dtype.kind == "O":
        kept &= ~frame.iloc[:, 0].astype(str).str.match(_COMMENT.pattern).to_numpy(dtype=bool)
    first, end = layout.start + 1, len(kept)
    while end and not (kept[end - 1] and _has_sample([str(a[end - 1]) for a in arrays])):
        end -= 1  # empty rows, and closing words
    if end and (label := _SUMMARY.fullmatch(str(arrays[0][end - 1]))):
        line = end + layout.start
        raise ValueError(f"{path}, line {line}: the row {label[1]!r} is no sample; delete it")
    whole = kept[:end].all()
    rows: Any = slice(end) if whole else np.flatnonzero(kept[:end])
    lines = range(first, first + end) if whole else rows + first

    columns, name = [], ""
    for index, array in enumerate(arrays):
        used = filled[index][rows].any()
        if used and layout.names and index >= len(layout.names):
            raise ValueError(
                f"{path}, line {lines[filled[index][rows].argmax()]}: more cells than the "
                f"{len(layout.names)} names of the header, so it is unclear which belongs to which"
            )
        given = _cell(layout.names, index)
        # A blank header cell continues the name before it, but not across an empty column.
        name = given or (name if used else "")
        unit = unit_of(name) or _cell(layout.units, index).strip("[]()")
        columns.append(Column(name, array[rows], unit))
    gaps = (np.flatnonzero(blank[:end]) + first).tolist()
    return Table(path, columns, lines, gaps, layout.decimal, hints.decimal is not None)


def _filled(series: pd.Series) -> Any:
    present = series.notna()
    if series.dtype.kind == "O":
        present &= series.astype(str).str.strip().ne("")
    return present.to_numpy()


def is_comment(row: Row) -> bool:
    """Whether `row` starts as a comment does. A spreadsheet's #N/A is none."""
    return bool(row and _COMMENT.match(row[0]))


def _has_sample(row: Row) -> bool:
    kinds = set(map(cells.kind, row))
    return Kind.NUMBER in kinds or Kind.WORD not in kinds


def _first_sample(path: Path, rows: Sequence[Row], hints: Hints) -> int:
    """The index of the first row that is like the later ones."""
    skipped = hints.header or 0
    kinds = {
        index: [cells.kind(cell) for cell in row]
        for index, row in enumerate(rows)
        if index >= skipped and not is_comment(row)
    }
    numeric = [index for index, row in kinds.items() if Kind.NUMBER in row]
    if not numeric:
        raise ValueError(f"{path} has no numbers in its first {HEAD_LINES} lines")
    later = [kinds[index] for index in numeric[len(numeric) // 2 :]]
    usual = [
        Counter(row[i] for row in later if i < len(row) and row[i] != Kind.EMPTY).most_common(1)
        for i in range(max(map(len, later)))
    ]
    expected = {i: top[0][0] for i, top in enumerate(usual) if top and top[0][0] != Kind.WORD}

    def found(index: int) -> list[tuple[Kind, Kind]]:
        row = kinds[index]
        return [(row[i], k) for i, k in expected.items() if i < len(row) and row[i] != Kind.EMPTY]

    def is_sample(index: int) -> bool:
        return bool(found(index)) and all(got == want for got, want in found(index))

    def is_words(index: int) -> bool:
        return bool(found(index)) and all(got == Kind.WORD for got, _ in found(index))

    filled = [index for index in kinds if any(cell.strip() for cell in rows[index])]
    position = next((p for p, index in enumerate(filled) if is_sample(index)), 0)
    if position + 2 < len(filled) and _used(rows[filled[position]]) == 1 < len(expected):
        following = filled[position + 1]  # a lone number above the header is a title
        if is_words(following):
            position = next(p for p in range(position + 1, len(filled)) if is_sample(filled[p]))
    # A damaged or missing first sample must not pass for part of the heading.
    while position:
        index = filled[position - 1]
        if is_words(index) or len(rows[index]) <= max(expected):
            break
        if not found(index) and "nan" not in map(str.lower, rows[index]):
            break
        headed = any(is_words(i) and _used(rows[i]) > max(expected) for i in filled[: position - 1])
        if kinds[index][0] == Kind.WORD and not headed:
            break
        position -= 1
    start = filled[position]
    if hints.header is None and position == 0:
        _refuse_numbered_header(path, rows, start)
    return start


def _refuse_numbered_header(path: Path, rows: Sequence[Row], start: int) -> None:
    first = [cell for cell in rows[start] if cell]
    counts = len(first) > 1 and first == [str(i) for i in range(len(first))]
    below = [row[-len(first) :] for row in rows[start + 1 : start + 4] if row]
    if counts and below and not any(cell.lstrip("-").isdigit() for row in below for cell in row):
        raise ValueError(
            f"{path}, line {start + 1}: {', '.join(first)} may number the columns or be a sample; "
            f"set the header option to {start + 1}, or to 0 for no header"
        )


def _header(above: Sequence[Row], width: int, wanted: Sequence[str]) -> int | None:
    """The row that holds most of the `wanted` names or, failing that, looks most like names."""

    def merit(index: int) -> tuple[int, bool, int, int]:
        row = above[index]
        spellings = {*map(folded, row), *map(bare, row)}
        named = [cell for cell in row[:width] if cell and not _UNIT.fullmatch(cell)]
        matches = sum(folded(n) in spellings or bare(n) in spellings for n in wanted)
        return matches, len(row) >= width, len(named), index

    best = max(range(len(above)), key=merit, default=None)
    if best is None:
        return None
    matches, wide, named, _ = merit(best)
    return best if matches or (wide and named >= min(width, 2)) else None


def _uncommented(row: Row) -> Row:
    stripped = [cell.strip() for cell in row]
    return [stripped[0].lstrip("#%/ "), *stripped[1:]] if is_comment(row) else stripped


def _used(row: Row) -> int:
    """The length of `row` without its last empty cells."""
    return next((i for i in range(len(row), 0, -1) if row[i - 1].strip()), 0)


def _cell(row: Row, index: int) -> str:
    return row[index] if index < len(row) else ""
