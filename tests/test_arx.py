"""ARX fits that take no search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.signal import lfilter

from lpem import Problem, arx, fit


def record(samples, nk=1, seed=0):
    u, e = np.random.default_rng(seed).normal(size=(2, samples + 50))
    y = lfilter([0] * nk + [1, 0.5], [1, -1.5, 0.7], u) + lfilter([0.5], [1, -1.5, 0.7], e)
    return u[50:], y[50:]


@pytest.mark.parametrize("offset", [None, 0, 1000.0])
@pytest.mark.parametrize(
    ("na", "nb", "nk"), [(2, 2, 1), (3, 1, 0), (1, 3, 4), (2, 2, 30), (0, 4, 1)]
)
def test_arx_is_the_regression_on_all_experiments(na, nb, nk, offset):
    level = 1000.0 if offset is None else offset
    us, ys = zip(*(record(n, nk, n) for n in (90, 1500, 2049)), strict=True)
    first = max(na + nk * (nk > 8), nb + nk - 1)
    rows = np.array([
        [*u[t - nk - np.arange(nb)], *-y[t - 1 - np.arange(na)], *[1] * (offset is None), y[t]]
        for u, y in zip(us, ys, strict=True)
        for t in range(first, len(y))
    ])  # fmt: skip
    theta, squares = np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=None)[:2]
    result = fit(arx(na, nb, nk, offset=offset), us, [y + level for y in ys])
    assert result.iterations == 0
    assert_allclose(result.model.G.values, theta[: na + nb], atol=1e-9)
    constant = theta[-1] / result.model.G.den.sum() if offset is None else 0
    assert_allclose(result.model.offset, level + constant, atol=1e-9)
    assert_allclose(result.params["v.var"], squares / len(rows))
    assert_allclose(np.nansum(np.concatenate(result.residuals) ** 2), squares)


def two_channels(nk):
    (u1, y1), (u2, y2) = record(3000), record(3000, seed=1)
    u, y = np.column_stack([u1, u2]), np.column_stack([y1, y2 + 0.3 * y1 + 5])
    return arx(3, [[2, 1], [2, 3]], nk), u, y


@pytest.mark.parametrize("nk", [1, [[1, 20], [20, 0]]])
def test_several_channels_agree_with_scipy_on_free_start_states(nk):
    direct, problem = fit(*two_channels(nk)), Problem(*two_channels(nk), method="ol-qpem")
    found = least_squares(problem.residuals, problem.start, problem.jacobian, x_scale="jac")
    for name, value in zip(problem.names, found.x, strict=True):
        if not name.startswith("state"):
            assert abs(direct.params[name] - value) < 0.1 * direct.stderr[name]
    assert_allclose(np.nan_to_num(direct.residuals).ravel(), found.fun, atol=0.01)


@pytest.mark.parametrize("nk", [1, [[1, 20], [20, 0]]])
def test_several_channels_agree_with_the_search(nk):
    """The search has a prior for the start state, so it also learns from the first outputs."""
    direct, searched = fit(*two_channels(nk)), fit(*two_channels(nk), method="ol-qpem", solver="lm")
    assert direct.iterations == 0 < searched.iterations
    for name, error in searched.stderr.items():
        assert abs(direct.params[name] - searched.params[name]) < 0.3 * error
        assert direct.stderr[name] == pytest.approx(error, rel=0.02)


def test_a_few_gaps_cost_the_rows_that_they_touch():
    u, y = record(1000)
    y[49::50] = np.nan
    rows = np.column_stack([u[1:-1], u[:-2], -y[1:-1], -y[:-2], y[2:]])
    rows = rows[np.isfinite(rows).all(axis=1)]
    theta = np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=None)[0]
    assert_allclose(fit(arx(2, 2, offset=0), u, y).model.G.values, theta, atol=1e-9)


def test_what_is_no_plain_regression_is_searched():
    u, y = record(1000)
    gappy = np.where(np.arange(1000) % 10 == 9, np.nan, y)
    for inputs, outputs in (u, gappy), (np.column_stack([u, u]), y):
        result = fit(arx(2, 2), inputs, outputs)
        assert result.iterations > 0
        assert_allclose(result.model.H.den, [1, -1.5, 0.7], atol=0.03)
