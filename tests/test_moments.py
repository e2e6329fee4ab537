import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import block_diag, toeplitz

from lpem import Moments, Param, Problem, fit
from lpem.data.signals import as_data

N = 12
U = np.random.default_rng(0).normal(size=N)
PARAMS = [Param("a", 2.0), Param("r", 0.3)]


def line(u, p):
    return p["a"] * u


def tridiagonal(u, p):
    return toeplitz([1, p["r"]] + [0] * (len(u) - 2))


@pytest.mark.parametrize(
    ("ny", "given", "sigma"),
    [
        (1, 2.0, 2 * np.eye(N)),
        (1, 1 + U**2, np.diag(1 + U**2)),
        (1, [np.ones(N), np.full(N, 0.3)], tridiagonal(U, {"r": 0.3})),
        (1, sparse.csr_array(tridiagonal(U, {"r": 0.3})), tridiagonal(U, {"r": 0.3})),
        (2, [1.0, 2.0], np.diag([1.0, 2.0] * N)),
        (2, [[1, 0.5], [0.5, 2]], block_diag(*[[[1, 0.5], [0.5, 2]]] * N)),
        (2, np.outer(1 + U**2, [1, 2]), np.diag(np.kron(1 + U**2, [1, 2]))),
        (2, toeplitz(0.5 ** np.arange(2 * N)), toeplitz(0.5 ** np.arange(2 * N))),
    ],
)
def test_the_shape_of_cov_tells_its_form(ny, given, sigma):
    model = Moments(lambda u, p: np.outer(u, np.ones(ny)), lambda u, p: given)
    assert_allclose(model.covariance(U), sigma)
    noise = model.simulate(U, rng=np.random.default_rng(1)) - model.mean(U)
    white = np.random.default_rng(1).standard_normal(N * ny)
    assert_allclose(noise.ravel(), np.linalg.cholesky(sigma) @ white)


@pytest.mark.parametrize("given", [False, True])
def test_the_gradient_is_that_of_the_gaussian_density(given):
    shifts = toeplitz([0, 1] + [0] * (N - 2))
    jacs = {"mean_jac": lambda u, p: {"a": u}, "cov_jac": lambda u, p: {"r": shifts}}
    model = Moments(line, tridiagonal, PARAMS, **(jacs if given else {}))
    y = np.where(np.arange(N) == 4, np.nan, np.cos(np.arange(N)))
    problem = Problem(model, U, y, method="ol-wqpem", initial="zero")
    seen = ~np.isnan(y)
    sigma, r = tridiagonal(U, model.params)[seen][:, seen], (y - 2 * U)[seen]
    inverse, slope = np.linalg.inv(sigma), shifts[seen][:, seen]
    w = inverse @ r
    assert_allclose(problem.value([2.0, 0.3]), r @ w + np.linalg.slogdet(sigma)[1])
    expected = [-2 * w @ U[seen], np.sum(inverse * slope) - w @ slope @ w]
    assert_allclose(problem.gradient([2.0, 0.3]), expected, rtol=1e-7)


def test_parameters_of_the_covariance_alone_are_found():
    model = Moments(lambda u, p: p["a"] * p["b"] * u, tridiagonal, [*PARAMS, Param("b", 0.0)])
    roles = model.with_noise_only(as_data(U, U), "zero").roles
    assert roles.noise_only.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("mean", "cov", "message"),
    [
        (line, None, "given no cov"),
        (lambda u, p: u[1:], tridiagonal, r"mean returned shape \(11,\)"),
        (lambda u, p: np.log(4.5 - np.arange(N)), tridiagonal, "mean returned NaN at sample 5"),
        (line, lambda u, p: np.eye(3), r"cov returned shape \(3, 3\)"),
        (line, lambda u, p: np.sqrt(6.5 - np.arange(N)), "cov returned NaN at sample 7"),
        (line, lambda u, p: 6.5 - np.arange(N), "not positive definite at sample 7"),
        (lambda u, p: u * (1 / 0), tridiagonal, "mean raised ZeroDivisionError"),
    ],
)
def test_a_faulty_function_is_named(mean, cov, message):
    with pytest.raises(ValueError, match=message):
        Moments(mean, cov, PARAMS).innovations(U, U)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="params must be a list of Param"):
        Moments(line, params=["a"])
    with pytest.raises(TypeError, match="cov must be a function"):
        Moments(line, np.eye(3))
    with pytest.raises(ValueError, match="unknown initial 'periodic'"):
        Moments(line, params=PARAMS).mean(U, initial="periodic")


def test_a_parameter_that_reaches_the_mean_late_in_a_long_record_is_fitted():
    u = np.repeat([0.0, 1.0], [25_000, 1000])
    model = Moments(lambda u, p: p["a"] * u, lambda u, p: 1.0, params=[Param("a", 1.0)])
    y = model.with_params(a=3).simulate(u, rng=0)
    assert fit(model, u, y, method="oe-qpem").params["a"] == pytest.approx(y[25_000:].mean())
