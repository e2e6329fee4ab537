"""The linear approximations from which start values come."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.signal import lfilter

import lpem
from lpem.models.chain.start.approximation import Orders, Record, output_error, splits


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 3), st.floats(0, 0.5))
def test_a_fit_without_poles_equals_dense_least_squares(seed, nu, missing):
    rng = np.random.default_rng(seed)
    u = 5 + rng.standard_normal((600, nu))
    lags = np.hstack([toeplitz(x - x.mean(), np.zeros(6)) for x in u.T])
    y = lags @ rng.standard_normal(6 * nu) + 3 + 1e-3 * rng.standard_normal(600)
    seen = (rng.random(600) >= missing) & (np.arange(600) >= 6)
    dense = np.linalg.lstsq(np.c_[lags, np.ones(600)][seen], y[seen], rcond=None)[0]
    record = Record.of(u, np.where(seen, y, np.nan), [600])
    fit = record.iterated(Orders([6] * nu, [0] * nu, 0))[0]
    assert_allclose(np.concatenate([b.about(0.0) for b in fit.nums]), dense[:-1], atol=1e-4)


def test_an_exact_response_gives_its_denominator():
    den = np.poly([0.9, 0.5 + 0.6j, 0.5 - 0.6j]).real
    u = np.random.default_rng(0).standard_normal(400)
    record = Record.of(u[:, None], lfilter([1, 0.3, -2], den, u), [400])
    assert_allclose(output_error(record, Orders([3], [0], 3)).fit.den.about(0.0), den, atol=1e-9)


def test_iteration_finds_a_pole_slower_than_any_fir():
    rng = np.random.default_rng(0)
    u = rng.standard_normal(20000)
    y = lfilter([1], [1, -0.999], u) + rng.standard_normal(20000)
    fit = output_error(Record.of(u[:, None], y, [20000]), Orders([1], [0], 1)).fit
    assert fit.den.about(0.0)[1] == pytest.approx(-0.999, abs=1e-4)


def test_arma_recovers_the_filter_across_gaps():
    rng = np.random.default_rng(1)
    e = lfilter([1, 0.5], [1, -1.2, 0.5], 2 * rng.standard_normal(20000))
    e[::997] = np.nan
    found = lpem.fit(lpem.armax(2, 0, 1), None, e).model
    assert_allclose([*found.H.num, *found.H.den], [1, 0.5, 1, -1.2, 0.5], atol=0.06)
    assert found.params["v.var"] == pytest.approx(4, rel=0.1)


def test_three_pole_pairs_still_split_three_and_three():
    poles = [0.9 * np.exp(0.2j), 0.8 * np.exp(1j), 0.5j]
    found = list(splits([*poles, *np.conj(poles)], 3))
    assert {(len(first), len(second)) for first, second in found} == {(3, 3)}
    assert all(np.isrealobj(np.poly(side)) for sides in found for side in sides)
