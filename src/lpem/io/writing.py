"""Columns of numbers as CSV."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any, BinaryIO

import numpy as np

from lpem.data.signals import Array

_ROWS = 2**16  # written at a time
_FORMULA = re.compile(r"""(^|[;\t])(?=[\s"]*[=+\-@])""")


def write_table(file: BinaryIO, columns: Sequence[tuple[str, Array]]) -> None:
    """Write named columns in UTF-8, with every digit. NaN and the end of a short one are empty."""
    file.write(_csv([[_literal(name) for name, _ in columns]]))
    for start in range(0, max(len(values) for _, values in columns), _ROWS):
        block = [values[start : start + _ROWS] for _, values in columns]
        if find_spec("pyarrow"):
            _write_with_arrow(file, block)
        else:  # a model may be run on a .mat file without the `files` extra
            cells = ([v if v == v else "" for v in column.tolist()] for column in block)
            file.write(_csv(zip_longest(*cells)))


def _literal(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, and may start one at ; or tab."""
    return _FORMULA.sub(r"\1'", " ".join(name.splitlines()))


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def _write_with_arrow(file: BinaryIO, block: Sequence[Array]) -> None:
    import pyarrow as pa
    import pyarrow.csv

    size, arrays = max(map(len, block)), []
    for column in block:
        values = np.append(column, np.full(size - len(column), np.nan))
        valid = np.packbits(~np.isnan(values), bitorder="little")
        # `pa.array` would import pandas.
        arrays.append(
            pa.Array.from_buffers(pa.float64(), size, list(map(pa.py_buffer, (valid, values))))
        )
    table = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
    text = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, text, pyarrow.csv.WriteOptions(include_header=False))
    file.write(text.getvalue())
