"""From measurement files to the `u` and `y` that `fit` takes."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from lpem.data.signals import MAX_CHANNELS, Array, check_choice, check_count
from lpem.io import sampling
from lpem.io.arrays import read_arrays
from lpem.io.layout import HEAD_LINES, Hints
from lpem.io.table import Column, Key, Table

File: TypeAlias = str | PathLike[str]
Keys: TypeAlias = Key | Sequence[Key] | None


@dataclass(frozen=True, eq=False)
class Measurement:
    """Signals read from files. It unpacks as `u, y`.

    Each is an array, a list of arrays for several experiments, or None if it was not asked for.
    """

    u: Any
    y: Any
    #: In seconds where the file gives a unit, else in its own unit; None if it does not tell.
    sample_time: float | None
    u_names: tuple[str, ...]
    y_names: tuple[str, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.u, self.y))


def read(
    path: File | Sequence[File],
    u: Keys = None,
    y: Keys = None,
    *,
    time: Key | Literal[False] | None = None,
    header: int | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
) -> Measurement:
    """Read inputs and outputs from delimited text, .xlsx, .mat, .npy or .npz files.

    Several files, or several columns under one name, are several experiments. An empty output
    cell is a missing sample. Text and .xlsx need the extra `lpem[files]`.

    Parameters
    ----------
    path : path or list of paths
    u, y : str, int or a list of them, one for each channel
        A column's name, or its number counted from 0. "u[1]" is the second column named u.
    time : str, int or False, optional
        The column that gives the sample time. By default one named t, time or the like;
        False or "none" for no column.
    header : int, optional
        The line of the column names, counted from 1; 0 for none. Found by default.
    delimiter, decimal : str, optional
        Found by default. The delimiter " " is any run of spaces and tabs.
    sheet : str, optional
        Needed if several sheets of a workbook hold numbers.
    encoding : str
        Of a text file.

    Examples
    --------
    >>> path = getfixture("tmp_path") / "log.csv"
    >>> _ = path.write_text("Time (ms);Valve;Level\\n0;1,5;0,25\\n20;2;\\n40;2,5;0,75\\n")
    >>> log = read(path, u="valve", y="level")
    >>> log.u, log.y, log.sample_time
    (array([1.5, 2. , 2.5]), array([0.25,  nan, 0.75]), 0.02)
    """
    if hasattr(path, "read"):
        raise TypeError(f"path must name a file or several; it is an open {type(path).__name__}")
    paths = [Path(p).expanduser() for p in ([path] if isinstance(path, str | PathLike) else path)]
    inputs, outputs = _as_keys(u, "u"), _as_keys(y, "y")
    if not paths or not inputs + outputs:
        raise ValueError("name at least one file in path, and one column in u or y")
    if header is not None:
        check_count(header, "header", 0, HEAD_LINES)
    if decimal is not None:
        check_choice(decimal, "decimal", (".", ","))
    if delimiter is not None and not re.fullmatch(r"[\t -!#-~]", delimiter):
        raise ValueError(f"delimiter is {delimiter!r}; give one ASCII character, such as ';'")
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; try 'utf-8' or 'utf-16'") from None
    names = [key for key in inputs + outputs if isinstance(key, str) and not key.isdigit()]
    hints = Hints(names, len(inputs + outputs), header, delimiter, decimal, sheet, encoding)

    parts = [
        part for file in paths for part in _experiments(_table(file, hints), inputs, outputs, time)
    ]
    steps = [part.sample_time for part in parts if part.sample_time is not None]
    if steps and max(steps) > (1 + sampling.TOLERANCE) * min(steps):
        raise ValueError(
            f"the experiments have sample times from {min(steps):.6g} to {max(steps):.6g}, "
            "but one model needs one sample time"
        )
    first = parts[0]
    us, ys = [part.u for part in parts], [part.y for part in parts]
    return Measurement(
        us if inputs and len(parts) > 1 else first.u,
        ys if outputs and len(parts) > 1 else first.y,
        steps[0] if steps else None,
        first.u_names,
        first.y_names,
    )


def _as_keys(keys: Keys, name: str) -> list[Key]:
    listed = (
        [] if keys is None else list(keys) if isinstance(keys, list | tuple | range) else [keys]
    )
    check_count(len(listed), f"the number of columns in {name}", 0, MAX_CHANNELS)
    return [k if isinstance(k, str) else check_count(k, f"a column of {name}") for k in listed]


def _table(path: Path, hints: Hints) -> Table:
    if not path.is_file():
        cause = ", only a folder or a pipe of that name" if path.exists() else ""
        raise FileNotFoundError(f"there is no file {path}{cause}")
    suffix = path.suffix.lower()
    if suffix in (".mat", ".npy", ".npz"):
        return read_arrays(path)
    if suffix in (".xls", ".xlsb", ".ods", ".gz", ".zip"):
        raise ValueError(f"{path}: {suffix} files are not read; save the table as .xlsx or .csv")
    try:
        if suffix in (".xlsx", ".xlsm"):
            from lpem.io.workbook import read_workbook

            return read_workbook(path, hints)
        from lpem.io.text import read_text

        return read_text(path, hints)
    except ImportError as error:
        raise ImportError(f"reading {path} needs: pip install 'lpem[files]' ({error})") from error


def _experiments(
    table: Table, inputs: list[Key], outputs: list[Key], time: Key | Literal[False] | None
) -> Iterator[Measurement]:
    keys = inputs + outputs
    groups = [table.select(key) for key in keys]
    if len({len(group) for group in groups}) > 1:
        counts = ", ".join(f"{k!r} has {len(g)}" for k, g in zip(keys, groups, strict=True))
        many = next(k for k, g in zip(keys, groups, strict=True) if len(g) > 1)
        raise ValueError(
            f"{table.path}: columns under one name are experiments, but {counts}; "
            f"to take them as channels, name each: '{many}[0]', '{many}[1]', ..."
        )
    signals = [column for group in groups for column in group]
    if len(set(signals)) < len(signals):
        raise ValueError(f"{table.path}: the columns {keys} name one column twice")
    if table.gaps and not inputs and len(signals) == len(table.columns):
        raise ValueError(
            f"{table.path}, line {table.gaps[0]}: with no input or time column, an empty row may "
            "be a missing sample or nothing; write NaN in it, or delete it"
        )
    if time is None:
        clocks = sampling.time_columns(table, signals)
    else:
        clocks = [] if time is False or time == "none" else table.select(time)

    for index, columns in enumerate(zip(*groups, strict=True)):
        values = _aligned(table, columns, len(inputs), len(groups[0]) > 1)
        if clocks:
            clock = clocks[index if len(clocks) == len(groups[0]) else 0]
            step = sampling.sample_time(table, clock, len(values[0]))
        else:
            step = sampling.stated_sample_time(table)
        labels = tuple(column.name or f"column {table.label(column)}" for column in columns)
        n = len(inputs)
        yield Measurement(_stacked(values[:n]), _stacked(values[n:]), step, labels[:n], labels[n:])


def _aligned(table: Table, columns: Sequence[Column], inputs: int, several: bool) -> list[Array]:
    """The values of one experiment's columns, of which the first `inputs` may have no gap."""
    values = [table.numbers(column) for column in columns]
    if len({len(v) for v in values}) > 1:
        sizes = (f"{table.label(c)!r} has {len(v)}" for c, v in zip(columns, values, strict=True))
        raise ValueError(f"{table.path}: the numbers of samples differ: {', '.join(sizes)}")
    empty = [np.isnan(v) for v in values]
    for column, gaps in zip(columns, empty, strict=True):
        if gaps.all():
            raise ValueError(f"{table.path}: column {table.label(column)!r} is empty")
    # Experiments side by side may end at different rows.
    end = len(values[0])
    if (inputs or several) and empty[0][-1]:
        end -= int(reduce(np.logical_and, empty)[::-1].argmin())
    for column, gaps in zip(columns[:inputs], empty[:inputs], strict=True):
        if gaps[:end].any():
            place = table.where(column, int(gaps.argmax()))
            raise ValueError(f"{place}: the input is missing; only outputs may be")
    return [v[:end] for v in values]


def _stacked(channels: Sequence[Array]) -> Array | None:
    return np.column_stack(channels) if len(channels) > 1 else channels[0] if channels else None
