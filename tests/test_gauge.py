import numpy as np
import pytest
from scipy.signal import freqz, lfilter

from lpem import (
    TF,
    DeadZone,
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
    fit,
)
from lpem.data.signals import as_data
from lpem.models.records import Records

U = np.random.default_rng(0).standard_normal(200)
DATA = as_data(U, U)


def free(name, *values):
    return [Param(f"{name}{k}", value) for k, value in enumerate(values)]


def G(name):
    return TF(free(f"{name}.b", -2.0, -0.7), [1, *free(f"{name}.a", -0.5)])


def cubic(name):
    return Polynomial(free(name, 0.3, 1.5, -0.2, 0.1))


def noises():
    return {"w": Noise(Param("w", 0.4)), "v": Noise(Param("v", 0.1)), "offset": Param("c", 0.2)}


THETA = Param("theta", 0.5, bounds=(0, 1))
SHARED = TF([Param("b", 3.0)], [1, -THETA])
FIXED = TF([1, 0.5], [1, -THETA])
ABC = Param("f.a", 2.0), Param("f.b", 0.7), Param("f.c", 0.4)
# Each model with its number of freedoms.
MODELS = {
    "cubic wiener": (Wiener(G("G"), cubic("f"), **noises()), 2),
    "sigmoid wh": (
        WienerHammerstein(G("G"), Sigmoid(*free("f", 2, -1, 0.3)), G("H"), **noises()),
        2,
    ),
    "saturation wh": (
        WienerHammerstein(G("G"), Saturation(*free("f", -1, 2)), G("H"), **noises()),
        1,
    ),
    "dead zone wiener": (Wiener(G("G"), DeadZone(*free("f", -1, 2)), **noises()), 0),
    "square wh": (WienerHammerstein(G("G"), Polynomial([0, 0, 1]), G("H"), **noises()), 1),
    "hammerstein": (Hammerstein(cubic("f"), G("G"), v=Noise(0.1), offset=Param("c", 1)), 2),
    "hw": (HammersteinWiener(cubic("g"), G("G"), cubic("f"), **noises()), 4),
    "hw, fixed gain": (HammersteinWiener(cubic("g"), FIXED, cubic("f"), **noises()), 3),
    "fixed w": (Wiener(G("G"), cubic("f"), w=Noise(0.3), v=Noise(0.1), offset=0), 0),
    "w through G": (Wiener(SHARED, cubic("f"), w=Noise(0.3, SHARED), v=Noise(0.1), offset=0), 1),
    "fixed function": (Wiener(G("G"), Function(np.tanh), **noises()), 0),
    "free function": (
        WienerHammerstein(
            G("G"),
            Function(lambda x, a, b, c: a * np.tanh(b * (x - c)), **{p.name[-1]: p for p in ABC}),
            G("H"),
            **noises(),
        ),
        2,
    ),
    "absolute value": (WienerHammerstein(G("G"), Function(np.abs), G("H"), **noises()), 1),
    "noise gain": (
        Wiener(
            FIXED, Sigmoid(1, 1, 0), w=None, v=Noise(Param("v", 2), TF(free("h", 2, 5))), offset=0
        ),
        1,
    ),
    "two by two": (
        Wiener(
            [[G("A"), G("B")], [G("C"), G("D")]],
            [cubic("f"), cubic("g")],
            w=Noise([[Param("p", 1), Param("q", 0.3)], [Param("q", 0.3), Param("r", 2)]]),
            v=[Noise(0.1), Noise(0.2)],
            offset=[0, 0],
        ),
        2,
    ),
}


def data_for(model):
    u = U if model.nu == 1 else np.column_stack([U, U[::-1]])
    return u, as_data(u, u)


def reported(model, data=DATA, initial="zero"):
    searched = np.ones(len(model.parameters), dtype=bool)
    return model.canonical(searched).reported(Records.known(data, initial))


@pytest.mark.parametrize("initial", ["zero", "periodic", "estimate"])
@pytest.mark.parametrize("name", MODELS)
def test_normalising_keeps_mean_and_covariance(name, initial):
    model = MODELS[name][0]
    u, data = data_for(model)
    pinned = reported(model, data, initial).model
    for moment in ("mean", "covariance"):
        before, after = (getattr(m, moment)(u[:40], initial=initial) for m in (model, pinned))
        np.testing.assert_allclose(after, before, atol=1e-6 * np.abs(before).max())


@pytest.mark.parametrize("name", MODELS)
def test_null_directions_are_all_found_and_leave_the_mean_alone(name):
    model, count = MODELS[name]
    _, data = data_for(model)
    model = reported(model, data, "periodic").model
    again = reported(model, data, "periodic")
    assert len(again.pinned) == count
    np.testing.assert_allclose(again.model.theta(), model.theta(), atol=1e-9)
    if count:
        # Pinning a pinned model projects along the null directions.
        N = np.eye(len(model.parameters)) - again.jacobian()
        assert np.linalg.matrix_rank(N, 1e-4) == count
        np.testing.assert_allclose(N @ N, N, atol=1e-5)
        every = model.at(model.coordinates(), "periodic", np.eye(len(N)))
        lanes = every.mean(data.experiments[0]).lanes
        assert np.abs(lanes @ N).max() <= 1e-6 * (np.abs(lanes) @ np.abs(N)).max()


def test_pins_are_unit_spread_unit_peak_and_positive_signs():
    start = MODELS["sigmoid wh"][0]
    model = fit(start, U, start.simulate(U, rng=0), initial="zero").model
    assert lfilter(model.G1.num, model.G1.den, U).std() == pytest.approx(1)
    assert np.abs(freqz(model.G2.num, model.G2.den)[1]).max() == pytest.approx(1)
    assert min(model.G1.num.sum(), model.G2.num.sum(), model.f.k) > 0


def test_shared_constant_goes_to_the_offset():
    model = reported(MODELS["cubic wiener"][0]).model
    assert (model.params["f0"], model.params["c"]) == pytest.approx((0, 0.5))


def test_free_noise_zeros_end_inside_the_unit_circle():
    model = reported(MODELS["noise gain"][0]).model
    np.testing.assert_allclose(model.v.H.num, [1, 0.4])
    assert model.v.var == pytest.approx(50)


def test_a_pin_never_leaves_the_bounds():
    model = Wiener(TF([Param("b", 5, bounds=(4, 6))]), cubic("f"), w=None, offset=0)
    found = reported(model)
    assert (found.model.params, found.pinned) == (model.params, ())


def test_only_knots_left_to_the_fit_are_moved():
    knots, values = np.linspace(-9, 9, 4), free("f", 0, 1, 3, 2)
    for spline, moves in (Spline(knots, values), False), (Spline(None, values).placed(knots), True):
        model = Wiener(G("G"), spline, w=None, v=Noise(1), offset=0)
        pinned = reported(model).model
        assert np.array_equal(pinned.f.knots, knots) != moves
        np.testing.assert_allclose(pinned.mean(U), model.mean(U), atol=1e-7)


@pytest.mark.parametrize(
    "name", ["cubic wiener", "saturation wh", "hammerstein", "hw", "square wh"]
)
def test_a_centred_model_has_the_same_mean_and_a_way_back(name):
    model, data = MODELS[name][0], as_data(U + 5, U + 100)
    near = model.centred(data, "periodic")
    plain, (shifted,) = near.in_plain_terms(data)
    assert (abs(shifted.u.mean()) < 1e-9) == (name != "square wh")
    expected = model.mean(U + 5, initial="periodic")
    np.testing.assert_allclose(near.mean(U + 5, initial="periodic"), expected, rtol=1e-6)
    np.testing.assert_allclose(plain.mean(shifted.u, initial="periodic"), expected, rtol=1e-6)
    np.testing.assert_allclose(
        near.centred(as_data(0 * U, U), "periodic").theta(), model.theta(), atol=1e-8
    )
    back = reported(near, data, "periodic").model
    np.testing.assert_allclose(back.mean(U + 5, initial="periodic"), expected, rtol=1e-6)
