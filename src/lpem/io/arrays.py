"""Files of named arrays: .mat, .npy and .npz. Nothing in them is unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lpem.io.table import MAX_COLUMNS, Column, Table

#: The most that an .npz or .xlsx file may unpack to.
MAX_UNPACKED = 4 * 10**9


def read_arrays(path: Path) -> Table:
    """Each vector is a column, and each matrix several columns under one name."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        check_archive(path)
    with readable(path):
        if suffix == ".mat":
            variables = _matlab(path)
        elif suffix == ".npz":
            with np.load(path) as archive:
                variables = dict(archive)
        else:
            # Mapping the file checks the shape that its header claims against its size.
            variables = {"": np.array(np.lib.format.open_memmap(path, mode="r"))}
    columns = list(_columns(path, "", variables))
    if not columns:
        raise ValueError(f"{path} holds no arrays of numbers")
    # Scalars such as fs come last, so that they do not shift the numbers of the signals.
    return Table(path, sorted(columns, key=lambda column: column.cells.size == 1))


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Report as a ValueError whatever a format's library raises for a damaged file."""
    try:
        yield
    except (ImportError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file: {error}") from error


def check_archive(path: Path) -> None:
    """Refuse a zip archive that would unpack to an absurd size."""
    with readable(path), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > MAX_UNPACKED:
        raise ValueError(f"{path} unpacks to {size:,} bytes; the limit is {MAX_UNPACKED:,}")


def _matlab(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    try:
        variables = loadmat(path, simplify_cells=True)
    except NotImplementedError:
        raise ValueError("it is in MATLAB's 7.3 format; save it with save(..., '-v7')") from None
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _columns(path: Path, name: str, value: Any) -> Iterator[Column]:
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {field: value[field] for field in value.dtype.names}
    if isinstance(value, Mapping):
        for field, member in value.items():
            yield from _columns(path, f"{name}.{field}" if name else field, member)
    elif isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
        for member in value if isinstance(value, list) else value.flat:  # a cell array
            yield from _columns(path, name, member)
    elif (array := np.atleast_1d(np.squeeze(value))).dtype.kind in "biufcMm" and array.size:
        if array.ndim == 2 and array.shape[1] <= min(len(array), MAX_COLUMNS):
            yield from (Column(name, column) for column in array.T)
        else:
            yield Column(name, array)  # refused if it is chosen and is no vector
