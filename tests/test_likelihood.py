"""`log_likelihood`, its scores and the conditional draws, against dense algebra and grids."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.linalg import toeplitz
from scipy.signal import lfilter

import lpem
from lpem import TF, Function, Noise, Param, Polynomial, Saturation, Wiener, WienerHammerstein
from lpem.data.signals import as_data
from lpem.models.likelihood.value import run_filter

# Not recognised as linear, so models with it take the particle and quadrature filters.
IDENTITY = Function(lambda x: x)


def squared(f=None, v=0.1):
    """The paper's first example."""
    G = TF([0, 1], [1, -Param("theta", 0.7, bounds=(0, 1))])
    f = Polynomial([0, 0, 1]) if f is None else f
    return Wiener(G, f, w=Noise(1.0, G, initial="zero"), v=Noise(v), offset=0)


def record(model, samples, seed=0, gaps=()):
    u = np.random.default_rng(seed).standard_normal(samples)
    y = model.simulate(u, rng=seed)
    y[list(gaps)] = np.nan
    return u, y


def grid_likelihood(f, u, y, theta=0.7, v=0.1):
    """A filter on 2400 equally spaced states."""
    x = np.arange(-12, 12, 0.01)
    value, states, weights = stats.norm.logpdf(y[0], f(0.0), v**0.5), np.zeros(1), np.ones(1)
    for t in range(1, len(y)):
        density = weights @ np.exp(-((x - (theta * states + u[t - 1])[:, None]) ** 2) / 2)
        density *= 0.01 / np.sqrt(2 * np.pi)
        if not np.isnan(y[t]):
            density *= stats.norm.pdf(y[t], f(x), v**0.5)
        value += np.log(density.sum())
        kept = density > 1e-12 * density.max()
        states, weights = x[kept], density[kept] / density.sum()
    return value


def response(G, samples):
    """The matrix of G from rest."""
    return np.tril(toeplitz(lfilter(G.num, G.den, np.eye(1, samples)[0])))


def noise_covariance(noise, samples):
    past = 300 if noise.initial == "stationary" else 0
    rows = response(noise.H, samples + past)[past:]
    return noise.var * rows @ rows.T


def dense_likelihood(mean, covariance, y):
    seen = ~np.isnan(y)
    return stats.multivariate_normal.logpdf(y[seen], mean[seen], covariance[np.ix_(seen, seen)])


def dense_chain(G1, G2, w, v, u, y):
    A, B = response(G1, len(u)), response(G2, len(u))
    covariance = B @ noise_covariance(w, len(u)) @ B.T + noise_covariance(v, len(u))
    return dense_likelihood(B @ A @ u, covariance, y)


def scores(model, u, y, initial="zero", particles=None):
    theta = model.theta()
    thetas = theta[:, None] + 1e-6 * np.eye(len(theta), len(theta) + 1, 1)
    run = run_filter(
        model.hidden(initial), thetas, as_data(u, y), particles, np.random.default_rng(0)
    )
    return run.changes.sum(axis=0) / 1e-6, np.linalg.norm(run.changes, axis=0) / 1e-6


def slopes(function, model):
    return np.array(
        [
            (
                function(model.with_params({k: v + 1e-4}))
                - function(model.with_params({k: v - 1e-4}))
            )
            / 2e-4
            for k, v in model.params.items()
        ]
    )


@pytest.mark.parametrize(
    ("f", "tolerance"),
    [
        (Polynomial([0, 0, 1]), 3e-4),
        (lpem.Sigmoid(4, 8, 0.3), 1e-3),
        (Saturation(-1, 2), 5e-3),
        (lpem.DeadZone(-1, 1), 5e-3),
        (lpem.Spline([-2, 0, 1, 3], [1, -1, 0, 2]), 1e-3),
        (Function(lambda x: np.sin(2 * x) + np.abs(x)), 5e-3),
        (Function(lambda x: 2.0 * (x > 0.005)), 1e-3),
    ],
    ids=repr,
)
def test_quadrature_agrees_with_a_fine_grid(f, tolerance):
    model = squared(f)
    u, y = record(model, 30, gaps=(7, 8, 20))
    value = model.log_likelihood(u, y)
    assert value.error == 0
    assert value == pytest.approx(grid_likelihood(f, u, y), abs=tolerance)


def test_quadrature_resolves_small_measurement_noise():
    G = TF([1], [1, -0.8])
    w, v = Noise(0.5, G), Noise(1e-6)
    model = Wiener(G, IDENTITY, w=w, v=v, offset=0)
    u, y = record(model, 100)
    assert model.log_likelihood(u, y) == pytest.approx(
        dense_chain(G, TF([1]), w, v, u, y), abs=1e-3
    )


def test_an_outlier_widens_the_nodes():
    G, w, v = TF([1], [1, -0.5]), Noise(1.0), Noise(0.1)
    model = Wiener(G, IDENTITY, w=w, v=v, offset=0)
    u, y = record(model, 50)
    y[20] += 18
    assert model.log_likelihood(u, y) == pytest.approx(
        dense_chain(G, TF([1]), w, v, u, y), abs=0.01
    )


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    poles=st.lists(st.floats(-0.8, 0.8), min_size=4, max_size=4),
    zeros=st.lists(st.floats(-0.6, 0.6), min_size=3, max_size=3),
    delays=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    start=st.sampled_from(["zero", "stationary"]),
)
def test_linear_chains_have_the_gaussian_likelihood(poles, zeros, delays, start):
    G1, G2 = TF([0.5, 1], [1, poles[0]]), TF([0] * delays[0] + [1, zeros[0]], [1, poles[1]])
    w = Noise(0.5, TF([0] * delays[1] + [1, zeros[1]], [1, poles[2]]), start)
    v = Noise(0.4, TF([1, zeros[2]], [1, poles[3]]), start)
    exact = WienerHammerstein(G1, Polynomial([0, 1]), G2, w=w, v=v, offset=0)
    u, y = record(exact, 60, gaps=(0, 30, 31))
    expected = dense_chain(G1, G2, w, v, u, y)
    assert exact.log_likelihood(u, y) == pytest.approx(expected, abs=1e-7)
    sampled = WienerHammerstein(G1, IDENTITY, G2, w=w, v=v, offset=0).log_likelihood(u, y)
    assert sampled.error < 0.5
    assert sampled == pytest.approx(expected, abs=5 * sampled.error + 0.02)


def test_the_monte_carlo_error_is_the_spread_between_seeds():
    G = TF([1], [1, -1.2, 0.5])
    model = Wiener(G, Saturation(-2, 2), w=Noise(0.3, G), v=Noise(0.1), offset=0)
    u, y = record(model, 200)
    values = [model.log_likelihood(u, y, particles=128, rng=seed) for seed in range(40)]
    stated = np.sqrt(np.mean([value.error**2 for value in values]))
    assert 0.65 < np.std(values) / stated < 1.5
    assert model.log_likelihood(u, y, particles=128, rng=3) == values[3] != values[4]
    assert pickle.loads(pickle.dumps(values[0])).error == values[0].error


def test_quadrature_scores_are_the_slopes_of_the_likelihood():
    G = TF([0, Param("b", 1.0)], [1, Param("a", -0.6)])
    f = Saturation(Param("low", -1.0), Param("high", 1.5))
    model = Wiener(
        G, f, w=Noise(Param("w", 0.5), G), v=Noise(Param("v", 0.1)), offset=Param("c", 1.0)
    )
    u, y = record(model, 150, gaps=(40,))
    score, size = scores(model, u, y)
    assert np.abs((score - slopes(lambda m: m.log_likelihood(u, y), model)) / size).max() < 2e-3


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
def test_particle_scores_are_those_of_the_kalman_filter(initial):
    def chain(f):
        G1 = TF([Param("b", 1.0)], [1, Param("a1", -0.6)])
        G2 = TF([0, 1, Param("b2", 0.4)], [1, Param("a2", -0.5)])
        w = Noise(Param("w", 0.5), TF([1], [1, Param("d", -0.4)]))
        return WienerHammerstein(G1, f, G2, w=w, v=Noise(Param("v", 0.5)), offset=Param("c", 1.0))

    exact = chain(Polynomial([0, 1]))
    u, y = record(exact, 300, gaps=(40,))
    score, size = scores(chain(IDENTITY), u, y, initial, particles=2048)
    expected = slopes(lambda m: m.log_likelihood(u, y, initial=initial), exact)
    assert np.abs((score - expected) / size).max() < 0.4  # in standard deviations of the score


def test_experiments_add_up():
    model = squared()
    (u1, y1), (u2, y2) = record(model, 40), record(model, 25, seed=1)
    apart = model.log_likelihood(u1, y1) + model.log_likelihood(u2, y2)
    assert model.log_likelihood([u1, u2], [y1, y2]) == pytest.approx(apart, abs=1e-9)


@pytest.mark.parametrize("G2", [TF([1]), TF([1, 0.3], [1, -0.8])], ids=["wiener", "filtered"])
def test_an_unknown_start_absorbs_a_transient(G2):
    G1 = TF([0, 0.5], [1, -1.5, 0.6])
    model = WienerHammerstein(
        G1, lpem.Sigmoid(20, 0.3, 0), G2, w=Noise(0.05), v=Noise(0.02), offset=0
    )
    u = np.random.default_rng(0).standard_normal(200)
    u[:100] += 2
    y = model.simulate(u, rng=0)
    given_the_past = model.log_likelihood(u, y) - model.log_likelihood(u[:100], y[:100])
    assert given_the_past - 20 < model.log_likelihood(u[100:], y[100:], initial="estimate")
    assert given_the_past > model.log_likelihood(u[100:], y[100:], initial="estimate")


def test_conditional_draws_follow_the_posterior():
    G = TF([1], [1, -0.5])
    w, v = Noise(0.5, TF([1, 0.5], [1, -1.0, 0.4])), Noise(0.5, TF([1, 0.3], [1, -0.6]))
    model = Wiener(G, IDENTITY, w=w, v=v, offset=0)
    u, y = record(model, 12, gaps=(5,))
    hidden, rng, path, paths = model.hidden("zero"), np.random.default_rng(0), None, []
    experiment = as_data(u, y).experiments[0]
    for _ in range(5000):
        path = hidden.draw(np.empty((0, 1)), experiment, path, 8, rng)[0]
        paths.append(path)
    m, W, seen = response(G, 12) @ u, noise_covariance(w, 12), ~np.isnan(y)
    gain = W[:, seen] @ np.linalg.inv((W + noise_covariance(v, 12))[np.ix_(seen, seen)])
    np.testing.assert_allclose(np.mean(paths, axis=0), m + gain @ (y - m)[seen], atol=0.12)
    np.testing.assert_allclose(np.cov(np.transpose(paths)), W - gain @ W[seen], atol=0.1)


def test_unobserved_draws_are_standard_normal_into_the_tails():
    model = Wiener(TF([1]), IDENTITY, w=Noise(1.0), v=Noise(1.0), offset=0)
    experiment = as_data(np.zeros(10**6), np.full(10**6, np.nan)).experiments[0]
    x = model.hidden("zero").draw(np.empty((0, 1)), experiment, None, 2, np.random.default_rng(0))[
        0
    ]
    edges = np.array([-np.inf, *np.linspace(-4, 4, 81), np.inf])
    expected = len(x) * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(np.histogram(x, edges)[0], expected).pvalue > 1e-3


def test_degenerate_particles_are_reported():
    # Later samples tell exactly where f saturated, which no Gaussian foresees.
    G2 = TF([0.01, 0.03, 0.03, 0.01], [1, -2.1, 1.8, -0.55])
    model = WienerHammerstein(TF([1]), Saturation(-1, 1), G2, w=Noise(1), v=Noise(1e-7), offset=0)
    with pytest.raises(lpem.Degenerate, match="particles degenerate"):
        model.log_likelihood(*record(model, 50_000), particles=4)


@pytest.mark.parametrize(("v", "cause"), [(0, "no measurement noise"), (1e-14, "quadrature nodes")])
def test_vanishing_measurement_noise_is_reported(v, cause):
    with pytest.raises(lpem.Degenerate, match=cause):
        squared(v=v).log_likelihood(*record(squared(v=v), 50))


def test_bad_arguments_are_named():
    u, y = record(squared(), 20)
    with pytest.raises(ValueError, match="particles is 1000000000; the limit"):
        squared().log_likelihood(u, y, particles=10**9)
    with pytest.raises(ValueError, match="no value yet for theta"):
        squared().with_params(theta=None).log_likelihood(u, y)
    with pytest.raises(ValueError, match=r"f\(-.*\) is not finite"):
        squared(Function(np.sqrt)).log_likelihood(u, y)
