"""Threads, processes and a Dask cluster give what one worker gives."""

import multiprocessing
import os
import pickle
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from scipy.signal import lfilter
from square_law import square_law

import lpem
from lpem import TF, Noise, Param, Polynomial


def records(count=5, samples=400):
    rng = np.random.default_rng(0)
    us = [rng.normal(size=samples + 37 * i) for i in range(count)]
    return us, square_law().with_params(theta=0.7).simulate(us, rng=0)


def model():
    G = TF([0, 1, Param("b", 0.1)], [1, Param("a", -0.5)])
    return lpem.Wiener(G, Polynomial([0, 0, 1]), w=Noise(Param("s", 0.5), TF([1], [1, -0.7])))


def outcome(result):
    return result.params, result.cost, result.iterations, np.array(result.initial_states).tolist()


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@contextmanager
def local_client(workers, **settings):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False, **settings) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with local_client(2) as client:
        yield client


@pytest.fixture(params=["2 threads", "7 threads", "processes", "client"])
def parallel(request):
    if "threads" in request.param:
        return {"workers": int(request.param[0])}
    return {"executor": request.getfixturevalue(request.param)}


@pytest.mark.parametrize(("method", "initial"), [("oe-wqpem", "zero"), ("ol-wqpem", "estimate")])
def test_one_fit_is_the_same_bit_for_bit_on_any_workers(parallel, method, initial):
    arguments, options = (model(), *records(3)), {"method": method, "initial": initial}
    shared = lpem.fit(*arguments, **options, **parallel)
    assert outcome(shared) == outcome(lpem.fit(*arguments, **options))


def test_fit_many_keeps_the_order_and_outlives_a_bad_record(parallel):
    us, ys = records()
    ys[2] = ys[2][:-1]
    with pytest.warns(lpem.ConvergenceWarning, match=r"1 of 5 fits .*records 2\)"):
        results = lpem.fit_many(model(), us, ys, method="oe-wqpem", **parallel)
    assert not results[2].converged
    assert isinstance(results[2].error, ValueError)
    assert "474 samples but y has 473" in results[2].summary()
    assert np.isnan(results[2].params["a"])
    for i in 0, 1, 3, 4:
        alone = lpem.fit(model(), us[i], ys[i], method="oe-wqpem")
        assert outcome(results[i]) == outcome(alone)
        np.testing.assert_array_equal(results[i].residuals, alone.residuals)


def test_fit_many_raises_what_is_wrong_with_every_record():
    us, ys = records(2)
    with pytest.raises(ValueError, match="unknown method"):
        lpem.fit_many(model(), us, ys, method="oe")
    with pytest.raises(TypeError, match="unknown option 'metod'"):
        lpem.fit_many(model(), us, ys, metod="oe-qpem")
    with pytest.raises(ValueError, match="us has 2 records but ys has 1"):
        lpem.fit_many(model(), us, ys[:1])
    assert lpem.fit_many(model(), [], []) == []


def test_fits_from_many_threads_do_not_disturb_each_other():
    shared, (us, ys) = model(), records(6)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda u, y: outcome(lpem.fit(shared, u, y)), us, ys))
    assert together == [outcome(lpem.fit(shared, u, y)) for u, y in zip(us, ys, strict=True)]


@pytest.mark.parametrize("workers", [1, 3])
def test_no_thread_outlives_a_call(workers):
    lpem.fit(model(), *records(), workers=workers)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("lpem")]


def test_a_dask_fit_outlives_a_worker(client, tmp_path):
    mark, home = tmp_path / "died", os.getpid()

    def square(x):
        if os.getpid() != home and not mark.exists():
            with open(tmp_path / "calls", "a") as calls:
                if calls.write(".") and calls.tell() >= 30:
                    mark.touch()
                    os._exit(1)
        return x**2

    doomed = lpem.Wiener(TF([0, 1], [1, Param("a", -0.2)]), lpem.Function(square), w=None)
    result = lpem.fit(doomed, *records(4), executor=client)
    assert mark.exists()
    assert outcome(result) == outcome(lpem.fit(doomed, *records(4)))


def test_the_traffic_of_an_iteration_does_not_depend_on_the_length(client, monkeypatch):
    sizes, submit = [], client.submit

    def measured(task, *handles, **options):
        future = submit(task, *handles, **options)
        sizes[-1].append(len(pickle.dumps(task)) + len(pickle.dumps(future.result())))
        return future

    monkeypatch.setattr(client, "submit", measured)
    for samples in 300, 9000:
        sizes.append([])
        lpem.fit(square_law(), *records(2, samples), method="oe-wqpem", executor=client)
    assert max(sizes[1]) == pytest.approx(max(sizes[0]), rel=0.05)
    assert max(sizes[1]) < 20_000


@pytest.mark.parametrize("method", ["oe-qpem", "ol-wqpem"])
def test_a_memory_mapped_record_is_not_copied(tmp_path, method):
    rng = np.random.default_rng(1)
    u = 3 + rng.normal(size=2_000_000)
    x = lfilter([1], [1, -0.6], u) + 0.3 * rng.normal(size=len(u))
    np.save(tmp_path / "record.npy", [u, x + 0.1 * x**2 + 0.1 * rng.normal(size=len(u))])
    u, y = np.load(tmp_path / "record.npy", mmap_mode="r")
    wiener = lpem.Wiener(TF.free(1, 1), Polynomial([0, 1, 0.1]), w=Noise())
    tracemalloc.start()
    result = lpem.fit(wiener, u, y, method=method)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.params["G.a1"] == pytest.approx(-0.6, abs=1e-3)
    assert peak < u.nbytes


def test_a_fit_waits_for_workers_that_are_still_queued():
    with local_client(0, timeout=1) as client:
        later = threading.Timer(2.5, client.cluster.scale, [1])  # beyond the client's patience
        later.start()
        result = lpem.fit(model(), *records(2), executor=client)
        later.join()
    assert outcome(result) == outcome(lpem.fit(model(), *records(2)))
