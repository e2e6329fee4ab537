import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz

from lpem._core.linear.lagged import lagged_gram


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 3), st.integers(1, 40), st.integers(1, 8), st.floats(0, 1))
def test_the_lagged_gram_equals_the_dense_one(signals, samples, lags, share):
    rng = np.random.default_rng(samples)
    z, seen = rng.standard_normal((signals, samples)), rng.random(samples) < share
    seen[rng.integers(samples)] = True
    rows = np.hstack([toeplitz(x, np.zeros(lags)) for x in z])[seen]
    rows -= rows.mean(axis=0)
    assert_allclose(lagged_gram(z, seen.view(np.uint8), lags), rows.T @ rows, atol=1e-11)
