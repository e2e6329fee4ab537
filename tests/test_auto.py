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


def test_a_long_record_with_a_wrong_noise_model_gives_the_noise_of_a_thorough_fit():
    case = CASES["WH, w wrong"]
    u, y = case.record(0, 40_000)
    result = case.fit(u, y)
    for name in ("G1.a1", "G2.a1", "f.x0"):
        assert abs(result.params[name] - case.model.params[name]) < 4 * result.stderr[name] < 0.05
    whole = lpem.fit(case.model, u, y, initial="zero", tolerance=1e-2)
    assert "of the samples" not in whole.message
    for name in (name for name in whole.params if name.startswith(("w.", "v."))):
        assert result.params[name] == pytest.approx(whole.params[name], abs=whole.stderr[name])
        assert result.stderr[name] == pytest.approx(whole.stderr[name], rel=0.2)


@pytest.mark.parametrize("den", [[1], [1, -0.8], [1, -1.3, 0.6]])
def test_auto_finds_the_order_of_the_process_noise(den):
    u, G = np.random.default_rng(3).standard_normal(6000), TF([0.6], [1, -0.5])
    system = lpem.Wiener(G, lpem.Sigmoid(3, 2, 0), w=Noise(0.03, TF([1], den)), v=Noise(0.005))
    result = lpem.fit(
        lpem.Wiener(TF.free(1, 1), lpem.Sigmoid(), w="auto"), u, system.simulate(u, rng=0)
    )
    assert (
        result.model.w.H.den == pytest.approx(den, abs=0.08)
        if len(den) > 1
        else result.model.w.white
    )


@pytest.mark.parametrize(("num", "den"), [([1], [1, -0.9]), ([1, 0.8], [1]), ([1, 0.6], [1, -0.7])])
def test_auto_finds_the_orders_of_the_measurement_noise(num, den):
    u, f = np.random.default_rng(3).standard_normal(4000), lpem.Polynomial([0, 1, 0.3])
    y = lpem.Hammerstein(f, TF([0.6], [1, -0.5]), v=Noise(0.01, TF(num, den))).simulate(u, rng=0)
    result = lpem.fit(lpem.Hammerstein(lpem.Polynomial.free(2), TF.free(1, 1), v="auto"), u, y)
    assert result.params["v.var"] == pytest.approx(0.01, rel=0.08)
    assert (len(result.model.v.H.num), len(result.model.v.H.den)) == (len(num), len(den))
    assert "whiteness" not in result.diagnose(level=0.01).failed


@pytest.mark.parametrize("w", [Noise(), Noise.free(nd=2), "auto"])
@pytest.mark.parametrize("f", [lpem.Sigmoid(), lpem.Spline.free(9)])
def test_a_clean_sensor_behind_low_pass_filters_gives_the_noise_free_response(f, w):
    """The errors' spectrum spans 90 dB, and the noise before f is as strong as the signal."""
    G1, G2 = TF([0.1], [1, -0.9]), TF([0.01, 0.02, 0.01], [1, -1.75, 0.79])
    noise = Noise(4e-4, TF([1], [1, -1.7, 0.76]))
    system = lpem.WienerHammerstein(G1, lpem.Sigmoid(2, 6, 0), G2, w=noise, v=Noise(1e-10))
    u = np.random.default_rng(0).standard_normal(20_000)
    model = lpem.WienerHammerstein(TF.free(1, 1), f, TF.free(3, 2), w=w)
    result = lpem.fit(model, u, system.simulate(u, rng=0))
    clean = system.simulate(u, noise=False)
    assert result.compare(u, clean, process_noise=False).fit_percent > 95
    assert result.params["v.var"] < 1e-8
