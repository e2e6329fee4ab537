"""Step tests, fast sampling, operating points, converters and poor excitation."""

import numpy as np
import pytest
from board.records import draw
from engineers import binary, lag, modal, noise, static_gain
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import lpem
from lpem import TF, Hammerstein, Noise, Polynomial, Saturation, Sigmoid, Wiener, fit
from lpem.inference.correlation import correlogram

PLANT, CURVE = TF([0, 0.4, 0.2], [1, -1.2, 0.5]), Sigmoid(2, 2, -0.1)


@pytest.mark.parametrize(
    ("model", "tail"),
    [
        *[(model, tail) for model in (lpem.oe(1, 1), lpem.bj(1, 0, 1, 1)) for tail in (100, 3000)],
        (lpem.armax(1, 1, 1), 3000),
    ],
)
def test_intervals_from_one_step_cover_however_long_the_recording_goes_on(model, tail):
    u, pole = np.r_[np.zeros(50), np.ones(tail)], np.exp(-1 / 12)
    spans = [
        fit(model, u, lag(u, 12) + noise(0.04, len(u), seed)).conf_int()["G.a1"]
        for seed in range(100)
    ]
    assert sum(low <= -pole <= high for low, high in spans) >= 88


@pytest.mark.parametrize("at", [1, 2, 5])
@pytest.mark.parametrize("method", ["auto", "oe-wqpem", "ol-qpem", "ol-wqpem"])
def test_a_step_within_the_first_samples_gives_the_gain(at, method):
    u = np.where(np.arange(300) < at, 35.0, 50.0)
    result = fit(lpem.oe(1, 1), u, 80 + lag(u, 40, -1.8) + noise(0.2, 300, at), method=method)
    assert static_gain(result) == pytest.approx(-1.8, rel=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_select_finds_the_delay_from_one_early_step(seed):
    u = np.where(np.arange(300) < 8, 10.0, 30.0)
    y = 5 + lag(u, 30, 1.5, delay=13) + noise(0.2, 300, seed)
    best = lpem.select([lpem.oe(1, 1, nk) for nk in range(1, 50, 3)], u, y)[0]
    assert best.model.G.delay == 13
    assert static_gain(best) == pytest.approx(1.5, rel=0.02)


@pytest.mark.parametrize(
    "rates",
    [
        [-1e-3, -6e-3, -2e-3 + 1e-2j, -2e-3 - 1e-2j],
        [-3e-4 + 1e-3j, -3e-4 - 1e-3j, -1e-3 + 6e-3j, -1e-3 - 6e-3j],
        [-1e-3 + k * 1j for k in (4e-3, -4e-3, 1.5e-2, -1.5e-2, 4e-2, -4e-2)],
    ],
)
@pytest.mark.parametrize("past", [0, 8000])
def test_fast_sampling_reaches_the_noise_and_compare_agrees(rates, past):
    u, n = binary(500, 80), len(rates)
    x = modal(np.exp(np.array(rates, dtype=complex)), u)
    u, y = u[past:], (x + noise(0.02, len(u)))[past:]
    result = fit(lpem.oe(n, n), u, y)
    assert result.params["v.var"] == pytest.approx(0.02**2, rel=0.05)
    assert result.compare(u, y).rmse == pytest.approx(0.02, rel=0.03)
    poles = result.poles(result.model.G)
    found = np.sort(poles.imag.value)
    assert found == pytest.approx(np.sort(np.exp(np.array(rates)).imag), abs=1e-4)
    assert np.isfinite(list(result.stderr.values())).all()
    assert (poles.magnitude.stderr < 1e-3).all()


@pytest.mark.parametrize(
    ("truth", "model"),
    [
        (Hammerstein(CURVE, PLANT), Hammerstein(Polynomial.free(7), TF.free(2, 2, 1))),
        (Hammerstein(CURVE, PLANT), Hammerstein(lpem.Spline.free(8), TF.free(2, 2, 1))),
        (Wiener(PLANT, CURVE, w=Noise(0.04)), Wiener(TF.free(2, 2, 1), Sigmoid(), w=Noise())),
        (Wiener(PLANT, CURVE, w=None), Wiener(TF.free(2, 2, 1), Polynomial.free(5), w=None)),
    ],
)
def test_a_pressure_in_pascals_gives_what_centred_data_give(truth, model, tmp_path):
    u = noise(1.0, 2100)
    u, y = u[100:], truth.with_params({"v.var": 0.01}).simulate(u, rng=2)[100:]
    centred, pressure = fit(model, u, y), 101_325 + 100 * u
    result = fit(model, pressure, y)
    result.save(tmp_path / "model.json")
    for one in result, lpem.load(tmp_path / "model.json"):
        assert one.model.mean(pressure) == pytest.approx(centred.model.mean(u), abs=2e-3)
        assert one.stderr["G.a1"] == pytest.approx(centred.stderr["G.a1"], rel=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_a_converter_that_clips_without_noise_gives_the_process_noise(seed):
    u = np.repeat(noise(1.0, 120, seed), 15)
    x = lfilter([0, 0.2], [1, -0.8], u)
    y = np.clip(x + noise(0.15, len(u), seed + 9), -0.6, 1.0)
    result = fit(Wiener(TF.free(1, 1, 1), Saturation(), w=Noise()), u, y)
    assert result.params["w.var"] == pytest.approx(0.15**2, rel=0.2)
    assert result.params["v.var"] < 0.1 * 0.15**2


@pytest.mark.parametrize("seed", range(3))
def test_a_converter_that_quantises_gives_the_process_noise(seed):
    u = np.repeat(noise(1.0, 150, seed), 15)
    x = lfilter([0, 0.2], [1, -0.8], u) + noise(0.15, len(u), seed + 9)
    y = np.round(20 * np.clip(x, -0.6, 1.0)) / 20
    result = fit(Wiener(TF.free(1, 1, 1), Saturation(), w=Noise()), u, y)
    assert result.params["w.var"] == pytest.approx(0.15**2, rel=0.2)


@pytest.mark.parametrize("model", [lpem.oe(2, 2), lpem.bj(2, 0, 1, 2), lpem.oe(3, 3)])
def test_one_sine_tells_the_response_at_its_frequency_and_no_other(model):
    sine, wrong, widths = np.sin(0.5 * np.arange(-300, 1500)), np.zeros(2), []
    true = np.abs(PLANT.frequency_response(np.array([0.0, 0.5])))
    for seed in range(20):
        y = lfilter(PLANT.num, PLANT.den, sine)[300:] + noise(0.05, 1500, seed)
        result = fit(model, sine[300:], y)
        low, high = result.frequency_response(result.model.G, [0.0, 0.5]).magnitude.conf_int()
        wrong += (true < low) | (true > high)
        widths.append(high[1] - low[1])
    assert (wrong <= 3).all()
    assert np.median(widths) < 0.02


@pytest.mark.parametrize("samples", [100, 2000])
@pytest.mark.parametrize("pole", [0.6, 0.9, 0.98])
def test_coloured_residuals_fail_whiteness_and_the_band_keeps_its_width(samples, pole):
    u = binary(samples // 5, 5)
    coloured = lfilter([1], [1, -pole], noise(0.05, samples))
    result = fit(lpem.oe(1, 1), u, lag(u, 4) + coloured)
    assert "whiteness" in result.diagnose().failed
    errors = result.normalised.errors
    band = correlogram(errors[0][:, 0], errors, range(1, 6), own=True).stderr
    assert band == pytest.approx(samples**-0.5, rel=0.4)


@pytest.mark.parametrize("seed", range(6))
def test_a_converged_fit_of_a_record_shorter_than_its_plant_is_as_good_as_the_truth(seed):
    G = TF([0, np.sqrt(1 - 0.998**2)], [1, -0.998])
    truth, u = Wiener(G, CURVE, w=Noise(0.01), v=Noise(0.002)), noise(1.0, 3000, seed)
    u, y, mean = (x[-400:] for x in (u, truth.simulate(u, rng=seed), truth.mean(u)))
    result = lpem.fit_many(Wiener(TF.free(1, 1, 1), Sigmoid(), w=Noise()), [u], [y])[0]
    assert result.compare(u, y).rmse ** 2 < 1.2 * np.mean((y - mean) ** 2)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("order", [2, 6])
def test_ten_outputs_set_a_start_that_is_no_worse_than_equilibrium(order, seed):
    u = binary(200, 10, seed)
    x = modal(np.exp([-0.02, -0.2]), u)
    y = x + noise(0.1, len(u), seed)
    result = fit(lpem.arx(order, order) if order > 2 else lpem.oe(2, 2), u[:1500], y[:1500])
    few, none = (result.compare(u[1503:], y[1503:], estimate_on=n, skip=10).rmse for n in (10, 0))
    assert few < 1.05 * none


def test_a_long_arx_model_has_the_textbook_errors_on_every_channel():
    u = noise(1.0, (4000, 6))
    y = lfilter([0, 1], [1, -0.5], u + noise(0.5, (4000, 6), 1), axis=0)
    result = fit(lpem.arx(1, 1), u, y)
    regressors = np.column_stack([u[:-1], y[:-1, 2], np.ones(3999)])
    textbook = 0.5 * np.sqrt(np.linalg.inv(regressors.T @ regressors).diagonal())
    found = [result.stderr[f"G[2][{j}].b1"] for j in range(6)]
    assert found == pytest.approx(textbook[:6], rel=0.1)


def test_a_search_over_too_many_parameters_is_refused():
    u = noise(1.0, (2000, 16))
    with pytest.raises(ValueError, match="parameters that need a search, and the limit is 250"):
        fit(lpem.oe(1, 1), u, u + noise(1.0, (2000, 16), 1))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(50_000, 60_000))
def test_a_default_fit_of_any_record_of_the_scoreboard_is_as_good_as_the_truth(seed):
    record = draw(seed)
    steps = 1 if "closed loop" in record.classes else None
    y_hat = fit(record.model, record.u, record.y).compare(record.u, record.y, steps=steps).y_hat
    assert np.std((record.y - y_hat)[5:]) < 1.1 * np.std((record.y - record.best)[5:])


@pytest.mark.parametrize("method", ["oe-qpem", "auto"])
def test_a_spare_pole_does_not_take_its_static_gain_from_the_mean_of_a_periodic_record(method):
    u = noise(1.0, 1000)
    u += 0.01 - u.mean()
    y = Wiener(PLANT, CURVE, w=Noise(0.02), v=Noise(0.01)).simulate(u, rng=0, initial="periodic")
    num, den = np.convolve(PLANT.num, [1, -0.9999]), np.convolve(PLANT.den, [1, -0.999999])
    model = Wiener(TF.free(3, 3, 1), Sigmoid(), w=Noise())
    start = {f"G.b{k}": num[k] for k in (1, 2, 3)} | {f"G.a{k}": den[k] for k in (1, 2, 3)}
    start = model.with_params(start | {"f.L": 2, "f.k": 2, "f.x0": 1.9})
    G = fit(start, u, y, method=method, initial="periodic").model.G
    assert G.num.sum() / G.den.sum() == pytest.approx(
        2 / lfilter(PLANT.num, PLANT.den, u).std(), rel=0.2
    )
