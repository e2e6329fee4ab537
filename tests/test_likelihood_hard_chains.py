"""The likelihood behind a low-pass G2 with little noise, and behind long delays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import cheby1
from test_likelihood import IDENTITY, dense_chain, record, scores, slopes

import lpem
from lpem import TF, Noise, Param, Polynomial, Sigmoid, Wiener, WienerHammerstein

STRAIGHT = Polynomial([0, 1])
LOW_PASS = {"chebyshev": cheby1(3, 1, 0.3), "late": ([0.1, 1], [1, -0.7])}


@pytest.mark.parametrize("name", LOW_PASS)
def test_a_low_pass_filter_with_little_noise_has_the_dense_likelihood(name):
    G1, G2 = TF([0.5, 1], [1, -0.5]), TF(*LOW_PASS[name])
    w, v = Noise(0.3, TF([1], [1, -0.3])), Noise(1e-5)
    model = WienerHammerstein(G1, IDENTITY, G2, w=w, v=v, offset=0)
    u, y = record(model, 150, gaps=(0, 70, 71, 149))
    value = model.log_likelihood(u, y)
    assert value.error < 0.5
    assert value == pytest.approx(dense_chain(G1, G2, w, v, u, y), abs=5 * value.error + 0.02)


def late_chain(f, v):
    G2 = TF([Param("b0", 0.1), 1], [1, Param("a2", -0.7)])
    G1, w = TF([Param("b", 1.0)], [1, Param("a1", -0.6)]), Noise(Param("w", 0.5))
    return WienerHammerstein(G1, f, G2, w=w, v=Noise(v), offset=0)


def test_scores_that_look_ahead_are_those_of_the_kalman_filter():
    exact = late_chain(STRAIGHT, 1e-3)
    u, y = record(exact, 200, gaps=(40,))
    score, size = scores(late_chain(IDENTITY, 1e-3), u, y, particles=1024)
    assert np.abs((score - slopes(lambda m: m.log_likelihood(u, y), exact)) / size).max() < 0.4


def test_one_step_that_looks_ahead_has_the_estimate_and_errors_of_the_kalman_filter():
    u, y = record(late_chain(STRAIGHT, 1e-3), 1000)
    exact, sampled = (
        lpem.fit(late_chain(f, 1e-3), u, y, method="one-step-ml", initial="zero")
        for f in (STRAIGHT, IDENTITY)
    )
    for name, stderr in exact.stderr.items():
        assert abs(sampled.params[name] - exact.params[name]) < stderr
        assert_allclose(sampled.stderr[name], stderr, rtol=0.35)


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
@pytest.mark.parametrize(("first", "second"), [(90, 0), (0, 90), (70, 80)])
def test_a_long_delay_needs_no_states(first, second, initial):
    def chain(f, first, second):
        G1, G2 = TF([0] * first + [1], [1, -0.5]), TF([0] * second + [1, 0.4], [1, -0.3])
        return WienerHammerstein(G1, f, G2, w=Noise(0.5), v=Noise(0.2), offset=0)

    u, exact = np.random.default_rng(0).standard_normal(300), chain(STRAIGHT, first, second)
    y = exact.simulate(u, rng=0, initial="zero" if initial == "zero" else "periodic")
    expected, delay = exact.log_likelihood(u, y, initial=initial), first + second
    if initial == "estimate":  # the Kalman filter has another prior for the start
        expected = chain(IDENTITY, 0, 0).log_likelihood(u[:-delay], y[delay:], initial=initial)
    value = chain(IDENTITY, first, second).log_likelihood(u, y, initial=initial)
    assert value == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("method", ["one-step-ml", "cpf-saem"])
def test_a_long_delay_is_fitted(method):
    G = TF([0] * 100 + [1], [1, -Param("a", 0.4)])
    model = Wiener(G, Sigmoid(4, 1, 0), w=Noise(0.3), v=Noise(0.05), offset=0)
    u, y = record(model.with_params(a=0.6), 500)
    result = lpem.fit(model, u[50:], y[50:], method=method, max_iter=200)
    assert result.converged
    assert abs(result.params["a"] - 0.6) < 3 * result.stderr["a"] < 0.15
