"""What goes wrong for users of estimation tools, over models and methods."""

import _thread
import functools
import pickle

import numpy as np
import pytest
from scipy.signal import lfilter

import lpem
from lpem import TF, Noise, Param, Polynomial, Sigmoid

METHODS = ["oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem", "auto"]
POLE = 0.7


def _g():
    return TF([0.6, 0.3], [1, -POLE])


#: Name → the system, the model to fit, and the name of the coefficient that is −POLE.
CASES = {
    "wiener": lambda: (
        lpem.Wiener(_g(), Sigmoid(3, 1.5, 0), w=Noise(0.05), v=Noise(0.01), offset=0),
        lpem.Wiener(TF.free(2, 1), Sigmoid(), w=Noise()),
        "G.a1",
    ),
    "hammerstein": lambda: (
        lpem.Hammerstein(Polynomial([0, 1, 0.3]), _g(), v=Noise(0.02), offset=0),
        lpem.Hammerstein(Polynomial.free(2), TF.free(2, 1)),
        "G.a1",
    ),
    "wh": lambda: (
        lpem.WienerHammerstein(
            _g(), Polynomial([0, 1, 0.3]), TF([1], [1, 0.4]), w=Noise(0.05), v=Noise(0.05), offset=0
        ),
        lpem.WienerHammerstein(TF.free(2, 1), Polynomial.free(2), TF.free(1, 1), w=Noise()),
        "G1.a1",
    ),
    "hw": lambda: (
        lpem.HammersteinWiener(
            Polynomial([0, 1, 0.3]),
            _g(),
            Sigmoid(6, 0.8, 0),
            w=Noise(0.05),
            v=Noise(0.01),
            offset=0,
        ),
        lpem.HammersteinWiener(Polynomial.free(2), TF.free(2, 1), Sigmoid(), w=Noise()),
        "G.a1",
    ),
    "bj": lambda: (
        lpem.Hammerstein(Polynomial([0, 1]), _g(), v=Noise(0.02, TF([1], [1, -0.5])), offset=0),
        lpem.bj(2, 0, 1, 1, nk=0),
        None,
    ),
}
every_model = pytest.mark.parametrize("case", CASES)
every_method = pytest.mark.parametrize("method", METHODS)


@functools.cache
def record(case, noise=True):
    """A record that starts mid-run."""
    truth, model, _ = CASES[case]()
    u = np.random.default_rng(1).normal(size=1100)
    return model, u[100:], truth.simulate(u, rng=1, noise=noise)[100:]


@functools.cache
def fitted(case, method):
    return lpem.fit(*record(case), method=method)


def pole(result):
    model = result.model
    return float((model.G1 if isinstance(model, lpem.WienerHammerstein) else model.G).poles[0].real)


@every_model
@every_method
def test_a_record_that_starts_mid_run_is_fitted_from_nothing(case, method):
    result = fitted(case, method)
    assert result.converged
    assert pole(result) == pytest.approx(POLE, abs=0.03)
    assert np.isfinite(list(result.params.values())).all()


@every_model
@every_method
@pytest.mark.parametrize(("ku", "ky"), [(1e-6, 1e6), (1e6, 1e-6)])
def test_other_units_give_the_same_poles_and_fit(case, method, ku, ky):
    model, u, y = record(case)
    result, plain = lpem.fit(model, ku * u, ky * y, method=method), fitted(case, method)
    assert result.converged
    assert pole(result) == pytest.approx(pole(plain), abs=1e-4)
    percent = result.compare(ku * u, ky * y).fit_percent
    assert percent == pytest.approx(plain.compare(u, y).fit_percent, abs=0.01)


@every_model
@every_method
def test_an_operating_point_gives_the_same_dynamics(case, method):
    model, u, y = record(case)
    result, plain = lpem.fit(model, u + 50, y + 1000, method=method), fitted(case, method)
    assert result.converged
    assert pole(result) == pytest.approx(pole(plain), abs=1e-3)
    assert result.compare(u + 50, y + 1000).rmse == pytest.approx(plain.compare(u, y).rmse, 1e-2)


@every_model
@every_method
def test_missing_outputs_are_skipped(case, method):
    model, u, y = record(case)
    y = np.where(np.random.default_rng(2).random(len(y)) < 0.2, np.nan, y)
    y[:3] = np.nan
    result = lpem.fit(model, u, y, method=method)
    assert result.converged
    assert pole(result) == pytest.approx(POLE, abs=0.03)
    np.testing.assert_array_equal(np.isnan(result.residuals), np.isnan(y))


@every_model
@every_method
def test_noise_free_data_give_the_exact_model(case, method):
    model, u, y = record(case, noise=False)
    result = lpem.fit(model, u, y, method=method)
    assert result.converged
    assert pole(result) == pytest.approx(POLE, abs=1e-7)
    assert result.compare(u, y).rmse < 1e-7
    assert result.compare(u, y, process_noise=False).rmse < 1e-6
    assert result.method.upper() in result.summary()


@every_method
@pytest.mark.parametrize("f", [lpem.DeadZone(-0.4, 0.5), lpem.Saturation(-0.6, 0.9)])
def test_noise_free_data_give_the_exact_corners(f, method):
    u = np.random.default_rng(0).normal(size=200)
    model = lpem.Wiener(TF.free(1, 1, nk=1), type(f)(), w=Noise())
    result = lpem.fit(model, u, f(lfilter([0, 1], [1, -POLE], u)), method=method)
    assert result.converged
    assert pole(result) == pytest.approx(POLE, abs=1e-7)


@every_model
@every_method
def test_no_state_leaks_between_experiments_of_unequal_length(case, method):
    model, u, y = record(case)
    pieces = [slice(600, 1000), slice(0, 37), slice(50, 580)]
    results = [
        lpem.fit(model, [u[p] for p in order], [y[p] for p in order], method=method)
        for order in (pieces, pieces[::-1])
    ]
    assert pole(results[0]) == pytest.approx(
        pole(results[1]), abs=5e-4 if method == "auto" else 1e-4
    )
    assert pole(results[0]) == pytest.approx(POLE, abs=0.03)
    assert [len(r) for r in results[0].residuals] == [400, 37, 530]
    assert len(results[0].initial_states) == 3


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "dressed",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(np.float32),
        lambda x: x[:, None],
        lambda x: x.tolist(),
        lambda x: pytest.importorskip("pandas").Series(x, index=np.arange(len(x))[::-1]),
        _read_only,
        lambda x: np.repeat(x, 2)[::2],
        lambda x: np.asfortranarray(np.column_stack([x, x]))[:, :1],
    ],
)
@every_model
def test_type_and_layout_of_the_arrays_do_not_matter(case, dressed):
    model, *signals = record(case)
    u, y = (np.round(2000 * x) for x in signals)
    given = dressed(u), dressed(y)
    assert lpem.fit(model, *given).params == lpem.fit(model, u, y).params
    np.testing.assert_array_equal(np.ravel(given[1]), np.round(2000 * signals[1]))


def _with(x, index, value):
    x = x.copy()
    x[index] = value
    return x


@every_model
@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        (lambda u, y: (_with(u, 7, np.nan), y), r"u\[7\] is nan"),
        (lambda u, y: (u, _with(y, 9, np.inf)), r"y\[9\] is inf"),
        (lambda u, y: (u[None], y[None]), "transpose"),
        (lambda u, y: (u, y[:-2]), "1000 samples but y has 998"),
        (lambda u, y: (u[:4], y[:4]), r"has \d+ parameters but y has only 4 samples"),
        (lambda u, y: (0 * u + 3, y), "u is constant"),
        (lambda u, y: (u, 0 * y + 3), "y is constant"),
        (lambda u, y: (u, np.nan * y), "no observed sample"),
        (lambda u, y: (u, None), "y is None"),
        (lambda u, y: (u, 1e200 * y), "y has values of size .* change its unit"),
    ],
)
def test_bad_data_get_an_error_that_names_the_cause(case, spoiled, message):
    model, u, y = record(case)
    with pytest.raises(ValueError, match=message):
        lpem.fit(model, *spoiled(u, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metod": "auto"}, "unknown option 'metod'.*method, initial"),
        ({"method": "oe"}, "unknown method 'oe'.*'ol-wqpem'"),
        ({"initial": "zeros"}, "unknown initial.*'periodic'"),
        ({"solver": "bfgs"}, "unknown solver.*'quasi-newton'"),
        ({"regularization": {"G.a9": 1}}, "unknown parameter 'G.a9'.*'G.a1'"),
        ({"regularization": -1}, "regularization.*negative"),
        ({"max_iter": -1}, "max_iter is -1"),
        ({"tolerance": 0}, "tolerance is 0"),
        ({"workers": 0}, "workers is 0"),
        ({"executor": 2}, "executor must be"),
        ({"progress": "yes"}, "progress must be"),
        ({"weight": np.eye(3)}, r"weight has shape \(3, 3\)"),
        ({"weight": np.eye(1), "method": "ol-qpem"}, "weight belongs to"),
        ({"prefilter": ([1], [1, -2])}, "prefilter.*stable"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lpem.fit(*record("hammerstein"), **options)


@every_method
@pytest.mark.parametrize("guess", [None, -1.3])
def test_a_slow_pole_is_found_also_from_an_unstable_guess(method, guess):
    rng = np.random.default_rng(3)
    u = rng.normal(size=6000)
    x = lfilter([0.05], [1, -0.999], u)
    y = x + 0.1 * x**2 + 0.05 * rng.normal(size=len(u))
    G = TF([Param("b")], [1, Param("a", guess)])
    result = lpem.fit(lpem.Wiener(G, Polynomial.free(2), w=None), u[1000:], y[1000:], method=method)
    assert result.converged
    assert result.params["a"] == pytest.approx(-0.999, abs=2e-5)


@pytest.mark.parametrize("seed", range(7))
def test_a_slow_pole_is_found_in_a_short_record_that_starts_in_a_saturation(seed):
    truth = lpem.Wiener(TF([0.03], [1, -0.999]), Sigmoid(2, 2, 0.1), w=Noise(0.05), v=Noise(0.002))
    u = np.random.default_rng(seed).standard_normal(1500)
    y, mean = truth.simulate(u, rng=seed)[1000:], truth.mean(u)[1000:]
    result = lpem.fit(lpem.Wiener(TF.free(1, 1), Sigmoid(), w=Noise()), u[1000:], y)
    assert result.converged
    assert 0.99 < pole(result) < 1
    assert np.mean(result.residuals**2) < 1.05 * np.mean((y - mean) ** 2)


@pytest.mark.parametrize("method", ["oe-qpem", "ol-wqpem"])
def test_a_pole_that_the_data_put_at_one_is_a_minimum_unless_they_put_it_beyond(method):
    rng = np.random.default_rng(8)
    u, v = rng.normal(size=(2, 300))
    model = lpem.Hammerstein(
        Polynomial([0, 1]), TF([Param("b", 1)], [1, Param("a", -0.999)]), offset=0
    )
    near, beyond = (lfilter([1], [1, -p], u) + v for p in (1.0003, 1.002))
    result = lpem.fit(model, u, near, method=method, initial="zero")
    assert result.converged and "integrator" in result.message
    total = np.cumsum(u)
    assert result.params["b"] == pytest.approx(total @ near / (total @ total), rel=1e-3)
    with pytest.warns(lpem.ConvergenceWarning):
        lpem.fit(model, u, beyond, method=method, initial="zero")


@every_model
@every_method
def test_a_prediction_does_not_see_later_outputs_and_a_forecast_needs_none(case, method):
    model, (_, u, y) = fitted(case, method).model, record(case)
    u, y = u[:80], y[:80]
    before, after = model.predict(u, y), model.predict(u, _with(y, 50, 9.0))
    np.testing.assert_allclose(after[:51], before[:51], atol=1e-12)
    sigma = model.covariance(u, initial="zero")
    gain = np.linalg.solve(sigma[:70, :70], sigma[:70, 70:])
    _, var = model.forecast(u[:70], y[:70], u[70:], initial="zero")
    np.testing.assert_allclose(var, np.diag(sigma[70:, 70:] - sigma[70:, :70] @ gain), rtol=1e-4)


@every_model
@every_method
def test_a_saved_fit_predicts_the_same(case, method, tmp_path):
    result, (_, u, y) = fitted(case, method), record(case)
    result.save(tmp_path / "fit.json")
    loaded = lpem.load(tmp_path / "fit.json")
    np.testing.assert_array_equal(loaded.model.predict(u, y), result.model.predict(u, y))
    assert (tmp_path / "fit.json").stat().st_size < 20_000


def _wrapped(structure, G):
    """The model of that structure round G, with only G and the noises free."""
    f, noises = Sigmoid(3, 1.5, 0), {"w": Noise(Param("w", 0.05)), "v": Noise(Param("v", 0.01))}
    if structure == "hammerstein":
        return lpem.Hammerstein(f, G, v=noises["v"], offset=0)
    if structure == "wiener":
        return lpem.Wiener(G, f, **noises, offset=0)
    if structure == "wh":
        return lpem.WienerHammerstein(G, f, TF([1], [1, 0.4]), **noises, offset=0)
    return lpem.HammersteinWiener(Polynomial([0, 1, 0.3]), G, f, **noises, offset=0)


every_structure = pytest.mark.parametrize("structure", ["hammerstein", "wiener", "wh", "hw"])


@every_structure
@every_method
@pytest.mark.parametrize("guess", [None, -1.3])
def test_a_slow_pole_is_found_in_every_structure(structure, method, guess):
    u = np.random.default_rng(3).normal(size=6000)
    u -= 0.33 * (structure == "hw")  # or the mean of f_in(u) would hold f_out in its saturation
    y = _wrapped(structure, TF([0.02], [1, -0.999])).simulate(u, rng=3)
    model = _wrapped(structure, TF([Param("b")], [1, Param("a", guess)]))
    result = lpem.fit(model, u[1000:], y[1000:], method=method)
    assert result.converged
    assert result.params["a"] == pytest.approx(-0.999, abs=1e-4)


@every_structure
@every_method
def test_a_parameter_that_the_data_cannot_tell_is_named_and_spoils_no_other(structure, method):
    u = np.random.default_rng(6).normal(size=600)
    y = _wrapped(structure, _g()).simulate(u, rng=6)
    G = TF([Param("b", 0.5), 0.3], [1, Param("a", -0.6)])
    plain = lpem.fit(_wrapped(structure, G), u, y, method=method)
    idle = TF([*G.num_terms, 0 * Param("idle", 1.0)], [1, *G.den_terms])
    result = lpem.fit(_wrapped(structure, idle), u, y, method=method)
    assert result.stderr["idle"] == np.inf
    assert "idle" in result.summary()
    for name in "ab":
        assert result.params[name] == pytest.approx(plain.params[name], abs=plain.stderr[name] / 3)
        assert result.stderr[name] == pytest.approx(plain.stderr[name], rel=0.4)


@every_structure
@pytest.mark.parametrize("delay", [0, 1, 5])
def test_a_delay_is_kept_exactly_in_a_block_model(structure, delay):
    u = np.random.default_rng(4).normal(size=300)
    y = _wrapped(structure, TF([0] * delay + [0.8], [1, -0.5])).simulate(u, noise=False)
    model = lpem.fit(_wrapped(structure, TF.free(1, 1, delay)), u, y).model
    G = model.G1 if structure == "wh" else model.G
    np.testing.assert_allclose(G.num, [0] * delay + [0.8], atol=1e-7)


@every_structure
@every_method
def test_a_coefficient_that_is_zero_and_starts_there_in_a_block_model(structure, method):
    u = np.random.default_rng(5).normal(size=1000)
    model = _wrapped(structure, TF([Param("b0", 0.8), Param("b1", 0.0)], [1, Param("a", 0.0)]))
    model = model.with_params(a=-0.5)
    result = lpem.fit(model, u, model.simulate(u, rng=5), method=method)
    assert abs(result.params["b1"]) < 4 * result.stderr["b1"] < 0.2


@pytest.mark.parametrize("delay", [0, 1, 5])
def test_a_delay_is_kept_exactly(delay):
    u = np.random.default_rng(4).normal(size=300)
    y = lfilter([0] * delay + [2], [1, -0.5], u)
    model = lpem.fit(lpem.oe(1, 1, nk=delay), u, y).model
    np.testing.assert_allclose(model.G.num, [0] * delay + [2], atol=1e-9)


def test_a_delay_longer_than_the_record_is_refused():
    _, u, y = record("bj")
    for model in lpem.oe(1, 1, nk=100), lpem.Wiener(TF.free(1, 1, 100), Sigmoid(), w=None):
        with pytest.raises(ValueError, match="delay of 100 samples"):
            lpem.fit(model, u[:50], y[:50])


@every_method
def test_a_coefficient_that_is_zero_and_starts_there(method):
    rng = np.random.default_rng(5)
    u = rng.normal(size=2000)
    y = 2 * u + 0.1 * rng.normal(size=len(u))
    G = TF([Param("b0", 0.0), Param("b1", 0.0)], [1, Param("a", 0.0)])
    model = lpem.Hammerstein(Polynomial([0, 1]), TF(G.terms[:2]), offset=Param("c", 0.0))
    result = lpem.fit(model, u, y, method=method, initial="zero")
    X = np.column_stack([u, np.append(0, u[:-1]), np.ones(len(u))])
    estimates = [result.params[name] for name in ("b0", "b1", "c")]
    np.testing.assert_allclose(estimates, np.linalg.lstsq(X, y, rcond=None)[0], atol=1e-5)
    assert result.stderr["b1"] == pytest.approx(0.1 / np.sqrt(len(u)), rel=0.3)


@every_structure
@every_method
def test_the_iteration_limit_gives_a_warning_and_the_best_point(structure, method):
    u = np.random.default_rng(1).normal(size=1000)
    y = _wrapped(structure, _g()).simulate(u, rng=1)
    model = _wrapped(structure, TF([Param("b0", 0.1), 0.3], [1, Param("a", 0.5)]))
    with pytest.warns(lpem.ConvergenceWarning, match="max_iter=1"):
        result = lpem.fit(model, u, y, method=method, max_iter=1, tolerance=1e-12)
    assert not result.converged
    assert "NOT CONVERGED" in result.summary()
    assert np.std(y - result.model.mean(u)) < np.std(y - model.mean(u))


@every_model
def test_a_repeated_call_gives_the_same_and_leaves_the_global_generator_alone(case):
    np.random.seed(7)  # noqa: NPY002
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert lpem.fit(*record(case)).params == fitted(case, "auto").params
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_ends_a_fit(workers):
    calls = []

    def curve(x, k):
        calls.append(k)
        if len(calls) == 20:
            _thread.interrupt_main()
        return np.tanh(k * x)

    _, u, y = record("wiener")
    model = lpem.Wiener(
        TF([1], [1, Param("a", 0.5)]), lpem.Function(curve, k=Param("k", 9)), w=None
    )
    with pytest.raises(KeyboardInterrupt):
        lpem.fit(model, [u, u], [y, y], workers=workers)


def test_a_spline_on_an_input_with_too_few_levels_is_refused():
    u = np.random.default_rng(0).choice([3.0, 6.0], 500)
    with pytest.raises(ValueError, match="only 2 different values"):
        lpem.fit(lpem.Hammerstein(lpem.Spline.free(8), lpem.TF.free(1, 1)), u, np.roll(u, 1))
