"""The kernels' derivatives against finite differences, on every instruction set that runs here."""

from importlib import import_module

import dense_chain as dense
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lpem
from lpem import TF, Noise, Polynomial, Saturation, Sigmoid, Wiener, WienerHammerstein
from lpem._core.chain import evaluator, smoothing
from lpem._core.cpu import instruction_sets
from lpem.data.signals import as_data
from lpem.models.chain import point as chain_point
from lpem.models.evaluator import PointEvaluator
from lpem.models.loss import Loss, ModelWeight
from lpem.models.point import Criterion


@pytest.fixture(params=instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    for module in chain_point, evaluator, smoothing:
        monkeypatch.setattr(module, "kernels", import_module(f"lpem._core.chain.{request.param}"))


G1, G2 = TF([0, 0.5, 0.3], [1, -0.9, 0.3]), TF([1, 0.4], [1, -0.5])
AR, ARMA = Noise(0.2, TF([1], [1, -0.6])), Noise(0.05, TF([1, 0.3], [1, -0.7, 0.2]))
AT_REST = Noise(0.2, TF([0, 1], [1, -0.6]), "zero")
PAIR = Noise([[0.2, 0.05], [0.05, 0.1]], [TF([1], [1, -0.5]), TF([1], [1, 0.3])])
SPLINE = lpem.Spline([-2, -1, 0, 1, 2], [-1, -0.8, 0, 1, 1.2])
OWN = lpem.Function(lambda x, a: np.arctan(a * x), a=1.5)
LONG = TF(0.7 ** np.arange(10), np.poly([0.5, -0.4, 0.3, -0.2, 0.1, 0.6, -0.5]))
MODELS = {
    "square at rest": Wiener(G2, Polynomial([0, 0.2, 1]), w=AT_REST, v=Noise(0.1)),
    "cubic": WienerHammerstein(G1, Polynomial([0, 1, 0.3, 0.2]), G2, w=ARMA, v=ARMA),
    "sigmoid": WienerHammerstein(G1, Sigmoid(2, 3, 0.1), G2, w=AR, v=Noise(0.02)),
    "sigmoid at rest": Wiener(G1, Sigmoid(2, 3, 0.1), w=AT_REST, v=Noise(0.02)),
    "saturation": Wiener(G1, Saturation(-0.7, 0.9), w=Noise(0.1), v=ARMA),
    "dead zone": lpem.Hammerstein(lpem.DeadZone(-0.3, 0.5), G1, v=ARMA),
    "splines": lpem.HammersteinWiener(SPLINE, G2, SPLINE, w=AR, v=Noise(0.1)),
    "functions": lpem.HammersteinWiener(OWN, G2, OWN, w=AR, v=Noise(0.1)),
    "no w": WienerHammerstein(LONG, OWN, G2, w=None, v=Noise(0.1)),
    "slow": WienerHammerstein(TF([0.03], [1, -0.999]), SPLINE, G2, w=None, v=Noise(0.1)),
    "two channels": Wiener([[G2], [G1]], Sigmoid(2, 1, 0), w=PAIR, v=PAIR),
}


def problem(name, initial, samples=300):
    rng = np.random.default_rng(0)
    model = dense.all_free(MODELS[name])
    u = rng.standard_normal(samples)
    y = model.simulate(u, rng=0)
    if name != "dead zone":  # which stays whole, to reach the constant-gain filter
        y[rng.random(y.shape) < 0.05] = np.nan
    data, theta = as_data(u, y), model.theta()
    directions = rng.standard_normal((len(theta), 9)) * np.maximum(np.abs(theta), 0.05)[:, None]
    if name == "slow":
        directions[1] *= 1e-3
    model = model.frozen(data, initial, True)
    start = 0.3 * rng.standard_normal(model.at(theta, initial).states)
    return model, data.experiments[0], theta, directions, start


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
@pytest.mark.parametrize("name", MODELS)
def test_derivatives_match_differences(name, initial):
    model, experiment, theta, directions, start = problem(name, initial)

    def signals(point, start, by_state=False):
        jets = (
            point.mean(experiment, start, by_state),
            *point.innovations(experiment, start, by_state, sequential=True),
        )
        return np.stack([j.value for j in jets]), np.stack([j.lanes for j in jets])

    _, lanes = signals(model.at(theta, initial, directions), start, True)
    moves = [(d, 0 * start) for d in directions.T] + [(0 * theta, d) for d in np.eye(len(start))]
    for lane in {0, 3, 6, 7, 8, len(moves) - 1}:
        d_theta, d_start = moves[lane]
        above, below = (
            signals(model.at(theta + h * d_theta, initial), start + h * d_start)[0]
            for h in (1e-5, -1e-5)
        )
        expected = (above - below) / 2e-5
        for found, wanted in zip(lanes[..., lane], expected, strict=True):
            assert_allclose(found, wanted, atol=2e-4 * np.abs(wanted).max() + 1e-7)


@pytest.mark.parametrize("criterion", Criterion)
@pytest.mark.parametrize("name", ["square at rest", "sigmoid", "dead zone", "two channels"])
def test_fused_sums_equal_the_sums_of_the_rows(name, criterion):
    model, experiment, theta, directions, start = problem(name, "estimate", 1100)
    weight = ModelWeight(model.with_coordinates(1.01 * theta), "estimate", start[None])
    loss = Loss(criterion, weight if criterion is Criterion.OE_WQPEM else None)
    fused = model.evaluator([experiment], "estimate", loss, len(experiment))
    plain = PointEvaluator(lambda x, lanes: model.at(x, "estimate", lanes), [experiment], loss)
    for own, by_state in (7, len(start)), (9, 0), (0, 0):
        lanes = np.random.default_rng(own).standard_normal((len(start), own + by_state))
        at = theta, directions[:, :own].copy(), np.column_stack([start, lanes])[None]
        pairs = [
            [np.triu(one.sums(*at, None)) for one in (fused, plain)],
            [np.concatenate(list(one.rows(*at)), axis=2) for one in (fused, plain)],
        ]
        for found, expected in pairs:
            assert_allclose(found, expected, rtol=1e-9, atol=1e-10 * np.abs(expected).max())


def test_the_equilibrium_start_has_derivatives_too():
    model, experiment, theta, directions, _ = problem("cubic", "estimate", 20)
    above, below = (
        model.at(theta + h * directions[:, 0], "estimate").mean(experiment).value
        for h in (1e-6, -1e-6)
    )
    found = model.at(theta, "estimate", directions).mean(experiment).lanes[..., 0]
    assert_allclose(found, (above - below) / 2e-6, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("f", [Sigmoid(2, 3, 0), Polynomial([0, 1, 1])], ids=["sigmoid", "square"])
def test_a_variance_of_zero_has_its_one_sided_derivative(f):
    model = Wiener(G1, f, w=Noise(lpem.Param("s", 0.0), AR.H), v=Noise(0.1), offset=0)
    u = np.random.default_rng(1).standard_normal(50)
    problem = lpem.Problem(model, u, model.simulate(u, rng=0), method="ol-wqpem", initial="zero")
    slope = (problem.value([1e-6]) - problem.value([0.0])) / 1e-6
    assert_allclose(problem.gradient([0.0]), slope, rtol=5e-3)
