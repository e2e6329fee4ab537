"""Fits of a 2 × 2 Wiener model with correlated noises, from no start values."""

import numpy as np
import pytest

import lpem
from lpem import TF, Noise, Polynomial, Sigmoid, Wiener

G = [
    [TF([0.3, 0.2], [1, -0.7]), TF([0.2], [1, 0.3])],
    [TF([-0.3], [1, -0.4]), TF([0.5], [1, -0.6])],
]
# The curves are known, so no gain is free and every estimate has a true value.
CURVES = [Sigmoid(2, 2, 0), Polynomial([0, 1, 0.3])]
W, V = [[0.05, 0.02], [0.02, 0.04]], [[0.01, -0.004], [-0.004, 0.02]]
TRUTH = Wiener(G, CURVES, w=Noise(W), v=Noise(V), offset=[1, -1])
MODEL = Wiener(
    [[TF.free(g.nb, g.na) for g in row] for row in G],
    CURVES,
    w=Noise.free(correlated=True),
    v=Noise.free(correlated=True),
)
TRUE = {
    p.name: c for p, c in zip(MODEL.terms, TRUTH.terms, strict=True) if isinstance(p, lpem.Param)
}


def fitted(samples, seed, gaps=0.0):
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((samples, 2))
    y = TRUTH.simulate(u, rng=seed)
    return lpem.fit(MODEL, u, np.where(rng.random(y.shape) < gaps, np.nan, y))


@pytest.mark.parametrize(("samples", "gaps"), [(81_920, 0), (5000, 0.2)])
def test_the_model_is_recovered(samples, gaps):
    result = fitted(samples, 0, gaps)
    assert result.converged
    for name, value in TRUE.items():
        assert abs(result.params[name] - value) < 4 * result.stderr[name] < 20 / np.sqrt(samples)


def test_intervals_cover():
    intervals = [fitted(2000, seed).conf_int() for seed in range(25)]
    covered = [one[name][0] <= TRUE[name] <= one[name][1] for one in intervals for name in TRUE]
    assert 0.91 < np.mean(covered) < 0.98
