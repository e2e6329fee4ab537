import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lpem
from lpem import TF, Noise, Sigmoid
from lpem.cli import main

WIENER = "--u valve --y level --model wiener --order 1 --nonlinearity sigmoid --process-noise 1"
ARX = "--u valve --y level --model arx --order 1 1 0"


@pytest.fixture
def log(tmp_path, monkeypatch):
    """log.csv in the working folder, and its signals."""
    monkeypatch.chdir(tmp_path)
    w = Noise(0.1, TF([1], [1, -0.6]))
    truth = lpem.Wiener(TF([1, 0.4], [1, -0.5]), Sigmoid(2, 1.5, 0), w=w, v=Noise(1e-3), offset=3)
    u, other = np.random.default_rng(0).normal(size=(2, 1500)).round(6)
    y = truth.simulate(u, rng=0).round(6)
    y[100] = np.nan
    columns = {"time": np.arange(len(u)) / 50, "valve": u, "level": y, "other": other}
    pd.DataFrame(columns).to_csv("log.csv", index=False)
    return u, y


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        found = main(command.split())
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


def test_fit_then_simulate_equals_the_library(log, run):
    u, y = log
    model = lpem.Wiener(TF.free(2, 1), Sigmoid(), w=Noise.free(nd=1))
    result = lpem.fit(model, u, y)
    report = json.loads(run(f"fit log.csv {WIENER} --save m.json --validate log.csv --json").out)
    assert (report["params"], report["stderr"]) == (result.params, result.stderr)
    assert report["converged"] is True
    assert report["sample_time"] == pytest.approx(0.02)
    assert report["validation"]["rmse"] == result.compare(u, y).rmse

    table = pd.read_csv(io.StringIO(run("simulate m.json log.csv --u valve").out))
    assert_allclose(table["y predicted"], result.model.mean(u))
    table = pd.read_csv(io.StringIO(run("simulate m.json log.csv --u 1 --noise-free").out))
    assert_allclose(table["y predicted"], result.model.simulate(u, noise=False))
    printed = run("simulate m.json log.csv --u valve --y level --steps 2 --skip 5 --out out.csv")
    assert f"{result.compare(u, y, steps=2, skip=5).rmse:.6g}" in printed.out
    table = lpem.read("out.csv", "level predicted", "level")
    assert_allclose(list(table), [result.model.predict(u, y, 2), y])


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ("--model wh --order 1 0 --nonlinearity sigmoid --process-noise white", "G2.b0"),
        ("--model wiener --order 1", "w.var"),
        ("--model wiener --order 1 --nonlinearity spline --process-noise none", "f.c9"),
        ("--model hammerstein --order 1 --nonlinearity polynomial:2", "f.c2"),
        ("--model hw --order 1 --nonlinearity poly:2,sigmoid --process-noise none", "f_out.k"),
        ("--model armax --order 1 2 1 --delay 0", "G.b0"),
        ("--model oe --order 2 1 0 --u other", "G[0][1].b1"),
        ("--model bj --order 2 0 1 1 0 --method ol-qpem", "v.d1"),
        ("--model wiener --order 1 --nonlinearity sigmoid --u other", "G[0][1].b1"),
    ],
)
def test_each_model_fits_and_prints_its_summary(log, run, options, parameter):
    assert f"\n{parameter} " in run(f"fit log.csv --u valve --y level {options}").out


def test_several_files_are_scored_one_by_one_and_written_side_by_side(log, run):
    pd.read_csv("log.csv").head(300).to_excel("short.xlsx", index=False)
    assert "2 experiments" in run(f"fit log.csv short.xlsx {ARX} --save m.json").err
    command = "simulate m.json log.csv short.xlsx --u valve --y level --out out.csv --json"
    report = json.loads(run(command).out)
    predicted, measured = lpem.read("out.csv", "level predicted", "level")
    rmse = [np.sqrt(np.nanmean((a - b) ** 2)) for a, b in zip(predicted, measured, strict=True)]
    assert_allclose([part["rmse"] for part in report["experiments"]], rmse)


def test_a_plot_is_written(log, run, tmp_path):
    run(f"fit log.csv {ARX} --plot fit.png")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_a_fit_that_does_not_converge_has_its_own_status(log, run):
    printed = run(f"fit log.csv {WIENER} --max-iter 1 --json", status=3)
    assert json.loads(printed.out)["converged"] is False
    assert "did not converge" in printed.err


def test_names_that_look_like_formulas_stay_text(log, run):
    pd.DataFrame({"=1+1": log[0], "@y": log[1]}).to_csv("names.csv", index=False)
    run("fit names.csv --u 0 --y 1 --model arx --order 1 1 --save m.json")
    header = run("simulate m.json names.csv --u 0 --y 1").out.splitlines()[0]
    assert header == "'=1+1,'@y,'@y predicted"


def test_uneven_or_changed_sampling_is_reported(log, run):
    run(f"fit log.csv {ARX} --save m.json")
    pd.read_csv("log.csv").iloc[::2].drop(10).to_csv("slow.csv", index=False)
    printed = run("simulate m.json slow.csv --u valve")
    assert "line 7, column 'time': uneven sampling" in printed.err
    assert "the sample time is 0.04, but the model's is 0.02" in printed.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"fit absent.csv {ARX}", "no file absent.csv"),
        ("fit log.csv --u pump --y level --model arx --order 1 1", "choose from 'time', 'valve'"),
        ("fit log.csv --u 1 --y 2 --model wh --order 3", "takes --order N1 N2"),
        ("fit log.csv --u 1 --y 2 --model wiener --order 1000000000", "the limit is 100"),
        ("fit log.csv --y 2 --model wiener --order 1", "needs an input"),
        (f"fit log.csv {WIENER} --nonlinearity spline:999999999", "the limit is 200"),
        (f"fit log.csv {WIENER} --nonlinearity cubic", "unknown --nonlinearity"),
        (f"fit log.csv {WIENER} --process-noise pink", "give auto, none, white"),
        (f"fit log.csv {ARX} --process-noise 2", "does not apply"),
        (f"fit log.csv {ARX} --method best", "'oe-qpem'"),
        (f"fit log.csv {ARX} --save log.csv", "would be overwritten"),
        (f"fit log.csv {ARX} --save absent/m.json", "a folder that exists"),
        (f"fit log.csv {ARX} --noise-free", "need --validate"),
        ("simulate log.csv log.csv --u valve", "no lpem model file"),
        ("simulate m.json log.csv --u valve --steps 1", "need the measured output"),
        ("demo --samples 100000000000", "the limit is"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(log, run, command, message):
    printed = run(command, status=1)
    assert message in printed.err.splitlines()[-1]
    assert not printed.out


@pytest.mark.parametrize("command", ["demo", "fit", "simulate"])
def test_help_has_examples(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"examples:\n  lpem {command}" in capsys.readouterr().out


def test_the_demo_finds_the_truth_and_shows_the_bias(run):
    out = run("demo --samples 10000").out
    table = out.partition("Beside the truth")[2].split("\n\n")[1].splitlines()[1:]
    rows = {name: list(map(float, cells)) for name, *cells in map(str.split, table)}
    assert all(abs(row[2]) < 4 for row in rows.values())
    assert rows["f.k"][4] < -4


def test_commands_import_only_what_they_need(log):
    def imported(command):
        python = [sys.executable, "-X", "importtime", "-m", "lpem", *command.split()]
        return set(
            subprocess.run(python, capture_output=True, text=True, check=True).stderr.split()
        )

    assert "numpy" not in imported("fit --help")
    heavy = {"pandas", "matplotlib", "scipy.stats", "scipy.interpolate", "scipy.io"}
    assert not heavy & imported(f"fit log.csv {ARX} --save model.json")
    assert not heavy & imported("simulate model.json log.csv --u valve --y level --out out.csv")


def test_the_benchmark_from_the_command_line_equals_the_library(data_dir, run, tmp_path):
    benchmark, folder = lpem.datasets.wh_process_noise(data_dir), data_dir / "wh_process_noise"
    G = TF.free(4, 3)
    model = lpem.WienerHammerstein(G, Sigmoid(), G, w=Noise.free(nd=3), v="auto")
    result = lpem.fit(model, *benchmark.estimation, initial="periodic")
    expected = [
        result.compare(*record, process_noise=False, initial="periodic").rmse
        for record in benchmark.test.values()
    ]
    shared, saved = "--u u --y y --periodic", tmp_path / "wh.json"
    options = f"--model wh --order 3 3 --nonlinearity sigmoid --process-noise 3 --save {saved}"
    run(f"fit {folder}/WH_EstimationExample.csv {shared} {options}")
    for suffix in ("csv", "mat"):
        printed = run(
            f"simulate {saved} {folder}/WH_TestDataset.{suffix} {shared} --noise-free --json"
        )
        found = [part["rmse"] for part in json.loads(printed.out)["experiments"]]
        assert_allclose(found, expected, rtol=1e-3)


def test_the_noises_are_chosen_and_outliers_listed_when_nothing_is_said(log, run):
    table = pd.read_csv("log.csv")
    table.loc[300, "level"] = 9.9e37
    table.to_csv("log.csv", index=False)
    command = "fit log.csv --u valve --y level --model wiener --order 1 --nonlinearity sigmoid"
    for loss in "", "--loss huber":
        found = json.loads(run(f"{command} --json {loss}").out)
        assert found["outliers"] == [[300]]
        assert found["params"]["w.d1"] == pytest.approx(-0.6, abs=0.08)
        assert "w.d2" not in found["params"]
