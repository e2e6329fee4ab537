"""Reading and writing tables beside pandas, saved results, and whole commands.

Run the commands on an installed wheel: an editable install checks its build on every import.
"""

import subprocess
import sys

import numpy as np
import pytest

import lpem
from lpem.io.writing import write_table

pd = pytest.importorskip("pandas")

FORMS = {"commas": {}, "semicolons": {"sep": ";", "decimal": ","}, "spaces": {"sep": " "}}
SIZES = [500, 81_920, 10**6]
COMMANDS = {
    "help": "--help",
    "fit": "fit log.csv --u u --y y --model wiener --order 1",
    "simulate": "simulate model.json log.csv --u u --out out.csv",
    "demo": "demo",
}


def frame(rows):
    u, y = np.random.default_rng(0).normal(size=(2, rows)).round(6)
    y[::1000] = np.nan
    return pd.DataFrame({"t": np.arange(rows) / 1000, "u": u, "y": y})


@pytest.mark.parametrize("reader", ["lpem", "pandas"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", SIZES)
def test_read_text(benchmark, tmp_path, rows, form, reader):
    path, benchmark.group = tmp_path / "log.csv", f"read {rows} rows, {form}"
    frame(rows).to_csv(path, index=False, na_rep="NaN", **FORMS[form])
    if reader == "lpem":
        y = benchmark(lpem.read, path, "u", "y").y
    else:
        y = benchmark(pd.read_csv, path, **FORMS[form])["y"]
    assert len(y) == rows


@pytest.mark.parametrize("reader", ["lpem", "pandas"])
@pytest.mark.parametrize("rows", SIZES[:2])
def test_read_workbook(benchmark, tmp_path, rows, reader):
    path, benchmark.group = tmp_path / "log.xlsx", f"read {rows} rows, workbook"
    frame(rows).to_excel(path, index=False)
    if reader == "lpem":
        benchmark(lpem.read, path, "u", "y")
    else:
        benchmark(pd.read_excel, path, engine="openpyxl")


@pytest.mark.parametrize("writer", ["lpem", "pandas", "numpy"])
@pytest.mark.parametrize("rows", SIZES)
def test_write(benchmark, tmp_path, rows, writer):
    table, benchmark.group = frame(rows), f"write {rows} rows"
    table["y"] /= 3  # a prediction has all its digits

    def write():
        with open(tmp_path / "out.csv", "wb") as file:
            if writer == "lpem":
                write_table(file, list(zip("tuy", table.to_numpy().T, strict=True)))
            elif writer == "pandas":
                table.to_csv(file, index=False)
            else:
                np.savetxt(file, table.to_numpy(), delimiter=",")

    benchmark(write)


@pytest.fixture
def result(tmp_path):
    """A fit of log.csv, which is also in model.json."""
    table = frame(2000)
    system = lpem.Wiener(lpem.TF([1], [1, -0.5]), lpem.Polynomial([0, 1, 0.3]), w=lpem.Noise(0.1))
    table["y"] = system.with_params({"v.var": 0.01}).simulate(table["u"], rng=0)
    table.to_csv(tmp_path / "log.csv", index=False)
    model = lpem.Wiener(lpem.TF.free(2, 1), lpem.Polynomial.free(3), w=lpem.Noise())
    result = lpem.fit(model, table["u"], table["y"])
    result.save(tmp_path / "model.json")
    return result


@pytest.mark.benchmark(group="saved result")
@pytest.mark.parametrize("step", ["save", "load"])
def test_saved_result(benchmark, tmp_path, result, step):
    benchmark(result.save if step == "save" else lpem.load, tmp_path / "model.json")


@pytest.mark.benchmark(group="commands")
@pytest.mark.parametrize("command", COMMANDS)
def test_command(benchmark, tmp_path, result, command):
    line = [sys.executable, "-m", "lpem", *COMMANDS[command].split()]
    options = {"cwd": tmp_path, "check": True, "capture_output": True}
    benchmark.pedantic(subprocess.run, (line,), options, rounds=5)


@pytest.mark.benchmark(group="commands")
@pytest.mark.parametrize(
    "code", ["pandas; pandas.read_csv(", "lpem; lpem.read(u='u', y='y', path="]
)
def test_read_in_a_new_process(benchmark, tmp_path, result, code):
    line = [sys.executable, "-c", f"import {code}'log.csv')"]
    benchmark.pedantic(subprocess.check_call, (line,), {"cwd": tmp_path}, rounds=10)


@pytest.mark.benchmark(group="import")
@pytest.mark.parametrize("extra", ["", ", lpem"], ids=["scipy", "scipy and lpem"])
def test_import(benchmark, extra):
    code = f"import scipy.linalg, scipy.optimize, scipy.special{extra}"
    benchmark.pedantic(subprocess.check_call, ([sys.executable, "-c", code],), rounds=10)
