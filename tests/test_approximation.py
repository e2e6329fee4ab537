import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from lpem.estimators.starts import approximation
from lpem.signals import as_data


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 3), st.floats(0, 0.5))
def test_fir_by_correlations_equals_dense_least_squares(seed, nu, missing):
    rng = np.random.default_rng(seed)
    u = 5 + rng.standard_normal((600, nu))
    lags = approximation.lagged(u - u.mean(axis=0), 6).reshape(600, -1)
    y = lags @ rng.standard_normal(6 * nu) + 3 + 1e-3 * rng.standard_normal(600)
    seen = rng.random(600) >= missing
    dense = np.linalg.lstsq(np.c_[lags, np.ones(600)][seen], y[seen], rcond=None)[0]
    found = approximation.impulse_response(u, np.where(seen, y, np.nan), 6)
    np.testing.assert_allclose(found.T.ravel(), dense[:-1], atol=1e-4)


def test_hankel_gives_the_denominator_of_an_exact_response():
    den = np.poly([0.9, 0.5 + 0.6j, 0.5 - 0.6j]).real
    h = lfilter([1, 0.3, -2], den, np.eye(1, 40)[0])
    np.testing.assert_allclose(approximation.hankel_denominators(h, [3])[0], den, atol=1e-9)


def test_iteration_finds_a_pole_slower_than_any_fir():
    rng = np.random.default_rng(0)
    u = rng.standard_normal(20000)
    y = lfilter([1], [1, -0.999], u) + rng.standard_normal(20000)
    den = approximation.iterated_denominator(u, y, np.array([1, -0.5]), 1, 0)
    assert den[1] == pytest.approx(-0.999, abs=1e-4)


def test_arma_recovers_the_filter_across_gaps():
    rng = np.random.default_rng(1)
    e = lfilter([1, 0.5], [1, -1.2, 0.5], 2 * rng.standard_normal(20000))
    e[::997] = np.nan
    c, d, var = approximation.arma(e, 1, 2)
    np.testing.assert_allclose([*c, *d], [1, 0.5, 1, -1.2, 0.5], atol=0.06)
    assert var == pytest.approx(4, rel=0.1)


def test_joined_periodic_records_filter_to_their_steady_state():
    u = np.random.default_rng(2).standard_normal(16)
    record = approximation.joined(as_data([u, -u], [u, u]), "periodic", 40)
    x = lfilter([1], [1, -0.5], record.u[:, 0])[~np.isnan(record.y[:, 0])]
    steady = lfilter([1], [1, -0.5], np.tile(u, 9))[-16:]
    np.testing.assert_allclose(x, np.r_[steady, -steady], atol=1e-9)
