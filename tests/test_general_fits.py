import runpy
from pathlib import Path

import numpy as np
import paper_model as paper
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import lpem
from lpem import Moments, Param, Simulator, StateSpace

U = np.random.default_rng(5).normal(size=400)


def assert_recovers(model, truth, u=U, **options):
    result = lpem.fit(model, u, model.with_params(truth).simulate(u, rng=0), **options)
    assert result.converged
    for name, value in truth.items():
        assert abs(result.params[name] - value) < 3 * result.stderr[name] < 2 * abs(value), name
    return result


@pytest.mark.parametrize("method", ["oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"])
def test_the_papers_model_gives_one_estimate_in_every_form(method):
    u, y = paper.record(300)
    blocks = lpem.fit(paper.blocks(), u, y, method=method, initial="zero")
    stderr = blocks.stderr["theta"]
    for form, within in (paper.moments, 0.005), (paper.state_space, 0.25), (paper.simulator, 0.25):
        result = lpem.fit(form(), u, y, method=method, initial="zero")
        assert abs(result.params["theta"] - blocks.params["theta"]) < within * stderr, form
        assert_allclose(result.stderr["theta"], stderr, rtol=0.1)


def test_a_state_space_model_needs_no_start_values():
    def f(x, u, p):
        return p["a"] * x + p["b"] * u

    model = StateSpace(
        f, lambda x, u, p: x, Param("q"), Param("r"), params=[Param("a"), Param("b")]
    )
    result = assert_recovers(model, {"a": 0.8, "b": 2, "q": 0.5, "r": 0.5}, method="oe-wqpem")
    assert result.afterwards == ("q", "r")


def test_each_experiment_gets_its_own_start_state():
    def model(x0=None):
        return StateSpace(paper.f, lambda x, u, p: x, 1e-3, 1e-3, x0=x0, params=[paper.THETA])

    ys = [model(x0).with_params(theta=0.7).simulate(U, rng=i) for i, x0 in enumerate([5, -8])]
    result = lpem.fit(model(), [U, U], ys)
    assert_allclose(np.ravel(result.initial_states), [5, -8], atol=0.15)
    assert_allclose(result.params["theta"], 0.7, atol=0.005)


def test_trajectories_that_pass_an_unstable_point_are_fitted():
    def f(x, u, p):
        return p["a"] * x + p["b"] * x / (1 + x * x) + 8 * u

    params = [Param("a", 0.4), Param("b", 20)]
    model = StateSpace(f, lambda x, u, p: x * x / 20, 1, 1, x0=0, params=params)
    assert_recovers(model, {"a": 0.5, "b": 25}, np.cos(1.2 * np.arange(300)))


def test_a_binary_sensor_is_fitted():
    def fn(u, p, rng, size):
        return lfilter([1], [1, -p["a"]], u) + rng.laplace(size=(size, len(u))) > 0

    assert_recovers(Simulator(fn, [Param("a", 0.2, bounds=(-0.9, 0.9))]), {"a": 0.6})


def test_the_standard_error_counts_what_simulation_adds():
    def fn(u, p, rng, size):
        return p["a"] * u + rng.standard_normal((size, len(u)))

    u = np.random.default_rng(1).normal(size=500)
    us, ys = [u] * 40, list(2 * u + np.random.default_rng(2).normal(size=(40, 500)))
    models = (
        Simulator(fn, [Param("a", 1)], realisations=16, band=0),
        Moments(lambda u, p: p["a"] * u, params=[Param("a", 1)]),
    )
    simulated, exact = (lpem.fit(model, us, ys, method="oe-qpem") for model in models)
    assert_allclose(simulated.cost / exact.cost, 1 + 1 / 16, atol=0.012)
    assert 1 < (simulated.stderr["a"] / exact.stderr["a"]) ** 2 < 1.2


def test_a_search_steps_back_from_values_at_which_the_function_fails():
    tried = []

    def mean(u, p):
        tried.append(p["a"])
        return np.sqrt(p["a"]) * u

    result = lpem.fit(Moments(mean, params=[Param("a", 100)]), U, 0.1 * U + 1e-3 * U[::-1])
    assert min(tried) < 0
    assert result.converged
    assert_allclose(result.params["a"], 0.01, rtol=0.01)


def test_a_method_that_needs_a_covariance_says_so():
    with pytest.raises(ValueError, match="given no cov"):
        lpem.fit(Moments(paper.mean, params=[paper.THETA]), *paper.record(50), method="ol-wqpem")


def test_a_search_for_start_values_that_finds_none_says_why():
    with pytest.raises(ValueError, match=r"no start values were found for a.*mean returned NaN"):
        lpem.fit(Moments(lambda u, p: np.log(u) * p["a"], params=[Param("a")]), U, U)


def test_the_tanks_example_simulates_the_test_record(data_dir):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "cascaded_tanks.py"))
    assert example["main"](data_dir) <= 0.30
