"""The four estimators and the options of `fit`, against dense algebra and closed forms."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import linalg, optimize
from scipy.signal import lfilter
from square_law import dense_errors, dense_fit, dense_moments, square_law

import lpem
from lpem import TF, Noise, Param, Polynomial, Saturation
from lpem._core.solve.objective import Objective
from lpem.data.signals import as_data
from lpem.models.loss import Loss
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import bind

FOUR = ["oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"]


def square_record(samples=300, seed=0):
    u = np.random.default_rng(seed).normal(size=samples)
    return u, square_law().with_params(theta=0.7).simulate(u, rng=seed)


def fir_record(samples=400):
    """u, y and the regressors of y = b0 u + b1 q⁻¹u + noise, from rest."""
    rng = np.random.default_rng(1)
    u = rng.normal(size=samples)
    X = np.column_stack([u, np.append(0, u[:-1])])
    return u, X @ [1, -0.5] + lfilter([0.3], [1, -0.8], rng.normal(size=samples)), X


def fir(**noise):
    return lpem.Hammerstein(Polynomial([0, 1]), TF.free(2, 0), offset=0, **noise)


@pytest.mark.parametrize("method", FOUR)
def test_each_method_minimises_its_dense_criterion(method):
    u, y = square_record()
    result = lpem.fit(square_law(), u, y, method=method, initial="zero")
    theta, value = dense_fit(u, y, method)
    assert result.converged
    assert result.params["theta"] == pytest.approx(theta, abs=1e-4)
    assert result.cost == pytest.approx(value / len(y), rel=2e-3 if method == "oe-wqpem" else 1e-7)
    mean, cov = dense_moments(u, result.params["theta"])
    expected = y - mean if method.startswith("oe") else dense_errors(y - mean, cov)[0]
    np.testing.assert_allclose(result.residuals, expected, atol=1e-7)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_weight_is_the_same_as_a_model_and_as_a_matrix(gaps):
    u, y, X = fir_record()
    y[5::7] = np.nan if gaps else y[5::7]
    noise = fir(v=Noise(0.09, TF([1], [1, -0.8]))).with_params({"G.b0": 0, "G.b1": 0})
    cov, seen = noise.covariance(u), ~np.isnan(y)
    W = np.linalg.inv(cov[np.ix_(seen, seen)])
    expected = np.linalg.solve(X[seen].T @ W @ X[seen], X[seen].T @ W @ y[seen])
    for weight in noise, np.linalg.inv(cov):
        result = lpem.fit(fir(), u, y, method="oe-wqpem", weight=weight, initial="zero")
        np.testing.assert_allclose(result.model.G.num, expected, atol=1e-6)


@pytest.mark.parametrize("regularization", [50, {"G.b0": 50, "G.b1": 50}, np.diag([50, 50, 0])])
def test_regularization_is_ridge_regression(regularization):
    u, y, X = fir_record()
    result = lpem.fit(fir(), u, y, regularization=regularization, initial="zero")
    expected = np.linalg.solve(X.T @ X + 50 * np.eye(2), X.T @ y)
    np.testing.assert_allclose(result.model.G.num, expected, atol=1e-8)
    assert result.cost == pytest.approx(np.mean((y - X @ expected) ** 2))


def test_a_prefilter_is_least_squares_on_filtered_data():
    u, y, X = fir_record()
    result = lpem.fit(fir(), u, y, prefilter=TF([1, -0.8]), initial="zero")
    filtered = (lfilter([1, -0.8], [1], x, axis=0) for x in (X, y))
    np.testing.assert_allclose(result.model.G.num, linalg.lstsq(*filtered)[0], atol=1e-8)
    assert result.params["v.var"] == pytest.approx(np.mean(result.residuals**2), rel=1e-3)


@pytest.mark.parametrize("method", FOUR)
def test_noise_outside_the_criterion_is_estimated_and_marked(method):
    u, y, _ = fir_record(3000)
    v = Noise(Param("var", 55.0), TF([1], [1, Param("d", 0.1)]))
    result = lpem.fit(fir(v=v), u, y, method=method, initial="zero")
    assert result.params["var"] == pytest.approx(0.09, rel=0.1)
    assert result.params["d"] == pytest.approx(-0.8, abs=0.03)
    marked = {"ol-wqpem": (), "ol-qpem": ("var",)}.get(method, ("var", "d"))
    assert result.afterwards == marked
    assert ("var *" in result.summary()) == bool(marked)


def test_ol_qpem_leaves_the_covariance_of_several_outputs_to_the_end():
    u, *noise = np.random.default_rng(7).normal(size=(3, 2000))
    e = np.column_stack(noise) @ [[0.1, 50], [0, 100]]
    y = lfilter([1], [1, -0.6], e + np.append(0, u[:-1])[:, None], axis=0)
    result = lpem.fit(lpem.arx(1, 1), u, y, method="ol-qpem")
    assert result.converged
    np.testing.assert_allclose(result.model.v.covariance, np.cov(e.T), rtol=0.02)


def test_a_noise_zero_that_starts_outside_the_unit_circle_can_change_its_sign():
    u, e = np.random.default_rng(8).normal(size=(2, 2000))
    v = Noise(Param("var", 0.1), TF([1, Param("c", 3.0)]))
    model = lpem.Hammerstein(Polynomial([0, 1]), TF([1]), v=v, offset=0)
    result = lpem.fit(model, u, u + lfilter([1, -0.5], [1], e), method="ol-wqpem")
    assert result.converged
    assert result.params["c"] == pytest.approx(-0.5, abs=0.05)


def test_the_colour_of_process_noise_is_fitted_after_the_mean():
    u = np.random.default_rng(2).normal(size=4000)
    G, f = TF([1], [1, -0.3]), Polynomial([0, 1, 0.5])
    truth = lpem.Wiener(G, f, w=Noise(0.3, TF([1], [1, -0.7])), v=Noise(0.1), offset=0)
    y = truth.simulate(u, rng=2)
    result = lpem.fit(lpem.Wiener(G, f, w=Noise.free(nd=1), offset=0), u, y, method="oe-qpem")
    assert set(result.afterwards) == {"w.d1", "v.var"}
    assert result.params["w.d1"] == pytest.approx(-0.7, abs=0.05)
    assert abs(np.mean(result.residuals)) < 1e-3  # the variance of w is still the mean's


def test_a_variance_of_zero_is_an_ordinary_result():
    rng = np.random.default_rng(3)
    u = rng.normal(size=1000)
    y = u**2 + 0.3 * rng.normal(size=len(u)) / (1 + u**2)  # less noise where w would add more
    model = lpem.Wiener(TF([1]), Polynomial([0, 0, 1]), w=Noise())
    result = lpem.fit(model, u, y, method="ol-wqpem")
    assert result.converged
    assert result.params["w.var"] == 0
    assert "at a bound" in result.summary()


def test_a_variance_leaves_its_bound_again():
    u, y = square_record(1000)
    G = TF([0, 1], [1, -0.7])
    model = lpem.Wiener(G, Polynomial([0, 0, 1]), w=Noise(Param("s"), G), v=Noise(0.1), offset=0)
    fits = [lpem.fit(model.with_params(s=s), u, y, method="ol-wqpem") for s in (0.0, 1.0)]
    assert fits[0].params["s"] == pytest.approx(fits[1].params["s"], rel=1e-3)
    assert fits[0].params["s"] == pytest.approx(1, abs=0.3)


def test_start_states_that_the_data_tell_are_those_of_a_joint_least_squares_fit():
    rng = np.random.default_rng(4)
    us = [rng.normal(size=n) for n in (30, 55, 200)]

    def outputs(b, a, *states):
        pairs = zip(us, states, strict=True)
        return [np.sinh(lfilter([b], [1, a], u, zi=[z])[0]) for u, z in pairs]

    ys = [y + 0.02 * rng.normal(size=len(y)) for y in outputs(0.4, -0.9, 1, -2, 0.5)]
    joint = optimize.least_squares(
        lambda x: np.concatenate(outputs(*x)) - np.concatenate(ys), [0.4, -0.9, 1, -2, 0.5]
    )
    stderr = 0.02 * np.sqrt(np.diag(np.linalg.inv(joint.jac.T @ joint.jac)))
    G = TF([Param("b", 0.2)], [1, Param("a", -0.5)])
    result = lpem.fit(lpem.Wiener(G, lpem.Function(np.sinh), w=None, offset=0), us, ys)
    found = [result.params["b"], result.params["a"], *np.ravel(result.initial_states)]
    np.testing.assert_allclose(found[:2], joint.x[:2], atol=2e-5)
    np.testing.assert_allclose((found - joint.x) / stderr, 0, atol=0.05)  # the prior's pull


def test_start_states_stay_bounded_under_a_saturation():
    rng = np.random.default_rng(5)
    G, f = TF([0.5], [1, -0.8]), lpem.Sigmoid(2, 8, 0)
    us = [rng.normal(size=80) for _ in range(60)]
    ys = lpem.Wiener(G, f, w=None, v=Noise(0.01), offset=0).simulate(us, rng=5)
    model = lpem.Wiener(TF([Param("b", 0.3)], [1, Param("a", -0.6)]), f, w=None, offset=0)
    result = lpem.fit(model, [u[50:] for u in us], [y[50:] for y in ys])
    assert result.converged
    assert result.params["a"] == pytest.approx(-0.8, abs=0.01)
    assert np.abs(result.initial_states).max() < 20


def test_preconditioning_keeps_the_digits_that_a_gram_matrix_loses():
    t = np.linspace(0, 1, 500)
    J, r = np.vander(t, 13), np.sin(7 * t)

    def sums(theta, directions, *_):
        rows = np.column_stack([r, J @ directions])
        return (rows.T @ rows)[None]

    objective = Objective(SimpleNamespace(sums=sums), np.zeros(13), np.arange(13), len(t), False)
    first = objective(np.zeros(13))
    at = objective(np.zeros(13), first)
    assert np.linalg.cond(J) > 1e8
    assert first.blurred
    np.testing.assert_allclose(linalg.svdvals(at.R), linalg.svdvals(J), rtol=1e-6)
    np.testing.assert_allclose(np.linalg.solve(at.R, at.z), linalg.lstsq(J, r)[0], atol=1e-3)


def test_the_gradient_is_that_of_the_criterion_with_start_states_eliminated():
    u, y = square_record(600)
    data = as_data([u[20:300], u[300:]], [y[20:300], y[300:]])
    model = square_law().frozen(data, "estimate", True)
    records = Records.of(model, data, "estimate")
    objective = bind(model, records, Loss(Criterion.OL_WQPEM), np.arange(1))

    def settled(theta):
        at = None
        for _ in range(20):
            at = objective(np.array([theta]), at)
        return at

    at, slope = settled(0.6), (settled(0.6001).value - settled(0.5999).value) / 2e-4
    assert at.states.shape == (2, 1)
    assert 2 * at.z @ at.R[:, 0] == pytest.approx(slope, rel=1e-2)


@pytest.mark.parametrize("method", [*FOUR, "auto"])
@pytest.mark.parametrize("initial", ["zero", "estimate"])
def test_a_model_without_free_parameters_is_only_scored(method, initial):
    u, y = square_record()
    G = TF([0, 1], [1, -0.7])
    model = lpem.Wiener(G, Polynomial([0, 0, 1]), w=Noise(1.0, G), v=Noise(0.1), offset=0)
    result = lpem.fit(model, u, y, method=method, initial=initial)
    assert (result.converged, result.params, result.iterations) == (True, {}, 0)
    assert np.isfinite(result.cost)
    assert result.method.upper() in result.summary()


@pytest.mark.parametrize("method", FOUR)
def test_moments_models_get_the_same_estimators(method):
    u, y = square_record(120)
    model = lpem.Moments(
        lambda u, p: dense_moments(u, p["theta"])[0],
        lambda u, p: dense_moments(u, p["theta"])[1],
        params=[Param("theta", 0.5, bounds=(0, 1))],
    )
    theta = lpem.fit(model, u, y, method=method).params["theta"]
    assert theta == pytest.approx(dense_fit(u, y, method)[0], abs=2e-4)


def test_compare_scores_the_mean_the_predictor_or_the_noise_free_simulation():
    result = lpem.fit(square_law(), *square_record(), initial="zero")
    (u, y), model = square_record(seed=1), result.model
    y[20] = np.nan
    for options, y_hat in (
        ({}, model.mean(u)),
        ({"steps": 2}, model.predict(u, y, 2)),
        ({"process_noise": False}, model.simulate(u, noise=False)),
    ):
        comparison = result.compare(u, y, skip=10, **options)
        rmse = np.sqrt(np.nanmean((y - y_hat)[10:] ** 2))
        assert comparison.rmse == pytest.approx(rmse)
        assert comparison.fit_percent == pytest.approx(100 * (1 - rmse / np.nanstd(y[10:])))


def test_only_the_first_outputs_set_the_start_state():
    u = np.random.default_rng(6).normal(size=400)
    y = np.clip(lfilter([0.2], [1, -0.98], u), -3, 3)
    model = lpem.Wiener(TF([Param("b", 0.1)], [1, -0.98]), Saturation(-3, 3), w=None, offset=0)
    result = lpem.fit(model, u, y)
    spoiled = np.where(np.arange(200) < 10, y[200:], 5.0)
    y_hat = result.compare(u[200:], spoiled, estimate_on=10).y_hat
    np.testing.assert_allclose(y_hat, y[200:], atol=1e-6)


def test_a_result_survives_pickling():
    result = lpem.fit(square_law(), *square_record(), method="oe-wqpem", workers=2)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.summary() == result.summary()
    np.testing.assert_array_equal(copy.residuals, result.residuals)


def test_progress_is_drawn_only_when_asked_for_or_on_a_terminal(capsys):
    lpem.fit(square_law(), *square_record())
    assert capsys.readouterr() == ("", "")
    lpem.fit(square_law(), *square_record(), method="oe-qpem", progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "oe-qpem: step 1" in err


@pytest.mark.parametrize("method", FOUR)
@pytest.mark.parametrize("initial", ["zero", "estimate"])
def test_problem_has_exact_derivatives_and_leads_scipy_to_the_estimate(method, initial):
    u, y = square_record()
    us, ys = [u[:100], u], [y[:100], np.where(np.arange(len(y)) == 7, np.nan, y)]
    options = {"method": method, "initial": initial, "regularization": 2.0}
    problem = lpem.Problem(square_law(), us, ys, **options)
    x = problem.start + 0.01
    differences = optimize.approx_fprime(x, problem.residuals, 1e-7)
    np.testing.assert_allclose(problem.jacobian(x), differences, atol=1e-3, rtol=1e-4)
    gradient = 2 * problem.residuals(x) @ problem.jacobian(x)
    np.testing.assert_allclose(problem.gradient(x), gradient, rtol=1e-7, atol=1e-8)
    found = optimize.least_squares(problem.residuals, x, problem.jacobian, problem.bounds).x
    assert problem.value(found) < problem.value(x)
    assert problem.value(x + 1) == np.inf
    expected = lpem.fit(square_law(), us, ys, **options).params["theta"]
    assert problem.model(found).params["theta"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("initial", ["zero", "estimate"])
def test_a_first_sample_that_only_v_disturbs_does_not_collapse_its_variance(initial):
    G = TF([0, 1], [1, -Param("theta", 0.5, (0, 1))])
    model = lpem.Wiener(G, lpem.Polynomial([0, 0, 1]), w=Noise(None, G, "zero"))
    u = np.random.default_rng(8).standard_normal(600)
    y = model.with_params({"theta": 0.7, "w.var": 1, "v.var": 0.1}).simulate(u, rng=8)
    result = lpem.fit(model, u, y, initial=initial)
    assert result.converged
    assert abs(result.params["v.var"] - 0.1) < 3 * result.stderr["v.var"]


@pytest.mark.parametrize("start", [0.3, 0.7, None], ids=["far", "near", "none"])
def test_a_huge_periodic_record_reaches_one_minimum_from_any_start(start):
    us = list(np.random.default_rng(0).normal(size=(5, 90_000)))
    ys = [lfilter([0, 1], [1, -0.7], np.tile(u, 2))[len(u) :] for u in us]
    ys = [y + np.random.default_rng(i).normal(size=len(y)) for i, y in enumerate(ys, 1)]
    G = TF([0, 1], [1, -Param("a", start)])
    model = lpem.Wiener(G, Polynomial([0, 1]), w=None, offset=0)
    result = lpem.fit(model, us, ys, method="oe-qpem", initial="periodic")

    def cost(a):
        steady = lfilter([0, 1], [1, -a], np.hstack([np.array(us)[:, -200:], us]))[:, 200:]
        return np.mean((steady - ys) ** 2)

    best = optimize.minimize_scalar(cost, (0.69, 0.71), tol=1e-7)
    assert result.converged
    assert result.params["a"] == pytest.approx(best.x, abs=2e-5)
