"""Integrating and unstable plants are ordinary models wherever the predictor is stable."""

import numpy as np
import pytest
from engineers import binary, closed_loop, lag, noise
from hypothesis import given, settings
from hypothesis import strategies as st

import lpem
from lpem import TF, Hammerstein, Noise, Polynomial, Saturation, Sigmoid, Wiener, fit


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0.9, 1.4), st.sampled_from([0, -0.5, 0.4]), st.booleans(), st.integers(0, 99))
def test_any_pole_is_found_under_feedback(pole, c, gaps, seed):
    u, y, _ = closed_loop(pole, c, seed=seed)
    y[5::23] = np.nan if gaps else y[5::23]
    result = fit(lpem.armax(1, 1, 1) if c else lpem.arx(1, 1), u, y)
    assert result.stderr["G.a1"] < 0.02
    assert abs(result.params["G.a1"] + pole) < 4 * result.stderr["G.a1"]


@pytest.mark.parametrize(("model", "c"), [(lpem.arx(1, 1), 0), (lpem.armax(1, 1, 1), 0.5)])
def test_an_unstable_model_predicts_forecasts_saves_and_exports(model, c, tmp_path):
    u, y, e = closed_loop(1.15, c)
    fit(model, u, y).save(tmp_path / "model.json")
    model = lpem.load(tmp_path / "model.json").model
    assert (y - model.predict(u, y))[20:] == pytest.approx(e[20:], abs=0.01)
    assert lpem.Predictor(model).update(u, y)[0][20:] == pytest.approx((y - e)[20:], abs=0.01)
    mean, var = model.forecast(u[:900], y[:900], u[900:903])
    impulse = np.array([1, 1.15 + c, 1.15 * (1.15 + c)])
    assert var == pytest.approx(0.03**2 * np.cumsum(impulse**2), rel=0.15)
    assert (np.abs(y[900:903] - mean) < 4 * np.sqrt(var)).all()
    assert model.G.to_scipy().poles == pytest.approx([1.15], abs=0.02)


@pytest.mark.parametrize(
    "model",
    [
        lpem.oe(1, 1),
        lpem.bj(1, 1, 1, 1),
        Hammerstein(Polynomial.free(2), TF.free(1, 1, 1)),
        Wiener(TF.free(1, 1, 1), Sigmoid(), w=Noise()),
    ],
)
def test_a_model_whose_predictor_would_be_unstable_says_so(model):
    with pytest.raises(ValueError, match=r"unstable plant, with a pole of size 1\.1.*arx or armax"):
        fit(model, *closed_loop(1.15)[:2])


def test_the_simulation_of_an_unstable_model_is_not_scored():
    u, y, _ = closed_loop(1.15)
    result = fit(lpem.arx(1, 1), u, y)
    with pytest.raises(ValueError, match="compare with steps=1"):
        result.compare(u, y)
    assert result.compare(u, y, steps=1).rmse == pytest.approx(0.03, rel=0.05)


def motor(u):
    """The angle of a shaft whose speed follows u."""
    return 0.05 * np.cumsum(lag(np.r_[0, u], 8)[1:])


@pytest.mark.parametrize(
    "model",
    [
        lpem.oe(2, 2),
        lpem.armax(2, 2, 2),
        lpem.bj(2, 1, 1, 2),
        Hammerstein(Saturation(), TF.free(2, 2, 1)),
        Wiener(TF.free(2, 2, 1), Polynomial.free(2), w=Noise()),
    ],
)
@pytest.mark.parametrize("level", [0, 500])
def test_an_integrator_simulates_its_record_and_follows_another(model, level, tmp_path):
    u, other = binary(60, 30), binary(60, 30, 1)
    x = level + motor(u)
    y = x + noise(0.02, len(u))
    fit(model, u, y).save(tmp_path / "model.json")
    result = lpem.load(tmp_path / "model.json")
    assert result.model.simulate(u, noise=False) == pytest.approx(x, abs=0.03)
    assert result.model.forecast(u[:1500], y[:1500], u[1500:])[0] == pytest.approx(
        x[1500:], abs=0.1
    )
    assert result.compare(other, level - 4 + motor(other)).rmse < 0.05
