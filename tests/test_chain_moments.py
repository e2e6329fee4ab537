"""μ, Σ, e and Λ of the block models against dense algebra and closed forms."""

import dense_chain as dense
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import lpem
from lpem import TF, Noise, Polynomial, Saturation, Sigmoid, Wiener, WienerHammerstein
from lpem.data.signals import as_data

quick = settings(derandomize=True, deadline=None, max_examples=30, database=None)


def assert_matches_dense(model, u, y, initial="zero", lead=0, nodes=6, tolerance=1e-8, steps=3):
    mean, sigma = dense.moments(model, u, initial, lead, nodes)
    size, n = np.abs(sigma).max(), len(u)
    close = {"rtol": tolerance, "atol": tolerance * np.sqrt(size)}
    assert_allclose(model.mean(u, initial=initial).reshape(n, -1), mean, **close)
    assert_allclose(model.covariance(u, initial=initial), sigma, rtol=0, atol=tolerance * size)
    if initial == "estimate":
        return
    predicted, var = dense.predictions(mean, sigma, y)
    e, lam = model.innovations(u, y, initial=initial)
    assert_allclose(e.reshape(n, -1), np.reshape(y, (n, -1)) - predicted, **close)
    assert_allclose(lam.reshape(var.shape), var, rtol=tolerance, atol=tolerance * var.min(0).max())
    ahead = model.predict(u, y, steps, initial=initial).reshape(n, -1)
    assert_allclose(ahead, dense.predictions(mean, sigma, y, steps)[0], **close)


def with_gaps(y, rng, share=0.15):
    return np.where(rng.random(y.shape) < share, np.nan, y)


@quick
@given(
    st.integers(0, 10**6), st.integers(1, 4), st.lists(st.integers(0, 3), min_size=4, max_size=4)
)
def test_polynomial_models_agree_with_dense_algebra(seed, degree, orders):
    rng = np.random.default_rng(seed)
    repeated = seed % 2
    G1, G2 = (dense.random_tf(rng, n, delay=rng.integers(3), repeated=repeated) for n in orders[:2])
    w, v = (
        dense.random_noise(rng, orders[2], 0.3, repeated),
        dense.random_noise(rng, orders[3], 0.1),
    )
    model = WienerHammerstein(
        G1, Polynomial(rng.standard_normal(degree + 1)), G2, w=w, v=v, offset=1
    )
    u = rng.standard_normal(40)
    assert_matches_dense(model, u, with_gaps(model.simulate(u, rng=seed), rng))


def test_slow_repeated_noise_poles_under_a_quartic_stay_exact():
    rng = np.random.default_rng(0)
    w = Noise(1e-5, TF([1], np.poly([0.9] * 3)))
    model = Wiener(TF([1], [1, -0.5]), Polynomial([0, 1, 1, 1, 1]), w=w, v=Noise(0.01))
    u = rng.standard_normal(60)
    assert_matches_dense(model, u, model.simulate(u, rng=0))


@pytest.mark.parametrize("initial", ["periodic", "estimate"])
@pytest.mark.parametrize("noise_starts", ["stationary", "zero"])
def test_the_noise_in_the_second_filter_starts_in_steady_state(initial, noise_starts):
    rng = np.random.default_rng(1)
    w = Noise(0.4, TF([0, 1], [1, -0.5]), noise_starts)
    G1, G2 = TF([0.5, 0.2], [1, -0.6]), TF([1, 0.3], [1, -0.7, 0.3])
    model = WienerHammerstein(G1, Polynomial([0, 1, 0.5, 0.2]), G2, w=w, v=Noise(0.05))
    u = rng.standard_normal(20)
    assert_matches_dense(model, u, model.simulate(u, rng=0), initial, lead=60)


@pytest.mark.parametrize("pole", [0.5, 0.9995])
def test_a_periodic_mean_is_the_steady_state(pole):
    G1, f, G2 = TF([1 - pole], [1, -pole]), Sigmoid(2, 30, 0.01), TF([1, 1], np.poly([pole, 0.3]))
    u = np.random.default_rng(2).standard_normal(64)
    omega = 2 * np.pi * np.arange(33) / 64
    x = np.fft.irfft(np.fft.rfft(u) * G1.frequency_response(omega))
    expected = np.fft.irfft(np.fft.rfft(f(x)) * G2.frequency_response(omega))
    found = WienerHammerstein(G1, f, G2, w=None).mean(u, initial="periodic")
    assert_allclose(found, expected, atol=1e-8 * np.abs(expected).max())


CURVES = {
    "gentle": Sigmoid(2, 1, 0.2),
    "steep": Sigmoid(2, 20, 0.2),
    "saturation": Saturation(-0.5, 0.8),
    "dead zone": lpem.DeadZone(-0.3, 0.4),
    "spline": lpem.Spline([-2, -1, 0, 0.5, 2], [1, -1, 0, 1, 0.5]),
    "function": lpem.Function(lambda x, a: np.abs(x - a), a=0.3),
}


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("noise_starts", ["stationary", "zero"])
def test_other_nonlinearities_agree_with_quadrature(name, noise_starts):
    w = Noise(0.3, TF([0, 1], [1, -0.9, 0.3]), noise_starts)
    G1, G2 = TF([0.6], [1, -0.6]), TF([1, 0.5], [1, -0.4])
    model = WienerHammerstein(G1, CURVES[name], G2, w=w, v=Noise(0.02))
    u = np.random.default_rng(3).standard_normal(12)
    assert_matches_dense(model, u, model.simulate(u, rng=0), nodes=401, tolerance=1e-3)


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("sigma", [0, 1e-4, 0.05, 1, 30])
def test_the_smoothed_curve_is_accurate_at_any_noise_level(name, sigma):
    f, m = CURVES[name], np.r_[np.linspace(-3, 3, 21), 0.8, -1e3, 1e3]
    z, weights = dense.gauss_rule(100_001)
    expected = [f(x + sigma * z) @ weights for x in m]
    found = Wiener(TF([1]), f, w=Noise(sigma**2)).mean(m)
    assert_allclose(found, expected, rtol=1e-7, atol=1e-7 * (1 + sigma))


@pytest.mark.parametrize(
    "f", [Polynomial([0, 1, 0.5]), Sigmoid(2, 2, 0)], ids=["square", "sigmoid"]
)
@pytest.mark.parametrize("coloured", [False, True])
def test_two_channels_with_correlated_noise_agree_with_dense_algebra(f, coloured):
    rng = np.random.default_rng(4)
    G1, G2 = ([[dense.random_tf(rng, 1) for _ in range(2)] for _ in range(2)] for _ in range(2))
    H = [TF([1], [1, -0.5]), TF([1, 0.3], [1, 0.4])] if coloured else None
    w, v = Noise([[0.3, 0.15], [0.15, 0.2]], H), Noise([[0.1, -0.03], [-0.03, 0.05]], H)
    u = rng.standard_normal((14, 2))
    exact = isinstance(f, Polynomial)
    for model in Wiener(G1, f, w=w, v=v), WienerHammerstein(G1, f, G2, w=w, v=v, offset=[1, 2]):
        y = with_gaps(model.simulate(u, rng=0), rng)
        assert_matches_dense(
            model, u, y, nodes=6 if exact else 61, tolerance=1e-8 if exact else 1e-4
        )


@pytest.mark.parametrize("gaps", [0, 0.02])
def test_hammerstein_models_reach_their_constant_gains(gaps):
    rng = np.random.default_rng(5)
    v = Noise(0.2, TF([1, 0.4], [1, -1.1, 0.4]))
    model = lpem.Hammerstein(Saturation(-1, 1), TF([0, 0, 1], [1, -0.5]), v=v)
    u = rng.standard_normal(150)
    assert_matches_dense(model, u, with_gaps(model.simulate(u, rng=0), rng, gaps))


def test_a_hammerstein_wiener_model_agrees_with_dense_algebra():
    f_in, G, f_out = CURVES["spline"], TF([1, 1], [1, -0.5]), Polynomial([0, 1, 1])
    model = lpem.HammersteinWiener(f_in, G, f_out, w=Noise(0.2), v=Noise(0.1))
    u = np.random.default_rng(6).standard_normal(30)
    assert_matches_dense(model, u, model.simulate(u, rng=0))


def first_example(theta=0.7):
    G = TF([0, 1], [1, -theta])
    return Wiener(G, Polynomial([0, 0, 1]), w=Noise(1.0, G, "zero"), v=Noise(0.1), offset=0)


def test_the_first_example_has_its_closed_form_beyond_the_printed_formulas_overflow():
    theta, u = 0.7, np.random.default_rng(7).standard_normal(1500)
    m, t = signal.lfilter([0, 1], [1, -theta], u), np.arange(1500)
    P = (1 - theta ** (2 * t)) / (1 - theta**2)
    r = theta ** np.abs(t[:, None] - t) * P[np.minimum.outer(t, t)]
    assert_allclose(first_example().mean(u), m**2 + P, rtol=1e-12)
    sigma = 4 * np.outer(m, m) * r + 2 * r**2 + 0.1 * np.eye(1500)
    assert_allclose(first_example().covariance(u), sigma, atol=1e-10)


def test_example_10_has_its_closed_form():
    beta, w, v, a = 0.8, 0.5, 0.3, 0.6
    H = TF([1], [1, -a])
    f = Polynomial([-2 * beta, 0, beta])
    model = Wiener(TF([1]), f, w=Noise(w), v=Noise(v, H, "zero"), offset=0)
    u, H = np.random.default_rng(8).standard_normal(50), dense.toeplitz(H, 50)
    assert_allclose(model.mean(u), beta * (u**2 + w - 2), atol=1e-13)
    sigma = np.diag(2 * beta**2 * w * (2 * u**2 + w)) + v * H @ H.T
    assert_allclose(model.covariance(u), sigma, atol=1e-12)


def test_simulations_have_the_models_mean_and_covariance():
    w, v = Noise(0.5, TF([1], [1, -0.6])), Noise(0.1, TF([1, 0.5]))
    model = WienerHammerstein(TF([1], [1, -0.5]), Saturation(-1, 1), TF([1], [1, -0.7]), w=w, v=v)
    u = np.random.default_rng(9).standard_normal(4)
    for initial in "zero", "periodic", "estimate":
        ys = np.array(model.simulate([u] * 1000, rng=0, initial=initial))
        assert_allclose(ys.mean(axis=0), model.mean(u, initial=initial), atol=0.15)
        assert_allclose(np.cov(ys.T), model.covariance(u, initial=initial), rtol=0.2, atol=0.05)


def test_a_noise_free_simulation_is_the_chain_of_lfilters():
    G1, f, G2 = TF([0, 1, 0.5], [1, -0.5]), Sigmoid(1, 3, 0), TF([1], [1, -0.3])
    u = np.random.default_rng(10).standard_normal(1000)
    expected = signal.lfilter(G2.num, G2.den, f(signal.lfilter(G1.num, G1.den, u))) + 2
    found = WienerHammerstein(G1, f, G2, w=Noise(), offset=2).simulate(u, noise=False)
    assert_allclose(found, expected, atol=1e-13)


def test_a_forecast_has_the_dense_conditional_mean_and_variance():
    model, u = first_example(), np.random.default_rng(11).standard_normal(30)
    y = model.simulate(u, rng=0)
    mean, sigma = dense.moments(model, u)
    shift, cov = dense.conditional(sigma, y - mean[:, 0], range(20, 30), range(20))
    forecast, var = model.forecast(u[:20], y[:20], u[20:])
    assert_allclose(forecast, mean[20:, 0] + shift, rtol=1e-9)
    assert_allclose(var, np.diag(cov), rtol=1e-9)


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("changed", [2, 17, 70])
def test_predictions_do_not_look_at_the_present(initial, steps, changed):
    w = Noise(0.1, TF([1], [1, -0.5]))
    G = TF([0.3, 0.2], [1, -1.2, 0.4])
    model = WienerHammerstein(G, Sigmoid(2, 2, 0), G, w=w, v=Noise(0.01))
    u = np.random.default_rng(12).standard_normal(100)
    y = model.simulate(u, rng=0)
    other = y + (np.arange(100) == changed)
    before, after = (model.predict(u, z, steps, initial=initial) for z in (y, other))
    assert_array_equal(before[: changed + steps], after[: changed + steps])
    assert before[changed + steps] != after[changed + steps]


def test_a_singular_covariance_names_the_sample():
    model = Wiener(TF([1]), Polynomial([0, 1]), w=Noise(1.0, TF([0, 1]), "zero"), v=None)
    with pytest.raises(ValueError, match="not positive definite at sample 0"):
        model.innovations(np.ones(5), np.ones(5))


def test_a_dense_covariance_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="GB"):
        first_example().covariance(np.zeros(81_920))


def test_a_missing_value_is_named():
    model = Wiener(TF([1]), Polynomial([0, 1, 1]), w=Noise(1.0))
    assert_allclose(model.mean([1.0]), [3.0])
    with pytest.raises(ValueError, match=r"no value yet for v\.var"):
        model.covariance([1.0])


def test_an_unknown_start_is_inferred_as_by_a_dense_prior():
    model = lpem.Hammerstein(Saturation(-1, 1), TF([0, 1, 0.5], [1, -1.2, 0.4]), v=Noise(0.01))
    u = np.random.default_rng(13).standard_normal(330)
    u, y = u[30:], model.simulate(u, rng=0)[30:]
    data = as_data(u, y)
    spread = model.point(data, "estimate").state_spread(data.experiments[0])
    free = np.transpose([signal.lfilter([0, 0, 0], model.G.den, 0 * u, zi=z)[0] for z in spread.T])
    mean = model.mean(u, initial="estimate")[:, None]
    predicted, var = dense.predictions(mean, 0.01 * np.eye(300) + free @ free.T, y)
    e, lam = model.innovations(u, y, initial="estimate")
    assert_allclose(e, y - predicted[:, 0], atol=1e-4)
    assert_allclose(lam, var[:, 0, 0], rtol=1e-4)


def test_a_record_that_starts_mid_run_is_soon_predicted_well():
    G = TF([0.2], [1, -1.8, 0.85])
    model = WienerHammerstein(G, Sigmoid(2, 2, 0), G, w=Noise(1e-4), v=Noise(1e-4))
    u = np.random.default_rng(14).standard_normal(600)
    u, y = u[200:], model.simulate(u, rng=0)[200:]
    e, var = model.innovations(u, y, initial="estimate")
    assert np.abs(e[16:]).max() < 0.08 < np.abs(model.innovations(u, y)[0][16:]).max()
    assert 0.7 < np.mean(e[16:] ** 2 / var[16:]) < 1.3


def test_example_28_gives_wolds_innovations_for_a_noise_that_is_not_invertible():
    model = lpem.Hammerstein(Polynomial([0]), TF([1]), v=Noise(1.0, TF([1, -2])), offset=0)
    u = np.zeros(200)
    y = model.simulate(u, rng=0)
    e, var = model.innovations(u, y)
    assert_allclose(var[[0, -1]], [5, 4])
    assert_allclose(e[60:], signal.lfilter([1], [1, -0.5], y)[60:], atol=1e-12)


def test_a_forecast_after_a_periodic_record_keeps_that_records_steady_state():
    G1, G2 = TF([0.5], [1, -0.9]), TF([1], [1, -0.8])
    model = WienerHammerstein(G1, Sigmoid(2, 2, 0), G2, w=Noise(0.1), v=Noise(0.1))
    u = np.random.default_rng(15).standard_normal(16)
    y = model.simulate(u, rng=0, initial="periodic")
    twice = np.tile(u, 2), np.r_[y, np.full(16, np.nan)]
    found = model.forecast(u, y, u[:3], initial="periodic")[0]
    assert_allclose(found, model.predict(*twice, initial="periodic")[16:19], atol=1e-9)


@pytest.mark.parametrize("initial", ["zero", "estimate", "periodic"])
@pytest.mark.parametrize("delay", [0, 20])
def test_each_experiment_has_the_mean_that_it_has_alone(initial, delay):
    w = Noise(0.1, TF([1], [1, -0.6]), initial="zero")
    G1, G2 = TF([0] * delay + [0.5, 0.2], [1, -0.7]), TF([1, 0.3], [1, 0.4])
    model = WienerHammerstein(G1, Sigmoid(2, 2, 0.1), G2, w=w, v=Noise(0.01), offset=0.5)
    rng = np.random.default_rng(0)
    inputs = [1 + rng.standard_normal(n) for n in (300, 1, 17, 2000, 256)]
    for u, mean in zip(inputs, model.mean(inputs, initial=initial), strict=True):
        assert_allclose(mean, model.mean(u, initial=initial), rtol=1e-12)
