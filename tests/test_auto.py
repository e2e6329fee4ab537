import numpy as np
import pytest
from coverage_cases import CASES

import lpem
from lpem import TF, Hammerstein, Moments, Noise, Param, Polynomial, Wiener

U = np.random.default_rng(0).standard_normal(2000)
G, F = TF([1], [1, Param("a", -0.5)]), Polynomial([0, 1, Param("c", 0.5)])


def squared_errors(case, method, records, samples=2000):
    fits = (case.fit(*case.record(seed, samples), method) for seed in range(records))
    return np.mean([(result.model.theta() - case.model.theta()) ** 2 for result in fits], axis=0)


def test_it_follows_the_mean_where_the_scores_of_the_covariance_have_heavy_tails():
    case = CASES["square law"]
    auto, mean, both = (squared_errors(case, m, 200) for m in ("auto", "oe-wqpem", "ol-wqpem"))
    assert auto < 1.15 * mean
    assert auto < 0.9 * both


def test_it_follows_the_covariance_where_the_mean_says_little():
    case = CASES["WH, coloured v"]
    auto, mean = (squared_errors(case, method, 25) for method in ("auto", "oe-wqpem"))
    assert np.mean(auto / mean) < 0.9


def test_a_wrong_noise_model_does_not_bias_it():
    # The model ties the colour of w to the pole of G, and the system does not.
    def system(w):
        return Wiener(G, Polynomial([0, 1, 0.1]), w=w, v=Noise(0.01), offset=0)

    u = np.random.default_rng(1).standard_normal(20_000)
    y, model = system(Noise(0.4, TF([1], [1, -0.8]))).simulate(u, rng=0), system(Noise(None, G))
    auto, plain = lpem.fit(model, u, y), lpem.fit(model, u, y, method="ol-wqpem")
    assert abs(plain.params["a"] + 0.5) > 8 * plain.stderr["a"]
    assert abs(auto.params["a"] + 0.5) < 3 * auto.stderr["a"] < 0.03


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (Hammerstein(F, G, v=Noise(0.1), offset=0), "oe-qpem"),
        (Hammerstein(F, G, v=Noise(0.1, TF([1], [1, Param("d", -0.5)])), offset=0), "ol-wqpem"),
        (Wiener(G, F, w=Noise(0.3), v=Noise(0.1), offset=0), "ol-wqpem+oe-wqpem"),
        (
            Moments(lambda u, p: p["a"] * u, lambda u, p: p["r"], [Param("a", 1), Param("r", 1)]),
            "ol-wqpem",
        ),
    ],
)
def test_it_does_no_more_than_the_model_needs(model, method):
    assert lpem.fit(model, U, model.simulate(U, rng=0)).method == method


def test_a_long_record_with_a_wrong_noise_model_gives_its_noise_from_all_the_data():
    case = CASES["WH, w wrong"]
    u, y = case.record(0, 40_000)
    result = case.fit(u, y)
    assert result.estimate.stages[0].partial
    for name in ("G1.a1", "G2.a1", "f.x0"):
        assert abs(result.params[name] - case.model.params[name]) < 4 * result.stderr[name] < 0.05
    # With a tolerance of its own, a fit runs its first stage on all the data.
    whole = lpem.fit(case.model, u, y, initial="zero", tolerance=1e-2)
    assert not whole.estimate.stages[0].partial
    for name in (name for name in whole.params if name.startswith(("w.", "v."))):
        assert result.params[name] == pytest.approx(whole.params[name], abs=whole.stderr[name])
        assert result.stderr[name] == pytest.approx(whole.stderr[name], rel=0.2)
