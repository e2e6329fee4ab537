"""Where the samples begin in a sheet of cells, and which row above them names the columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TypeAlias

from lpem.io import cells
from lpem.io.cells import Kind
from lpem.io.table import MAX_COLUMNS, bare, folded

Row: TypeAlias = Sequence[str]

#: The layout is judged from this many first lines.
HEAD_LINES = 400
_UNIT = re.compile(r"[(\[].*[)\]]|[mkµunp]?[sVAWN]|(?i:sec|seconds?|volts?|min|h|%|-|.?C)")
COMMENT = re.compile(r"\s*(?:#(?![A-Z/0]{3,}[!?]?$)|%|//)")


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
        header = _header(above, max(map(used, samples)), hints.names)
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


def is_comment(row: Row) -> bool:
    """Whether `row` starts as a comment does. A spreadsheet's #N/A is none."""
    return bool(row and COMMENT.match(row[0]))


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
    columns = (
        [k for k in column if k != Kind.EMPTY]
        for column in zip_longest(*later, fillvalue=Kind.EMPTY)
    )
    usual = [max(dict.fromkeys(column), key=column.count, default=Kind.WORD) for column in columns]
    expected = {i: k for i, k in enumerate(usual) if k != Kind.WORD}

    def found(index: int) -> list[tuple[Kind, Kind]]:
        row = kinds[index]
        return [(row[i], k) for i, k in expected.items() if i < len(row) and row[i] != Kind.EMPTY]

    def is_sample(index: int) -> bool:
        return {got == want for got, want in found(index)} == {True}

    def is_words(index: int) -> bool:
        return {got for got, _ in found(index)} == {Kind.WORD}

    filled = [index for index in kinds if "".join(rows[index]).strip()]
    position = next((p for p, index in enumerate(filled) if is_sample(index)), 0)
    if position + 2 < len(filled) and used(rows[filled[position]]) == 1 < len(expected):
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
        headed = any(is_words(i) and used(rows[i]) > max(expected) for i in filled[: position - 1])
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


def used(row: Row) -> int:
    """The length of `row` without its last empty cells."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length
