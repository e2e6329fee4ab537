import numpy as np
from monitor import first_alarm, pivots

import lpem
from lpem import TF, Noise

MODEL = lpem.Wiener(
    TF([0, 1], [1, -0.7]), lpem.Sigmoid(2, 1, 0), w=Noise(0.1, TF([1], [1, -0.5])), v=Noise(0.01)
)
U = np.random.default_rng(0).standard_normal(500)


def test_the_alarm_comes_at_the_fault():
    y = MODEL.simulate(U, rng=0)
    assert first_alarm(lpem.stream_kernel(MODEL), U, y, 6) == -1
    y[321:] += 3
    assert first_alarm(lpem.stream_kernel(MODEL), U, y, 6) == 321


def test_the_dense_pivots_are_the_innovations_variances():
    out = np.empty(len(U))
    assert pivots(MODEL.covariance(U), out) == -1
    np.testing.assert_allclose(out, MODEL.innovations(U, U)[1], rtol=1e-9)
