import inspect
import json
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from saved_models import (
    FUNCTIONS,
    NEWER_KINDS,
    decay,
    fitted,
    gain_cov,
    gain_mean,
    input_for,
    kinds,
    models,
)

import lpem
from lpem import TF, Noise, Param
from lpem.report.result import Result

VERSION_1 = Path(__file__).parent / "version_1"


def outputs(result):
    """All that a result can say without its data."""
    model = result.model
    facts = [result.params, result.stderr, result.cov, result.conf_int(0.9), str(result.summary())]
    facts += [result.cost, result.initial_states, model.parameters.lower, model.parameters.upper]
    if result.method == "nls":
        return [*facts, model(np.arange(5.0))]
    u = input_for(model, 40)
    y = model.simulate(40 if u is None else u, rng=1)
    return [*facts, y, model.initial, model.innovations(u, y), model.predict(u, y, 3)]


@pytest.mark.parametrize("kind", kinds() + NEWER_KINDS)
def test_every_kind_reloads_and_unpickles_to_identical_numbers(kind, tmp_path):
    result = fitted(kind)
    result.save(tmp_path / "model.json")
    loaded = lpem.load(tmp_path / "model.json", functions=FUNCTIONS)
    assert type(loaded.model) is type(result.model)
    expected = outputs(result)
    for copy in (loaded, pickle.loads(pickle.dumps(result)), pickle.loads(pickle.dumps(loaded))):
        assert_equal(outputs(copy), expected)
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (tmp_path / "model.json").read_text()


def test_a_long_record_gives_a_small_file(tmp_path):
    u, e = np.random.default_rng(0).normal(size=(2, 200_000))
    lpem.fit(lpem.arx(2, 2), u, np.roll(u, 1) + e).save(tmp_path / "model.json")
    assert (tmp_path / "model.json").stat().st_size < 3000


numbers = st.floats(-0.3, 0.3)
names = st.text(min_size=1, max_size=8)


@st.composite
def chains(draw):
    """Fixed, named, automatic, tied, scaled and bounded coefficients in any block."""
    shared = Param("~" + draw(names), None, draw(st.sampled_from([None, (-1, 1), (None, 2)])))
    term = st.one_of(numbers, st.none(), st.builds(lambda a, b: a * shared + b, numbers, numbers))

    def tf():
        num = [0] * draw(st.integers(0, 3)) + draw(st.lists(term, min_size=1, max_size=3))
        return TF(num, [1, *draw(st.lists(term, max_size=2))])

    def f():
        terms = [draw(term) for _ in range(3)]
        blocks = [lpem.Polynomial(terms), lpem.Sigmoid(*terms), lpem.Spline([-1, 0.1, 2], terms)]
        return draw(st.sampled_from([*blocks, lpem.Saturation(-1, 1), lpem.DeadZone(-1, terms[0])]))

    def noise():
        H = draw(st.sampled_from([None, TF([1, draw(term)], [1, draw(term)])]))
        return Noise(draw(st.floats(0.1, 2)), H, draw(st.sampled_from(["zero", "stationary"])))

    rest = {"v": noise(), "offset": draw(term)}
    w = noise() if draw(st.booleans()) else None
    model = draw(
        st.sampled_from(
            [
                lpem.Wiener(tf(), f(), w=w, **rest),
                lpem.Hammerstein(f(), tf(), **rest),
                lpem.WienerHammerstein(tf(), f(), tf(), w=w, **rest),
                lpem.HammersteinWiener(f(), tf(), f(), w=w, **rest),
            ]
        )
    )
    model = model.with_params({name: draw(numbers) for name in model.params})
    return model.with_initial(draw(st.sampled_from(["zero", "estimate"])))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(model=chains(), message=st.text())
def test_any_chain_survives_the_round_trip(tmp_path_factory, model, message):
    path = tmp_path_factory.getbasetemp() / "model.json"
    result = Result(model, model.params, "auto", True, message, 1, 0.5, 10)
    result.uncertainty = None
    result.save(path)
    loaded, u = lpem.load(path), input_for(model, 20)
    assert (loaded.model.terms, loaded.message) == (model.terms, message)
    assert_array_equal(loaded.model.mean(u), model.mean(u))
    assert_array_equal(loaded.model.simulate(u, rng=0), model.simulate(u, rng=0))


def assert_survives(result, path):
    result.save(path)
    loaded, expected = outputs(lpem.load(path, FUNCTIONS)), outputs(result)
    # A file holds one triangle of the covariance, which is symmetric only up to rounding.
    assert_array_equal(np.tril(loaded.pop(2)), np.tril(expected.pop(2)))
    assert_equal(loaded, expected)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    kind=st.sampled_from(list(models())),
    method=st.sampled_from(["auto", "oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem"]),
    initial=st.sampled_from(["zero", "estimate", "periodic"]),
    lengths=st.lists(st.integers(80, 150), min_size=1, max_size=2),
    max_iter=st.sampled_from([1, 20]),
)
def test_any_fit_survives_the_round_trip(
    tmp_path_factory, kind, method, initial, lengths, max_iter
):
    model = models()[kind]
    us = [input_for(model, n) for n in lengths]
    ys = [model.simulate(n if u is None else u, rng=n) for u, n in zip(us, lengths, strict=True)]
    ys[0][7] = np.nan
    if kind == "time-series":
        us, method = None, "auto"
    options = {} if kind in ("moments", "simulator") else {"initial": initial}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = lpem.fit(model, us, ys, method=method, max_iter=max_iter, **options)
    assert_survives(result, tmp_path_factory.getbasetemp() / "model.json")


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.sampled_from(["arx", "armax", "oe", "bj"]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.randoms(),
)
def test_any_linear_structure_survives_the_round_trip(tmp_path_factory, kind, nu, ny, random):
    def order(name):
        if name in ("na", "nc", "nd"):
            return [random.randint(0, 2) for _ in range(ny)]
        choices = {"nb": [1, 2], "nf": [0, 1], "nk": [0, 1, 12]}[name]
        return [random.choices(choices, k=nu) for _ in range(ny)]

    make = getattr(lpem, kind)
    orders = {name: order(name) for name in inspect.signature(make).parameters if name[0] == "n"}
    rng = np.random.default_rng(random.randrange(100))
    u, y = rng.normal(size=(200, nu)), rng.normal(size=(200, ny))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = lpem.fit(make(**orders), u, y, max_iter=2)
    assert_survives(result, tmp_path_factory.getbasetemp() / "model.json")


@pytest.mark.parametrize("method", ["one-step-ml", "cpf-saem"])
def test_a_likelihood_fit_survives_the_round_trip(tmp_path, method):
    model = models()["wiener"]
    u = input_for(model, 100)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = lpem.fit(model, u, model.simulate(u, rng=0), method=method, max_iter=20)
    assert_survives(result, tmp_path / "model.json")


def test_a_fixed_filter_keeps_its_sample_time(tmp_path):
    G = TF.from_scipy(TF([1], [1, -0.5]).to_scipy(dt=0.01))
    result = Result(
        lpem.Wiener(G, lpem.Sigmoid(1, 1, 0), w=None, v=None, offset=0),
        {},
        "auto",
        True,
        "",
        0,
        0.0,
        1,
    )
    result.uncertainty = None
    result.save(tmp_path / "model.json")
    assert lpem.load(tmp_path / "model.json").model.G.dt == 0.01


def test_functions_are_passed_again_by_role_by_name_or_in_order(tmp_path):
    path = tmp_path / "model.json"
    fitted("moments").save(path)
    for functions in ({"mean": gain_mean, "cov": gain_cov}, FUNCTIONS, [gain_cov, gain_mean]):
        assert lpem.load(path, functions).model.functions == {"mean": gain_mean, "cov": gain_cov}
    with pytest.raises(ValueError, match=r"function for cov.*functions=\{'mean': gain_mean"):
        lpem.load(path, {"mean": gain_mean})
    with pytest.raises(TypeError, match="no function"):
        lpem.load(path, {"mean": gain_mean, "cov": "gain_cov"})
    fitted("nls").save(path)
    assert lpem.load(path, decay).model.fn is decay


def test_a_block_of_the_users_own_class_is_refused(tmp_path):
    class Mine(lpem.Sigmoid):
        pass

    model = lpem.Wiener(TF([1]), Mine(1, 1, 0), w=None, v=None, offset=0)
    result = Result(model, {}, "auto", True, "", 0, 0.0, 1)
    result.uncertainty = None
    with pytest.raises(TypeError, match="a Mine cannot be saved"):
        result.save(tmp_path / "model.json")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("no space left")

    path = tmp_path / "model.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        fitted("arx").save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("arx", '"version": 2', '"version": 3', "version 3, newer.*upgrade"),
        ("arx", '"format": "lpem"', '"format": "x"', "no lpem model file"),
        ("arx", '"params"', '"parameters"', "damaged: it lacks 'params'"),
        ("arx", '"na": 1', '"na": 1000000000', "the limit is 100"),
        ("arx", '"na": 1', '"na": 2', "does not list the parameters"),
        ("arx", '"channels": [1', '"channels": [1000000000', "the limit is 64"),
        ("arx", '"converged": true', '"converged": "no"', "converged is 'no'"),
        ("arx", '"lower_triangle": [', '"lower_triangle": [-', "no covariance"),
        ("arx", '"LinearModel"', '"os.system"', "unknown type 'os.system'"),
        ("arx", "\n}", "", "damaged"),
        ("wiener", '"delay": 1', '"delay": 10000000000', "delay is 10000000000; the limit"),
        ("simulator", '"seed": 0', '"seed": NaN', "NaN is not a JSON number"),
        ("simulator", '"mean_realisations": ', '"mean_realisations": 99999999', "the limit is"),
    ],
)
def test_a_newer_damaged_or_absurd_file_is_refused(tmp_path, kind, old, new, message):
    path = tmp_path / "model.json"
    fitted(kind).save(path)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        lpem.load(path, FUNCTIONS)


def places(value):
    """Every (container, key) within JSON values."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    kind=st.sampled_from(["wiener", "hammerstein", "bj", "state-space", "nls"]),
    place=st.integers(0, 10**6),
    value=st.sampled_from([None, "x", [], {}, -1, 10**400, 1e308, [[1]], True]),
)
def test_any_one_wrong_entry_loads_or_is_a_value_error(tmp_path_factory, kind, place, value):
    path = tmp_path_factory.getbasetemp() / "changed.json"
    saved = json.loads((VERSION_1 / f"{kind}.json").read_text())
    container, key = (found := list(places(saved)))[place % len(found)]
    container[key] = value
    path.write_text(json.dumps(saved))
    try:
        loaded = lpem.load(path, FUNCTIONS)
    except ValueError as error:
        assert "changed.json" in str(error) or "pass it again" in str(error)
    else:
        assert list(loaded.params) == list(loaded.model.params)


@pytest.mark.parametrize(
    ("version", "kind"), [*((1, k) for k in kinds()), *((2, k) for k in kinds() + NEWER_KINDS)]
)
def test_files_of_every_version_still_load(version, kind):
    """These files are never rewritten. `expected.json` has what their models gave when saved."""
    folder = VERSION_1.with_name(f"version_{version}")
    expected = json.loads((folder / "expected.json").read_text())[kind]
    result = lpem.load(folder / f"{kind}.json", functions=FUNCTIONS)
    model, u = result.model, input_for(result.model, 8)
    assert_allclose(list(result.conf_int().values()), expected["conf_int"], rtol=1e-9)
    # Simulated moments depend on draws, which the format does not fix.
    tolerance = 0.3 if kind in ("simulator", "state-space") else 1e-5
    found = model.predict(None, np.arange(8.0)) if u is None else model.mean(u)
    assert np.abs(found - expected["output"]).max() < tolerance * np.abs(found).max()
