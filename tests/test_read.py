import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import savemat

import lpem
from lpem.io.sampling import UnevenSamplingWarning

U, Y = [1.5, -2.0, 1250.25], [0.5, np.nan, 3.0]


@pytest.fixture
def write(tmp_path):
    def write(text, name="log.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


SAME_TABLE = {
    "clean": "u,y\n1.5,0.5\n-2,\n1250.25,3\n",
    "semicolons and decimal commas": "u;y\n1,5;0,5\n-2;\n1250,25;3\n",
    "thousands": "u;y\n1,5;0,5\n-2;\n1.250,25;3\n",
    "quoted decimal commas": 'u,y\n"1,5","0,5"\n-2,\n"1250,25",3\n',
    "tabs": "u\ty\n1.5\t0.5\n-2\t\n1250.25\t3\n",
    "spaces": "  u   y\n  1.5  0.5\n -2  NaN\n1250.25 3  \n",
    "spaces and decimal commas": "u y\n1,5 0,5\n-2 -\n1250,25 3\n",
    "units in names": "u (V) y [m]\n1.5 0.5\n-2 NaN\n1250.25 3\n",
    "padding": "u , y\n1.5 , 0.5\n-2 ,  \n1250.25 , 3\n",
    "savetxt": "# u y\n1.5e0 5e-1\n-2e0 nan\n1.25025e3 3e0\n",
    "title and units": "Run 7, rig B\n\nu,y\nV,m\n1.5,0.5\n-2,\n1250.25,3\n",
    "units above": "V,m\nu,y\n1.5,0.5\n-2,\n1250.25,3\n",
    "a number as title": "2024,\nu,y\n1.5,0.5\n-2,\n1250.25,3\n",
    "settings above": "Model,TBS\nLength,3\n\nu,y\n1.5,0.5\n-2,\n1250.25,3\n",
    "empty rows": "\nu,y\n\n1.5,0.5\n,\n-2,\n\n1250.25,3\n\n\n",
    "comments and closing words": "u,y\n1.5,0.5\n# a, b, 3\n-2,#N/A\n1250.25,3\nEnd of log\n",
    "case, mark and line ends": "\ufeffU,Y\r\n1.5,0.5\r\n-2,\r\n1250.25,3\r\n",
    "old line ends": "u,y\r1.5,0.5\r-2,\r1250.25,3",
    "Fortran exponents and a true minus": "u,y\n1.5D0,0.5\n−2,\n1250.25,3\n",
    "a lost last cell": "u,y\n1.5,0.5\n-2\n1250.25,3\n",
    "a late note": "u,y,note\n1.5,0.5\n-2,\n1250.25,3,done\n",
    "a note of two lines": 'u,y,note\n1.5,0.5,"one,\n2,3"\n-2,,\n1250.25,3,\n',
    "fixed widths": "   u    y\r\n  1.5   0.5 \r\n -2\t NaN\r\n1250.25 3\r\n",
    "exponents between semicolons": "u;y\n1.500e+00;5.000e-01\n-2.000e+00;\n1.25025e3;3.000e0\n",
    "trailing delimiter": "u,y,\n1.5,0.5,\n-2,,\n1250.25,3,\n",
}


@pytest.mark.parametrize("form", SAME_TABLE)
@pytest.mark.parametrize("keys", [("u", "y"), (0, 1)])
def test_tables_as_people_save_them_give_the_same_signals(write, form, keys):
    assert_array_equal(list(lpem.read(write(SAME_TABLE[form]), *keys)), [U, Y])


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_no_header(write, delimiter):
    text = "1.5,0.5\n-2,NaN\n1250.25,3\n".replace(",", delimiter)
    assert_array_equal(list(lpem.read(write(text), 0, "1")), [U, Y])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("u,y\n1,2\n,3\n4,5\n", "line 3, column 'u': the input is missing"),
        ("u,y\n1,2\nNaN,NaN\n4,5\n", "line 3, column 'u': the input is missing"),
        ("u,y\n1,2\n\n3,OVLD\n4,5\n", "line 4, column 'y': 'OVLD' is not a number"),
        ("u,y\nERR,2\n3,4\n4,5\n", "line 2, column 'u': 'ERR'"),
        ("u,y\n1,2\n3,inf\n", "line 3.*infinite"),
        ("u,y\n1,2\n3,4\nu,y\n5,6\n7,8\n", "line 4.*'u' is not a number"),
        ("u,y\n1,5,2,5\n3,5,4,5\n", "line 2: more cells than the 2 names"),
        ("u,y\n" + "1,2\n" * 500 + "1,2,3\n", "line 502: 3 cells"),
        ("u y z\n1 2 3\n4 6\n7 8 9\n", "line 3: 2 cells.*spaces cannot show"),
        ("u\ty\n1,234\t2\n987\t3\n", "line 2: '1,234' may have a decimal mark or a thousands"),
        ("u;y\n1,5;2,5\n1.234;3\n", "line 3.*'1.234' may have"),
        ("u;y\n1,5;2,5\n1.5;3\n", "line 3.*does not use the decimal mark"),
        ("name,u,y\na,1,2\nb,3,4\nTotal,4,6\n", "line 4: the row 'Total' is no sample"),
        ("t,u,y\n3,1,2\n2,3,4\n1,4,6\n", "line 3.*time runs backwards"),
        ("u [V],u [mV],y\n1,2,3\n", "'u' may mean any of"),
        ("u,y,y\n1,2,3\n4,5,6\n", r"'y' has 2.*'y\[0\]'"),
        ("a,b\n1,2\n", "no column 'u'; choose from 'a', 'b'"),
        ('u,y\n1,2\n3,"4\n5,6\n', "line 3: a quotation mark"),
        ('u,y,note\n1,2,\n3,4,"open\n5,6,\n7,8,\n', "line 3: a quotation mark"),
        ('u,y,note\n1,2,"a\nb"\n,4,\n', "line 4, column 'u': the input is missing"),
        ("u y z\n1 2 3\n4 5 6\n7  9\n", "line 4: 2 cells.*spaces cannot show"),
        ("u,y\n", "no numbers"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(write, text, message):
    with pytest.raises(ValueError, match=message):
        lpem.read(write(text), "u", "y")


def test_names_and_titles_with_spaces_between_spaces(write):
    path = write("Pump speed  Tank level\n1 2\n3 4\n")
    assert lpem.read(path, "pump speed", "tank level").y.tolist() == [2, 4]
    assert lpem.read(write("Test 3 at 20 C\n1 2\n3 4\n"), 0, 1).y.tolist() == [2, 4]


def test_options_settle_what_is_ambiguous(write):
    path = write("u\ty\n1,234\t2\n987\t3\n")
    assert lpem.read(path, "u", decimal=".").u.tolist() == [1234, 987]
    assert lpem.read(path, "u", decimal=",").u.tolist() == [1.234, 987]
    path = write("0,1\n0.5,0.25\n0.75,0.125\n")
    with pytest.raises(ValueError, match="may number the columns"):
        lpem.read(path, 0, 1)
    assert [len(lpem.read(path, 0, 1, header=line).u) for line in (0, 1)] == [3, 2]
    path = write("u\ty\n1\t2\n", encoding="utf-16")
    with pytest.raises(ValueError, match="utf-16"):
        lpem.read(path, "u", "y")
    assert lpem.read(path, "u", "y", encoding="utf-16").y == [2]


def test_one_column_with_decimal_commas_is_not_taken_for_two(write):
    assert lpem.read(write("tank level\n1,5\n2\n2,25\n"), y=0).y.tolist() == [1.5, 2, 2.25]
    assert lpem.read(write("Log 7\ny\n1,5e+00\n2,250e-01\n"), y=0).y.tolist() == [1.5, 0.225]
    with pytest.raises(ValueError, match="one number or two"):
        lpem.read(write("1,5\n2,25\n"), y=0)


def test_an_empty_row_in_a_lone_series_is_not_dropped_silently(write):
    with pytest.raises(ValueError, match=r"line 3.*missing sample or nothing"):
        lpem.read(write("y\n1\n\n2\n"), y="y")
    series = lpem.read(write("y\nNaN\n1\nNaN\n2\n"), y="y").y
    assert_array_equal(series, [np.nan, 1, np.nan, 2])


def test_decimal_commas_are_found_after_a_long_rest(write):
    u, _ = lpem.read(write("u;y\n" + "0;0\n" * 1000 + "0,5;1\n"), "u", "y")
    assert u[-1] == 0.5


def test_channels_named_by_numbers_and_a_unit_in_another_code_page(write):
    path = write("x-axis,1,2\nsecond,Volt,°C\n0,1.5,2.5\n0.1,3.5,4.5\n", encoding="cp1252")
    log = lpem.read(path, "1", "2", time="x-axis")
    assert (log.u.tolist(), log.y.tolist(), log.sample_time) == ([1.5, 3.5], [2.5, 4.5], 0.1)


def test_a_name_in_another_code_page_is_explained(write):
    path = write("u,y [°C]\n1,2\n", encoding="cp1252")
    with pytest.raises(ValueError, match=r"another encoding.*cp1252"):
        lpem.read(path, "u", "y [°C]")
    assert lpem.read(path, "u", "y [°C]", encoding="cp1252").y_names == ("y [°C]",)


def test_a_path_may_start_at_home_but_is_no_open_file(write, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    with write("u\n1\n2\n").open() as file, pytest.raises(TypeError, match="must name a file"):
        lpem.read(file, "u")
    assert lpem.read("~/log.csv", "u").u.tolist() == [1, 2]


def test_columns_under_one_name_and_files_are_experiments(write):
    path = write("u,,y,,fs,\n1,2,3,4,50,\n5,6,7,8,,\n9,,0,,,\n")
    log = lpem.read([path, write("y,u\n1,2\n", "more.csv")], "u", "y")
    assert [u.tolist() for u in log.u] == [[1, 5, 9], [2, 6], [2]]
    assert [y.tolist() for y in log.y] == [[3, 7, 0], [4, 8], [1]]
    assert log.sample_time == 0.02
    assert lpem.read(write("u,u\n1,2\n3,4\n"), ["u[1]", "u[0]"]).u.tolist() == [[2, 1], [4, 3]]


@pytest.mark.parametrize(
    ("name", "times", "step"),
    [
        ("t", ["0", "0.5", "1"], 0.5),
        ("Time [ms]", ["0", "20", "40"], 0.02),
        ("time_min", ["1", "2", "3"], 60),
        ("timestamp", ["2024-02-28 23:59:58", "2024-02-29 00:00:00", "2024-02-29 00:00:02"], 2),
        ("time", ["01/02/2024 23:00", "02/02/2024 00:00", "02/02/2024 01:00"], 3600),
        ("time", ["1 Feb 2024 10:00", "1 Feb 2024 10:01", "1 Feb 2024 10:02"], 60),
        ("time", ["23:59:59.5", "00:00:00.0", "00:00:00.5"], 0.5),
        ("T", ["21.5", "21.1", "21.9"], None),
    ],
)
def test_a_time_column_gives_the_sample_time(write, name, times, step):
    path = write(f"{name},u,y\n" + "".join(f"{t},1.5,2\n" for t in times))
    assert lpem.read(path, "u", "y").sample_time == pytest.approx(step)


def test_uneven_sampling_is_reported_with_its_line(write):
    path = write("t,u,y\n" + "".join(f"{t},1,2\n" for t in (0, 1, 2, 4, 5)))
    with pytest.warns(UnevenSamplingWarning, match="line 5.*a step of 2 where 1 is usual"):
        assert lpem.read(path, "u", "y").sample_time == 1
    for off in (False, "none"):
        assert lpem.read(path, "u", "y", time=off).sample_time is None
    with pytest.raises(ValueError, match="sample times from 1 to 2"):
        lpem.read([write(f"t,u\n0,1\n{t},1\n", f"{t}.csv") for t in (1, 2)], "u")


@pytest.mark.parametrize("delimiter", [",", " ", "   "])
@pytest.mark.parametrize("untidy", [False, True])
def test_a_long_file_gives_every_digit_and_the_right_line(write, delimiter, untidy):
    u, y = np.random.default_rng(0).normal(size=(2, 60_000))
    y[5::1000] = np.nan
    rows = [f"{a!r}{delimiter}{b!r}" for a, b in zip(u.tolist(), y.tolist(), strict=True)]
    lines = [f"u{delimiter}y", *(row.replace("nan", "NA") for row in rows)]
    if untidy:
        lines = [*lines[:50_000], "# 20 °C at 12, 13 and 14", "", *lines[50_000:], "End of log"]
    read = lpem.read(write("\n".join(lines), encoding="cp1252"), "u", "y")
    assert_array_equal(list(read), [u, y])
    lines[55_000] = f"1{delimiter}OVLD"
    with pytest.raises(ValueError, match="line 55001, column 'y': 'OVLD'"):
        lpem.read(write("\n".join(lines)), "u", "y")


def test_error_cells_of_a_workbook_are_missing_and_a_stray_cell_is_refused(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    for cell in ("y", 1.5, "#N/A", 2):
        book.active.append([cell])
    book.save(path)
    assert_array_equal(lpem.read(path, y="y").y, [1.5, np.nan, 2])
    book.active["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(ValueError, match="limit"):
        lpem.read(path, y="y")


def test_workbooks(tmp_path):
    path = tmp_path / "log.xlsx"
    table = pd.DataFrame([["Rig B", None], ["U", "y"], ["V", "m"], *zip(U, Y, strict=True)])
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["Notes"]]).to_excel(book, sheet_name="notes", header=False, index=False)
        table.to_excel(book, sheet_name="run", header=False, index=False, startrow=2, startcol=1)
    assert_array_equal(list(lpem.read(path, "u", "y")), [U, Y])
    with pd.ExcelWriter(path, mode="a") as book:
        pd.DataFrame({"u": [7, None, 9]}).to_excel(book, sheet_name="other")
    with pytest.raises(ValueError, match="set the sheet option"):
        lpem.read(path, "u", "y")
    with pytest.raises(ValueError, match="line 3, column 'u'"):
        lpem.read(path, "u", sheet="other")


def test_array_files(tmp_path):
    savemat(tmp_path / "a.mat", {"Ts": 0.5, "run": {"u": U, "y": np.c_[Y]}, "note": "text"})
    np.savez(tmp_path / "a.npz", fs=2, u=U, y=Y)
    np.save(tmp_path / "a.npy", np.c_[U, Y])
    np.save(tmp_path / "b.npy", np.rec.fromarrays([U, Y], names="u,y"))
    for name in ("a.mat", "a.npz", "a.npy", "b.npy"):
        assert_array_equal(list(lpem.read(tmp_path / name, 0, 1)), [U, Y])
    for name in ("a.mat", "a.npz"):
        assert lpem.read(tmp_path / name, "u", "y").sample_time == 0.5
    savemat(tmp_path / "cells.mat", {"u": np.array([np.ones(3), np.ones(4)], dtype=object)})
    assert [len(u) for u in lpem.read(tmp_path / "cells.mat", "u").u] == [3, 4]


def test_unusable_array_files_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", u=np.ones((2, 50)), y=np.ones(5), z=np.ones(5) * 1j, s=np.ones(4))
    for u, message in [("u", r"shape \(2, 50\)"), ("z", "complex"), ("s", "'s' has 4, 'y' has 5")]:
        with pytest.raises(ValueError, match=message):
            lpem.read(tmp_path / "a.npz", u, "y")
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    (tmp_path / "damaged.mat").write_bytes(b"MATLAB")
    with open(tmp_path / "huge.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 2)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in ("objects.npy", "damaged.mat", "huge.npy"):
        with pytest.raises(ValueError, match="cannot be read"):
            lpem.read(tmp_path / name, 0, 1)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rows=st.lists(st.tuples(*[st.integers(-(10**7), 10**7)] * 3), min_size=2, max_size=8),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", " .", " ,", "|."]),
    heading=st.sampled_from([[], ["a b c"], ["Log", "", "a b c", "s V V"]]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_table_reads_back(tmp_path_factory, rows, marks, heading, newline):
    table = np.array(rows) / 100
    lines = heading + [" ".join(f"{value:.2f}" for value in row) for row in table]
    path = tmp_path_factory.getbasetemp() / "table.txt"
    path.write_bytes(newline.join(lines).translate(str.maketrans(" .", marks)).encode())
    u, y = lpem.read(path, [0, 1], 2)
    assert_array_equal(np.c_[u, y], table)


def test_benchmark_files_read_as_published(data_dir):
    benchmark, folder = lpem.datasets.wh_process_noise(data_dir), data_dir / "wh_process_noise"
    log = lpem.read(folder / "WH_EstimationExample.csv", "u", "y")
    assert_allclose(list(log), benchmark.estimation, rtol=1e-15)
    assert log.sample_time == benchmark.sample_time
    for name in ("WH_TestDataset.csv", "WH_TestDataset.mat"):
        us, ys = lpem.read(folder / name, "u", "y")
        assert_allclose([us[1], ys[1]], benchmark.test["sweep"], rtol=1e-4)
    furnace = lpem.read(data_dir / "daisy/glassfurnace.dat", range(1, 4), range(4, 10), time=0)
    assert_allclose(furnace.y, lpem.datasets.daisy(data_dir, "glassfurnace").y, rtol=1e-15)
