"""`model.innovations`, moments included, beside celerite2's likelihood and statsmodels' filter.

uv run --with celerite2 pytest bench/test_innovations.py
"""

import tracemalloc

import numpy as np
import pytest

import lpem
from lpem import TF, Noise, Polynomial

N = 81_920
FIRST, THIRD = TF([0, 1], [1, -0.7]), TF([0.3, 0.2, 0.1, 0.1], np.poly([0.7, 0.5, -0.3]))
MODELS = {
    2: lpem.Wiener(FIRST, Polynomial([0, 0, 1]), w=Noise(1.0, FIRST, "zero"), v=Noise(0.1)),
    # Nine lifted states of an AR(3) noise under a square, and the three of G2.
    12: lpem.WienerHammerstein(
        THIRD, Polynomial([0, 1, 0.3]), THIRD, w=Noise(0.1, TF([1], THIRD.den)), v=Noise(0.01)
    ),
}
STATES = pytest.mark.parametrize("states", MODELS)


def record(states, samples=N):
    u = np.random.default_rng(0).standard_normal(samples)
    return u, MODELS[states].simulate(u, rng=0)


@STATES
def test_lpem(benchmark, states):
    benchmark.group = f"innovations, {states} states"
    e, var = benchmark(MODELS[states].innovations, *record(states))
    assert 0.9 < np.mean(e**2 / var) < 1.1


@STATES
def test_celerite2(benchmark, states):
    celerite2 = pytest.importorskip("celerite2")
    benchmark.group = f"innovations, {states} states"
    terms = [celerite2.terms.SHOTerm(sigma=1, rho=10 + i, Q=2) for i in range(states // 2)]
    kernel, t, y = sum(terms[1:], terms[0]), np.arange(float(N)), record(states)[1]
    value = benchmark(lambda: celerite2.GaussianProcess(kernel, t, diag=0.1).log_likelihood(y))
    assert np.isfinite(value)


def test_statsmodels(benchmark):
    """With an output row that changes in time, as lpem's does."""
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    benchmark.group = "innovations, 12 states"
    kalman, unit = KalmanFilter(1, 12), np.eye(12)
    kalman.bind(record(12)[1][:, None].copy())
    kalman["design"] = np.random.default_rng(1).standard_normal((1, 12, N))
    kalman["transition"], kalman["selection"], kalman["state_cov"] = 0.7 * unit, unit, unit
    kalman["obs_cov"] = [[0.1]]
    kalman.initialize_stationary()
    assert np.isfinite(benchmark(kalman.loglike))


@pytest.mark.benchmark(group="innovations, growth with N")
@pytest.mark.parametrize("samples", [N, 10 * N])
def test_growth(benchmark, samples):
    u, y = record(12, samples)
    benchmark(MODELS[12].innovations, u, y)
    tracemalloc.start()
    MODELS[12].innovations(u, y)
    peak = benchmark.extra_info["peak bytes"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * y.nbytes
