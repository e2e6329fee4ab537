import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

from lpem.linalg import NotPositiveDefinite, ldl


def factors(samples, block, seed=0):
    """A random L and Λ, and their product."""
    rng, n = np.random.default_rng(seed), samples * block
    time = np.arange(n) // block
    L = np.eye(n) + (time[:, None] > time) * rng.normal(size=(n, n)) / n
    roots = rng.normal(size=(samples, block, block))
    pivots = roots @ roots.transpose(0, 2, 1) + np.eye(block)
    return L, pivots, L @ block_diag(*pivots) @ L.T


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.sampled_from([1, 2, 7, 64, 65, 192, 193]), st.integers(1, 3), st.integers(0, 99))
def test_the_factors_that_made_sigma_come_back(samples, block, seed):
    L, pivots, sigma = factors(samples, block, seed)
    got_L, got_pivots = ldl(sigma, block)
    assert_allclose(got_L, L, atol=1e-12)
    assert_allclose(got_pivots, pivots.ravel() if block == 1 else pivots, atol=1e-12)


@pytest.mark.parametrize(("sample", "block"), [(0, 1), (191, 1), (192, 1), (230, 1), (101, 2)])
def test_the_first_bad_pivot_is_named(sample, block):
    L, pivots, _ = factors(250, block)
    pivots[[sample, 240], -1, -1] = -1
    with pytest.raises(NotPositiveDefinite, match=f"sample {sample}:"):
        ldl(L @ block_diag(*pivots) @ L.T, block)


def test_any_layout_is_taken_and_left_unchanged():
    sigma = factors(40, 1)[2]
    sigma = (sigma + sigma.T) / 2
    strided = np.kron(sigma, np.ones((2, 2)))[::2, ::2]
    for other in np.asfortranarray(sigma), strided:
        other.flags.writeable = False
        assert_array_equal(ldl(other)[0], ldl(sigma)[0])
        assert_array_equal(other, sigma)


@pytest.mark.parametrize(
    ("sigma", "block", "message"),
    [
        (np.ones((2, 3)), 1, "square"),
        (np.eye(3), 2, "multiple of block"),
        (np.eye(3), 0, "block is 0"),
        ([[1, 0.5], [0.1, 1]], 1, "not symmetric"),
        ([[1, np.nan], [0, 1]], 1, r"sigma\[0, 1\] is nan"),
        ([[1, 0], [0, np.inf]], 1, r"sigma\[1, 1\] is inf"),
        (np.broadcast_to(1.0, (10**6, 10**6)), 1, "limit is 20000"),
    ],
)
def test_bad_input_is_named(sigma, block, message):
    with pytest.raises(ValueError, match=message):
        ldl(sigma, block)
