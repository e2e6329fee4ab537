"""Overload codes and gross outliers are set aside and listed; heavy tails are not."""

import numpy as np
import pytest
from engineers import binary, lag, noise, static_gain
from hypothesis import given, settings
from hypothesis import strategies as st
from square_law import square_law

import lpem
from lpem import TF, Hammerstein, Noise, Sigmoid, Spline, Wiener, fit

U = noise(1.0, 1500)
G, CURVE, V = TF([0, 0.4, 0.2], [1, -1.2, 0.5]), Sigmoid(3, 1, 0.2), Noise(0.01)
LINEAR = Hammerstein(lpem.Polynomial([0, 1]), G, v=V)
PAIRS = {
    "arx": (LINEAR, lpem.arx(4, 4)),
    "armax": (LINEAR, lpem.armax(2, 2, 2)),
    "oe": (LINEAR, lpem.oe(2, 2)),
    "hammerstein": (Hammerstein(CURVE, G, v=V), Hammerstein(Spline.free(6), TF.free(2, 2, 1))),
    "wiener": (
        Wiener(G, CURVE, w=Noise(0.05), v=V),
        Wiener(TF.free(2, 2, 1), Sigmoid(), w=Noise()),
    ),
}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(PAIRS)),
    st.sampled_from(["auto", "oe-qpem", "ol-wqpem"]),
    st.sets(st.integers(0, len(U) - 1), min_size=1, max_size=8),
    st.sampled_from([9.9e37, -9999, 32767, 40]),
)
def test_codes_give_the_fit_without_those_samples(name, method, places, code):
    truth, model = PAIRS[name]
    y, places = truth.simulate(U, rng=1), sorted(places)
    spoilt, gapped = y.copy(), y.copy()
    spoilt[places], gapped[places] = code, np.nan
    result = fit(model, U, spoilt, method=method)
    assert result.outliers[0].tolist() == places
    assert result.params == pytest.approx(fit(model, U, gapped, method=method).params)


def test_a_glitch_within_the_range_of_y_is_found_by_the_model():
    u = binary(60, 30)
    y = lag(u, 10, 2) + noise(0.01, len(u))
    y[[405, 1200]] = np.median(y) + 0.7
    result = fit(lpem.oe(1, 1), u, y)
    assert result.outliers[0].tolist() == [405, 1200]
    assert result.params["v.var"] == pytest.approx(1e-4, rel=0.1)


def test_outliers_are_listed_by_experiment_summarised_and_saved(tmp_path):
    us = [U[:700], U[700:]]
    ys = LINEAR.simulate(us, rng=0)
    ys[1][33] = -9999
    result = fit(lpem.oe(2, 2), us, ys)
    result.save(tmp_path / "model.json")
    for one in result, lpem.load(tmp_path / "model.json"):
        assert [own.tolist() for own in one.outliers] == [[], [33]]
        assert "Outliers set aside: 1, at 33 of experiment 1." in one.summary()


@pytest.mark.parametrize("seed", range(10))
def test_the_heavy_tails_of_a_square_law_are_no_outliers(seed):
    u = noise(1.0, 1000, seed)
    y = square_law().with_params(theta=0.9).simulate(u, rng=seed)
    assert not len(fit(square_law(), u, y, initial="zero").outliers[0])


@pytest.mark.parametrize("baseline", [0, 1e-3])
def test_a_pulse_and_its_response_are_no_outliers(baseline):
    u = noise(baseline, 600)
    u[100] = 1000
    result = fit(lpem.oe(1, 1), u, lag(u, 3, 2) + noise(0.5, 600, 1))
    assert not len(result.outliers[0])
    assert static_gain(result) == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("code", [-9999, 9.9e37])
@pytest.mark.parametrize("in_both", [False, True])
def test_a_code_in_the_input_is_refused_with_its_place(code, in_both):
    u, y = U.copy(), LINEAR.simulate(U, rng=0)
    u[[700, 900]] = code
    y[[700, 900]] = code if in_both else y[[700, 900]]
    with pytest.raises(ValueError, match=r"u is .* at sample 700, .*\(2 such samples\)"):
        fit(lpem.oe(2, 2), u, y)


@pytest.mark.parametrize("name", ["oe", "hammerstein", "wiener"])
def test_hubers_loss_resists_heavy_tails_and_costs_little_without_them(name):
    truth, model = PAIRS[name]
    y, rng = truth.simulate(U, rng=1), np.random.default_rng(5)
    spiky = y + (rng.random(len(y)) < 0.1) * rng.standard_t(3, len(y))
    plain, clean, robust = fit(model, U, y), *(fit(model, U, x, loss="huber") for x in (y, spiky))
    assert clean.stderr["G.a1"] == pytest.approx(plain.stderr["G.a1"], rel=0.2)
    assert robust.stderr["G.a1"] < min(
        1.6 * plain.stderr["G.a1"], fit(model, U, spiky).stderr["G.a1"]
    )
    assert abs(robust.params["G.a1"] + 1.2) < 3.5 * robust.stderr["G.a1"]


def test_hubers_loss_gives_scipys_estimate():
    from scipy.optimize import least_squares

    y = 2 * U + np.random.default_rng(0).standard_t(3, len(U))
    result = fit(lpem.oe(1, 0, 0, offset=0), U, y, loss="huber")
    scale = 1.345 * np.median(np.abs(y - result.params["G.b0"] * U)) / 0.6745
    found = least_squares(lambda b: y - b * U, [1.0], loss="huber", f_scale=scale).x[0]
    assert result.params["G.b0"] == pytest.approx(found, abs=0.05 * result.stderr["G.b0"])
