import numpy as np
import pytest
from linear_systems import random_case
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import lpem
from lpem import Noise, Param, Polynomial, Wiener, armax, arx, bj, bla, datasets, fit, oe

B, F, C, D = [0, 1, 0.5], [1, -1.5, 0.7], [1, 0.4, 0.2], [1, -0.9, 0.3]
MODELS = {
    "arx": lambda n, **more: arx(n, n, **more),
    "armax": lambda n, **more: armax(n, n, n, **more),
    "oe": lambda n, **more: oe(n, n, **more),
    "bj": lambda n, **more: bj(n, n, n, n, **more),
}
NOISES = {"arx": ([1], F), "armax": (C, F), "oe": ([1], [1]), "bj": (C, D)}
every_kind = pytest.mark.parametrize("kind", MODELS)


def record(kind, samples=3000, seed=0, noise=0.5):
    u, e = np.random.default_rng(seed).standard_normal((2, samples))
    return u, lfilter(B, F, u) + noise * lfilter(*NOISES[kind], e)


def assert_recovered(model, kind, atol=0.1):
    found = (model.G.num, model.G.den, model.H.num, model.H.den)
    for got, want in zip(found, (B, F, *NOISES[kind]), strict=True):
        assert_allclose(got, want, atol=atol)


def reaches_the_true_cost(kind, order, case):
    model = fit(MODELS[kind](order, offset=0), case.u, case.y, initial="zero").model
    found = case._replace(b=model.G.num, f=model.G.den, c=model.H.num, d=model.H.den)
    return np.sum(found.errors()[20:] ** 2) <= np.sum(case.errors()[20:] ** 2)


@every_kind
def test_the_system_is_recovered_in_any_units_and_at_any_operating_point(kind):
    u, y = record(kind)
    plain = fit(MODELS[kind](2), u[500:], y[500:])
    assert plain.converged
    assert_recovered(plain.model, kind)
    moved = fit(MODELS[kind](2), 1e-6 * (u[500:] + 50), 1e6 * (y[500:] + 1000)).model
    assert_allclose(moved.G.den, plain.model.G.den, atol=1e-4)
    assert_allclose(moved.G.num, 1e12 * plain.model.G.num, rtol=1e-3)


@every_kind
def test_gaps_and_several_experiments(kind):
    us, ys = zip(*(record(kind, n, seed=n) for n in (3000, 1200, 300)), strict=True)
    for y in ys:
        y[np.random.default_rng(1).random(len(y)) < 0.2] = np.nan
        y[150:190] = np.nan
    result = fit(MODELS[kind](2), [u[100:] for u in us], [y[100:] for y in ys])
    assert result.converged
    assert_recovered(result.model, kind, atol=0.2)


@every_kind
def test_noise_free_data_give_the_exact_system(kind):
    result = fit(MODELS[kind](2), *record(kind, 500, noise=0))
    assert result.converged
    assert_allclose(result.model.G.num, B, atol=1e-8)
    assert_allclose(result.model.G.den, F, atol=1e-8)


@every_kind
@pytest.mark.parametrize("nk", [0, 1, 5, 40])
def test_the_delay_is_exact(kind, nk):
    u, e = np.random.default_rng(nk).standard_normal((2, 1000))
    y = lfilter([0] * nk + [2], [1, -0.5], u) + lfilter([0.01, 0.004], [1, -0.5], e)
    G = fit(MODELS[kind](1, nk=nk), u, y).model.G
    assert_allclose(G.num, [0] * nk + [2], atol=0.01)


def test_arx_is_least_squares_up_to_the_first_samples():
    u, y = record("arx", 20_000)
    columns = np.column_stack([u[1:-1], u[:-2], -y[1:-1], -y[:-2], np.ones(len(y) - 2)])
    want = np.linalg.lstsq(columns, y[2:], rcond=None)[0]
    assert_allclose(fit(arx(2, 2), u, y).model.G.values, want[:4], atol=1e-4)


def test_a_pole_at_0_999_and_an_unstable_guess():
    u, e = np.random.default_rng(2).standard_normal((2, 5000))
    y = lfilter([0, 1], [1, -0.999], u) + e
    for model in (oe(1, 1), oe(1, 1).with_params({"G.a1": -1.2, "G.b1": 1})):
        assert_allclose(fit(model, u, y).model.G.poles, [0.999], atol=1e-4)


@pytest.mark.parametrize("kind", ["armax", "bj"])
def test_feedback_causes_no_bias(kind):
    r, e = np.random.default_rng(3).standard_normal((2, 40_000))
    closed = np.add(F, 0.15 * np.array(B))  # u = r − 0.15 y
    y = lfilter(B, closed, r) + lfilter(F, closed, 2 * lfilter(*NOISES[kind], e))
    assert_recovered(fit(MODELS[kind](2), r - 0.15 * y, y).model, kind, atol=0.04)


@pytest.mark.parametrize("with_input", [False, True])
def test_estimates_and_errors_agree_with_sarimax(with_input):
    sm = pytest.importorskip("statsmodels.api")
    u, e = np.random.default_rng(4).standard_normal((2, 3000))
    y = lfilter([1, 0.4], D, e) + with_input * lfilter([1, 0.5], [1], u)
    exog = np.column_stack([u, np.append(0, u[:-1])]) if with_input else None
    peer = sm.tsa.SARIMAX(y, exog, order=(2, 0, 1)).fit(disp=False, cov_type="robust")
    if with_input:
        result = fit(bj(2, 1, 2, 0, nk=0, offset=0), u, y, initial="zero")
        names = ["G.b0", "G.b1", "v.d1", "v.d2", "v.c1", "v.var"]
    else:
        result, names = fit(armax(2, 0, 1, offset=0), None, y), ["G.a1", "G.a2", "v.c1", "v.var"]
    signs = [1, 1, -1, -1, 1, 1][-len(names) :]
    assert_allclose([result.params[name] for name in names], peer.params * signs, atol=2e-4)
    assert_allclose([result.stderr[name] for name in names], peer.bse, rtol=0.1)


def test_armax_agrees_with_pysib():
    pysib = pytest.importorskip("pysib")
    u, y = record("armax")
    model = fit(armax(2, 2, 2, offset=0), u, y, initial="zero").model
    ours = [*model.G.den[1:], *model.G.num[1:], *model.H.num[1:]]
    assert_allclose(ours, pysib.armax(u, y, 2, 2, 2, 1)[0], atol=3e-3)


@pytest.mark.parametrize("kind", ["armax", "oe", "bj"])
def test_random_systems_reach_the_true_cost(kind):
    cases = [(order, random_case(kind, order, seed)) for order in range(1, 7) for seed in range(4)]
    assert sum(reaches_the_true_cost(kind, *case) for case in cases) >= 23


def test_a_noise_zero_on_the_unit_circle_is_reached():
    u, e = np.random.default_rng(0).standard_normal((2, 500))
    result = fit(armax(2, 2, 2), u, lfilter(B, F, u) + lfilter([1, -0.5, -0.5], F, e))
    assert result.converged and result.iterations < 100
    assert_allclose(np.abs(result.model.H.zeros).max(), 1, atol=1e-3)


def test_a_guess_that_is_not_invertible_is_replaced():
    u, y = record("armax")
    guess = armax(2, 2, 2).with_params({"v.c1": 3, "v.c2": 1})
    assert_recovered(fit(guess, u, y).model, "armax")


@every_kind
def test_several_channels_come_from_the_data(kind):
    rng = np.random.default_rng(5)
    u, e = rng.standard_normal((4000, 2)), rng.standard_normal((4000, 2)) @ [[0.5, 0.3], [0, 0.4]]
    gains = np.array([[1, -2], [0.5, 3]])
    y = lfilter(B, F, u @ gains.T, axis=0) + lfilter(*NOISES[kind], e, axis=0)
    result = fit(MODELS[kind](2), u, y)
    assert result.converged
    for i, j in np.ndindex(2, 2):
        assert_allclose(result.model.G[i][j].num, gains[i, j] * np.array(B), atol=0.06)
        assert_allclose(result.model.G[i][j].den, F, atol=0.03)
    assert_allclose(result.model.v.var, np.cov(e.T), atol=0.01)
    alone = fit(MODELS[kind](2), u, y[:, 1])
    assert_allclose(result.params["G[1][0].b1"], alone.params["G[0][0].b1"], atol=1e-4)
    assert_allclose(result.stderr["G[1][0].b1"], alone.stderr["G[0][0].b1"], rtol=0.1)


def test_orders_as_matrices():
    model = arx(np.diag([1, 2]), [[1, 0], [2, 1]], [[1, 1], [0, 3]], offset=0)
    assert [name for name in model.params if name.startswith("G")] == [
        "G[0][0].b1", "G[0].a1", "G[1][0].b0", "G[1][0].b1", "G[1].a1", "G[1].a2", "G[1][1].b3",
    ]  # fmt: skip
    values = [1, -0.5, 2, 1, -1.2, 0.5, -1, 0.1, 0.0, 0.1]
    truth = model.with_params(dict(zip(model.params, values, strict=True)))
    u = np.random.default_rng(6).standard_normal((3000, 2))
    found = fit(model, u, truth.simulate(u, rng=0)).params
    assert_allclose(list(found.values()), values, atol=0.03)


def test_bad_orders_and_channels_are_refused():
    u, y = record("oe", 100)
    with pytest.raises(ValueError, match="off its diagonal"):
        arx([[1, 1], [1, 1]], 1)
    with pytest.raises(ValueError, match=r"disagree: nb \(1, 2\), nf \(1, 3\)"):
        oe([1, 1], [1, 1, 1])
    with pytest.raises(ValueError, match="nf is -1"):
        oe(1, -1)
    with pytest.raises(TypeError, match="na must be a whole number"):
        arx(1.5, 1)
    with pytest.raises(ValueError, match="u has 1 channels but the model has 2"):
        fit(oe([1, 1], 1), u, y)
    with pytest.raises(ValueError, match="delay of 100"):
        fit(oe(1, 1, nk=100), u, y)
    with pytest.raises(ValueError, match="u has 2 channels but the model has 1"):
        fit(oe(1, 1), u, y).model.mean(np.ones((5, 2)))


def test_the_gas_furnace_gives_box_and_jenkins_model(data_dir):
    model = fit(bj(3, 0, 2, 1, nk=3), *datasets.gas_furnace(data_dir)).model
    assert_allclose(model.G.values, [-0.53, -0.38, -0.52, -0.55], atol=0.01)
    assert_allclose(model.H.den, [1, -1.53, 0.63], atol=0.01)


@pytest.mark.parametrize(("name", "nk"), [("dryer", 2), ("exchanger", 0)])
def test_daisy_records_fit_and_richer_models_fit_no_worse(data_dir, name, nk):
    results = {
        k: fit(make(3, nk=nk), *datasets.daisy(data_dir, name)) for k, make in MODELS.items()
    }
    assert all(result.converged for result in results.values())
    error = {kind: np.mean(result.residuals[20:] ** 2) for kind, result in results.items()}
    assert error["bj"] <= error["armax"] <= min(error["arx"], error["oe"])


def test_the_glass_furnace_is_predicted_as_well_as_by_a_subspace_model(data_dir):
    sippy = pytest.importorskip("sippy_unipi")
    u, y = datasets.daisy(data_dir, "glassfurnace")
    n = 2 * len(u) // 3
    u, y = u - u[:n].mean(axis=0), y - y[:n].mean(axis=0)
    peer = sippy.system_identification(y[:n].T, u[:n].T, "N4SID", SS_fixed_order=10)
    state, errors = np.zeros(10), []
    for u_now, y_now in zip(u, y, strict=True):
        errors.append(y_now - peer.C @ state)
        state = peer.A @ state + peer.B @ u_now + peer.K @ errors[-1]
    ours = fit(arx(4, 4), u[:n], y[:n]).compare(u, y, steps=1, skip=n).rmse
    assert np.mean(ours**2) <= np.mean(np.square(errors[n:]))


def test_example_11_the_linear_equivalents_are_zero_but_the_estimators_find_beta():
    u, w, v = np.random.default_rng(7).standard_normal((3, 40_000))
    y = 0.7 * (u + w) ** 2 + v - 2 * 0.7
    output_error, general_error = bla(u, y, 3, 0), bla(u, y, 3, 0, nc=1)
    assert_allclose([output_error.model.G.num, general_error.model.G.num], 0, atol=0.05)
    assert_allclose(general_error.model.H.num, [1, 0], atol=0.02)
    assert_allclose(general_error.params["v.var"], 8 * 0.7**2 + 1, rtol=0.04)
    beta = Param("beta", 0.2)
    model = Wiener(lpem.TF([1]), Polynomial([-2 * beta, 0, beta]), w=Noise(1), v=Noise(1), offset=0)
    for method in ("oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"):
        assert_allclose(fit(model, u, y, method=method).params["beta"], 0.7, atol=0.04)


def test_the_bla_of_a_wiener_system_is_its_filter_times_bussgangs_gain():
    u = np.random.default_rng(8).standard_normal(40_000)
    x = lfilter(B, F, u)
    G = bla(u, np.sign(x), 2, 2, 1).model.G
    assert_allclose(G.den, F, atol=0.01)
    assert_allclose(G.num, np.sqrt(2 / np.pi) / x.std() * np.array(B), atol=0.01)
