"""Many short experiments that start mid-run: no bias from their start states, and honest errors."""

import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.signal import lfilter

import lpem
from lpem import TF, Hammerstein, Noise, Param, Polynomial, Sigmoid, Wiener, WienerHammerstein
from lpem.data.signals import as_data
from lpem.models.evaluator import PointEvaluator
from lpem.models.loss import Loss, ModelWeight
from lpem.models.point import Criterion
from lpem.models.records import Records
from lpem.models.search import PLAIN, evaluator, minimise

FOUR = ["oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"]
G = TF([Param("b", 0.5)], [1, Param("a", -0.8)])
COLOUR = TF([1], [1, Param("d", -0.6)])
CURVE = Sigmoid(Param("L", 2.0), 2, Param("x0", 0.1))


def linear(v, G=G):
    return Hammerstein(Polynomial([0, 1]), G, v=v, offset=Param("offset", 0.0))


BOX_JENKINS = linear(Noise(Param("var", 0.3), COLOUR))
KNOWN_W = Noise(0.05, TF([1], [1, -0.6]))
WIENER = Wiener(G, CURVE, w=KNOWN_W, v=Noise(Param("var", 0.01)), offset=0)


def pieces(model, count, length, seed=0, noise=True, channels=()):
    """Stretches of one long run, with 30 samples left out before each."""
    u = np.random.default_rng(seed).standard_normal((count * (length + 30), *channels))
    y = model.simulate(u, rng=seed, noise=noise)
    return [[one[30:] for one in np.split(x, count)] for x in (u, y)]


def misses(result, truth):
    """The errors, in standard errors."""
    assert result.converged
    return np.array([(result.params[n] - x) / result.stderr[n] for n, x in truth.params.items()])


@pytest.mark.parametrize("method", FOUR)
@pytest.mark.parametrize("length", [24, 120])
@pytest.mark.parametrize("model", [BOX_JENKINS, WIENER], ids=["Box-Jenkins", "Wiener"])
def test_a_thousand_short_experiments_leave_no_bias(model, length, method):
    result = lpem.fit(model, *pieces(model, 1000, length), method=method)
    assert np.abs(misses(result, model)).max() < 3.5


@pytest.mark.parametrize("length", [20, 120])
def test_standard_errors_match_the_spread_over_records(length):
    fits = (lpem.fit(BOX_JENKINS, *pieces(BOX_JENKINS, 100, length, seed)) for seed in range(60))
    z = np.array([misses(result, BOX_JENKINS) for result in fits])
    assert np.abs(z.mean(axis=0)).max() < 0.6
    np.testing.assert_allclose(z.std(axis=0), 1, atol=0.3)


def test_a_weakly_determined_pole_comes_out_as_from_one_record():
    G1 = TF([0.3, 0.2, 0.1], [1, Param("a1", -1.1), Param("a2", 0.5)])
    G2 = TF([0.5, Param("b1", -0.2), Param("b2", 0.1)], [1, Param("p1", -0.6), Param("p2", 0.2)])
    w, v = Noise(Param("w", 0.05), COLOUR), Noise(Param("v", 0.002))
    model = WienerHammerstein(G1, CURVE, G2, w=w, v=v, offset=0)
    u = np.random.default_rng(1).standard_normal(75_000)
    y = model.simulate(u, rng=1)
    whole, cut = lpem.fit(model, u, y), lpem.fit(model, np.split(u, 300), np.split(y, 300))
    assert np.abs(misses(cut, model)).max() < 3.5
    assert cut.params["p1"] == pytest.approx(whole.params["p1"], abs=2 * whole.stderr["p1"])
    assert 0.9 < cut.stderr["p1"] / whole.stderr["p1"] < 1.5


def test_the_output_error_fit_needs_no_model_of_the_noise_colour():
    result = lpem.fit(lpem.oe(1, 1, 0), *pieces(BOX_JENKINS, 1500, 40))
    assert abs(result.model.G.den[1] + 0.8) < 3 * result.stderr["G.a1"]


def test_the_noise_variance_does_not_lose_what_the_states_absorb():
    model = linear(Noise(Param("var", 0.3)))
    result = lpem.fit(model, *pieces(model, 2000, 10))
    assert result.params["var"] == pytest.approx(0.3, rel=0.03)  # a plain fit finds 0.27


def test_noise_that_starts_at_rest_leaves_no_bias():
    model = linear(Noise(Param("var", 0.3), COLOUR, initial="zero"))
    us = list(np.random.default_rng(0).standard_normal((600, 24)))
    assert np.abs(misses(lpem.fit(model, us, model.simulate(us, rng=0)), model)).max() < 3.5


@pytest.mark.parametrize("method", [*FOUR, "auto"])
@pytest.mark.parametrize("length", [20, 120])
@pytest.mark.parametrize("nonlinear", [False, True])
def test_noise_free_experiments_are_fitted_exactly(nonlinear, length, method):
    model = Wiener(G, CURVE, w=None, v=Noise(Param("var", 0.3)), offset=0)
    model = model if nonlinear else BOX_JENKINS
    us, ys = pieces(model, 30, length, noise=False)
    result = lpem.fit(model.with_params(a=-0.6, b=0.4), us, ys, method=method)
    assert result.converged
    assert (result.params["a"], result.params["b"]) == pytest.approx((-0.8, 0.5), abs=1e-7)


@pytest.mark.parametrize("size", [0.1, 1e5])
@pytest.mark.parametrize("length", [30, 200])
def test_free_decays_keep_the_information_of_their_first_samples(length, size):
    rng = np.random.default_rng(2)
    clean = rng.normal(size=(40, 1)) * 0.8 ** np.arange(length)
    us = 1e-3 * rng.normal(size=clean.shape)
    ys = size * (clean + 0.02 * rng.normal(size=clean.shape)) + lfilter([0.5], [1, -0.8], us)
    model = linear(Noise(), TF([0.5], [1, Param("a", -0.5)]))
    result = lpem.fit(model, list(us), list(ys))
    assert result.stderr["a"] < 0.002
    assert abs(result.params["a"] + 0.8) < 3.5 * result.stderr["a"]
    np.testing.assert_allclose(np.ravel(result.initial_states) / size, clean[:, 0], atol=0.05)


@pytest.mark.parametrize("length", [40, 160])
def test_gaps_unequal_lengths_and_a_dead_time_leave_no_bias(length):
    model = linear(
        Noise(Param("var", 0.3), COLOUR), TF([0] * 12 + list(G.num_terms), [1, *G.den_terms])
    )
    rng = np.random.default_rng(3)
    us, ys = pieces(model, 500, 2 * length)
    sizes = [1, 13, 14, *rng.integers(length, 2 * length, 497)]
    us = [u[:n] for u, n in zip(us, sizes, strict=True)]
    ys = [np.where(rng.random(n) < 0.2, np.nan, y[:n]) for y, n in zip(ys, sizes, strict=True)]
    assert np.abs(misses(lpem.fit(model, us, ys), model)).max() < 3.5


def test_several_channels_leave_no_bias():
    other = TF([Param("c", 0.3)], [1, Param("p", 0.5)])
    v = [Noise(Param("var", 0.3), COLOUR), Noise(Param("var2", 0.1))]
    model = Wiener([[G], [other]], Polynomial([0, 1]), w=None, v=v, offset=0)
    assert np.abs(misses(lpem.fit(model, *pieces(model, 600, 24)), model)).max() < 3.5


def test_a_matrix_weight_equals_the_model_that_it_inverts():
    us, ys = pieces(BOX_JENKINS, 40, 24)
    stationary = np.linalg.inv(BOX_JENKINS.covariance(us[0]))
    one, other = (lpem.fit(BOX_JENKINS, us, ys, weight=W) for W in (stationary, BOX_JENKINS))
    assert one.params == pytest.approx(other.params, abs=1e-4)
    assert one.stderr == pytest.approx(other.stderr, rel=0.25)


def test_a_prefilter_leaves_no_bias():
    us, ys = pieces(BOX_JENKINS, 300, 40)
    result = lpem.fit(BOX_JENKINS, us, ys, method="oe-qpem", prefilter=([1], [1, -0.5]))
    assert np.abs(misses(result, BOX_JENKINS)).max() < 3.5


@pytest.mark.parametrize("length", [24, 120])
def test_units_order_and_workers_do_not_matter(length):
    us, ys = pieces(BOX_JENKINS, 50, length)
    model = lpem.bj(1, 0, 1, 1, 0)
    plain = lpem.fit(model, us, ys)
    assert lpem.fit(model, us, ys, workers=2).params == plain.params
    other = lpem.fit(model, [1e-5 * (u + 50) for u in us[::-1]], [1e4 * y for y in ys[::-1]])
    assert other.params["G.a1"] == pytest.approx(plain.params["G.a1"], abs=1e-4)


def test_the_true_order_is_selected():
    second = linear(Noise(0.3), TF([0.5], [1, -0.8, 0.1]))
    best = lpem.select([lpem.oe(1, n, 0) for n in (1, 2, 3)], *pieces(second, 400, 40))[0]
    assert len(best.model.G.poles) == 2


def test_the_criterion_is_that_of_dense_least_squares_on_the_halves():
    us, ys = pieces(BOX_JENKINS, 10, 20)
    starts = np.random.default_rng(4).normal(scale=1e4, size=10)  # so that the prior gives way
    ys = [y + start * 0.8 ** np.arange(20) for y, start in zip(ys, starts, strict=True)]

    def squares(rows):
        errors = np.array([y - lfilter([0.5], [1, -0.8], u) for u, y in zip(us, ys, strict=True)])
        return np.linalg.lstsq(0.8 ** np.arange(20)[rows, None], errors.T[rows], None)[1].sum()

    records = Records.of(BOX_JENKINS, as_data(us, ys), "estimate")
    stage = minimise(BOX_JENKINS, records, Loss(Criterion.OE_QPEM), np.zeros(5, dtype=bool), 1e-6)
    expected = 2 * squares(slice(20)) - squares(slice(10)) - squares(slice(10, 20))
    assert stage.solution.at.criterion == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("criterion", Criterion)
@pytest.mark.parametrize("initial", ["estimate", "zero", "periodic"])
@pytest.mark.parametrize("nonlinear", [False, True])
def test_one_call_for_all_experiments_equals_one_for_each(nonlinear, initial, criterion):
    G2 = TF([0] * 10 + [1], [1, Param("p", -0.4)])
    model = WienerHammerstein(G, CURVE, G2, w=WIENER.w, v=WIENER.v, offset=0)
    model = model if nonlinear else linear(Noise(Param("var", 0.3), TF([1, Param("c", 0.2)])))
    rng = np.random.default_rng(5)
    us = [rng.normal(size=n) for n in (300, 17, 17, 64, 1500, 1100, 90)]
    ys = [rng.normal(size=len(u)) for u in us]
    ys[0][100:103] = ys[3][60] = np.nan
    data, theta, p = as_data(us, ys), model.coordinates(), len(model.params)
    data = data.without_first(model.dead_time(initial))
    model = model.frozen(data, initial, True)
    n, starts = model.at(theta, initial).states, None
    if n:
        starts = np.zeros((len(us), n, 1 + p + n))
        starts[..., 0], starts[..., 1 + p :] = rng.normal(size=(len(us), n)), np.eye(n)
    weight = ModelWeight(model, initial, starts[..., 0].copy() if n else None)
    loss = Loss(criterion, weight if criterion is Criterion.OE_WQPEM else None)
    fused = model.evaluator(data.experiments, initial, loss, max(data.lengths))
    each = PointEvaluator(lambda x, lanes: model.at(x, initial, lanes), data.experiments, loss)
    sums = (one.sums(theta, np.eye(p), starts, None) for one in (fused, each))
    for found, expected in zip(*sums, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-9 * np.abs(expected).max())


def test_a_noise_that_began_at_rest_is_stationary_in_the_second_half_of_a_record():
    model = linear(Noise(Param("var", 0.3), COLOUR, initial="zero"))
    records = Records.of(model, as_data(*pieces(BOX_JENKINS, 10, 20)), "estimate")
    model = model.frozen(records.data, "estimate", True)
    sums = evaluator(model, records, Loss(Criterion.OL_WQPEM), PLAIN.workers).sums(
        model.coordinates(), np.empty((5, 0)), np.zeros((30, 1, 1)), None
    )
    for (_, first, end), piece, found in zip(records.spans, records.pieces, sums, strict=True):
        errors = piece.y[:, 0] - lfilter([0.5], [1, -0.8], piece.u[:, 0])
        stationary = toeplitz(0.6 ** np.arange(end - first))
        root = np.tril(stationary)
        sigma = 0.3 * (stationary / (1 - 0.6**2) if first else root @ root.T)
        expected = errors @ np.linalg.solve(sigma, errors) + np.linalg.slogdet(sigma)[1]
        assert found[0, 0] == pytest.approx(expected)
