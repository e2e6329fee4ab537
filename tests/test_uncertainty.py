import json
import tracemalloc

import numpy as np
import pytest
from coverage_cases import CASES
from scipy.signal import lfilter

import lpem
from lpem import TF, Moments, Noise, Param, Polynomial, Sigmoid, Wiener, WienerHammerstein
from lpem.inference.scores import score_covariance
from lpem.inference.uncertainty import Uncertainty

U = np.random.default_rng(0).standard_normal(4000)
SYSTEM = WienerHammerstein(
    TF([0.5, 0.3], [1, -0.6]), Sigmoid(2, 3, 0.2), TF([0.4], [1, -0.5]), w=None, v=Noise(0.01)
)
FREE_GAINS = WienerHammerstein(TF.free(2, 1), Sigmoid(), TF.free(1, 1), w=None)


def line(*names):
    """y = (the sum of all but the last parameter) u + the last."""
    params = [Param(name, 0.5) for name in names]
    return Moments(lambda u, p: sum(p[n] for n in names[:-1]) * u + p[names[-1]], params=params)


@pytest.mark.parametrize("pole", [0.0, 0.7, -0.7])
def test_long_run_variance_is_the_spectrum_at_zero(pole):
    terms = lfilter([1], [1, -pole], np.random.default_rng(1).normal(size=(4000, 40)), axis=0)
    found = [score_covariance([[(0, np.stack([r, np.ones(4000)]))]], 1, 4000).Q for r in terms.T]
    assert np.mean(found) == pytest.approx(4000 / (1 - pole) ** 2, rel=0.1)


def test_coloured_errors_get_the_dense_sandwich():
    u = lfilter([1], [1, -0.8], U)
    X, lags = np.column_stack([u, np.ones(4000)]), np.arange(4000)
    colour = 0.7 ** np.abs(lags[:, None] - lags) / (1 - 0.7**2)
    exact = np.diag(np.linalg.pinv(X) @ colour @ np.linalg.pinv(X).T)
    noises = lfilter([1], [1, -0.7], np.random.default_rng(2).normal(size=(20, 4000)))
    found = [np.diag(lpem.fit(line("a", "c"), u, u + noise).cov) for noise in noises]
    np.testing.assert_allclose(np.mean(found, axis=0), exact, rtol=0.12)


def test_arx_errors_are_those_of_a_regression():
    y = lfilter([0, 1], [1, -0.7], U) + lfilter(
        [1], [1, -0.7], np.random.default_rng(3).normal(size=4000)
    )
    result = lpem.fit(lpem.arx(1, 1, offset=0), U, y, initial="zero")
    X = np.column_stack([U[:-1], y[:-1]])
    expected = [*np.sqrt(np.diag(np.linalg.inv(X.T @ X))), np.sqrt(2 / 4000)]
    np.testing.assert_allclose(list(result.stderr.values()), expected, rtol=0.15)


@pytest.mark.parametrize("method", CASES["square law"].methods)
def test_intervals_cover_the_truth(method):
    case = CASES["square law"]
    intervals = [case.fit(*case.record(seed), method).conf_int()["theta"] for seed in range(150)]
    assert 0.88 <= np.mean([low <= 0.7 <= high for low, high in intervals]) < 1


@pytest.mark.parametrize(
    ("method", "published"),
    [("oe-qpem", 3.99e-4), ("ol-qpem", 2.43e-4), ("ol-wqpem", 2.82e-4), ("oe-wqpem", 1.93e-4)],
)
def test_asymptotic_cov_predicts_the_spread_over_records(method, published):
    # The references are mean squared errors over records, each with an input of its own.
    inputs = list(np.random.default_rng(4).standard_normal((10, 2000)))
    found = CASES["square law"].model.asymptotic_cov(inputs, method)
    assert 10 * found[0, 0] == pytest.approx(published, rel=0.2)


def test_what_the_data_cannot_tell_is_inf_and_spoils_nothing():
    y = U + np.random.default_rng(5).normal(size=4000)
    result, sound = lpem.fit(line("a", "b", "c"), U, y), lpem.fit(line("a", "c"), U, y)
    assert result.stderr["a"] == result.stderr["b"] == np.inf
    assert result.conf_int()["a"] == (-np.inf, np.inf)
    assert result.stderr["c"] == pytest.approx(sound.stderr["c"], rel=0.1)
    assert "cannot tell: a, b" in result.summary()
    total = result.uncertainty.propagate(np.array([1.0, 1, 0]))
    assert total == pytest.approx(sound.stderr["a"], rel=0.1)
    assert result.identifiability().hidden == [pytest.approx({"a": 1, "b": -1}, rel=1e-4)]


def test_the_mean_of_a_polynomial_cannot_tell_the_process_noise():
    f, G = Polynomial([0, Param("c1", 1.0), 0, Param("c3", 0.3)]), TF([1], [1, Param("a", -0.5)])
    model = Wiener(G, f, w=Noise(Param("s", 0.2)), v=Noise(Param("r", 0.1)), offset=0)
    told = model.identifiability(U)
    assert dict(told) == dict(a="mean", c3="mean", c1="covariance", s="covariance", r="covariance")
    y = model.simulate(U, rng=0)
    assert lpem.fit(model, U, y, method="oe-qpem").uncertainty.unidentified == ("s", "c1", "r")
    assert not lpem.fit(model, U, y).uncertainty.unidentified


def test_free_gains_do_not_change_the_errors_of_poles():
    y = SYSTEM.simulate(U, rng=0)
    fixed = WienerHammerstein(TF([0.5, None], [1, None]), Sigmoid(2), TF.free(1, 1), w=None)
    one, other = lpem.fit(FREE_GAINS, U, y), lpem.fit(fixed, U, y)
    assert np.isfinite(one.cov).all()
    for name in ("G1.a1", "G2.a1", "offset", "v.var"):
        assert one.stderr[name] == pytest.approx(other.stderr[name], rel=0.1)


@pytest.mark.parametrize(("gain", "level"), [(1e-6, 0), (1e6, 0), (1, 1000)])
def test_units_and_operating_points_do_not_change_the_errors_of_poles(gain, level):
    y = SYSTEM.simulate(U, rng=0)
    plain, moved = (
        lpem.fit(FREE_GAINS, U, y),
        lpem.fit(FREE_GAINS, U / gain + level / 20, y * gain + level),
    )
    for name in ("G1.a1", "G2.a1"):
        assert moved.stderr[name] == pytest.approx(plain.stderr[name], rel=0.1)


def test_noise_free_data_have_errors_of_zero():
    result = lpem.fit(FREE_GAINS, U, SYSTEM.simulate(U, noise=False), initial="zero")
    assert max(result.stderr.values()) < 1e-7
    assert result.diagnose().passed


def test_bands_are_the_spread_of_draws_from_the_covariance():
    result = lpem.fit(FREE_GAINS, U, SYSTEM.simulate(U, rng=0))
    model, omega, x = result.model, np.array([0.1, 1.0]), np.array([-1.0, 0.5])
    draws = np.random.default_rng(6).multivariate_normal(model.theta(), result.cov, 500)
    models = [model.with_params(dict(zip(result.params, row, strict=True))) for row in draws]
    response = result.frequency_response(model.G1, omega)
    for band, quantity in [
        (result.poles(model.G2).real, lambda m: m.G2.poles),
        (result.zeros(model.G1).magnitude, lambda m: np.abs(m.G1.zeros)),
        (response.magnitude, lambda m: np.abs(m.G1.frequency_response(omega))),
        (response.phase, lambda m: np.angle(m.G1.frequency_response(omega))),
        (result.curve(model.f, x), lambda m: m.f(x)),
    ]:
        np.testing.assert_allclose(band.value, quantity(model))
        np.testing.assert_allclose(band.stderr, np.std([*map(quantity, models)], 0), rtol=0.12)


def test_uncertainty_survives_json():
    before = Uncertainty.from_information("abc", np.array([[1.0, 1, 0], [0, 0, 2]]))
    after = Uncertainty.from_dict(json.loads(json.dumps(before.to_dict(), allow_nan=False)))
    assert after.stderr == {"a": np.inf, "b": np.inf, "c": 0.5}


@pytest.mark.parametrize("level", [0, 1, 95, -0.1])
def test_a_level_must_be_a_probability(level):
    with pytest.raises(ValueError, match="level"):
        Uncertainty.from_information("a", np.eye(1)).conf_int(np.zeros(1), level)


def test_errors_of_a_million_samples_take_little_memory():
    case = CASES["square law"]
    result = case.fit(*case.record(0, 10**6), "oe-qpem")
    tracemalloc.start()
    stderr = result.stderr["theta"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert stderr == pytest.approx(np.sqrt(3.99e-4 / 500), rel=0.15)
    assert peak < 100e6
