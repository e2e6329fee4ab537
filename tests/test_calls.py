"""What models keep between calls, and the small kernels behind those calls."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, signal, stats

import lpem
from lpem import TF, Noise, Param, Sigmoid
from lpem._core.chain.dispatch import kernels
from lpem._core.chain.smoothing import lattice
from lpem._core.linear.filtering import add_filtered, filtered
from lpem._core.linear.recursive import add_effects

U = np.random.default_rng(0).normal(size=300)


def wiener_hammerstein(k=2.0):
    G1, G2 = TF([0.3, 0.2], [1, -1.1, 0.5]), TF([0, 0.5], [1, -0.6])
    w = Noise(0.05, TF([1], [1, -0.6]))
    return lpem.WienerHammerstein(G1, Sigmoid(2, Param("k", k), 0.1), G2, w=w, v=Noise(0.01))


def everything(model, initial="zero"):
    y = model.simulate(U, rng=0, initial=initial)
    quiet = model.simulate(U, noise=False, initial=initial)
    return [y, quiet, model.mean(U, initial=initial), model.predict(U, y, 3, initial=initial)]


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
def test_earlier_calls_leave_no_trace(initial):
    used = wiener_hammerstein()
    size = len(pickle.dumps(used.with_params()))
    for mode in "estimate", "periodic", "zero":
        for result in everything(used, mode):
            result[:] = np.nan
    assert_array_equal(everything(used, initial), everything(wiener_hammerstein(), initial))
    changed = everything(used.with_params(k=3), initial)
    assert_array_equal(changed, everything(wiener_hammerstein(3.0), initial))
    assert len(pickle.dumps(used)) < 1.1 * size


def test_threads_share_a_model():
    model, expected = wiener_hammerstein(), everything(wiener_hammerstein())
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(everything, [model] * 16):
            assert_array_equal(found, expected)


def test_a_function_that_changes_is_read_again():
    gain = [1.0]
    f = lpem.Function(lambda x: gain[0] * np.tanh(x))
    model = lpem.Wiener(TF([1]), f, w=Noise(0.1), v=None)
    before = model.mean(U), model.simulate(U, rng=0)
    gain[0] = 2.0
    assert_allclose((model.mean(U), model.simulate(U, rng=0)), 2 * np.array(before), atol=1e-9)


@pytest.mark.parametrize(("nb", "na"), [(1, 1), (3, 2), (2, 7), (40, 1), (9, 12)])
def test_the_filter_is_lfilter(nb, na):
    draws = np.random.default_rng(nb)
    b, a = draws.normal(size=nb), 2 * np.atleast_1d(np.poly(draws.uniform(-0.7, 0.7, na - 1)))
    x = draws.normal(size=(1400, 3))[::-2]
    expected = signal.lfilter(b, a, x, axis=0)
    assert_allclose(filtered(b, a, x), expected, atol=1e-11)
    for length, delay in (700, 0), (10, 3), (900, 5), (700, 800):
        out = np.ones(length)
        add_filtered(b, a, x[:, 1], out, delay)
        late = np.concatenate([np.zeros(900 + delay), expected[:, 1]])[:1600]
        assert_allclose(out, 1 + late[-length:], atol=1e-11)


def test_a_lattice_is_the_union_of_its_parts():
    draws = np.random.default_rng(0)
    for count in range(30):
        centres = np.sort(draws.integers(-40, 40, count % 10)).astype(float)
        extra = np.sort(draws.integers(-99, 99, count // 3) / 4)
        around = 0.5 * (centres[:, None] + np.arange(-2, 4))
        assert_array_equal(lattice(centres, 2, 3, 0.5, extra), np.union1d(around, extra))


@pytest.mark.parametrize("k", [1e-3, 0.3, 1, 2.9, 3.1, 30])
def test_a_smoothed_sigmoid_is_its_integral(k):
    f, m = Sigmoid(2, k, 0.2), np.array([-4.0, -0.7, 0.3, 1.9])
    model = lpem.Wiener(TF([1]), f, w=Noise(1.0), v=None)

    def moments(x):
        return f(x) ** np.array([[1], [2]]) * stats.norm.pdf(x - m)

    first, second = integrate.quad_vec(moments, -14, 14, epsabs=1e-13, points=[0.2])[0]
    assert_allclose(model.mean(m), first, atol=3e-8)
    assert_allclose(model.covariance(m).diagonal(), second - first**2, atol=1e-7)


def test_smoothing_refuses_a_point_without_nodes():
    ones = np.ones(4)
    with pytest.raises(FloatingPointError):
        kernels.smoothed(np.array([50.0]), ones[:1], 8.5, ones, ones, ones[None], 1, False, 1.0)


@pytest.mark.parametrize("age", [1, 3])
def test_recursive_least_squares_is_the_batch_posterior(age):
    draws = np.random.default_rng(age)
    rows, effects = draws.normal(size=(9, 2, 4)), draws.normal(size=(7, 2, 3))
    mean, var = np.zeros((7, 2)), np.zeros((7, 2, 2))
    add_effects(rows, age, effects, mean, var)
    for i, effect in enumerate(effects):
        known = rows[: i + 3 - age].reshape(-1, 4)
        cov = np.linalg.inv(np.eye(3) + known[:, 1:].T @ known[:, 1:])
        assert_allclose(mean[i], effect @ cov @ known[:, 1:].T @ known[:, 0], atol=1e-12)
        assert_allclose(var[i], effect @ cov @ effect.T, atol=1e-12)


def test_diagnostics_look_around_a_long_delay():
    u, e = np.random.default_rng(0).normal(size=(2, 4000))
    y = signal.lfilter([0] * 198 + [0.3, 0, 1], [1], u) + e
    result = lpem.fit(lpem.oe(1, 0, 200), u, y)
    assert result.diagnose()["input"].pvalue < 1e-9
    assert lpem.fit(lpem.oe(3, 0, 198), u, y).diagnose()["input"].pvalue > 1e-3
    omega = np.linspace(0, 3, 7)
    assert_allclose(result.frequency_response(result.model.G, omega).phase.value, -200 * omega)


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
def test_a_simulation_is_the_blocks_in_turn(initial):
    G = [
        [TF([0] * 12 + [0.5, 0.2], [1, -0.6]), TF([1], [1, 0.3])],
        [TF([0, 1]), TF([0.4], [1, -0.8])],
    ]
    u = np.column_stack([U, U[::-1] + 1])
    before = {"zero": 0 * u, "periodic": u, "estimate": 0 * u + u[0]}[initial]

    def mixed(x):
        return np.column_stack(
            [sum(signal.lfilter(g.num, g.den, x[:, j]) for j, g in enumerate(row)) for row in G]
        )

    f, x = Sigmoid(2, 2, 0), np.vstack([before, u])
    for w in None, Noise(0.0):
        for model, expected in (
            (lpem.WienerHammerstein(G, f, G, w=w, v=None, offset=3), mixed(f(mixed(x)))),
            (lpem.HammersteinWiener(f, G, f, w=w, v=None, offset=3), f(mixed(f(x)))),
            (lpem.Hammerstein(f, G, v=None, offset=3), mixed(f(x))),
        ):
            assert_allclose(model.simulate(u, initial=initial), 3 + expected[300:], atol=1e-7)


def test_a_simulation_names_what_it_lacks():
    model = lpem.Wiener(TF([1], [1, Param("a", -0.5)]), Sigmoid(1, 1, 0), w=Noise(), v=None)
    assert np.isfinite(model.simulate(U, noise=False)).all()
    with pytest.raises(ValueError, match=r"no value yet for w\.var"):
        model.simulate(U)
    with pytest.raises(ValueError, match="G is unstable"):
        model.with_params(a=-1.5).simulate(U, noise=False)


def test_a_stream_takes_plain_numbers():
    model = wiener_hammerstein()
    y = model.simulate(U, rng=0)
    y[100] = np.nan
    predictor = lpem.Predictor(model)
    found = [predictor.update(*pair)[0] for pair in zip(U.tolist(), y.tolist(), strict=True)]
    assert_allclose(found, model.predict(U, y), atol=1e-12)
    with pytest.raises(ValueError, match="inf"):
        predictor.update(np.inf, 0.0)
