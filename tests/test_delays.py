"""Long delays, which the kernels hold as late reads of the input and not as states."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from dense_chain import all_free, moments, predictions
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import lpem
from lpem import TF, Noise, Polynomial, Sigmoid

F = Polynomial([0.4, 1, 0.3])
V = Noise(0.05, TF([1, 0.3], [1, -0.4]))


def late(delay, pole=0.5):
    return TF([0] * delay + [0.8, 0.3], [1, -pole])


def coloured(initial="stationary"):
    return Noise(0.2, TF([1], [1, -0.4]), initial)


MODELS = {
    "before f": lpem.WienerHammerstein(late(12), F, late(1, -0.3), w=coloured(), v=V),
    "after f": lpem.WienerHammerstein(late(2), F, late(11, -0.3), w=coloured(), v=V),
    "both, w at rest": lpem.WienerHammerstein(late(9), F, late(10), w=coloured("zero"), v=V),
    "after the input curve": lpem.HammersteinWiener(F, late(13), F, w=coloured(), v=V),
    "one for each pair": lpem.Hammerstein(
        [F, Polynomial([1, -1, 0.2])], [[late(15), late(0)], [late(9), late(20, 0.2)]], v=[V, V]
    ),
    "unequal after f": lpem.WienerHammerstein(
        late(0), F, [[late(12)], [late(10, 0.2)]], w=coloured(), v=[V, V]
    ),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def record(model, n=45, initial="zero"):
    u = np.random.default_rng(0).standard_normal((n, model.nu))
    return u, model.simulate(u, rng=0, initial=initial)


@every_model
@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
def test_the_moments_are_the_dense_ones(model, initial):
    u, y = record(model)
    mean, sigma = moments(model, u, initial, lead=0 if initial == "zero" else 90)
    assert_allclose(model.mean(u, initial=initial), mean.squeeze(), atol=1e-8)
    assert_allclose(model.covariance(u, initial=initial), sigma, atol=1e-8)
    if initial != "estimate":
        want = predictions(mean, sigma, y, 3)[0].squeeze()
        assert_allclose(model.predict(u, y, 3, initial=initial), want, atol=1e-7)


@every_model
@pytest.mark.parametrize("initial", ["zero", "periodic"])
def test_simulations_have_those_moments(model, initial):
    u, _ = record(model, 30)
    ys = np.array(model.simulate([u] * 600, rng=0, initial=initial)).reshape(600, -1)
    var = model.covariance(u, initial=initial).diagonal()
    assert_allclose(
        (ys.mean(axis=0) - model.mean(u, initial=initial).ravel()) / var**0.5, 0, atol=0.2
    )
    assert_allclose(ys.var(axis=0) / var, 1, atol=0.4)


@every_model
@pytest.mark.parametrize("initial", ["zero", "estimate"])
def test_a_stream_predicts_the_same(model, initial):
    u, y = record(model, 400)
    predictor, y = lpem.Predictor(model, initial=initial), y.reshape(400, -1)
    ends = [0, 2, 7, 30, 300, 303, 330, 400]
    found = [predictor.update(u[a:b], y[a:b])[0] for a, b in pairwise(ends)]
    first = 0 if initial == "zero" else 300
    want = model.predict(u, y, initial=initial)
    assert_allclose(np.concatenate(found)[first:], want[first:], atol=1e-7)


@every_model
def test_derivatives_from_a_start_state_are_the_differences(model):
    model = all_free(model)
    problem = lpem.Problem(model, *record(model, 200), method="ol-wqpem", initial="estimate")
    rng, x = np.random.default_rng(1), problem.start.copy()
    states = np.array([name not in model.params for name in problem.names])
    assert states.any()
    x[states] = rng.standard_normal(states.sum())
    step = rng.standard_normal(len(x)) * (x != 0)
    above, below = problem.value(x + 1e-6 * step), problem.value(x - 1e-6 * step)
    assert_allclose(problem.gradient(x) @ step, (above - below) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize("delays", [(300, 0), (0, 300), (100, 200)])
def test_a_record_that_starts_mid_run_is_fitted_as_if_shifted_by_hand(delays):
    def structure(G1, G2, f, w):
        return lpem.WienerHammerstein(G1, f, G2, w=w)

    truth = structure(late(0), late(0, -0.3), Sigmoid(3, 2, 0), Noise(0.1))
    u = np.random.default_rng(0).standard_normal(3000)
    y = truth.with_params({"v.var": 0.01}).simulate(u, rng=0)
    free = (
        structure(TF.free(2, 1, a), TF.free(2, 1, b), Sigmoid(), Noise())
        for a, b in [delays, (0, 0)]
    )
    found = lpem.fit(next(free), u[300:], y[:-300], method="ol-wqpem")
    shifted = lpem.fit(next(free), u[300:-300], y[300:-300], method="ol-wqpem")
    for name in ("G1.a1", "G2.a1", "v.var", "offset"):  # those that no pin touches
        assert abs(found.params[name] - shifted.params[name]) < 0.15 * shifted.stderr[name]
        assert_allclose(found.stderr[name], shifted.stderr[name], rtol=0.25)
    assert np.isnan(found.residuals[:300]).all() and np.isfinite(found.residuals[300:]).all()
    assert found.diagnose(level=1e-3).passed
    score = found.compare(u[300:], y[:-300]).fit_percent
    assert_allclose(score, shifted.compare(u[300:-300], y[300:-300]).fit_percent, atol=0.1)


def test_outputs_from_unknown_inputs_do_not_disturb_later_predictions():
    model = lpem.Hammerstein(F, late(50), v=V)
    u, y = record(model, 300)
    e, var = model.innovations(u[100:], y[100:], initial="estimate")
    assert np.abs(e / np.sqrt(var)).max() < 4
    assert_allclose(e[80:], model.innovations(u, y)[0][180:], atol=1e-6)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_select_finds_the_delay_in_any_unit(unit):
    u, e = np.random.default_rng(0).standard_normal((2, 1500))
    y = unit * (lfilter([0] * 20 + [0.3], [1, -0.8], u) + e)
    best = lpem.select([lpem.oe(1, 1, nk) for nk in (5, 19, 20, 21, 300)], u[100:], y[100:])[0]
    assert best.model.G.delay == 20


def test_a_fit_on_an_executor_leaves_out_the_same_outputs():
    u, e = np.random.default_rng(0).standard_normal((2, 600))
    u, y = u[100:], (lfilter([0] * 20 + [1], [1, -0.8], u) + 0.1 * e)[100:]
    with ThreadPoolExecutor(1) as pool:
        (far,) = lpem.fit_many(lpem.oe(1, 1, 20), [u], [y], executor=pool)
    assert_allclose(far.residuals, lpem.fit(lpem.oe(1, 1, 20), u, y).residuals)
