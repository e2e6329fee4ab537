"""Reading a million rows beside `pandas.read_csv`, and the time that `import lpem` adds."""

import subprocess
import sys

import numpy as np
import pytest

import lpem

pd = pytest.importorskip("pandas")

FORMS = {"commas": {}, "semicolons": {"sep": ";", "decimal": ","}, "spaces": {"sep": " "}}


@pytest.fixture(scope="module", params=FORMS)
def table(request, tmp_path_factory):
    u, y = np.random.default_rng(0).normal(size=(2, 10**6)).round(6)
    y[::1000] = np.nan
    path = tmp_path_factory.mktemp("tables") / "log.csv"
    frame = pd.DataFrame({"t": np.arange(len(u)) / 1000, "u": u, "y": y})
    frame.to_csv(path, index=False, na_rep="NaN", **FORMS[request.param])
    return request.param, path


@pytest.mark.parametrize("reader", ["lpem", "pandas"])
def test_million_rows(benchmark, table, reader):
    form, path = table
    benchmark.group = f"a million rows, {form}"
    if reader == "lpem":
        y = benchmark(lpem.read, path, "u", "y").y
    else:
        y = benchmark(pd.read_csv, path, **FORMS[form])["y"]
    assert len(y) == 10**6


@pytest.mark.benchmark(group="import")
@pytest.mark.parametrize("extra", ["", ", lpem"], ids=["scipy", "scipy and lpem"])
def test_import(benchmark, extra):
    """Run this on an installed wheel: an editable install checks its build on every import."""
    code = f"import scipy.linalg, scipy.optimize, scipy.special{extra}"
    benchmark.pedantic(subprocess.check_call, ([sys.executable, "-c", code],), rounds=10)
