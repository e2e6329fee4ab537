"""Fits from no start values must do at least as well as the model that made the data."""

import numpy as np
import pytest
from reliability import CURVES, EVEN_CURVES, STRUCTURES, cost_ratio, random_problem

import lpem
from lpem import (
    TF,
    Function,
    Hammerstein,
    HammersteinWiener,
    Noise,
    Param,
    Polynomial,
    Saturation,
    Sigmoid,
    Spline,
    Wiener,
    WienerHammerstein,
)
from lpem.data.parts import excerpt
from lpem.data.signals import as_data

U = np.random.default_rng(1).standard_normal(2000)
G1, G2 = TF([0, 0.5, 0.3], [1, -1.1, 0.5]), TF([0.4, -0.1], [1, -0.7])
F1, F2 = TF.free(2, 2, 1), TF.free(2, 1)
SIGMOID, CUBIC, SQUARE = Sigmoid(2, 2, 0.2), Polynomial([0, 1, 0.3, 0.1]), Polynomial([0, 0, 1])
KNOWN = {"w": Noise(0.1), "v": Noise(0.01), "offset": 0}
W = Noise()


def tanh(x, a, b, c):
    return a * np.tanh(b * (x - c))


PAIRS = {
    "wh": (WienerHammerstein(G1, SIGMOID, G2, **KNOWN), WienerHammerstein(F1, Sigmoid(), F2, w=W)),
    "saturation": (Wiener(G1, Saturation(-1, 0.7), **KNOWN), Wiener(F1, Saturation(), w=W)),
    "function": (
        Wiener(G1, SIGMOID, **KNOWN),
        Wiener(F1, Function(tanh, a=None, b=None, c=None), w=W),
    ),
    "spline": (Hammerstein(SIGMOID, G1, v=Noise(0.01), offset=0), Hammerstein(Spline.free(10), F1)),
    "hw": (
        HammersteinWiener(CUBIC, G1, SIGMOID, **KNOWN),
        HammersteinWiener(Polynomial.free(3), F1, Sigmoid(), w=W),
    ),
}


def assert_reaches(truth, model, u=U, change=lambda u, y: (u, y), initial="estimate"):
    """Fit each experiment as `change` leaves it."""
    start = "periodic" if initial == "periodic" else "zero"
    us = u if isinstance(u, list) else [u]
    ys, means = truth.simulate(us, rng=3, initial=start), truth.mean(us, initial=start)
    _, means = zip(*map(change, us, means), strict=True)
    us, ys = zip(*map(change, us, ys), strict=True)
    result = lpem.fit(model, us, ys, method="oe-qpem", initial=initial)
    assert result.cost <= np.nanmean((np.concatenate(ys) - np.concatenate(means)) ** 2)
    return result


@pytest.mark.parametrize("structure", STRUCTURES)
def test_random_systems_reach_the_true_cost(structure):
    kinds = CURVES + EVEN_CURVES
    problems = (random_problem(structure, kind, 500 + k, 2000) for k, kind in enumerate(kinds))
    assert sum(cost_ratio(problem) > 1 for problem in problems) <= 1


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_units_do_not_matter(name, factor):
    assert_reaches(*PAIRS[name], change=lambda u, y: (u * factor, y / factor))


@pytest.mark.parametrize("name", PAIRS)
def test_an_operating_point_does_not_matter(name):
    assert_reaches(*PAIRS[name], change=lambda u, y: (u[100:] + 50, y[100:] + 1000))


@pytest.mark.parametrize("name", ["wh", "spline"])
def test_missing_outputs(name):
    gaps = np.random.default_rng(0).random(len(U)) < 0.5
    assert_reaches(*PAIRS[name], change=lambda u, y: (u, np.where(gaps, np.nan, y)))


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
def test_several_short_experiments(initial):
    assert_reaches(*PAIRS["wh"], np.split(U[:500], [3, 60, 130, 200, 300, 420]), initial=initial)


def test_a_long_record_that_starts_with_silence():
    assert_reaches(*PAIRS["saturation"], np.append(np.zeros(30_000), U))


def test_an_excerpt_is_a_view_of_heads_unless_they_are_dull_or_a_period_is_cut():
    u = np.random.default_rng(0).standard_normal((8, 1000))
    part, initial = excerpt(as_data(list(u), list(u)), 400, "zero")
    assert (initial, len(part)) == ("zero", 3)
    assert all(np.shares_memory(e.u[0], u[:, 0]) for e in part)
    assert excerpt(as_data(list(u), list(u)), 400, "periodic")[1] == "estimate"
    assert excerpt(as_data(list(u), list(u)), 1000, "periodic")[1] == "periodic"
    y = np.where(np.arange(1000) < 700, np.nan, u[0])
    part, initial = excerpt(as_data(u[0], y), 100, "zero")
    assert (initial, part.observed) == ("estimate", 100)


def test_a_short_periodic_record_gets_no_spurious_integrator():
    G = TF([0.3, 0.2, 0.1], [1, -1.1, 0.5]), TF([0.5, -0.2, 0.1], [1, -0.6, 0.2])
    w, F = Noise(0.05, TF([1], [1, -0.6])), TF.free(3, 2)
    truth = WienerHammerstein(G[0], Sigmoid(2, 2, 0.1), G[1], w=w, v=Noise(0.002))
    model = WienerHammerstein(F, Sigmoid(), F, w=Noise.free(nd=1))
    y = truth.simulate(U[:500], rng=1, initial="periodic")
    found = lpem.fit(model, U[:500], y, initial="periodic").model
    assert np.abs(1 - np.array([*found.G1.poles, *found.G2.poles])).min() > 0.1
    assert np.std((found.mean(U) - truth.mean(U))[200:]) < 0.15 * np.std(truth.mean(U))


def test_a_resonance_that_the_second_filter_damps_is_found():
    resonant = TF([0.1], np.convolve([1, -0.92], [1, -0.9, 0.77]))
    damping = TF([0.002], np.convolve([1, -0.9], [1, -1.86, 0.88]))
    truth = WienerHammerstein(resonant, SIGMOID, damping, w=None, v=Noise(0.003), offset=0)
    model = WienerHammerstein(TF.free(4, 3), Sigmoid(), TF.free(4, 3), w=None)
    assert_reaches(truth, model, np.random.default_rng(0).standard_normal(4000), initial="zero")


def test_a_pole_at_0_999():
    u = np.random.default_rng(2).standard_normal(12_000)
    truth = Wiener(TF([0.04], [1, -0.999]), SIGMOID, **KNOWN)
    model = Wiener(TF.free(1, 1), Sigmoid(), w=W)
    result = assert_reaches(truth, model, u, lambda u, y: (u[2000:], y[2000:]))
    assert result.model.G.poles == pytest.approx([0.999], abs=2e-4)


A, S = Param("a"), Param("s")
CONSTRAINED = {
    "unstable guess": (
        Wiener(G2, SIGMOID, **KNOWN),
        Wiener(TF([Param("b", 1), None], [1, Param("a", -1.3)]), Sigmoid(), w=W),
    ),
    "delays": (
        WienerHammerstein(TF([0] * 9 + [1], G2.den), SIGMOID, TF([0] * 5 + [1], [1, 0.4]), **KNOWN),
        WienerHammerstein(TF.free(1, 1, 9), Sigmoid(), TF.free(1, 1, 5), w=W),
    ),
    "fixed G2": (PAIRS["wh"][0], WienerHammerstein(F1, Sigmoid(), G2, w=W, offset=0)),
    "fixed f": (PAIRS["wh"][0], WienerHammerstein(F1, SIGMOID, F2, w=Noise(0.1), offset=0)),
    "fixed slope": (Wiener(G1, CUBIC, **KNOWN), Wiener(F1, Polynomial([0, 1, None, None]), w=W)),
    "tied": (
        WienerHammerstein(TF([0.3], G2.den), Saturation(-0.4, 0.4), TF([2], G2.den), **KNOWN),
        WienerHammerstein(TF([1 - A], [1, -A]), Saturation(-S, S), TF([None], [1, -A]), w=W),
    ),
    "bounded gain": (
        Wiener(G1, SIGMOID, **KNOWN),
        Wiener(TF([0, Param("b", bounds=(-9, -4)), None], [1, None, None]), Sigmoid(), w=W),
    ),
    "gain only in f_in": (
        HammersteinWiener(CUBIC, G1, Saturation(-1, 1), **KNOWN),
        HammersteinWiener(Polynomial.free(3), G1, Saturation(), w=W),
    ),
    "constant only in f_in": (
        HammersteinWiener(Polynomial([0.5, 1, 0.3]), G1, SQUARE, **KNOWN),
        HammersteinWiener(Polynomial.free(2), F1, SQUARE, w=W),
    ),
    "integrator": (
        Hammerstein(Sigmoid(2, 2, 0), TF([0.1], [1, -1]), v=Noise(0.01), offset=0),
        Hammerstein(Sigmoid(), TF([None], [1, -1])),
    ),
}


@pytest.mark.parametrize("name", CONSTRAINED)
def test_fixed_tied_and_bounded_parameters(name):
    assert_reaches(*CONSTRAINED[name])


@pytest.mark.parametrize("structure", ["wiener", "hammerstein", "wh"])
def test_two_inputs(structure):
    u = np.random.default_rng(4).standard_normal((3000, 2))
    G = [[G1, G2], [TF([0.5], [1, 0.5]), TF([-0.6], [1, -0.3])]]
    F = [[F1, F2], [TF.free(1, 1), TF.free(1, 1)]]
    f, free = [SIGMOID, CUBIC], [Sigmoid(), Polynomial.free(3)]
    known = {"v": [Noise(0.01)] * 2, "offset": [0, 0]}
    if structure == "wiener":
        pair = Wiener(G, f, w=[Noise(0.1)] * 2, **known), Wiener(F, free, w=[W, W])
    elif structure == "hammerstein":
        pair = Hammerstein(f, G, **known), Hammerstein(free, F)
    else:
        truth = WienerHammerstein(G[:1], SIGMOID, G2, **KNOWN)
        pair = truth, WienerHammerstein(F[:1], Sigmoid(), F2, w=W)
    assert_reaches(*pair, u)


def test_given_values_are_kept_and_the_rest_found():
    G = TF([None, None], [1, Param("a", -0.65)])
    model = WienerHammerstein(F1, Sigmoid(k=Param("k", 3.0)), G, w=W)
    problem = lpem.Problem(model, U + 3, PAIRS["wh"][0].simulate(U, rng=0), initial="estimate")
    start = problem.model(problem.start)
    assert (start.params["a"], start.params["k"]) == (-0.65, 3.0)
    assert [name for name, value in start.params.items() if value is None] == ["v.var"]


def test_spline_knots_span_the_input():
    truth, model = PAIRS["spline"]
    problem = lpem.Problem(model, U, truth.simulate(U, rng=0), initial="zero")
    start = problem.model(problem.start)
    assert start.f.knots[[0, -1]] == pytest.approx([U.min(), U.max()])


def test_a_function_that_is_never_finite_asks_for_values():
    model = Wiener(F1, Function(lambda x, a: a * x * np.nan, a=None), w=None)
    with pytest.raises(ValueError, match="Give its parameters values"):
        lpem.fit(model, U, PAIRS["wh"][0].simulate(U, rng=0))


def test_w_is_told_from_v_and_both_get_their_colours():
    u = np.random.default_rng(5).standard_normal(30_000)
    w, v = Noise(0.05, TF([1], [1, -0.8])), Noise(0.01, TF([1], [1, 0.5]))
    y = Wiener(G1, SIGMOID, w=w, v=v, offset=0).simulate(u, rng=0)
    model = Wiener(G1, SIGMOID, w=Noise.free(nd=1), v=Noise.free(nd=1), offset=0)
    found = lpem.fit(model, u, y, initial="zero").params
    assert [found["w.d1"], found["v.d1"]] == pytest.approx([-0.8, 0.5], abs=0.1)
    assert [found["w.var"], found["v.var"]] == pytest.approx([0.05, 0.01], rel=0.3)


def test_the_process_noise_benchmark_finds_the_right_split(data_dir):
    us, ys = lpem.datasets.wh_process_noise(data_dir).estimation
    model = WienerHammerstein(TF.free(4, 3), Sigmoid(x0=0), TF.free(4, 3), w=W, offset=0)
    result = lpem.fit(model, us, ys, method="oe-qpem", initial="periodic")
    assert result.converged
    assert np.sqrt(result.cost) <= 0.08730


def test_a_coloured_process_noise_leaves_the_curve_a_slope(data_dir):
    us, ys = lpem.datasets.wh_process_noise(data_dir).estimation
    model = WienerHammerstein(TF.free(4, 3), Sigmoid(), TF.free(4, 3), w=Noise.free(nd=3))
    result = lpem.fit(model, us, ys, initial="periodic")
    assert result.converged
    assert result.cost < -15.4  # with a step for f it stays above −15.3


def test_a_trial_whose_noise_is_lost_in_rounding_is_refused():
    model = Wiener(G1, Saturation(1e20, 1e20 + 1e5), w=Noise(1e-3), v=Noise(1), offset=0)
    with pytest.raises(ValueError, match="lost in the rounding"):
        model.mean(U)
