"""Delimited text. The first lines settle the layout, and Arrow reads the samples."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lpem.io import dialect
from lpem.io.cells import MISSING, Kind, kind
from lpem.io.dialect import SPACES
from lpem.io.layout import HEAD_LINES, Hints, Layout, Row, find_layout, is_comment, used
from lpem.io.sheet import as_table, has_sample
from lpem.io.table import Table

MAX_LINE = 1_000_000
_HEAD_CHARACTERS = 60_000
_NULLS = ["NA", "N/A", "#N/A", "<NA>", "NULL", "None", *sorted(MISSING - {"", "nan", "-nan"})]
_FIGURES = re.compile(r"[-+.,;|\deE \t]*\d[ \t]*")
_PADDED = re.compile(r"^ |  | $|\t")


def read_text(path: Path, hints: Hints) -> Table:
    """Read a CSV file or one like it."""
    text = _Text(path, hints)
    with suppress(ValueError):  # whatever is not plain numbers gets the closer look
        return text.plain_table()
    return text.any_table()


class _Text:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.hints = path, hints

    def plain_table(self) -> Table:
        """The table if nothing but full rows of numbers follows its heading; else a ValueError.

        One such row then shows the layout, since parsing proves that the others are like it.
        """
        head: list[str] = []
        for line in self._head():
            head.append(line)
            # Without a heading, a few rows tell whether the first one numbers the columns.
            if _FIGURES.fullmatch(line) and (len(head) > 3 or not _FIGURES.fullmatch(head[0])):
                break
        delimiter, rows, layout = self._judge(head)
        if self.hints.encoding != Hints.encoding or len(rows[-1]) != layout.width:
            raise ValueError("not a plain table")
        source: Any = pa.OSFile(str(self.path))
        if delimiter == SPACES and _PADDED.search(head[-1]):
            source = pa.py_buffer(_single_spaced(self.path.read_bytes()))
        names = list(map(str, range(layout.width)))
        parsed = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(skip_rows=layout.start, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=False, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.float64()),
                null_values=_NULLS if delimiter == SPACES else ["", *_NULLS],
                decimal_point=layout.decimal,
            ),
        )
        lines = range(layout.start + 1, layout.start + 1 + len(parsed))
        return self._table([_array(column) for column in parsed.columns], lines, layout, delimiter)

    def any_table(self) -> Table:
        """The table, whose rows may hold words and dates, be ragged, or be comments."""
        delimiter, rows, layout = self._judge(list(self._head()))
        widths = [len(row) for row in rows[layout.start :] if row and not is_comment(row)]
        width = layout.width if delimiter == SPACES else max(set(widths), key=widths.count)
        body = self._text.split("\n", layout.start)[-1].rstrip("\n") + "\n"
        data = _single_spaced(body.encode()) if delimiter == SPACES else body.encode()
        parsed, odd = _parse(data, delimiter, width, layout.decimal)
        lines = self._record_lines(data, delimiter, len(parsed) + len(odd), layout.start + 1)
        regular = np.delete(lines, list(odd))

        ragged = {int(lines[i]): dialect.split(text, delimiter) for i, text in odd.items()}
        ragged = {line: row for line, row in ragged.items() if not is_comment(row)}
        for line in sorted(ragged, reverse=True):  # closing words would make text of a column
            if has_sample(ragged[line]) or line < regular[-1:].sum():
                break
            del ragged[line]
        for line, row in ragged.items():
            self._check_ragged(line, row, layout.width, delimiter)
        if ragged:
            # They are parsed with the others, at that width, so that a column has one type.
            mended = io.StringIO()
            csv.writer(mended, delimiter=delimiter, lineterminator="\n").writerows(
                [*row, *[""] * width][:width] for row in ragged.values()
            )
            parsed, _ = _parse(data + mended.getvalue().encode(), delimiter, width, layout.decimal)
        lines = np.concatenate([regular, np.array(list(ragged), dtype=int)])
        arrays = [_array(column) for column in parsed.columns]
        for i in range(width, layout.width):
            extra = [row[i] if i < len(row) else "" for row in ragged.values()]
            blank = np.full(len(regular), np.nan)
            arrays.append(np.concatenate([blank, np.array(extra, object)]) if extra else blank)
        order = np.argsort(lines, kind="stable") if ragged else slice(None)
        return self._table([array[order] for array in arrays], lines[order], layout, delimiter)

    def _open(self) -> io.TextIOWrapper:
        # Digits are ASCII, so a unit such as °C in another code page changes no sample.
        return self.path.open(encoding=self.hints.encoding, errors="replace")

    @cached_property
    def _text(self) -> str:
        with self._open() as file:
            return file.read()

    @cached_property
    def _lines(self) -> list[str]:
        return self._text.split("\n")

    def _head(self) -> Iterator[str]:
        """The first lines; fewer if they are long."""
        size = 0
        with self._open() as file:
            lines = iter(lambda: file.readline(MAX_LINE + 1), "")
            for number, line in enumerate(islice(lines, HEAD_LINES), 1):
                if "\0" in line:
                    raise ValueError(
                        f"{self.path}, line {number}: zero bytes, so this is not a text table in "
                        "that encoding; for a spreadsheet's 'Unicode text' set the encoding option "
                        "to 'utf-16'"
                    )
                if len(line) > MAX_LINE:
                    raise ValueError(
                        f"{self.path}, line {number}: the limit is {MAX_LINE} characters a line"
                    )
                yield line.rstrip("\n")
                size += len(line)
                if size > _HEAD_CHARACTERS and number >= 60:
                    return

    def _judge(self, head: Sequence[str]) -> tuple[str, list[Row], Layout]:
        delimiter = self.hints.delimiter or dialect.find_delimiter(self.path, head, self.hints)
        rows = dialect.split_head(head, delimiter, self.hints)
        decimal = "," if delimiter == ";" else "."
        return delimiter, rows, find_layout(self.path, rows, self.hints, decimal)

    def _table(self, arrays: list[Any], lines: Any, layout: Layout, delimiter: str) -> Table:
        def written(line: int) -> bool:
            return bool(self._lines[line - 1].strip(f' \t"{delimiter}'))

        return as_table(self.path, arrays, lines, layout, self.hints, written)

    def _record_lines(self, data: bytes, delimiter: str, records: int, first: int) -> Any:
        """The line on which each record starts; a quoted cell may run over several."""
        if b'"' not in data or data.count(b"\n") == records:
            return np.arange(first, first + records)
        reader = csv.reader(io.StringIO(data.decode()), delimiter=delimiter, strict=True)
        starts = [first]
        try:
            starts.extend(first + reader.line_num for _ in reader)
        except csv.Error:
            raise ValueError(
                f"{self.path}, line {starts[-1]}: a quotation mark is never closed"
            ) from None
        return np.array(starts[:-1])

    def _check_ragged(self, line: int, row: Row, width: int, delimiter: str) -> None:
        if used(row) > width:
            raise ValueError(
                f"{self.path}, line {line}: {len(row)} cells, but the lines before it have {width}"
            )
        if delimiter == SPACES and len(row) < width and Kind.NUMBER in map(kind, row):
            raise ValueError(
                f"{self.path}, line {line}: {len(row)} cells where other lines have {width}, and "
                "spaces cannot show which is missing; write NaN for a missing sample, and put "
                "names that have spaces in quotation marks"
            )


def _parse(data: bytes, delimiter: str, width: int, decimal: str) -> tuple[Any, dict[int, str]]:
    """The records of `width` cells as a table, and the text of the others by their index."""
    odd = {}

    def set_aside(record: Any) -> str:
        odd[record.number - 1] = record.text
        return "skip"

    parsed = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))),
            use_threads=False,  # threads do not count records
            block_size=min(len(data) + 1, 2**30),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(null_values=["", *_NULLS], decimal_point=decimal),
    )
    return parsed, odd


def _array(column: Any) -> Any:
    """Floats with NaN for nothing, time stamps, or objects. `to_numpy` would import pandas."""
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if pa.types.is_timestamp(column.type):
        stored = wanted = f"datetime64[{column.type.unit}]"
    elif column.type in (pa.float64(), pa.int64()):
        stored, wanted = "f8" if column.type == pa.float64() else "i8", "f8"
    else:
        return np.array([np.nan if cell is None else cell for cell in column.to_pylist()], object)
    values, start = np.empty(len(column), wanted), 0
    for chunk in column.chunks:
        (valid, data), size = chunk.buffers(), len(chunk)
        part, start = values[start : start + size], start + size
        part[:] = np.frombuffer(data, stored, size)
        if chunk.null_count:
            bits = np.unpackbits(np.frombuffer(valid, np.uint8), count=size, bitorder="little")
            part[bits == 0] = None
    return values


def _single_spaced(data: bytes) -> bytes:
    """One space between cells and none around a line, as Arrow splits at every space."""
    codes = np.frombuffer(data.replace(b"\t", b" ") + b"\n", np.uint8)
    kept = (codes[:-1] != ord(" ")) | (codes[1:] > ord(" "))
    return codes[:-1][kept].tobytes().replace(b"\n ", b"\n").removeprefix(b" ")
