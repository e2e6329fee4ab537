import math
import pickle
import warnings

import nist_models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.optimize import curve_fit
from scipy.signal import lfilter

from lpem import check_jacobian, datasets, nls
from lpem.report.result import ConvergenceWarning, Result
from lpem.solve.solver import SOLVERS

X = np.linspace(0, 4, 60)
NOISE = np.random.default_rng(0).standard_normal(60)
Y = 2 * np.exp(-0.8 * X) + 0.05 * NOISE
START = {"a": 1.0, "k": 2.0}
DESIGN = np.column_stack([np.ones(60), X])
LINE = {"a": 0, "b": 0}


def decay(x, p):
    return p["a"] * np.exp(-p["k"] * x)


def decay_jacobian(x, p):
    return np.column_stack([np.exp(-p["k"] * x), -x * decay(x, p)])


def line(x, p):
    return p["a"] + p["b"] * x


def values(mapping):
    return np.array(list(mapping.values()))


@pytest.mark.parametrize("name", datasets.NIST_PROBLEMS)
@pytest.mark.parametrize("start", [0, 1])
def test_nist_certified_values(data_dir, name, start):
    problem, fn, y = nist_models.load(data_dir, name)
    result = nls(fn, problem.x, y, problem.starts[start])
    assert result.converged
    assert_allclose(values(result.params), values(problem.certified), rtol=1e-6)
    if name != "Lanczos1":  # its residuals are rounding errors
        assert_allclose(values(result.stderr), values(problem.stderr), rtol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("jac", [None, decay_jacobian])
def test_estimates_and_covariance_agree_with_curve_fit(solver, jac):
    want, cov = curve_fit(lambda x, a, k: a * np.exp(-k * x), X, Y, xtol=1e-14, ftol=1e-14)
    result = nls(decay, X, Y, START, jac=jac, solver=solver)
    assert isinstance(result, Result) and result.converged
    assert_allclose(values(result.params), want, rtol=1e-7)
    assert_allclose(result.cov, cov, rtol=1e-5)
    assert_allclose(result.residuals, Y - result.model(X))
    assert_allclose(result.cost, np.mean(result.residuals**2))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(-12, 12), st.integers(-12, 12))
def test_units_do_not_matter(x_power, y_power):
    units = np.array([10.0**y_power, 10.0**-x_power])
    plain = nls(decay, X, Y, START)
    start = dict(zip(START, values(START) * units, strict=True))
    scaled = nls(decay, X / units[1], Y * units[0], start)
    assert_allclose(values(scaled.params) / units, values(plain.params), rtol=1e-7)
    assert_allclose(values(scaled.stderr) / units, values(plain.stderr), rtol=1e-6)


@pytest.mark.parametrize("kind", ["diagonal", "matrix", "prefilter"])
def test_weights_and_prefilter_give_generalised_least_squares(kind):
    L = lfilter([1, -0.7], [1, 0.2], np.eye(60), axis=0)
    W, options = {
        "diagonal": (np.diag(1 + X), {"weights": 1 + X}),
        "matrix": (toeplitz(0.5 ** np.arange(60)), {"weights": toeplitz(0.5 ** np.arange(60))}),
        "prefilter": (L.T @ L, {"prefilter": ([1, -0.7], [1, 0.2])}),
    }[kind]
    inverse = np.linalg.inv(DESIGN.T @ W @ DESIGN)
    want = inverse @ DESIGN.T @ W @ Y
    r, result = Y - DESIGN @ want, nls(line, X, Y, LINE, **options)
    assert_allclose(values(result.params), want, rtol=1e-8)
    assert_allclose(result.cov, r @ W @ r / 58 * inverse, rtol=1e-7)


def test_regularization_gives_ridge_regression():
    want = np.linalg.solve(DESIGN.T @ DESIGN + 30 * np.eye(2), DESIGN.T @ Y)
    assert_allclose(values(nls(line, X, Y, LINE, regularization=30).params), want, rtol=1e-8)


def test_the_sandwich_agrees_with_statsmodels():
    ols = pytest.importorskip("statsmodels.api").OLS(Y, DESIGN)
    result = nls(line, X, Y, LINE, covariance="sandwich")
    assert_allclose(result.cov, ols.fit(cov_type="HC1").cov_params(), rtol=1e-7)
    interval = nls(line, X, Y, LINE).conf_int(0.9)
    assert_allclose(values(interval), ols.fit().conf_int(0.1), rtol=1e-7)


def test_the_long_run_sandwich_sees_correlated_errors():
    y = lfilter([1], [1, -0.8], np.random.default_rng(1).standard_normal(20_000))
    result = nls(lambda x, p: p["level"], None, y, {"level": 0}, covariance="hac")
    assert_allclose(result.stderr["level"], 5 / np.sqrt(20_000), rtol=0.2)


def test_single_precision_and_domain_errors_are_borne():
    def rooted(x, p):
        return np.float32([p["a"] * math.exp(-math.sqrt(p["k"]) * t) for t in x])

    result = nls(rooted, X, Y, {"a": 1, "k": 30})
    assert result.converged
    assert_allclose(result.params["k"], nls(decay, X, Y, START).params["k"] ** 2, rtol=1e-3)


def test_a_bound_holds_and_is_never_crossed():
    def guarded(x, p):
        assert p["k"] >= 1
        return decay(x, p)

    result = nls(guarded, X, Y, START, bounds={"k": (1, None)})
    assert result.converged and result.params["k"] == 1
    assert_allclose(result.params["a"], Y @ np.exp(-X) / np.sum(np.exp(-2 * X)))


def test_missing_samples_and_zero_weights_are_skipped():
    kept = np.arange(60) % 7 > 0
    want = nls(decay, X[kept], Y[kept], START)
    gaps = nls(decay, np.where(kept, X, np.nan), np.where(kept, Y, np.nan), START)
    for result in (gaps, nls(decay, X, Y, START, weights=kept)):
        assert_allclose(values(result.params), values(want.params), rtol=1e-7)
        assert_allclose(result.cov, want.cov, rtol=1e-6)


def test_several_outputs_and_any_kind_of_x():
    def both(x, p):
        return np.column_stack([decay(x["t"], p), p["a"] * x["t"]])

    result = nls(both, {"t": X}, both({"t": X}, {"a": 2, "k": 0.8}), START)
    assert result.converged and result.residuals.shape == (60, 2)
    assert_allclose(values(result.params), [2, 0.8], rtol=1e-12)


def test_parameters_that_the_data_cannot_tell_have_infinite_errors():
    def redundant(x, p):
        return p["a"] * p["b"] * np.exp(-p["k"] * x)

    result = nls(redundant, X, Y, START | {"b": 3, "idle": 1})
    assert result.converged
    assert result.stderr["a"] == result.stderr["b"] == result.stderr["idle"] == np.inf
    assert_allclose(result.stderr["k"], nls(decay, X, Y, START).stderr["k"], rtol=1e-5)


@pytest.mark.parametrize("start", [{"a": 0, "k": 0}, {"a": 1, "k": 1e4}])
def test_a_saddle_or_a_plateau_is_left(start):
    def rise(x, p):
        return p["a"] * (1 - np.exp(-p["k"] * x))

    result = nls(rise, X, rise(X, {"a": 2, "k": 0.8}) + 0.01 * NOISE, start)
    assert result.converged
    assert_allclose(values(result.params), [2, 0.8], rtol=0.02)


def test_a_maximum_with_a_regular_jacobian_is_left():
    def bump(x, p):
        return np.exp(-((x - p["c"]) ** 2))

    x = np.arange(-60, 61) / 10
    result = nls(bump, x, bump(x, {"c": 2}) + bump(x, {"c": -2}), {"c": 0})
    assert_allclose(abs(result.params["c"]), 2, atol=0.01)


def test_a_start_that_sees_no_data_is_not_called_converged():
    def bump(x, p):
        return p["a"] * np.exp(-((x - p["c"]) ** 2))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        result = nls(bump, X + 500, bump(X, {"a": 1, "c": 2}), {"a": 1, "c": 0})
    assert not result.converged and "plateau" in result.message


def test_the_iteration_limit_warns_and_gives_the_best_point():
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        result = nls(decay, X, Y, START, max_iter=1)
    assert not result.converged and result.cost < np.mean((Y - decay(X, START)) ** 2)


def test_a_wrong_jacobian_is_named_and_does_not_converge():
    def wrong(x, p):
        return decay_jacobian(x, p) * [1, -1]

    assert check_jacobian(decay, decay_jacobian, X, START)
    assert check_jacobian(decay, wrong, X, START).wrong == ["k"]
    with pytest.warns(ConvergenceWarning, match="jac differs"):
        assert not nls(decay, X, Y, START, jac=wrong).converged


def test_the_result_prints_and_pickles():
    result = nls(decay, X, Y, START)
    assert f"{result.params['k']:.6g}" in result.summary()
    assert pickle.loads(pickle.dumps(result)).stderr == result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[:50]}, r"fn returned shape \(60,\) but y has shape \(50,\)"),
        ({"x": X[:1], "y": Y[:1]}, "2 parameters but y has only 1"),
        ({"x": np.where(X > 1, np.nan, X)}, "x.15. is nan"),
        ({"y": np.where(X > 1, np.inf, Y)}, r"y\[15\] is inf"),
        ({"start": [1, 2]}, "start must map"),
        ({"start": {"a": 1, "k": np.nan}}, r"start\['k'\] is nan"),
        ({"bounds": {"kk": (0, 1)}}, "choose from 'a', 'k'"),
        ({"bounds": {"k": (0, 1)}}, "outside its bounds"),
        ({"weights": -X}, r"weights\[1\]"),
        ({"solver": "bfgs"}, "choose from .*quasi-newton"),
        ({"solvr": "lm"}, "choose from .*solver"),
        ({"jac": lambda x, p: decay_jacobian(x, p).T}, r"must be \(60, 2\)"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nls(**{"fn": decay, "x": X, "y": Y, "start": START} | change)


def test_the_result_is_compared_diagnosed_ranked_and_plotted_like_any_other():
    right, wrong = nls(decay, X, Y, START), nls(line, X, Y, LINE)
    assert_allclose(right.compare(X, Y).rmse, np.sqrt(right.cost))
    assert right.diagnose(0.001).checks["whiteness"].passed
    assert not wrong.diagnose().checks["whiteness"].passed
    assert right.bic < wrong.bic
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = right.plot()
    assert_allclose(figure.axes[0].lines[1].get_xydata(), np.column_stack([X, right.model(X)]))
    pyplot.close(figure)
