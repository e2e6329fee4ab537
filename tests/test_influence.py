"""The first-order error of an estimate through its stages, against closed forms."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

import lpem
from lpem import TF, Noise, Param, Sigmoid, WienerHammerstein
from lpem.inference.covariance import sandwich
from lpem.models.evaluator import Scores
from lpem.solve.rank import invert

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 4))
ERRORS = RNG.choice([-1.0, 1.0], 60)  # every estimate of their variance is exactly 1


def stage(J, searched):
    """Least squares on the residuals ERRORS + J δ, over the `searched` entries of δ."""

    def rows(lanes):
        yield np.array([[ERRORS, *(J @ lanes).T]])

    return Scores(np.linalg.qr(J, mode="r"), np.arange(J.shape[1]), np.array(searched), rows)


def after(*stages):
    """The covariance, without the correction for few samples, and the blind directions."""
    return sandwich(stages, [], len(stages[0].columns), len(X), 10**15)[:2]


@pytest.mark.parametrize("units", [np.ones(4), np.array([1e-9, 1, 1e9, 1e3])])
def test_the_root_inverts_the_gram_matrix_in_any_units(units):
    root, blind = invert(X * units)
    expected = np.linalg.inv(X.T @ X) / np.outer(units, units)
    np.testing.assert_allclose(root @ root.T, expected, rtol=1e-9)
    assert not len(blind)


def test_only_the_parameters_that_cancel_are_blind():
    J = np.column_stack([X[:, :2], 3 * X[:, 1], np.zeros(len(X))])
    root, blind = invert(J)
    assert len(blind) == 2
    assert blind.any(axis=0).tolist() == [False, True, True, True]
    np.testing.assert_allclose(J @ blind.T, 0, atol=1e-12)
    assert root[0] @ root[0] == pytest.approx(np.linalg.inv(X[:, :2].T @ X[:, :2])[0, 0])


def test_fewer_rows_than_columns_leave_the_rest_blind():
    root, blind = invert(X[:1])
    assert (root.shape, blind.shape) == ((4, 1), (3, 4))


def test_one_stage_gives_the_covariance_of_least_squares():
    cov, blind, dof = sandwich([stage(X, range(4))], [], 4, 60, 60)
    np.testing.assert_allclose(cov, np.linalg.inv(X.T @ X) * 60 / 56, atol=1e-12)
    assert not len(blind)
    assert dof == 56


def test_a_later_stage_inherits_the_error_of_what_it_holds():
    cov, blind = after(stage(X * [1, 1, 0, 0], [0, 1]), stage(X, [2, 3]))
    held = np.linalg.pinv(X[:, :2])
    both = np.vstack([held, np.linalg.pinv(X[:, 2:]) @ (np.eye(60) - X[:, :2] @ held)])
    np.testing.assert_allclose(cov, both @ both.T, atol=1e-12)
    assert not len(blind)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 2**31), st.integers(1, 4), st.integers(-6, 6))
def test_two_stages_move_the_estimate_as_two_regressions_do(seed, k, exponent):
    rng = np.random.default_rng(seed)
    units, searched = 10.0 ** (exponent * rng.uniform(-1, 1, 5)), rng.permutation(5)[:k]
    first, second = rng.normal(size=(2, 60, 5))
    effect = np.linalg.pinv(first)
    effect[searched] += np.linalg.pinv(second[:, searched]) @ (np.eye(60) - second @ effect)
    cov, blind = after(stage(first * units, range(5)), stage(second * units, searched))
    np.testing.assert_allclose(cov * np.outer(units, units), effect @ effect.T, atol=1e-10)
    assert not len(blind)


def test_a_stage_that_searches_everything_forgets_the_earlier_ones():
    earlier = stage(X[::-1] * [1, 1, 1, 0], range(4))
    cov, blind = after(earlier, stage(X, range(4)))
    np.testing.assert_allclose(cov, np.linalg.inv(X.T @ X), atol=1e-12)
    assert (len(after(earlier)[1]), len(blind)) == (1, 0)


def test_what_rests_on_an_unknown_parameter_is_unknown():
    J = X[:, :3].copy()
    J[:30, 2] = J[30:, :2] = 0  # the last parameter has samples of its own
    _, blind = after(stage(0 * J, [0]), stage(J, [1, 2]))
    assert blind.any(axis=0).tolist() == [True, True, False]


def test_a_pinned_gain_gives_the_errors_of_the_model_without_it():
    u, e = np.random.default_rng(1).normal(size=(2, 2000))
    y = lfilter([2], [1, -0.5], u + 0.3 * u**2) + 0.1 * e

    def fitted(b):
        f = lpem.Polynomial([0, Param("c1", 1.0), Param("c2", 0.2)])
        model = lpem.Hammerstein(f, TF([b], [1, Param("a", -0.4)]), offset=0)
        return lpem.fit(model, u, y, initial="zero")

    # The pin of unit peak gain is b = 1 + a.
    free, tied = fitted(Param("b", 1.0)), fitted(1 + Param("a", -0.4))
    assert free.params["b"] == pytest.approx(1 + free.params["a"])
    assert free.stderr["b"] == pytest.approx(free.stderr["a"], rel=1e-4)
    for name in tied.params:
        assert free.stderr[name] == pytest.approx(tied.stderr[name], rel=0.05)


def test_intervals_of_the_unweighted_fit_allow_for_a_bent_valley():
    G1 = TF([0.5, Param("b1", 0.3)], [1, Param("a1", -0.6)])
    G2 = TF([0.4, Param("b2", 0.1)], [1, Param("a2", -0.5)])
    f, w = Sigmoid(Param("L", 2.0), Param("k", 3.0), 0.2), Noise(0.1, TF([1], [1, -0.5]))
    model = WienerHammerstein(G1, f, G2, w=w, v=Noise(0.01, TF([1], [1, -0.7])), offset=0)
    covered = []
    for seed in range(300):
        u = np.random.default_rng(seed).standard_normal(2000)
        result = lpem.fit(model, u, model.simulate(u, rng=seed), method="oe-qpem", initial="zero")
        covered.append([a <= model.params[n] <= b for n, (a, b) in result.conf_int().items()])
    assert np.mean(covered, axis=0).min() > 0.905


@pytest.mark.parametrize("copies", [1, 3])
def test_an_unknown_start_state_adds_no_information_to_a_design(copies):
    G = TF([0.5, Param("b1", -0.2), Param("b2", 0.1)], [1, Param("a1", -0.6), Param("a2", 0.2)])
    model = lpem.Hammerstein(lpem.Polynomial([0, 1]), G, v=Noise(1.0), offset=0)
    us = [np.append(0, np.random.default_rng(0).standard_normal(100))] * copies
    known, unknown = (np.diag(model.asymptotic_cov(us, initial=i)) for i in ("zero", "estimate"))
    np.testing.assert_allclose(unknown / known, 1.05, atol=0.15)
