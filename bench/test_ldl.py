"""`linalg.ldl` against LAPACK's Cholesky factorisation."""

from functools import partial

import numpy as np
import pytest
from scipy.linalg import cholesky, toeplitz

import lpem

FACTORISATIONS = {
    "lpem": lpem.linalg.ldl,
    "lpem-block-2": partial(lpem.linalg.ldl, block=2),
    "lapack": partial(cholesky, lower=True, check_finite=False),
}


@pytest.mark.benchmark(group="dense factorisation, N = 4000")
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_dense_factorisation(benchmark, name):
    sigma = np.asfortranarray(toeplitz(1 / (1 + np.arange(4000.0))))
    benchmark.pedantic(FACTORISATIONS[name], (sigma,), rounds=3)
