"""The first-order error of an estimate through its stages, against closed forms."""

import numpy as np
import pytest

import lpem
from lpem import TF, Noise, Param, Sigmoid, WienerHammerstein
from lpem.estimators.influence import Gauge, Influence, column_scale, invert

RNG = np.random.default_rng(0)
X, ERRORS = RNG.normal(size=(60, 4)), RNG.normal(size=60)


def unknown(p):
    return Influence(np.zeros((len(X), p)), np.eye(p))


def stage(influence, J, basis, errors=ERRORS):
    """Least squares on the residuals errors + J δ."""
    return influence.after(np.linalg.qr(J, mode="r"), J * errors[:, None], basis)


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


def test_one_stage_gives_the_error_of_least_squares():
    terms, blind = stage(unknown(4), X, np.eye(4))
    np.testing.assert_allclose(terms, -np.linalg.pinv(X).T * ERRORS[:, None], atol=1e-12)
    assert not len(blind)


def test_a_later_stage_inherits_the_error_of_what_it_holds():
    rng = np.random.default_rng(1)
    first, later = X * [1, 1, 0, 0], rng.normal(size=len(X))
    terms, blind = stage(stage(unknown(4), first, np.eye(4)[:, :2]), X, np.eye(4)[:, 2:], later)
    held = -np.linalg.lstsq(X[:, :2], ERRORS, None)[0]
    fitted = -np.linalg.lstsq(X[:, 2:], later + X[:, :2] @ held, None)[0]
    np.testing.assert_allclose(terms.sum(axis=0), [*held, *fitted], atol=1e-12)
    assert not len(blind)


def test_a_stage_that_searches_everything_forgets_the_earlier_ones():
    earlier = stage(unknown(4), X[::-1] * [1, 1, 1, 0], np.eye(4))
    terms, blind = stage(earlier, X, np.eye(4))
    np.testing.assert_allclose(terms, stage(unknown(4), X, np.eye(4)).terms, atol=1e-12)
    assert (len(earlier.blind), len(blind)) == (1, 0)


def test_what_rests_on_an_unknown_parameter_is_unknown():
    J = X[:, :3].copy()
    J[:30, 2] = J[30:, :2] = 0  # the last parameter has samples of its own
    blind = stage(unknown(3), J, np.eye(3)[:, 1:]).blind
    assert blind.any(axis=0).tolist() == [True, True, False]


def test_a_pinned_gain_gives_the_errors_of_the_model_without_it():
    # The outputs see only θ₀ + θ₁, and the pin holds θ₀.
    J = X[:, [0, 0, 1]]
    gauge = Gauge(np.array([[1.0], [-1.0], [0.0]]), np.array([[1.0, 0.0, 0.0]]))
    begun = Influence(np.zeros((len(X), 3)), gauge.pin(np.eye(3)))
    terms, blind = stage(begun, J, gauge.project(np.eye(3), column_scale(J)))
    assert not terms[:, 0].any()
    np.testing.assert_allclose(terms[:, 1:], stage(unknown(2), X[:, :2], np.eye(2)).terms)
    assert not len(blind)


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
