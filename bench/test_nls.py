"""`nls` with standard errors, beside SciPy's `curve_fit` and `least_squares`."""

import numpy as np
import pytest
from scipy.optimize import curve_fit, least_squares

import lpem

START = {"a": 1.0, "k": 1.0, "b": 0.0}


def decay(x, a, k, b):
    return a * np.exp(-k * x) + b


def slopes(x, a, k, b):
    fall = np.exp(-k * x)
    return np.column_stack([fall, -a * x * fall, np.ones(len(x))])


def by_nls(x, y, exact):
    jac = (lambda x, p: slopes(x, **p)) if exact else None
    return lpem.nls(lambda x, p: decay(x, **p), x, y, START, jac=jac).params["k"]


def by_curve_fit(x, y, exact):
    return curve_fit(decay, x, y, list(START.values()), jac=slopes if exact else None)[0][1]


def by_least_squares(x, y, exact):
    jac = (lambda p: slopes(x, *p)) if exact else "2-point"
    return least_squares(lambda p: decay(x, *p) - y, list(START.values()), jac).x[1]


@pytest.mark.parametrize("fit", [by_nls, by_curve_fit, by_least_squares])
@pytest.mark.parametrize("exact", [False, True], ids=["differences", "jac"])
@pytest.mark.parametrize("samples", [14, 500, 81_920, 819_200])
def test_decay(benchmark, samples, exact, fit):
    benchmark.group = f"decay, N = {samples}" + ", with jac" * exact
    x = np.linspace(0, 4, samples)
    y = decay(x, 2.5, 1.3, 0.5) + 0.05 * np.random.default_rng(0).normal(size=samples)
    assert benchmark(fit, x, y, exact) == pytest.approx(1.3, abs=0.2)
