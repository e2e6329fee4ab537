import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from lpem import TF, frequency_response

PERIOD = 1024
G = TF([0, 1, 0.5], [1, -0.6])


def multisine(rng, lines, periods=4):
    spectrum = np.zeros(PERIOD // 2 + 1, complex)
    spectrum[lines] = np.exp(2j * np.pi * rng.random(len(lines)))
    u = np.fft.irfft(spectrum)
    return np.tile(u / u.std(), periods)


def steady(system, u):
    return np.fft.irfft(
        np.fft.rfft(u) * system.frequency_response(2 * np.pi * np.fft.rfftfreq(len(u)))
    )


def rms(values):
    return np.sqrt(np.mean(np.abs(values) ** 2))


def test_a_linear_system_has_its_response_its_noise_and_no_distortion():
    rng, lines = np.random.default_rng(0), np.arange(1, 400)
    us = [multisine(rng, lines) for _ in range(8)]
    ys = [steady(G, u) + 0.1 * rng.standard_normal(len(u)) + 1000 for u in us]
    response = frequency_response(us, ys, PERIOD)
    assert_array_equal(response.lines, lines)
    error = rms(response.G - G.frequency_response(response.omega))
    expected = 0.1 * np.sqrt(2 * len(lines) / PERIOD / 32)
    assert_allclose([error, rms(response.noise), rms(response.total)], expected, rtol=0.08)
    assert np.median(response.distortion) < 0.1 * expected


@pytest.mark.parametrize("experiments", [1, 12])
def test_the_distortion_of_a_cubic_has_its_closed_form_level(experiments):
    # u³ = 3u + He₃(u), and He₃ has variance 6, spread evenly when u is nearly white.
    rng = np.random.default_rng(1)
    lines = np.setdiff1d(np.arange(1, 512, 2), np.arange(5, 512, 16))
    us = [multisine(rng, lines) for _ in range(experiments)]
    ys = [u + 0.1 * u**3 + 0.01 * rng.standard_normal(len(u)) for u in us]
    response = frequency_response(us, ys, PERIOD)
    assert_allclose(response.G.mean(), 1.3, atol=0.05)
    assert_allclose(rms(response.distortion), 0.1 * np.sqrt(6 * len(lines) / 256), rtol=0.3)
    assert rms(response.noise) < 0.05 * rms(response.total)


def test_several_channels_are_told_apart():
    rng, lines = np.random.default_rng(2), np.arange(1, 100)
    us = [np.column_stack([multisine(rng, lines), 1e6 * multisine(rng, lines)]) for _ in range(3)]
    ys = [np.column_stack([steady(G, u[:, 0]) + 1e-6 * u[:, 1], u[:, 0]]) for u in us]
    response = frequency_response(us, ys, PERIOD)
    assert_allclose(response.G[:, 0, 0], G.frequency_response(response.omega))
    assert_allclose(response.G[:, 0, 1], 1e-6)
    assert_allclose(response.G[:, 1, 0], 1)


def test_levels_that_the_record_cannot_tell_are_nan_and_gaps_drop_a_period():
    u = multisine(np.random.default_rng(3), np.arange(1, 100), periods=2)
    y = steady(G, u)
    y[5] = np.nan
    response = frequency_response(u, y, PERIOD)
    assert_allclose(response.G, G.frequency_response(response.omega))
    assert np.isnan([response.noise, response.total, response.distortion]).all()


def test_bad_records_are_refused():
    u = multisine(np.random.default_rng(4), [3, 5])
    with pytest.raises(ValueError, match="whole number of periods"):
        frequency_response(u, u, 1000)
    with pytest.raises(ValueError, match="u is constant"):
        frequency_response(np.full(300, 0.1), u[:300], 100)
    with pytest.raises(ValueError, match="does not excite line 4"):
        frequency_response(u, u, PERIOD, lines=[3, 4])


def test_lines_may_come_in_any_order_and_repeat():
    u = multisine(np.random.default_rng(5), [3, 5, 9])
    response = frequency_response(u, 2 * u, PERIOD, lines=[9, 3, 9])
    assert response.lines.tolist() == [3, 9]
    np.testing.assert_allclose(response.G, 2)
