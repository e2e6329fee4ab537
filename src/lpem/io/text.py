"""Delimited text. The first lines settle the layout, and pandas reads the samples."""

from __future__ import annotations

import csv
import re
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from lpem.io.cells import Kind, kind
from lpem.io.layout import HEAD_LINES, Hints, Layout, Row, as_table, find_layout, is_comment
from lpem.io.table import Table

MAX_LINE = 1_000_000
_HEAD_CHARACTERS = 60_000
_SPACES = " "
_LONE = "\x1f"  # for one column, whose name may hold any other delimiter
# A quoted cell, or a word with the unit in brackets that follows it.
_WORD = re.compile(r'"([^"]*)"|([^\s(\[]\S*(?: [(\[][^)\]]*[)\]])?|\S+)')


def read_text(path: Path, hints: Hints) -> Table:
    """Read a CSV file or one like it."""
    # Digits are ASCII, so a unit such as °C in another code page changes no sample.
    with path.open(encoding=hints.encoding, errors="replace") as file:
        head: list[str] = []
        size = 0
        while len(head) < HEAD_LINES and (size < _HEAD_CHARACTERS or len(head) < 60):
            if not (line := file.readline(MAX_LINE + 1)):
                break
            head.append(line.rstrip("\n"))
            size += len(line)
            _check_line(path, line, len(head))
        delimiter = hints.delimiter or _delimiter(path, head, hints)
        rows = [_split(line, delimiter) for line in head]
        if delimiter == _SPACES:
            _regroup_heading(head, rows, hints)
        layout = find_layout(path, rows, hints, "," if delimiter == ";" else ".")

        file.seek(0)
        for _ in range(layout.start):
            file.readline()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # `Table.numbers` copes
                warnings.simplefilter("error", pd.errors.ParserWarning)  # cells would be lost
                frame = pd.read_csv(
                    file,
                    sep=r"\s+" if delimiter == _SPACES else delimiter,
                    decimal=layout.decimal,
                    names=range(_width(rows, layout, delimiter)),
                    index_col=False,
                    skip_blank_lines=False,
                    skipinitialspace=any(delimiter + " " in line for line in head),  # slow
                )
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            raise ValueError(_parser_message(path, str(error), layout)) from None

    @cache
    def lines() -> list[str]:
        return path.read_text(hints.encoding, "replace").split("\n")

    def cells_of(row: int) -> Row:
        """pandas gives NaN both for an absent cell and for "NaN"; the line itself tells which."""
        index = layout.start + row
        return rows[index] if index < len(rows) else _split(lines()[index], delimiter)

    if delimiter == _SPACES:
        for row in np.flatnonzero(frame[layout.width - 1].isna()).tolist():
            _refuse_short_row(path, cells_of(row), layout.start + row + 1, layout.width)
    return as_table(path, frame, layout, hints, lambda row: any(map(str.strip, cells_of(row))))


def _check_line(path: Path, line: str, number: int) -> None:
    if "\0" in line:
        raise ValueError(
            f"{path}, line {number}: zero bytes, so this is not a text table in that encoding; "
            "for a spreadsheet's 'Unicode text' set the encoding option to 'utf-16'"
        )
    if len(line) > MAX_LINE:
        raise ValueError(f"{path}, line {number}: the limit is {MAX_LINE} characters a line")


def _split(line: str, delimiter: str) -> Row:
    if delimiter == _SPACES:
        words = [quoted or word for quoted, word in _WORD.findall(line)]
        return [words[0] + words[1], *words[2:]] if words[1:] and words[0] in ("#", "%") else words
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # one cell of over 128 kB
        return [line]


def _regroup_heading(head: Sequence[str], rows: list[Row], hints: Hints) -> None:
    """Between spaces, a line of too many words is names set wider apart, or else a title."""
    samples = [row for row in rows if row and kind(row[0]) in (Kind.NUMBER, Kind.STAMP)]
    if not samples:
        return
    width = max(map(len, samples))
    for index, row in enumerate(rows[: rows.index(samples[0])]):
        if len(row) > width:
            names = re.split(r"\s{2,}|\t", head[index].strip("#% \t"))
            if len(names) == width:
                rows[index] = names
            elif not hints.names:
                rows[index] = []


def _delimiter(path: Path, head: Sequence[str], hints: Hints) -> str:
    """The delimiter of most of the last lines of `head`, which are samples if any are."""
    lines = [line for line in head if re.search(r"\d", line) and not is_comment([line])]
    lines = lines[len(lines) // 3 :][-20:]
    found = [_delimiter_of(line) for line in reversed(lines)]
    # Lines that lost their empty last cell must not outvote the others.
    best = max((d for d in found if d != _LONE), key=found.count, default=_LONE)
    pairs = [line for line in lines if re.fullmatch(r"\s*[+-]?\d+(,\d+)?\s*", line)]
    if best == "," and hints.count == 1 and len(pairs) > 0.8 * len(lines):
        # 1,5 is one number or two. A header tells which.
        words = [line for line in head if re.search(r"[^\W\d]", line)]
        if hints.decimal == "," or (words and "," not in words[-1]):
            return _LONE
        if not words and hints.decimal is None:
            raise ValueError(
                f"{path}, line {head.index(pairs[0]) + 1}: {pairs[0]!r} may be one number or two; "
                "set the decimal option to ',' or '.'"
            )
    return best


def _delimiter_of(line: str) -> str:
    for delimiter in ";|\t":
        row = _split(line, delimiter)
        if len(row) > 1 and Kind.NUMBER in map(kind, row) and ",\t" not in line:
            return delimiter
    words = _split(line, _SPACES)
    if len(words) == 1 and "," not in words[0]:
        return _LONE
    # Between spaces, a comma is a decimal mark only if it stands between digits in a number.
    commas = [word for word in words if "," in word]
    marks = all(kind(word) == Kind.NUMBER and word.strip(",") == word for word in commas)
    return _SPACES if marks and len(words) > 1 else ","


def _width(rows: Sequence[Row], layout: Layout, delimiter: str) -> int:
    """How many cells pandas must expect, comments between the samples included."""
    extra = 1 if delimiter == _SPACES else 0  # `_split` joins a comment's sign to its first word
    comments = (len(row) + extra for row in rows[layout.start :] if is_comment(row))
    return max(layout.width, max(comments, default=0))


def _parser_message(path: Path, message: str, layout: Layout) -> str:
    if long := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", message):
        line = int(long[2]) + layout.start
        return f"{path}, line {line}: {long[3]} cells, but the lines before it have {long[1]}"
    if quote := re.search(r"EOF inside string starting at row (\d+)", message):
        return f"{path}, line {int(quote[1]) + layout.start + 1}: a quotation mark is never closed"
    return f"{path} is not a delimited table: {message}"


def _refuse_short_row(path: Path, row: Row, line: int, width: int) -> None:
    if len(row) < width and not is_comment(row) and Kind.NUMBER in map(kind, row):
        raise ValueError(
            f"{path}, line {line}: {len(row)} cells where other lines have {width}, and spaces "
            "cannot show which is missing; write NaN for a missing sample, and put names that "
            "have spaces in quotation marks"
        )
