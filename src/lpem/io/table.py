"""The columns of one file, whatever its format, and how a user's name or number picks them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lpem.data.signals import Array
from lpem.io import cells

Key: TypeAlias = str | int

MAX_COLUMNS = 10_000
GARBLED = "the file has another encoding; set the encoding option, such as to 'cp1252' for Windows"
_UNIT = re.compile(r"\s*(?:[(\[]([^()\[\]]*)[)\]]|/\s*(\S+))$")


@dataclass(frozen=True, eq=False)
class Column:
    """`cells` holds numbers or, where the reader could not tell, objects."""

    name: str
    cells: NDArray[Any]
    unit: str = ""


@dataclass(frozen=True, eq=False)
class Table:
    """Columns in the order of the file. Several may share a name."""

    path: Path
    columns: Sequence[Column]
    #: The line of the file that holds each row; None for files of arrays.
    lines: range | NDArray[np.intp] | None = None
    #: Empty lines between rows, which were left out.
    gaps: Sequence[int] = ()
    #: The decimal mark of cells that are text, and whether the user named it.
    decimal: str = "."
    certain: bool = False

    def select(self, key: Key) -> list[Column]:
        """The columns that a name or a number stands for: one for each experiment."""
        if found := self.find(key):
            return found
        if part := re.fullmatch(r"(.+)\[(\d+)\]", str(key)):
            found = self.find(part[1])[int(part[2]) :][:1]
        elif re.fullmatch(r"[0-9]+", str(key)):
            found = list(self.columns[int(key) :][:1])
        if not found:
            raise ValueError(f"{self.path} has no column {key!r}; {self._contents()}")
        return found

    def find(self, key: Key) -> list[Column]:
        """The columns of that name, or else of that name but for letter case, unit or struct."""
        for spelling in SPELLINGS if isinstance(key, str) and key else ():
            # What the user spelled out is never dropped: "u [mV]" must not find "u [V]".
            asked = key if spelling is str else folded(str(key))
            found = [c for c in self.columns if spelling(c.name) == asked]
            names = list(dict.fromkeys(c.name for c in found))
            if len(names) > 1:
                raise ValueError(f"{key!r} may mean any of {names} in {self.path}; name one fully")
            if found:
                return found
        return []

    def numbers(self, column: Column) -> Array:
        """The values of `column`: finite, or NaN for an empty cell."""
        if column.cells.ndim != 1 or column.cells.dtype.kind not in "biufO":
            raise ValueError(
                f"{column.name!r} in {self.path} is {column.cells.dtype} of shape "
                f"{column.cells.shape}; it must be real, and (N,) or (N, experiments)"
            )
        if column.cells.dtype.kind == "O":
            values = np.empty(len(column.cells))
            for row, cell in enumerate(column.cells):
                try:
                    if not isinstance(cell, float | int):
                        cell = cells.number(str(cell).strip(), self.decimal, self.certain)
                except ValueError as error:
                    raise ValueError(f"{self.where(column, row)}: {error}") from None
                values[row] = cell
        else:
            values = np.ascontiguousarray(column.cells, np.float64)
        if (infinite := np.isinf(values)).any():
            place = self.where(column, int(infinite.argmax()))
            raise ValueError(f"{place}: the value is infinite; leave a missing output empty")
        return values

    def where(self, column: Column, row: int) -> str:
        """The place of a cell, for a message."""
        place = f"sample {row}" if self.lines is None else f"line {self.lines[row]}"
        return f"{self.path}, {place}, column {self.label(column)!r}"

    def label(self, column: Column) -> Key:
        """The name of `column`, or its number if it has none."""
        return column.name or self.columns.index(column)

    def _contents(self) -> str:
        names = [name for name in dict.fromkeys(c.name for c in self.columns) if name]
        numbers = f"numbers 0 to {len(self.columns) - 1}"
        if not names:
            return f"no column names were found, so choose from the {numbers}"
        listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
        cause = f" ({GARBLED})" if "\ufffd" in listed else ""
        return f"choose from {listed}, or the {numbers}{cause}"


@lru_cache
def folded(name: str) -> str:
    """`name` without the letter case and spacing that people vary."""
    return " ".join(name.replace("_", " ").casefold().split())


@lru_cache
def bare(name: str) -> str:
    """`folded`, and without a unit after it, as in "Time (s)"."""
    return folded(_UNIT.sub("", name))


def unit_of(name: str) -> str:
    """The unit at the end of `name`, or ""."""
    match = _UNIT.search(name)
    return (match[1] or match[2] or "") if match else ""


def _field(name: str) -> str:
    return folded(name.rpartition(".")[2])


#: Ever looser forms of a column's name.
SPELLINGS: tuple[Callable[[str], str], ...] = (str, folded, bare, _field)
