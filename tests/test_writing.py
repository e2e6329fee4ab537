import csv
import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lpem.io import writing


@pytest.mark.parametrize("arrow", [True, False])
def test_a_table_keeps_every_digit_and_leaves_gaps_empty(monkeypatch, arrow):
    monkeypatch.setattr(writing, "find_spec", lambda name: arrow)
    rng = np.random.default_rng(0)
    long = rng.normal(size=(70_000, 2))[:, 0] * 10.0 ** rng.integers(-300, 300, 70_000)
    file = io.BytesIO()
    writing.write_table(file, [("a", long), ("b", np.array([1, np.nan, 0.1]))])
    header, *rows = csv.reader(io.StringIO(file.getvalue().decode()))
    assert header == ["a", "b"]
    assert_array_equal([float(a) for a, _ in rows], long)
    assert {i: float(b) for i, (_, b) in enumerate(rows) if b} == {0: 1, 2: 0.1}


@pytest.mark.parametrize("name", ["=1+1", " @a", "-b", "+c", "a;=1", "a\t=1", "a\r=1", 'a,"=1'])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_name_becomes_a_formula_whatever_divides_the_cells(name, delimiter):
    file = io.BytesIO()
    writing.write_table(file, [(name, np.ones(1)), ("y", np.ones(1))])
    header, _ = csv.reader(io.StringIO(file.getvalue().decode()), delimiter=delimiter)
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in header)
