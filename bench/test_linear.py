"""Second-order OE, ARMAX and BJ fits: ours from no start values, beside the alternatives.

`lfilter` with `least_squares` is given a start within 5 % of the truth, and no offset or start
state to find.
"""

import numpy as np
import pytest
from baselines.linear import pem
from timed.cases import ORDERS, F, linear_record, linear_start

import lpem


@pytest.fixture(params=["oe", "armax", "bj"])
def kind(request):
    return request.param


@pytest.fixture(params=[2000, 81_920])
def record(request, kind, benchmark):
    benchmark.group = f"{kind}, N = {request.param}"
    return linear_record(kind, request.param)


def test_lpem(benchmark, kind, record):
    result = benchmark(lambda: lpem.fit(getattr(lpem, kind)(*ORDERS[kind]), *record))
    assert result.converged
    np.testing.assert_allclose(result.model.G.den, F, atol=0.02)


@pytest.mark.parametrize("method", ["trf", "lm"])
def test_lfilter_with_least_squares(benchmark, kind, record, method):
    theta = benchmark(pem, kind, *record, linear_start(kind), method)
    np.testing.assert_allclose(theta[2:4], F[1:], atol=0.02)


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
