"""The fits "one-step-ml" and "cpf-saem", against direct maximisation of exact likelihoods."""

import numpy as np
import pytest
from scipy import optimize
from test_likelihood import IDENTITY, dense_chain, record, squared

import lpem
from lpem import TF, Noise, Param, Polynomial, Sigmoid, StateSpace, Wiener, WienerHammerstein

#: Options that keep each method quick, and the distance from the maximum allowed for it.
METHODS = {"one-step-ml": ({}, 0.3), "cpf-saem": ({"max_iter": 400, "tolerance": 9}, 0.8)}


def gaps(result, expected):
    """From the estimates to the `expected` ones, in standard errors."""
    return np.array([abs(result.params[k] - v) / result.stderr[k] for k, v in expected.items()])


def linear(f):
    G = TF([0, Param("b", 1.0)], [1, Param("a", -0.7)])
    w = Noise(Param("w", 0.5), TF([1], [1, *G.den_terms]))
    return Wiener(G, f, w=w, v=Noise(Param("v", 0.5)), offset=0)


@pytest.fixture(scope="module")
def gaussian_case():
    """A record of the linear model, and the maximum of its dense likelihood."""
    model = linear(Polynomial([0, 1]))
    u, y = record(model, 300, gaps=(10, 11))

    def cost(theta):
        m = model.with_params(model.parameters.mapping(theta))
        return -dense_chain(m.G, TF([1]), m.w, m.v, u, y)

    bounds = [(-0.95, 0.95) if name == "a" else (0.05, 3) for name in model.params]
    return u, y, model.parameters.mapping(optimize.minimize(cost, model.theta(), bounds=bounds).x)


@pytest.mark.parametrize("method", METHODS)
def test_a_gaussian_model_gets_the_kalman_filters_estimate(gaussian_case, method):
    u, y, expected = gaussian_case
    result = lpem.fit(linear(Polynomial([0, 1])), u, y, method=method, initial="zero")
    assert result.method == method and "Gaussian" in result.message
    assert result.params == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_the_filters_find_that_estimate_too(gaussian_case, method):
    (u, y, expected), (options, allowed) = gaussian_case, METHODS[method]
    result = lpem.fit(linear(IDENTITY), u, y, method=method, initial="zero", **options)
    assert result.converged and "Gaussian" not in result.message
    assert gaps(result, expected).max() < allowed


@pytest.fixture(scope="module")
def squared_case():
    """A record of the paper's example, the maximum of its likelihood and the curvature's error."""
    u, y = record(squared(), 400, seed=2)

    def cost(theta):
        return -squared().with_params(theta=theta).log_likelihood(u, y)

    best = optimize.minimize_scalar(cost, bounds=(0.5, 0.9), options={"xatol": 1e-4}).x
    curvature = (cost(best + 0.01) - 2 * cost(best) + cost(best - 0.01)) / 0.01**2
    return u, y, best, curvature**-0.5


@pytest.mark.parametrize("method", METHODS)
def test_the_papers_example_reaches_the_maximum(squared_case, method):
    (u, y, best, stderr), (options, allowed) = squared_case, METHODS[method]
    result = lpem.fit(squared(), u, y, method=method, initial="zero", **options)
    assert gaps(result, {"theta": best}) < allowed
    assert result.stderr["theta"] == pytest.approx(stderr, rel=0.2)
    assert result.aic == pytest.approx(2 - 2 * result.model.log_likelihood(u, y), abs=1e-3)
    assert result.trace["theta"][-1] == result.params["theta"]
    assert len(result.trace["theta"]) == result.iterations + 1


@pytest.mark.parametrize("method", METHODS)
def test_the_same_example_as_a_state_space_model(squared_case, method):
    u, y, best, _ = squared_case
    model = StateSpace(
        lambda x, u, p: p["theta"] * x + u, lambda x, u, p: x**2, 1.0, 0.1, x0=0.0,
        params=[Param("theta", 0.5, bounds=(0, 1))],
    )  # fmt: skip
    options = {"max_iter": 200, "particles": 100} if method == "cpf-saem" else {}
    result = lpem.fit(model, u, y, method=method, **options)
    assert gaps(result, {"theta": best}) < METHODS[method][1]
    blocks = squared().with_params(result.params)
    assert result.model.log_likelihood(u, y) == pytest.approx(blocks.log_likelihood(u, y), abs=2e-3)


def test_the_step_never_lowers_the_likelihood_of_a_short_record():
    errors = []
    for seed in range(40):
        u, y = record(squared(), 60, seed)
        start, step = (
            lpem.fit(squared(), u, y, method=method, initial="zero").model
            for method in ("auto", "one-step-ml")
        )
        assert step.log_likelihood(u, y) >= start.log_likelihood(u, y) - 1e-3
        errors.append([(m.params["theta"] - 0.7) ** 2 for m in (start, step)])
    start_error, step_error = np.mean(errors, axis=0)
    assert step_error < start_error


def test_a_variance_that_the_start_loses_is_recovered():
    # Only v disturbs the first sample, so OL-WQPEM can take its variance to zero.
    u, y = record(squared(), 600, seed=1)
    G = TF([0, 1], [1, -Param("theta", 0.5)])
    model = Wiener(G, Polynomial([0, 0, 1]), w=Noise(None, G, initial="zero"))
    result = lpem.fit(model, u, y, method="one-step-ml")
    assert gaps(result, {"theta": 0.7, "w.var": 1, "v.var": 0.1, "offset": 0}).max() < 3.5
    assert result.stderr["v.var"] < 0.05


SYSTEM = Wiener(
    TF([0, 0.5, 0.2], [1, -1.2, 0.5]), Sigmoid(4, 1.5, 0.3), w=Noise(0.2), v=Noise(0.02), offset=1
)
FREE = Wiener(TF.free(2, 2, nk=1), Sigmoid(), w=Noise())
INVARIANT = {"G.a1": -1.2, "G.a2": 0.5}


@pytest.mark.parametrize("method", METHODS)
def test_units_and_operating_points_do_not_matter(method):
    u, y = record(SYSTEM, 400)
    options, allowed = METHODS[method]
    plain = lpem.fit(FREE, u, y, method=method, **options)
    moved = lpem.fit(FREE, 1e-4 * (u + 50), 1e5 * (y + 1000), method=method, **options)
    assert gaps(plain, INVARIANT).max() < 3
    assert gaps(moved, {k: plain.params[k] for k in INVARIANT}).max() < allowed
    assert moved.stderr["G.a1"] == pytest.approx(plain.stderr["G.a1"], rel=0.1)
    assert np.isfinite(list(moved.stderr.values())).all()


@pytest.mark.parametrize("initial", ["estimate", "periodic", "zero"])
@pytest.mark.parametrize("method", METHODS)
def test_several_experiments_with_gaps(method, initial):
    rng = np.random.default_rng(0)
    us = [rng.standard_normal(n) for n in (250, 150)]
    ys = SYSTEM.simulate(us, rng=0, initial="zero" if initial == "zero" else "periodic")
    ys[0][::7] = ys[1][40:60] = np.nan
    result = lpem.fit(FREE, us, ys, method=method, initial=initial, **METHODS[method][0])
    short = METHODS[method][0].get("tolerance", 0.1) ** 0.5  # how far from the maximum it may end
    assert gaps(result, INVARIANT | {"f.L": 4, "offset": 1}).max() < 3.5 + short


def test_a_filter_after_the_nonlinearity_takes_one_step_and_refuses_saem():
    G1, G2 = TF([1], [1, Param("a1", -0.6)]), TF([1, 0.3], [1, Param("a2", -0.5)])
    f = Sigmoid(Param("L", 4.0), 2, 0)
    model = WienerHammerstein(G1, f, G2, w=Noise(Param("w", 0.5)), v=Noise(0.05), offset=0)
    u, y = record(model, 500)
    result = lpem.fit(model, u, y, method="one-step-ml")
    assert gaps(result, model.params).max() < 3
    assert result.model.log_likelihood(u, y) > lpem.fit(model, u, y).model.log_likelihood(u, y)
    with pytest.raises(ValueError, match=r'filter after the nonlinearity.*"one-step-ml"'):
        lpem.fit(model, u, y, method="cpf-saem")


def test_a_product_of_parameters_has_infinite_errors():
    f = lpem.Function(lambda x, a, b: np.tanh(a * b * x), a=Param("a", 1.0), b=Param("b", 1.0))
    model = Wiener(TF([1], [1, Param("p", -0.5)]), f, w=Noise(0.3), v=Noise(0.02), offset=0)
    result = lpem.fit(model, *record(model, 300), method="one-step-ml")
    assert result.stderr["a"] == result.stderr["b"] == np.inf
    assert gaps(result, {"p": -0.5}) < 3


def test_saem_repeats_for_one_rng_and_shows_progress(capsys):
    u, y = record(squared(), 100)
    options = {"method": "cpf-saem", "max_iter": 120, "tolerance": 100}
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, again, other = (lpem.fit(squared(), u, y, rng=rng, **options) for rng in (1, 1, 2))
    assert first.params == again.params != other.params
    assert np.array_equal(before, np.random.get_state()[1])  # noqa: NPY002
    shown = lpem.fit(squared(), u, y, progress=True, **options | {"max_iter": 500})
    assert "cpf-saem: iteration" in capsys.readouterr().err
    pytest.importorskip("matplotlib")
    (line,) = shown.plot_trace().axes[0].lines
    np.testing.assert_array_equal(line.get_ydata(), shown.trace["theta"])


def test_too_few_iterations_are_reported():
    u, y = record(squared(), 400, seed=2)
    for method in METHODS:
        with pytest.warns(lpem.ConvergenceWarning, match="standard errors away"):
            result = lpem.fit(squared(), u, y, method=method, max_iter=0, tolerance=1e-6)
        assert not result.converged


def test_a_frozen_sampler_is_reported():
    model = squared(v=1e-7)
    with pytest.raises(lpem.Degenerate, match=r"particles degenerate.*one-step-ml"):
        lpem.fit(model, *record(model, 100), method="cpf-saem", particles=2)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (squared(), {"method": "auto", "particles": 10}, "particles belongs to"),
        (squared(), {"method": "cpf-saem", "particles": 1}, "particles is 1"),
        (squared(), {"method": "cpf-saem", "max_iter": 10**9}, "the limit is"),
        (squared(), {"method": "one-step-ml", "regularization": 1.0}, "regularization cannot"),
        (squared(v=0), {"method": "one-step-ml"}, "no measurement noise"),
        (
            lpem.Moments(lambda u, p: p["a"] * u, params=[Param("a")]),
            {"method": "cpf-saem"},
            "density",
        ),
        (
            StateSpace(lambda x, u, p: x, lambda x, u, p: x[0], [Param("q"), 0], 1.0),
            {"method": "cpf-saem"},
            "Q is singular",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_search(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        lpem.fit(model, *record(squared(), 50), **options)
