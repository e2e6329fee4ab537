"""What the text of one cell means: a number, a missing sample, a time stamp or a word."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from enum import IntEnum

MISSING = frozenset(
    ("", "-", "--", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none")
)
_TIDY = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "’": "'"})
_ENOUGH = 50  # cells that settle the decimal mark
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[ed][+-]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+(?:[{mark}]\d*)?|inf(?:inity)?)"
    )
    for mark, other in _OTHER.items()
}
_PLAIN = re.compile(r"-?\d+(?:[.,]\d+)?")  # most cells, which need no tidying
_TO_PYTHON = {
    mark: str.maketrans({mark: ".", other: None, " ": None, "'": None, "d": "e"})
    for mark, other in _OTHER.items()
}
#: 1.234 and 1,234 are about one or about a thousand.
_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_STAMP = re.compile(r"\d+[-/. ]\w+[-/. ]\d|[a-z]{3,9} \d+, \d{4}|\d+:\d\d")


class Kind(IntEnum):
    EMPTY = 0
    NUMBER = 1
    STAMP = 2
    WORD = 3


def kind(cell: str) -> Kind:
    """What `cell` holds, under either decimal mark."""
    if _PLAIN.fullmatch(cell):
        return Kind.NUMBER
    text = _tidy(cell)
    if text in MISSING:
        return Kind.EMPTY
    if _NUMBER["."].fullmatch(text) or _NUMBER[","].fullmatch(text):
        return Kind.NUMBER
    return Kind.STAMP if _STAMP.match(text) else Kind.WORD


def number(cell: str, decimal: str, certain: bool) -> float:
    """The value of `cell`; NaN if it is missing.

    Unless the `decimal` mark is `certain`, a lone other mark is not taken to group thousands.
    """
    text = _tidy(cell)
    if text in MISSING:
        return math.nan
    if not _NUMBER[decimal].fullmatch(text):
        if _NUMBER[_OTHER[decimal]].fullmatch(text):
            raise ValueError(
                f"{cell!r} does not use the decimal mark {decimal!r}; "
                "use one mark throughout, or name it with the decimal option"
            )
        raise ValueError(f"{cell[:40]!r} is not a number")
    if not certain and _OTHER[decimal] in text and _TWO_WAYS.fullmatch(text):
        raise ValueError(two_ways(cell))
    return float(text.translate(_TO_PYTHON[decimal]))


def decimal_mark(cells: Iterable[str], usual: str) -> tuple[str, str | None]:
    """The decimal mark that most `cells` show, and a cell that leaves it in doubt, if any."""
    votes, doubtful = {usual: 0, _OTHER[usual]: 0}, None
    for cell in cells:
        text = _tidy(cell)
        marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
        if len(marks) == 1:
            votes[marks[0]] += 1
            if votes[marks[0]] > _ENOUGH:
                break
        elif marks and _OTHER[usual] in text:
            doubtful = doubtful or cell
    return max(votes, key=votes.__getitem__), None if any(votes.values()) else doubtful


def two_ways(cell: str) -> str:
    """The complaint about a number such as 1,234."""
    return (
        f"{cell!r} may have a decimal mark or a thousands separator; "
        "set the decimal option to '.' or ','"
    )


def _tidy(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_TIDY)).strip(' \t\n"').lower()
