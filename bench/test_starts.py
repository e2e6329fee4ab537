"""Whole fits of the real records from no start values. Set LPEM_DATA to their folder."""

import os

import numpy as np
import pytest
from reliability import CURVES, STRUCTURES, cost_ratio, random_problem

import lpem
from lpem import TF, Noise, Sigmoid, Spline, WienerHammerstein

pytestmark = pytest.mark.benchmark(group="from no start values")


def records(read):
    if "LPEM_DATA" not in os.environ:
        pytest.skip("set LPEM_DATA to the folder of benchmark records")
    return read(os.environ["LPEM_DATA"])


def test_wh2009_with_a_spline(benchmark):
    data = records(lpem.datasets.wh2009)
    model = WienerHammerstein(TF.free(4, 3), Spline.free(30), TF.free(4, 3), w=None)
    result = benchmark.pedantic(lpem.fit, (model, *data.estimation), rounds=1)
    u, y = data.test["test"]
    rmse = np.sqrt(np.mean((y - result.model.simulate(u, noise=False))[data.skip :] ** 2))
    benchmark.extra_info.update(test_rmse=rmse, iterations=result.iterations)
    assert result.converged
    assert rmse <= 0.28e-3


def test_ol_wqpem_with_coloured_process_noise(benchmark):
    us, ys = records(lpem.datasets.wh_process_noise).estimation
    model = WienerHammerstein(TF.free(4, 3), Sigmoid(), TF.free(4, 3), w=Noise.free(nd=3))
    options = {"method": "ol-wqpem", "initial": "periodic"}
    result = benchmark.pedantic(lpem.fit, (model, us, ys), options, rounds=1)
    benchmark.extra_info.update(cost=result.cost, iterations=result.iterations)
    assert result.converged


@pytest.mark.parametrize("structure", STRUCTURES)
def test_nineteen_random_systems_in_twenty(benchmark, structure):
    seeds = range(20_000, 20_100)
    problems = [random_problem(structure, CURVES[seed % len(CURVES)], seed) for seed in seeds]
    ratios = benchmark.pedantic(lambda: np.array([cost_ratio(one) for one in problems]), rounds=1)
    benchmark.extra_info["reached"] = int(np.count_nonzero(ratios <= 1))
    assert np.mean(ratios <= 1) >= 0.95
