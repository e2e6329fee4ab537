import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares

from lpem.errors import Infeasible
from lpem.solve.solver import SOLVERS, Linearisation, solve

T = np.linspace(0, 4, 50)
Y = 2 * np.exp(-0.8 * T) + 0.05 * np.random.default_rng(0).standard_normal(50)
OPEN = np.full(2, np.inf)
every_solver = pytest.mark.parametrize("solver", SOLVERS)


def decay(theta):
    curve = np.exp(-theta[1] * T)
    r = theta[0] * curve - Y
    return Linearisation(r @ r, r, np.column_stack([curve, -theta[0] * T * curve]))


@every_solver
@pytest.mark.parametrize("upper", [OPEN, np.array([np.inf, 0.6]), np.array([1.5, 0.5])])
@pytest.mark.parametrize("units", [1.0, np.array([1e-8, 1e7])])
def test_every_solver_finds_the_bounded_minimum_in_any_units(solver, upper, units):
    def evaluate(theta, *_):
        assert (theta <= upper * units).all()
        at = decay(theta / units)
        return Linearisation(at.value, at.z, at.R / units)

    start = np.array([1.0, 0.5])
    want = least_squares(lambda theta: decay(theta).z, start, bounds=(-OPEN, upper), xtol=1e-14).x
    found = solve(evaluate, start * units, -OPEN, upper * units, solver=solver, samples=50)
    assert found.converged, found.message
    assert_allclose(found.at.x / units, want, rtol=1e-4)


@every_solver
def test_every_solver_maximises_a_likelihood(solver):
    def evaluate(theta, *_):
        mean, var = theta
        if var <= 0:
            raise Infeasible
        e = (Y - mean) / np.sqrt(var)
        z = np.array([e.sum(), (1 - e * e).sum() / np.sqrt(2)]) / np.sqrt(50)
        R = np.sqrt(50) * np.diag([-1 / np.sqrt(var), 1 / var / np.sqrt(2)])
        return Linearisation(e @ e + 50 * np.log(var), z, R)

    start = np.array([0.0, 5.0])
    found = solve(evaluate, start, -OPEN, OPEN, solver=solver, samples=50, likelihood=True)
    assert found.converged, found.message
    assert_allclose(found.at.x, [Y.mean(), Y.var()], rtol=1e-3)


@every_solver
def test_no_solver_mistakes_a_wall_for_a_minimum(solver):
    def evaluate(theta, *_):
        if theta[1] > 0.4:
            raise Infeasible
        return decay(theta)

    found = solve(evaluate, np.array([1.0, 0.1]), -OPEN, OPEN, solver=solver, samples=50)
    assert not found.converged


def test_steepest_descent_does_not_mistake_its_crawl_for_convergence():
    J = np.vander(T + 30, 3)

    def evaluate(theta, *_):
        r = J @ theta - 1e-3 * (T - 2) ** 2 - (Y - 2 * np.exp(-0.8 * T))
        return Linearisation(r @ r, r, J)

    wide = np.full(3, np.inf)
    options = {"solver": "steepest-descent", "samples": 50, "max_iter": 100}
    assert not solve(evaluate, np.zeros(3), -wide, wide, **options).converged
