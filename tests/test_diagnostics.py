import numpy as np
import pytest
from coverage_cases import CASES, WRONG_MODELS
from scipy.signal import lfilter

import lpem
from lpem import TF, Hammerstein, Noise, Param, Polynomial

U, E = np.random.default_rng(0).standard_normal((2, 2000))
Y = lfilter([0, 0, 1, 0.5], [1, -1.2, 0.5], U) + lfilter([1], [1, -1.2, 0.5], 0.3 * E)


@pytest.mark.parametrize(("name", "records"), [("square law", 100), ("WH, Laplace v", 30)])
def test_a_right_model_is_seldom_rejected(name, records):
    case = CASES[name]
    found = [case.fit(*case.record(seed), "ol-wqpem").diagnose() for seed in range(records)]
    for test in ("whiteness", "input", "gradient", "variance", "feedback"):
        pvalues = np.array([one[test].pvalue for one in found])
        assert np.mean(pvalues < 0.05) <= 0.17
        assert 0.33 < pvalues.mean() < 0.67
    assert all(one["forgetting"].passed for one in found)


@pytest.mark.parametrize(
    ("name", "tests"), [("order too low", {"input", "gradient"}), ("w ignored", {"variance"})]
)
def test_a_wrong_model_is_caught(name, tests):
    case = WRONG_MODELS[name]
    assert tests <= set(case.fit(*case.record(0)).diagnose(level=0.001).failed)


def test_a_missing_noise_model_fails_whiteness_alone():
    found = lpem.fit(lpem.oe(2, 2, nk=2), U, Y).diagnose(level=0.001)
    assert found.failed == ("whiteness",)
    assert "FAILED" in str(found)


def test_feedback_is_found_although_the_model_is_right():
    y = lfilter([0, 1], [1, -0.7, 0.3], U) + lfilter([1], [1, -0.7, 0.3], E)
    u = U - 0.3 * np.append(0, y[:-1])
    assert lpem.fit(lpem.arx(1, 1), u, y).diagnose(level=0.001).failed == ("feedback",)


def test_a_noise_zero_on_the_unit_circle_is_not_forgotten():
    v = Noise(1.0, TF([1, -1]))
    model = Hammerstein(Polynomial([0, 1]), TF([Param("b", 1.0)]), v=v, offset=0)
    assert not lpem.fit(model, U, model.simulate(U, rng=0)).diagnose()["forgetting"].passed


def test_gaps_experiments_and_channels_are_taken():
    y = np.column_stack([Y, lfilter([0, 1], [1, -0.5], U) + E[::-1]])
    y[100:120, 0] = np.nan
    result = lpem.fit(lpem.armax(2, 3, 0), [U[:900], U[900:]], [y[:900], y[900:]])
    assert np.isfinite(result.cov).all()
    assert result.diagnose()["input"].pvalue > 0.001


def test_a_time_series_gets_the_tests_that_need_no_input():
    result = lpem.fit(lpem.arx(1, 0), None, lfilter([1], [1, -0.5], E))
    assert set(result.diagnose()) == {"whiteness", "gradient", "forgetting"}


def test_the_deviance_is_that_of_the_gaussian_density():
    result = lpem.fit(lpem.arx(2, 2, nk=2), U, Y, initial="zero")
    e, var = result.model.innovations(U, Y)
    deviance = np.sum(e**2 / var + np.log(2 * np.pi * var))
    assert result.bic == pytest.approx(deviance + 6 * np.log(2000))
    assert result.aic == pytest.approx(deviance + 12)


def test_select_finds_orders_delay_and_noise_model():
    models = [lpem.arx(na, nb, nk) for na in (1, 2, 3) for nb in (1, 2, 3) for nk in (1, 2)]
    results = lpem.select([lpem.oe(2, 2, 2), *models], U, Y)
    assert list(results[0].params) == list(lpem.fit(lpem.arx(2, 2, 2), U, Y).params)
    assert [r.bic for r in results] == sorted(r.bic for r in results)


def test_select_leaves_out_what_cannot_be_fitted():
    with pytest.warns(UserWarning, match=r"models\[1\] is left out"):
        assert len(lpem.select([lpem.arx(1, 1), lpem.arx(1, 1, nk=500)], U[:400], Y[:400])) == 1
    with pytest.raises(ValueError, match="empty"):
        lpem.select([], U, Y)
    with pytest.raises(TypeError, match="list of models"):
        lpem.select(lpem.arx(1, 1), U, Y)
