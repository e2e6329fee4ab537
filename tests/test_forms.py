import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from lpem.linalg import NotPositiveDefinite
from lpem.models.general.forms import Autoregressive, Banded, Dense


def band_of(sigma, width):
    return np.array([[sigma[i, i - k] * (k <= i) for k in range(width)] for i in range(len(sigma))])


def make(kind, seen, width, rng):
    """A form, and the dense Σ that it stands for."""
    n = seen.size
    lag = np.subtract.outer(np.arange(n), np.arange(n))
    factor = np.eye(n) + 0.4 * rng.normal(size=(n, n)) * (lag > 0) * (lag < width)
    if kind is Autoregressive:
        factor = np.linalg.inv(factor)
    sigma = factor * rng.uniform(0.5, 2, n) @ factor.T
    return kind(sigma if kind is Dense else band_of(sigma, min(width, n)), seen), sigma


@pytest.mark.parametrize("kind", [Dense, Banded, Autoregressive])
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.integers(1, 12), st.integers(1, 3), st.integers(1, 7), st.sampled_from([1, 1, 2, 5, 99]),
    st.sampled_from([0, 0.3, 1]), st.integers(0, 999),
)  # fmt: skip
def test_predictions_are_conditional_moments(kind, samples, ny, width, steps, missing, seed):
    rng = np.random.default_rng(seed)
    seen = rng.random((samples, ny)) >= missing
    form, sigma = make(kind, seen, width, rng)
    columns = np.where(seen[..., None], rng.normal(size=(samples, ny, 2)), np.nan)
    predicted, var = form.predict(columns, steps)
    assert_allclose(form.dense(), sigma, atol=1e-9)
    time = np.arange(seen.size) // ny
    for t in range(samples):
        now, old, past = time == t, seen.ravel() & (time <= t - steps), seen.ravel() & (time < t)
        gain = np.linalg.solve(sigma[np.ix_(old, old)], sigma[np.ix_(old, now)]).T
        assert_allclose(predicted[t], gain @ columns.reshape(-1, 2)[old], atol=1e-8)
        cross = sigma[np.ix_(past, now)]
        explained = cross.T @ np.linalg.solve(sigma[np.ix_(past, past)], cross)
        assert_allclose(var[t], sigma[np.ix_(now, now)] - explained, atol=1e-8)


@pytest.mark.parametrize("kind", [Dense, Banded, Autoregressive])
def test_a_bad_pivot_names_its_sample(kind):
    sigma, seen = np.eye(20), np.ones((10, 2), dtype=bool)
    sigma[13, 12] = sigma[12, 13] = 1.5
    seen[2] = False
    form = kind(sigma if kind is Dense else band_of(sigma, 3), seen)
    with pytest.raises(NotPositiveDefinite, match="sample 6:"):
        form.predict(np.zeros((10, 2, 1)))
