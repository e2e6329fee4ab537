import ctypes
import pickle

import numpy as np
import paper_model as paper
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import LowLevelCallable
from scipy.linalg import block_diag

from lpem import Moments, Param, StateSpace
from lpem.data.signals import as_data
from lpem.models.general.ensemble.lattice import MULTIPLIERS, lattice

A, C = np.array([[0.6, 0.3], [-0.2, 0.5]]), np.array([[1, 0], [0.5, 1]])
Q, R = np.array([[1, 0.4], [0.4, 0.5]]), np.array([[0.3, -0.1], [-0.1, 0.2]])
U = np.random.default_rng(0).normal(size=40)


def linear(**options):
    return StateSpace(lambda x, u, p: A @ x + u, lambda x, u, p: C @ x, Q, R, **options)


def exact(x0, P0):
    """The moments of `linear`, by dense algebra."""
    n, power = len(U), np.linalg.matrix_power
    F = np.block([[C @ power(A, abs(t - s)) * (s <= t) for s in range(n)] for t in range(n)])
    mean = (F @ np.append(x0, np.repeat(U[:-1], 2))).reshape(n, 2)
    sigma = F @ block_diag(P0, *[Q] * (n - 1)) @ F.T + np.kron(np.eye(n), R)
    return Moments(lambda u, p: mean, lambda u, p: sigma)


@pytest.mark.parametrize("size", MULTIPLIERS)
def test_each_draw_has_gaussian_moments(size):
    z = lattice(size, 3).draws(-2, 5)
    for power, moment in enumerate([0, 1, 0, 3], 1):
        assert_allclose(np.mean(z**power, axis=1), moment, atol=1e-4)


def test_a_linear_model_predicts_as_its_exact_moments_do():
    model, reference = linear(x0=[1, -2], P0=[2, 0.5]), exact([1, -2], np.diag([2, 0.5]))
    y = model.simulate(U, rng=1)
    y[5, 0] = y[11:14] = np.nan
    assert_allclose(model.mean(U), reference.mean(U), atol=1e-12)
    assert_allclose(model.covariance(U), reference.covariance(U), atol=0.05)
    for steps in 1, 3:
        assert_allclose(model.predict(U, y, steps), reference.predict(U, y, steps), atol=0.1)
    assert_allclose(model.innovations(U, y)[1], reference.innovations(U, y)[1], atol=0.02)


def test_realisations_have_the_moments():
    model = linear(x0=[1, -2], P0=[2, 0.5])
    y = np.reshape(model.simulate([U[:3]] * 2000, rng=0), (2000, -1))
    reference = exact([1, -2], np.diag([2, 0.5]))
    assert_allclose(y.mean(axis=0), reference.mean(U)[:3].ravel(), atol=0.12)
    assert_allclose(np.cov(y.T), reference.covariance(U)[:6, :6], atol=0.25)
    assert_allclose(model.simulate(U, noise=False), reference.mean(U), atol=1e-12)


def test_the_moments_of_the_papers_model_are_its_closed_forms():
    u, y = paper.record(200)
    model, reference = paper.state_space(), paper.moments()
    assert_allclose(model.mean(u), reference.mean(u), atol=0.01)
    (e, var), (exact_e, exact_var) = model.innovations(u, y), reference.innovations(u, y)
    assert_allclose(var, exact_var, rtol=0.05)
    assert np.std((e - exact_e) / np.sqrt(var)) < 0.05


def test_each_initial_starts_where_it_says():
    model = linear()
    periodic = model.mean(U, initial="periodic")
    assert_allclose(periodic, model.mean(np.tile(U, 3))[-len(U) :], atol=1e-7)
    rest = C @ np.linalg.solve(np.eye(2) - A, [50, 50])
    assert_allclose(model.mean(np.full(5, 50), initial="estimate"), [rest] * 5)
    assert_allclose(linear(x0=[1, 2]).mean(U, initial="periodic")[0], C @ [1, 2])
    with pytest.raises(ValueError, match="no steady state"):
        StateSpace(lambda x, u, p: x + 1, lambda x, u, p: x, 0, 1).mean(U, initial="periodic")


def test_an_output_does_not_change_earlier_predictions():
    u, y = paper.record(60)
    changed = y + 5 * (np.arange(60) == 30)
    before, after = (paper.state_space().predict(u, z) for z in (y, changed))
    assert_array_equal(before[:31], after[:31])
    assert before[31] != after[31]


def test_compiled_functions_give_the_same_numbers():
    pointer = ctypes.POINTER(ctypes.c_double)
    signature = ctypes.CFUNCTYPE(None, *[pointer] * 4, ctypes.c_int, ctypes.c_void_p)

    def compiled(fn):
        @signature
        def wrapped(out, x, u, p, size, user_data):
            out, x = (np.ctypeslib.as_array(a, (size,)) for a in (out, x))
            out[:] = fn(x, u[0], {"theta": p[0]})

        return LowLevelCallable(wrapped)

    model = StateSpace(compiled(paper.f), compiled(paper.g), 1.0, 0.1, params=[paper.THETA])
    assert_array_equal(model.covariance(U), paper.state_space().covariance(U))
    with pytest.raises(ValueError, match="g has the signature"):
        StateSpace(paper.f, LowLevelCallable(ctypes.CFUNCTYPE(None)(print)), 1, 1)


def test_variances_that_the_mean_lacks_are_found():
    params, data = [paper.THETA], as_data(*paper.record(200))
    for g, in_mean in (paper.g, True), (lambda x, u, p: x, False):
        model = StateSpace(paper.f, g, Param("q", 1), Param("r", 1), params=params)
        roles = model.with_noise_only(data, "zero").roles
        assert roles.noise_only.tolist() == [False, not in_mean, True]


def test_a_frozen_point_survives_pickling_and_gives_experiments_their_own_draws():
    u, y = paper.record(50)
    data, theta = as_data([u, u], [y, y + 1]), np.array([0.7])
    draft = paper.state_space().with_coordinates(theta).frozen(data, "zero", True)
    frozen = draft.frozen(data, "zero", True)
    assert frozen.frozen(data, "zero", True) is frozen
    point = frozen.at(theta, "zero")
    first, second = (point.mean(experiment).value for experiment in data)
    assert 0 < np.abs(first - second).max() < 0.5
    assert_array_equal(pickle.loads(pickle.dumps(point)).mean(data.experiments[1]).value, second)


@pytest.mark.parametrize(
    ("f", "g", "message"),
    [
        (lambda x, u, p: x.T, paper.g, r"f returned shape \(\d+, 1\) of float64 at sample 0"),
        (paper.f, lambda x, u, p: [x[0], x[0]], "g returned a list"),
        (paper.f, lambda x, u, p: None, "g returned shape"),
        (lambda x, u, p: x + np.sqrt(6.5 - u), paper.g, "f returned NaN at sample 7"),
        (paper.f, lambda x, u, p: x + np.sqrt(2.5 - u), "g returned NaN at sample 3"),
        (lambda x, u, p: 1e20 * x + 1, lambda x, u, p: 0 * x, "f returned .* sample 4: .*diverges"),
    ],
)
def test_a_faulty_function_is_named_with_the_sample(f, g, message):
    with pytest.raises(ValueError, match=message):
        StateSpace(f, g, 1, 1, params=[paper.THETA]).mean(np.arange(20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Q": -1}, "Q has the eigenvalue -1"),
        ({"Q": [[1, 2], [2, 1]]}, "Q has the eigenvalue -1"),
        ({"R": [[1, 0], [0.5, 1]]}, "R is not symmetric"),
        ({"Q": [1, 1], "x0": [0, 0, 0]}, r"x0 has shape \(3,\)"),
        ({"realisations": 10**9}, "realisations is 1000000000"),
        ({"band": -1}, "band is -1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        StateSpace(paper.f, paper.g, **{"Q": 1, "R": 1, **options})


@pytest.mark.parametrize("name", ["f", "g"])
def test_a_compiled_function_that_writes_nothing_is_an_error(name):
    pointer = ctypes.POINTER(ctypes.c_double)

    @ctypes.CFUNCTYPE(None, *[pointer] * 4, ctypes.c_int, ctypes.c_void_p)
    def gives_up(out, x, u, p, size, user_data):
        if u[0] < 5:
            np.ctypeslib.as_array(out, (size,))[:] = 0.5

    functions = {"f": paper.f, "g": paper.g, name: LowLevelCallable(gives_up)}
    model = StateSpace(**functions, Q=1.0, R=0.1, params=[paper.THETA])
    with pytest.raises(ValueError, match=f"{name} .*sample 7"):
        model.mean(np.r_[np.zeros(7), 9.0, np.zeros(3)])
