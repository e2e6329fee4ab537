"""What goes wrong for users, on `Moments`, `StateSpace` and `Simulator`."""

import signal

import numpy as np
import paper_model as paper
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import lpem
from lpem import TF, Moments, Noise, Param, Simulator, StateSpace

U = np.random.default_rng(0).normal(size=200)
TRUTH = {"a": 0.7, "b": 1.0, "c": 0.5, "q": 0.1, "r": 0.1}
METHODS = ["auto", "oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"]
each_kind = pytest.mark.parametrize("kind", ["Moments", "StateSpace", "Simulator"])


def build(kind, values=None, h=lambda x: x):
    """y = h(x) + c + noise, where x is b u through the pole a."""
    a, b, c, q, r = (Param(name, values and values[name]) for name in TRUTH)

    def mean(u, p):
        return h(lfilter([0, p["b"]], [1, -p["a"]], u)) + p["c"]

    def fn(u, p, rng, size):
        return mean(u, p) + rng.laplace(0, np.sqrt(p["r"] / 2), (size, len(u)))

    if kind == "Moments":
        return Moments(mean, lambda u, p: p["r"], [a, b, c, r])
    if kind == "Simulator":
        return Simulator(fn, [a, b, c, r], realisations=128)
    f, g = (lambda x, u, p: p["a"] * x + p["b"] * u), (lambda x, u, p: h(x) + p["c"])
    return StateSpace(f, g, q, r, params=[a, b, c])


def record(kind, u=U, h=lambda x: x):
    return build(kind, TRUTH, h).simulate(u, rng=0)


def assert_finds(result, truth=TRUTH):
    assert result.converged
    for name in truth.keys() & result.params.keys():
        assert abs(result.params[name] - truth[name]) < 4 * result.stderr[name] < np.inf, name
    assert result.stderr["a"] < 0.1


@each_kind
@pytest.mark.parametrize(("ku", "ky"), [(1, 1e-6), (1e-6, 1e6)])
def test_other_units_need_no_start_values(kind, ku, ky):
    result = lpem.fit(build(kind), ku * U, ky * record(kind), method="oe-wqpem")
    assert_finds(result, {"a": 0.7, "b": ky / ku, "c": 0.5 * ky, "r": 0.1 * ky**2})


@each_kind
def test_an_operating_point_gaps_and_unequal_experiments(kind):
    us = [U[:130], U[130:197], U[197:]]
    ys = [y + 1000 for y in record(kind, us)]
    ys[0][::7] = ys[1][20:35] = np.nan
    assert_finds(lpem.fit(build(kind), us, ys), TRUTH | {"c": 1000.5})


@each_kind
@pytest.mark.parametrize("guess", [{"a": 1.3}, {"a": 0, "b": 0, "c": 0}, {"q": 0, "r": 0}], ids=str)
def test_an_unstable_guess_or_one_of_zero_gives_the_right_estimate(kind, guess):
    assert_finds(lpem.fit(build(kind, TRUTH | guess), U, record(kind)))


def test_a_gain_that_is_far_off_does_not_lose_the_users_valley():
    t, params = np.arange(200.0), [Param("gain", 50), Param("rate", 2.301)]
    model = Moments(lambda t, p: p["gain"] * np.sin(p["rate"] * t), params=params)
    assert_allclose(lpem.fit(model, t, np.sin(2.3 * t) + 0.1 * U).params["rate"], 2.3, atol=1e-3)


def test_a_search_leaves_a_zero_at_which_the_gradient_vanishes():
    model, y = build("Moments", TRUTH | {"b": 0}, np.square), record("Moments", h=np.square)
    assert_allclose(abs(lpem.fit(model, U, y).params["b"]), 1, atol=0.03)


@each_kind
@pytest.mark.parametrize("method", ["auto", "oe-wqpem"])
def test_noise_free_data_give_the_exact_model(kind, method):
    result = lpem.fit(build(kind), U, build("Moments", TRUTH).mean(U), method=method)
    assert result.converged
    assert_allclose([result.params[name] for name in "abcr"], [0.7, 1, 0.5, 0], atol=1e-7)


@pytest.mark.parametrize("method", ["one-step-ml", "cpf-saem"])
def test_noise_free_data_need_no_likelihood(method):
    y = build("Moments", TRUTH).mean(U)
    assert_allclose(lpem.fit(build("StateSpace"), U, y, method=method).params["a"], 0.7)
    y = y + 0.2 * y * y
    model = lpem.Wiener(TF.free(1, 1, nk=1), lpem.Polynomial.free(2), w=Noise())
    assert_allclose(lpem.fit(model, U, y, method=method).params["G.a1"], -0.7)


@each_kind
@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_noise_too(kind, method):
    assert_finds(
        lpem.fit(build(kind, TRUTH | {"a": 0.5, "r": 0.3}), U, record(kind), method=method)
    )


@each_kind
def test_a_fit_is_causal_repeats_and_leaves_the_global_generator_alone(kind):
    y, state = record(kind), np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = (lpem.fit(build(kind, TRUTH), U, y) for _ in range(2))
    assert first.params == second.params
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    changed = y + 5 * (np.arange(len(y)) == 90)
    assert_array_equal(first.model.predict(U, y)[:91], first.model.predict(U, changed)[:91])


@each_kind
def test_the_iteration_limit_is_reported(kind):
    with pytest.warns(lpem.ConvergenceWarning, match="max_iter"):
        assert not lpem.fit(build(kind, TRUTH | {"a": 0.1}), U, record(kind), max_iter=1).converged


@each_kind
def test_ctrl_c_in_a_users_function_ends_the_fit(kind):
    with pytest.raises(KeyboardInterrupt):
        lpem.fit(build(kind, h=lambda x: signal.raise_signal(signal.SIGINT)), U, U)


def test_a_product_of_parameters_has_infinite_errors():
    def f(x, u, p):
        return p["a"] * x + p["b"] * p["k"] * u

    params = [Param("a", 0.6), Param("b", 1), Param("k", 1.3)]
    model = StateSpace(f, lambda x, u, p: np.tanh(x), 0.1, 0.1, params=params)
    stderr = lpem.fit(model, U, model.simulate(U, rng=0)).stderr
    assert stderr["a"] < 0.1
    assert stderr["b"] == stderr["k"] == np.inf


def test_a_time_series_needs_no_start_values():
    f, g = (lambda x, u, p: p["a"] * x), (lambda x, u, p: x)
    model, truth = StateSpace(f, g, Param("q"), Param("r"), params=[Param("a")]), {"a": 0.8, "q": 1}
    assert_finds(lpem.fit(model, None, model.with_params(truth, r=0.5).simulate(400, rng=0)), truth)


def test_a_variance_under_a_square_root_may_end_at_zero():
    def fn(u, p, rng, size):
        w, v = rng.standard_normal((2, size, len(u)))
        return (u + np.sqrt(p["q"]) * w) ** 2 + 0.1 * v

    model = Simulator(fn, [Param("q", 0.5)], realisations=128)
    result = lpem.fit(model, U, U**2 - 0.5 + 0.1 * U[::-1], method="oe-qpem")
    assert result.converged
    assert result.params["q"] < 1e-3


def test_values_that_numpy_refuses_to_draw_with_are_passed_over():
    def fn(u, p, rng, size):
        return rng.normal(p["a"] * u, p["s"], (size, len(u)))

    model = Simulator(fn, [Param("a"), Param("s")], realisations=128)
    truth = {"a": 0.7, "s": 0.3}
    assert_finds(lpem.fit(model, U, model.with_params(truth).simulate(U, rng=0)), truth)


def test_a_band_may_be_wider_than_a_short_record():
    model = Moments(lambda u, p: 0 * u, lambda u, p: np.outer([2, 0.5, 0.1], np.ones(len(u))))
    assert_array_equal(model.covariance(U[:2]), [[2, 0.5], [0.5, 2]])
    assert_array_equal(model.covariance(U[:1]), [[2]])


def test_a_dense_covariance_of_a_long_record_is_refused_before_it_is_made():
    def cov(u, p):
        assert len(u) < 1000
        return np.eye(len(u))

    u = np.tile(U, 250)
    with pytest.raises(ValueError, match="would have 50000 rows; the limit is 20000"):
        lpem.fit(Moments(lambda u, p: p["a"] * u, cov, [Param("a", 1)]), u, u + u[::-1])


def test_a_simulated_weight_does_not_bias_the_mean():
    u, y = paper.record(8000)

    def step(model):
        model = model.with_params(theta=0.7)
        problem = lpem.Problem(model, u, y, method="oe-wqpem", weight=model, initial="zero")
        return problem.gradient([0.7])[0] / np.sqrt(2 * problem.hessian([0.7])[0, 0])

    # In standard errors. With the draws of the weight for μ too, it is about 1.2.
    assert abs(step(paper.simulator(realisations=128, band=4)) - step(paper.blocks())) < 0.8


def test_a_process_noise_that_is_real_is_not_taken_for_a_misfit():
    truth = TRUTH | {"a": 0.97, "b": 0.1, "r": 1e-3}
    model = build("StateSpace", truth)
    for seed in range(3):
        assert lpem.fit(model, U, model.simulate(U, rng=seed)).method.startswith("ol-wqpem")


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    kind=st.sampled_from(["Moments", "StateSpace", "Simulator"]),
    h=st.sampled_from([np.tanh, np.abs, np.square, lambda x: x.clip(-1, 1.5)]),
    method=st.sampled_from(METHODS),
    a=st.floats(-0.8, 0.9),
    noise=st.floats(-2.5, -0.5),
    seed=st.integers(0, 1000),
)
def test_a_random_model_converges_near_the_truth(kind, h, method, a, noise, seed):
    rng, truth = np.random.default_rng(seed), TRUTH | {"a": a, "q": 10**noise, "r": 10**noise}
    y = build(kind, truth, h).simulate(U, rng=rng)
    y[rng.random(len(y)) < 0.1] = np.nan
    start = {name: value * rng.uniform(0.6, 1.1) for name, value in truth.items()}
    result = lpem.fit(build(kind, start, h), U, y, method=method, initial="zero")
    assert result.converged
    assert abs(result.params["a"] - a) < 5 * result.stderr["a"] < np.inf
    assert np.isfinite(result.model.predict(U, y)).all()


@settings(derandomize=True, deadline=None, max_examples=12)
@given(
    f=st.sampled_from(
        [lpem.Sigmoid(3, 1.5, 0), lpem.Saturation(-1, 1.5), lpem.DeadZone(-0.4, 0.4)]
    ),
    G2=st.sampled_from([TF([1]), TF([0.4], [1, -0.6]), TF([0, 0.1, 0.2, 0.1], [1, -1.1, 0.4])]),
    initial=st.sampled_from(["zero", "estimate", "periodic"]),
    delay=st.sampled_from([0, 1, 12]),
    a=st.floats(-0.8, 0.9),
    seed=st.integers(0, 1000),
)
def test_one_step_on_a_random_chain_ends_near_the_truth(f, G2, initial, delay, a, seed):
    G1 = TF([0] * delay + [Param("b", 1.0)], [1, -Param("a", a)])
    model = lpem.WienerHammerstein(G1, f, G2, w=Noise(Param("q", 0.2)), v=Noise(0.01), offset=0)
    y = model.simulate(U, rng=seed, initial=initial)
    y[::9] = np.nan
    result = lpem.fit(model, U, y, method="one-step-ml", initial=initial)
    assert abs(result.params["a"] - a) < 5 * result.stderr["a"] < np.inf
    assert result.model.log_likelihood(U, y, initial=initial).error < 1


def test_a_first_sample_that_no_process_noise_reaches_does_not_draw_r_to_zero():
    def f(x, u, p):
        return [p["a"] * x[0] + u[0], 0.3 * x[1] + np.tanh(x[0])]

    Q, R = [Param("q", 0.3), 0], Param("r", 1e-3)
    model = StateSpace(f, lambda x, u, p: x[1], Q, R, params=[Param("a", 0.5)])
    for seed in range(3):
        result = lpem.fit(model, U[:80], model.simulate(U[:80], rng=seed))
        assert result.converged
        assert min(result.stderr.values()) > 1e-5
