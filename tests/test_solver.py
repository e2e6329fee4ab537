"""The search and its verdicts, against closed forms and SciPy's bounded linear least squares."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear

from lpem.errors import Infeasible
from lpem.solve.solver import SOLVERS, Linearisation, solve


def run(rows, start, lower=-np.inf, upper=np.inf, **options):
    def evaluate(theta, *_):
        r, J = rows(theta)
        Q, R = np.linalg.qr(J)
        return Linearisation(float(r @ r), Q.T @ r, R)

    start = np.array(start, dtype=float)
    lower, upper = np.full(start.shape, lower), np.full(start.shape, upper)
    return solve(evaluate, start, lower, upper, samples=len(rows(start)[0]), **options)


def rosenbrock(x):
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]]), np.array([[-20 * x[0], 10], [-1, 0]])


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_zero_residual_problem_is_solved_to_rounding_in_any_units(scale):
    solution = run(lambda x: [scale * a for a in rosenbrock(x)], [-1.2, 1])
    assert solution.converged
    np.testing.assert_allclose(solution.at.x, 1, rtol=1e-12)


def test_iteration_limit_is_not_convergence():
    solution = run(rosenbrock, [-1.2, 1], max_iter=2)
    assert not solution.converged
    assert solution.iterations == 2
    assert "max_iter=2" in solution.message
    assert solution.at.value < 24.2


def test_edge_of_an_infeasible_region_is_not_convergence():
    def rows(x):
        if x[0] >= 1:
            raise Infeasible
        return np.full(50, x[0] - 2), np.ones((50, 1))

    solution = run(rows, [0.0])
    assert not solution.converged
    assert "edge" in solution.message


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(0, 10**6), st.integers(1, 8))
def test_bounds_give_the_bounded_least_squares_solution(seed, p):
    rng = np.random.default_rng(seed)
    J = rng.normal(size=(40, p)) + 3 * rng.normal(size=(40, 1))
    y = J @ rng.normal(size=p) + rng.normal(size=40)
    solution = run(lambda x: (J @ x - y, J), rng.integers(0, 2, p), 0.0, 1.0)
    assert solution.converged
    np.testing.assert_allclose(solution.at.x, lsq_linear(J, y, (0, 1), "bvls").x, atol=1e-3)


def test_no_step_strays_along_a_free_gain():
    rng = np.random.default_rng(0)
    u = rng.normal(size=200)
    y = 3 * u + rng.normal(size=200)
    trials = []

    def rows(x):
        trials.append(x.copy())
        return x[0] * x[1] * u - y, np.outer(u, x[::-1])

    solution = run(rows, [1, 1])
    assert solution.converged
    assert solution.at.x.prod() == pytest.approx(u @ y / (u @ u), rel=1e-4)
    assert np.min(trials) >= 1 and np.max(trials) < 3


def test_minimum_where_the_jacobian_loses_rank_converges():
    rng = np.random.default_rng(1)
    a, b, e = np.linalg.qr(rng.normal(size=(100, 3)))[0].T

    def rows(x):
        r = (x[0] + x[1] - 1) * a + (x[1] ** 2 + 0.1) * b + e
        return r, np.column_stack([a, a + 2 * x[1] * b])

    solution = run(rows, [0, 1])
    assert solution.converged
    assert solution.at.value == pytest.approx(1.01, abs=1e-4)


def test_table_noise_in_the_criterion_is_not_a_failure():
    rng = np.random.default_rng(2)
    t = np.linspace(0, 3, 100_000)
    y = np.exp(-t) + 0.1 * rng.normal(size=len(t))

    def rows(x):
        f = np.exp(-x[0] * t)
        return (f - y) * (1 + 1e-9 * np.sin(1e9 * x[0])), -(t * f)[:, None]

    solution = run(rows, [3.0], tolerance=1e-14)
    assert solution.converged
    assert solution.at.x[0] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("start", [1e-12, 1e-6, 1e3])
def test_fisher_scoring_finds_a_variance_through_negative_values(start):
    e = 1e-3 * np.random.default_rng(3).normal(size=500)

    def evaluate(theta, *_):
        if theta[0] <= 0:
            raise Infeasible
        n, ratio = len(e), e @ e / theta[0]
        z, R = (n - ratio) / np.sqrt(2 * n), np.sqrt(n / 2) / theta[0]
        return Linearisation(ratio + n * np.log(theta[0]), np.array([z]), np.array([[R]]))

    bounds = np.zeros(1), np.full(1, np.inf)
    solution = solve(evaluate, np.array([start]), *bounds, samples=500, likelihood=True)
    assert solution.converged
    assert solution.at.x[0] == pytest.approx(np.mean(e**2), rel=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_gradient_that_leads_nowhere_ends_as_a_failure(solver):
    ones = np.ones((50, 1))
    solution = run(lambda x: (np.full(50, 1 + abs(x[0])), ones), [0.0], solver=solver)
    assert not solution.converged
    assert "no step lowers" in solution.message
    assert solution.at.x[0] == 0


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("spoilt", ["value", "slope"])
def test_a_trial_that_is_not_finite_shortens_the_step(solver, spoilt):
    def rows(x):
        r, J = np.full(50, np.exp(x[0]) - 1), np.full((50, 1), np.exp(x[0]))
        bad = np.nan if x[0] > 0.1 else 1.0
        return (r * bad, J) if spoilt == "value" else (r, J * bad)

    solution = run(rows, [-3.0], solver=solver)
    assert solution.converged
    assert abs(solution.at.x[0]) < 1e-6


def test_a_start_that_is_not_finite_is_refused():
    with pytest.raises(Infeasible, match="at the start values"):
        run(lambda x: (np.full(5, np.nan), np.ones((5, 1))), [0.0])


def test_a_factor_may_change_its_height():
    def evaluate(theta, *_):
        r, J = rosenbrock(theta)
        spare = int(theta[0] > 0)
        return Linearisation(float(r @ r), np.pad(r, (0, spare)), np.pad(J, ((0, spare), (0, 0))))

    free = np.full(2, np.inf)
    solution = solve(evaluate, np.array([-1.2, 1]), -free, free, samples=2)
    assert solution.converged
    np.testing.assert_allclose(solution.at.x, 1, rtol=1e-12)


def test_a_search_ends_where_the_step_promises_more_than_the_value():
    calls = []

    def evaluate(theta, *_):
        calls.append(theta)
        assert len(calls) < 1000
        return Linearisation(1 + theta @ theta, np.array([2.0]), np.eye(1))

    solution = solve(evaluate, np.zeros(1), np.array([-np.inf]), np.array([np.inf]))
    assert solution.at.x == 0
