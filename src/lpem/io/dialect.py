"""Which character divides the cells of a text file, and how a line falls apart at it."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from lpem.io.cells import Kind, kind
from lpem.io.layout import Hints, Row, is_comment

#: Stands for any run of spaces and tabs.
SPACES = " "
_LONE = "\x1f"  # for one column, whose name may hold any other delimiter
# A quoted cell, or a word with the unit in brackets that follows it.
_WORD = re.compile(r'"([^"]*)"|([^\s(\[]\S*(?: [(\[][^)\]]*[)\]])?|\S+)')


def find_delimiter(path: Path, head: Sequence[str], hints: Hints) -> str:
    """The delimiter of most of the last lines of `head`, which are samples if any are."""
    lines = [line for line in head if re.search(r"\d", line) and not is_comment([line])]
    lines = lines[len(lines) // 3 :][-20:]
    found = [_delimiter_of(line) for line in reversed(lines)]
    # Lines that lost their empty last cell must not outvote the others.
    best = max((d for d in found if d != _LONE), key=found.count, default=_LONE)
    if best != "," or hints.count > 1:
        return best
    lines = [line for line in lines if not re.search(r"[^\W\deE]", line)]
    pairs = [line for line in lines if re.fullmatch(r"\s*[+-]?\d+(,\d+)?([eE][+-]?\d+)?\s*", line)]
    if len(pairs) > 0.8 * len(lines):
        # 1,5 is one number or two. A header tells which.
        words = [line for line in head if re.search(r"[^\W\deE]|^\W*[eE]", line)]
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
        row = split(line, delimiter) if delimiter in line else []
        if len(row) > 1 and Kind.NUMBER in map(kind, row) and ",\t" not in line:
            return delimiter
    words = split(line, SPACES)
    if len(words) == 1:
        return "," if "," in words[0] else _LONE
    # Between spaces, a comma is a decimal mark only if it stands between digits in a number.
    commas = [word for word in words if "," in word]
    marks = all(kind(word) == Kind.NUMBER and word.strip(",") == word for word in commas)
    return SPACES if marks else ","


def split(line: str, delimiter: str) -> Row:
    """The cells of one line."""
    if delimiter == SPACES:
        words = [quoted or word for quoted, word in _WORD.findall(line)]
        return [words[0] + words[1], *words[2:]] if words[1:] and words[0] in ("#", "%") else words
    if '"' not in line and " " not in line:
        return line.split(delimiter) if line else []
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # one cell of over 128 kB
        return [line]


def split_head(head: Sequence[str], delimiter: str, hints: Hints) -> list[Row]:
    """The cells of each of the first lines."""
    rows = [split(line, delimiter) for line in head]
    if delimiter == SPACES:
        _regroup_heading(head, rows, hints)
    return rows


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
