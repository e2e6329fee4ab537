"""The sample time of a table, from its time column or from an entry named fs or Ts."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from lpem.data.signals import Array
from lpem.io import cells
from lpem.io.table import Column, Table, bare

#: Steps that differ from the usual one by more than this fraction are reported.
TOLERANCE = 0.01
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "min": 60.0, "h": 3600.0}
_TIME = re.compile(r"(?:\w+\.)*(?:t|time|time ?stamp|date ?time|seconds?)(?: (s|[nuµμm]s|min|h))?")


class UnevenSamplingWarning(UserWarning):
    """The samples of a file are not evenly spaced, though every model takes them to be."""


def time_columns(table: Table, signals: Collection[Column]) -> list[Column]:
    """The columns whose name says that they hold the time."""
    found = [c for c in table.columns if _TIME.fullmatch(bare(c.name)) and c not in signals]
    # A capital T is as often a temperature.
    found = [c for c in found if len(c.cells) > 1 and (c.name[0] != "T" or _is_time(table, c))]
    return [c for c in found if c.name == found[0].name]


def stated_sample_time(table: Table) -> float | None:
    """The one value of an entry named Ts or dt, or the inverse of one named fs."""
    for column in table.columns:
        name = bare(column.name).rpartition(".")[2]
        if name in ("fs", "ts", "dt") and (numbers := _numbers(table, column)) is not None:
            values = np.unique(numbers)
            if len(values) == 1 and values[0] > 0:
                return 1 / float(values[0]) if name == "fs" else float(values[0])
    return None


def sample_time(table: Table, column: Column, samples: int) -> float | None:
    """The step of the first `samples` times in `column`; in seconds, if it has a known unit."""
    times = _times(table, column)[:samples]
    if len(times) < samples or np.isnan(times).any():
        row = int(np.isnan(times).argmax()) if len(times) == samples else len(times) - 1
        raise ValueError(f"{table.where(column, row)}: a time is missing{_IGNORE}")
    if samples < 2:
        return None
    steps = np.diff(times)
    if (least := steps.min()) < 0:
        place = table.where(column, int((steps < 0).argmax()) + 1)
        raise ValueError(f"{place}: time runs backwards; sort the rows or split the file{_IGNORE}")
    step = (times[-1] - times[0]) / (samples - 1)
    if steps.max() - least > TOLERANCE * step:
        usual = float(np.median(steps))
        odd = np.abs(steps - usual) > TOLERANCE * usual
        if odd.any():
            first = int(odd.argmax())
            warnings.warn(
                f"{table.where(column, first + 1)}: uneven sampling, a step of {steps[first]:.6g} "
                f"where {usual:.6g} is usual ({odd.sum()} of {len(steps)} steps differ). "
                "The samples are used as if evenly spaced",
                UnevenSamplingWarning,
                stacklevel=4,
            )
            step = usual or step
    return float(step) or None


_IGNORE = " (or set the time option to none, to ignore this column)"


def _is_time(table: Table, column: Column) -> bool:
    if bare(column.name) != "t" or (numbers := _numbers(table, column)) is None:
        return True
    steps = np.diff(numbers)
    return len(steps) > 0 and bool((steps > 0).mean() > 0.9 or (steps < 0).all())


def _numbers(table: Table, column: Column) -> Array | None:
    """The values in `column`, unless it holds anything but numbers and gaps."""
    try:
        numbers = table.numbers(column)
    except ValueError:
        return None
    return numbers[~np.isnan(numbers)]


def _times(table: Table, column: Column) -> Array:
    values = column.cells
    if values.dtype.kind == "O" and cells.kind(str(values[0])) == cells.Kind.STAMP:
        values = _stamps(table, column)
    if values.dtype.kind in "Mm":
        return (values - values[0]) / np.timedelta64(1, "s")
    named = _TIME.fullmatch(bare(column.name))
    seconds = _SECONDS.get(column.unit or (named and named[1]) or "")
    return table.numbers(column) * seconds if seconds else table.numbers(column)


def _stamps(table: Table, column: Column) -> Any:
    """Dates or clock times. Day and month may come in either order if the steps are the same."""
    import pandas as pd

    text = (
        pd.Series(column.cells).astype(str).str.strip().str.replace(r"(?<=:\d\d),", ".", regex=True)
    )
    if re.fullmatch(r"\d+:\d\d(:\d\d)?(\.\d+)?", text[0]):
        clock = text if text[0].count(":") == 2 else "0:" + text if "." in text[0] else text + ":00"
        times = pd.to_timedelta(clock, errors="coerce").to_numpy()
        midnights = np.cumsum(np.diff(times, prepend=times[0]) < np.timedelta64(-12, "h"))
        readings = [times + midnights * np.timedelta64(1, "D")]
    else:
        iso = re.match(r"\d{4}", text[0])
        options: list[Any] = [{"format": "ISO8601"}] if iso else [{}, {"dayfirst": True}]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # pandas' remarks on the order it inferred
            parsed = [pd.to_datetime(text, errors="coerce", utc=True, **o) for o in options]
        readings = [stamps.dt.tz_localize(None).to_numpy() for stamps in parsed]
    whole = [times for times in readings if not np.isnat(times).any()]
    if not whole:
        row = max(int(np.isnat(times).argmax()) for times in readings)
        raise ValueError(f"{table.where(column, row)}: {text[row]!r} is not a time{_IGNORE}")
    even = [times for times in whole if len(np.unique(np.diff(times))) <= 1] or whole
    if not np.array_equal(np.diff(even[0]), np.diff(even[-1])):
        raise ValueError(
            f"{table.where(column, 0)}: {text[0]!r} may have the day or the month first; "
            f"write dates as 2024-12-31{_IGNORE}"
        )
    return even[0]
