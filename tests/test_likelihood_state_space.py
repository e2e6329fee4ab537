"""The likelihood of `StateSpace` models, against statsmodels' Kalman filter and smoother."""

import numpy as np
import pytest

import lpem
from lpem import Param, StateSpace
from lpem.data.signals import as_data
from lpem.models.likelihood.value import run_filter

kalman = pytest.importorskip("statsmodels.tsa.statespace.kalman_smoother")

C = np.array([[1.0, 0.5], [0.0, 1.0]])


def transition(a):
    return np.array([[a, 0.3], [-0.4, 0.5]])


def linear(Q, outputs=2, P0=(0.5, 0.0)):
    return StateSpace(
        lambda x, u, p: transition(p["a"]) @ x + [[u[0]], [0]],
        lambda x, u, p: C[:outputs] @ x,
        Q,
        [[Param("r", 0.3), 0.1], [0.1, 0.4]] if outputs == 2 else Param("r", 0.3),
        x0=[1.0, Param("x0", -1.0)],
        P0=list(P0),
        params=[Param("a", 0.7)],
    )


def smoother(model, u, y):
    y = y.reshape(len(y), -1)
    exact = kalman.KalmanSmoother(
        y.shape[1], 2, design=C[: y.shape[1]], obs_cov=model.R, selection=np.eye(2),
        transition=transition(model.params["a"]), state_cov=model.Q,
    )  # fmt: skip
    exact.bind(y.copy())
    exact["state_intercept"] = np.array([u, 0 * u])
    exact.initialize_known(model.x0, model.P0)
    return exact


def record(model, samples):
    u = np.random.default_rng(0).standard_normal(samples)
    y = model.simulate(u, rng=0)
    y[3] = y.reshape(samples, -1)[5, 0] = np.nan
    return u, y


@pytest.mark.parametrize(
    "model",
    [linear([[Param("q", 0.5), 0.2], [0.2, 0.3]]), linear([Param("q", 0.5), 0], outputs=1)],
    ids=["two outputs", "singular Q"],
)
def test_particles_give_the_likelihood_and_scores_of_the_kalman_filter(model):
    u, y = record(model, 100)
    theta = model.theta()
    thetas = theta[:, None] + 1e-6 * np.eye(len(theta), len(theta) + 1, 1)
    run = run_filter(model.hidden("zero"), thetas, as_data(u, y), None, np.random.default_rng(0))
    exact = np.array(
        [smoother(model.with_params(model.parameters.mapping(t)), u, y).loglike() for t in thetas.T]
    )
    assert 0 < run.value.error < 0.3
    assert run.value == pytest.approx(exact[0], abs=4 * run.value.error)
    gaps = run.changes.sum(axis=0) - (exact[1:] - exact[0])
    assert np.all(np.abs(gaps) < 0.3 * np.linalg.norm(run.changes, axis=0))


def test_without_process_noise_the_likelihood_is_exact():
    model = linear([0, 0], P0=(0, 0))
    u, y = record(model, 50)
    assert model.log_likelihood(u, y) == pytest.approx(smoother(model, u, y).loglike(), abs=1e-6)


def test_conditional_draws_follow_the_smoother():
    model = linear([[0.5, 0.2], [0.2, 0.3]])
    u, y = record(model, 8)
    hidden, rng, path, paths = model.hidden("zero"), np.random.default_rng(0), None, []
    experiment = as_data(u, y).experiments[0]
    for _ in range(1200):
        path = hidden.draw(model.theta()[:, None], experiment, path, 20, rng)[0]
        paths.append(path)
    exact = smoother(model, u, y).smooth()
    np.testing.assert_allclose(np.mean(paths, axis=0), exact.smoothed_state.T, atol=0.1)
    np.testing.assert_allclose(
        np.var(paths, axis=0), exact.smoothed_state_cov.diagonal(), atol=0.07
    )


def test_a_periodic_record_starts_in_steady_state():
    model = StateSpace(lambda x, u, p: 0.6 * x + u, lambda x, u, p: x, 0.5, 0.2)
    u = np.random.default_rng(0).standard_normal(30)
    y = model.simulate(u, rng=0, initial="periodic")
    lags = np.subtract.outer(np.arange(30), np.arange(30))
    errors = y - (0.6 ** ((lags - 1) % 30) / (1 - 0.6**30)) @ u
    sigma = 0.5 / (1 - 0.36) * 0.6 ** np.abs(lags) + 0.2 * np.eye(30)
    deviance = errors @ np.linalg.solve(sigma, errors) + np.linalg.slogdet(2 * np.pi * sigma)[1]
    assert model.log_likelihood(u, y, initial="periodic") == pytest.approx(-deviance / 2, abs=1e-4)


def test_models_without_a_density_are_refused():
    u = np.arange(10.0)
    with pytest.raises(lpem.Degenerate, match="R is singular"):
        StateSpace(lambda x, u, p: x, lambda x, u, p: x, 1.0, 0.0).log_likelihood(u, u)
    with pytest.raises(ValueError, match="g is not finite at sample 1"):
        StateSpace(lambda x, u, p: x, lambda x, u, p: np.sqrt(x), 1.0, 1.0).log_likelihood(u, u)
    with pytest.raises(ValueError, match="Moments model gives no density"):
        lpem.Moments(lambda u, p: u).log_likelihood(u, u)
