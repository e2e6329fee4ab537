import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from lpem._core.longarx import lagged_gram, reweighted
from lpem.estimators.starts.approximation import lagged


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 8), st.floats(0, 1))
def test_the_lagged_gram_equals_the_dense_one(signals, samples, lags, share):
    rng = np.random.default_rng(samples)
    z, seen = rng.standard_normal((signals, samples)), rng.random(samples) < share
    seen[rng.integers(samples)] = True
    rows = lagged(z.T, lags).reshape(samples, -1)[seen]
    rows -= rows.mean(axis=0)
    assert_allclose(lagged_gram(z, seen.view(np.uint8), lags), rows.T @ rows, atol=1e-11)


def test_reweighting_equals_dense_weighted_least_squares():
    rng = np.random.default_rng(0)
    columns, past = rng.standard_normal((5, 40)), rng.standard_normal((2, 20))
    theta = np.array([0.1, -0.2, 0, 0, 1])

    def scaled():
        return columns / np.tile(np.abs(1 + theta[:2] @ past.view(complex)).repeat(2), 2)

    found, misfit = reweighted(columns, past, theta[None, :2].copy(), 3)
    for _ in range(3):
        theta[:4] = np.linalg.lstsq(scaled()[:4].T, -scaled()[4], rcond=None)[0]
    assert_allclose(found[0], theta[:4], rtol=1e-8)
    assert_allclose(misfit[0], np.sum((theta @ scaled()) ** 2), rtol=1e-8)
