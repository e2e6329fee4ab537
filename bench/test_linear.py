"""Second-order OE, ARMAX and BJ fits: ours from no start values, beside the alternatives.

`lfilter` with `least_squares` is given a start within 5 % of the truth, and no offset or start
state to find.
"""

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.signal import lfilter

import lpem

B, F, C, D = [0, 1, 0.5], [1, -1.5, 0.7], [1, 0.4, 0.2], [1, -0.9, 0.3]
NOISES = {"oe": ([1], [1]), "armax": (C, F), "bj": (C, D)}
ORDERS = {"oe": (2, 2), "armax": (2, 2, 2), "bj": (2, 2, 2, 2)}


@pytest.fixture(params=ORDERS)
def kind(request):
    return request.param


@pytest.fixture(params=[2000, 81_920])
def record(request, kind, benchmark):
    benchmark.group = f"{kind}, N = {request.param}"
    u, e = np.random.default_rng(0).standard_normal((2, request.param))
    return u, lfilter(B, F, u) + 0.5 * lfilter(*NOISES[kind], e)


def test_lpem(benchmark, kind, record):
    result = benchmark(lambda: lpem.fit(getattr(lpem, kind)(*ORDERS[kind]), *record))
    assert result.converged
    np.testing.assert_allclose(result.model.G.den, F, atol=0.02)


@pytest.mark.parametrize("method", ["trf", "lm"])
def test_lfilter_with_least_squares(benchmark, kind, record, method):
    u, y = record

    def errors(theta):
        f = [1, *theta[2:4]]
        v = y - lfilter([0, *theta[:2]], f, u)
        if kind == "oe":
            return v
        return lfilter(f if kind == "armax" else [1, *theta[6:]], [1, *theta[4:6]], v)

    start = 0.95 * np.array([*B[1:], *F[1:], *C[1:], *D[1:]])[: sum(ORDERS[kind])]
    found = benchmark(least_squares, errors, start, method=method)
    np.testing.assert_allclose(found.x[2:4], F[1:], atol=0.02)


def test_pysib(benchmark, kind, record):
    estimator = getattr(pytest.importorskip("pysib"), kind)
    if len(record[0]) > 2000:
        pytest.skip("pysib is timed on the short record only")
    _, model = benchmark.pedantic(estimator, (*record, *ORDERS[kind], 1), rounds=3)
    np.testing.assert_allclose(model["A" if kind == "armax" else "F"], F, atol=0.02)


def test_sippy(benchmark, kind, record):
    identify = pytest.importorskip("sippy_unipi").system_identification
    u, y = record
    if len(u) > 2000:
        pytest.skip("SIPPY is timed on the short record only")
    orders = {f"{kind.upper()}_orders": [*ORDERS[kind], 0]}  # its delay 0 is one sample
    model = benchmark.pedantic(identify, (y, u, kind.upper()), orders, rounds=3)
    np.testing.assert_allclose(model.G.den[0][0][:3], F, atol=0.05)
