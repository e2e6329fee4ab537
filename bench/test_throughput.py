"""Many small fits against a dense NumPy version, and what a second worker adds.

Run with one BLAS thread: OPENBLAS_NUM_THREADS=1 pytest bench/test_throughput.py
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from square_law import dense_fit, square_law

import lpem
from lpem import TF, Noise, Sigmoid
from lpem.data.signals import as_data
from lpem.data.workers import Workers
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import Settings, bind

SMALL = {"method": "oe-wqpem", "initial": "zero"}


def small_records(count, samples=1000):
    us = list(np.random.default_rng(0).normal(size=(count, samples)))
    return us, square_law().with_params(theta=0.7).simulate(us, rng=0)


def rate(benchmark, fits):
    if benchmark.stats:
        benchmark.extra_info["fits a second"] = round(fits / benchmark.stats["min"], 1)


@pytest.mark.benchmark(group="one small fit")
def test_small_fit(benchmark):
    (u,), (y,) = small_records(1)
    assert benchmark(lpem.fit, square_law(), u, y, **SMALL).converged


@pytest.mark.benchmark(group="one small fit")
def test_small_fit_dense(benchmark):
    (u,), (y,) = small_records(1)
    theta, _ = benchmark.pedantic(dense_fit, (u, y, "oe-wqpem"), rounds=3)
    assert theta == pytest.approx(lpem.fit(square_law(), u, y, **SMALL).params["theta"], abs=1e-3)


@pytest.mark.benchmark(group="2000 small fits")
@pytest.mark.parametrize("processes", [0, 2])
def test_many_small_fits(benchmark, processes):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        options = SMALL | {"executor": pool if processes else None}
        arguments = square_law(), *small_records(2000)
        results = benchmark.pedantic(lpem.fit_many, arguments, options, rounds=3, warmup_rounds=1)
    rate(benchmark, len(results))
    assert all(result.converged for result in results)


@pytest.fixture(scope="module")
def long_records():
    """A model with rough start values, and ten records of 200,000 samples."""
    model = lpem.WienerHammerstein(TF.free(2, 2), Sigmoid(x0=0), TF.free(2, 1), w=Noise(), offset=0)
    values = [0.3, 0.2, -1.1, 0.5, 0.05, 3, 2, 0.4, 0.1, -0.5, 0.01]
    truth = model.with_params(dict(zip(model.params, values, strict=True)))
    us = list(np.random.default_rng(1).normal(size=(10, 200_000)))
    start = truth.with_params({name: 0.9 * value for name, value in truth.params.items()})
    return start, us, truth.simulate(us, rng=1)


@pytest.mark.benchmark(group="ten long fits")
@pytest.mark.parametrize("workers", [1, 2])
def test_many_long_fits(benchmark, long_records, workers):
    options = {"method": "ol-wqpem", "workers": workers}
    results = benchmark.pedantic(lpem.fit_many, long_records, options, rounds=3)
    assert all(result.converged for result in results)


@pytest.mark.benchmark(group="one fit of ten experiments")
@pytest.mark.parametrize("workers", [1, 2])
def test_one_fit_of_ten_experiments(benchmark, long_records, workers):
    options = {"method": "ol-wqpem", "workers": workers}
    assert benchmark.pedantic(lpem.fit, long_records, options, rounds=3).converged


@pytest.mark.benchmark(group="a pass over 100 experiments of 100 samples")
@pytest.mark.parametrize("dask", [False, True])
def test_cost_of_a_task(benchmark, dask):
    """The difference between the two, over 100, is what Dask adds for each task."""
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
        Workers(executor=client if dask else None) as workers,
    ):
        data = as_data(*small_records(100, 100))
        model = square_law().with_params(theta=0.7).frozen(data, "zero", True)
        records, loss = Records.known(data, "zero"), Loss(Criterion.OL_WQPEM)
        objective = bind(model, records, loss, np.arange(1), Settings(workers=workers))
        at = benchmark.pedantic(objective, (np.array([0.7]),), rounds=5, warmup_rounds=1)
    assert np.isfinite(at.value)
