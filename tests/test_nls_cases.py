"""What users do to `nls`, and random problems."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit, least_squares

import lpem
from lpem import nls

START = {"a": 1.0, "k": 1.0, "b": 0.0}


def decay(x, p):
    return p["a"] * np.exp(-p["k"] * x) + p["b"]


def record(samples=60, noise=0.05, b=0.5):
    x = np.linspace(0, 4, samples)
    return x, 2.5 * np.exp(-1.3 * x) + b + noise * np.random.default_rng(0).normal(size=samples)


def values(mapping):
    return np.array(list(mapping.values()))


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
@pytest.mark.parametrize("gaps", [False, True])
def test_a_long_record_agrees_with_curve_fit(scale, gaps):
    x, y = record(20_000)
    if gaps:
        y[::7] = np.nan
    theta, cov = curve_fit(
        lambda x, a, k, b: a * np.exp(-k * x) + b, x, y, nan_policy="omit", ftol=1e-14
    )
    result, units = nls(decay, x, y * scale, START | {"a": scale}), np.array([scale, 1, scale])
    assert result.converged
    assert_allclose(values(result.params) / units, theta, rtol=1e-6)
    assert_allclose(values(result.stderr) / units, np.sqrt(np.diag(cov)), rtol=1e-5)
    assert_allclose(result.residuals / scale, y - result.model(x) / scale, atol=1e-12)


@pytest.mark.parametrize("scale", [1e12, 1e15, 1e19, 1e30])
@pytest.mark.parametrize("b", [0, 1])
def test_a_constant_is_found_from_a_start_that_rounding_hides(scale, b):
    x, y = record()
    result = nls(decay, x, y * scale, {"a": scale, "k": 1, "b": b})
    assert result.params["b"] / scale == pytest.approx(nls(decay, x, y, START).params["b"])


def test_a_long_ill_conditioned_record_keeps_its_digits():
    x = np.linspace(10, 11, 5000)
    y = np.sin(x) + 0.01 * np.random.default_rng(0).normal(size=len(x))
    basis, start = np.vander(x, 4), dict.fromkeys("abcd", 1.0)
    result = nls(lambda x, p: basis @ values(p), x, y, start, jac=lambda x, p: basis)
    assert_allclose(values(result.params), np.polyfit(x, y, 3), rtol=1e-6)
    spread = np.sqrt(np.diag(np.polyfit(x, y, 3, cov=True)[1]))
    assert_allclose(values(result.stderr), spread, rtol=1e-3)


def test_a_function_that_reuses_its_array():
    x, y = record()
    room = np.empty(len(x))

    def in_place(x, p):
        room[:] = decay(x, p)
        return room

    result = nls(in_place, x, y, START)
    assert result.params == nls(decay, x, y, START).params
    assert result.model(x) is not room


def test_an_operating_point_changes_only_the_constant():
    x, y = record()
    plain, moved = nls(decay, x, y, START), nls(decay, x, y + 1e6, START | {"b": 1e6})
    assert_allclose(values(moved.params) - [0, 0, 1e6], values(plain.params), rtol=1e-5)


def test_every_form_of_array_gives_the_same_result_and_is_left_alone():
    x, y = np.arange(60), (record()[1] * 1000).round()
    start = {"a": 2000, "k": 0.1, "b": 0}
    expected = nls(decay, x * 1.0, y, start).params
    frozen = y.copy()
    frozen.flags.writeable = False
    strided = np.c_[y, y][:, 0]
    forms = [y.astype(np.int16), y.astype(np.float32), y[:, None], list(y), pd.Series(y), frozen]
    for form in [*forms, strided]:
        assert nls(decay, x.astype(np.int16), form, start).params == expected
        assert_array_equal(np.ravel(form), y)


@pytest.mark.parametrize("samples", [3, 60, 5000])
@pytest.mark.parametrize("b", [0.0, 0.5])
def test_noise_free_data_give_the_exact_values(samples, b):
    result = nls(decay, *record(samples, 0, b), START)
    assert result.converged
    assert_allclose(values(result.params), [2.5, 1.3, b], atol=1e-9)


def test_a_constant_x_names_what_cannot_be_told():
    x, y = record()
    assert "cannot tell: a, k, b" in nls(decay, np.ones(len(x)), y, START).summary()


def test_a_misspelt_parameter_lists_the_names():
    with pytest.raises(ValueError, match="'k' in vain; start names 'a', 'K', 'b'"):
        nls(decay, *record(), {"a": 1, "K": 1, "b": 0})


SHAPES = [
    lambda x, a, k, c: a * np.exp(-k * x) + c,
    lambda x, a, k, c: a * np.exp(-(((x - c) * k) ** 2)),
    lambda x, a, k, c: a / (1 + np.exp(-k * (x - c))),
    lambda x, a, k, c: a * np.sin(k * x + c),
    lambda x, a, k, c: a * x**k / (c + x**k),
    lambda x, a, k, c: a * np.log(k * x + c),
]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.sampled_from(SHAPES),
    st.sampled_from([5, 14, 200, 2500]),
    st.sampled_from([0, 1e-6, 0.05, 1]),
    st.booleans(),
    st.integers(0, 10**6),
)
def test_converged_means_a_minimum(shape, samples, noise, bounded, seed):
    rng = np.random.default_rng(seed)
    x, truth = np.sort(rng.uniform(0.1, 4, samples)), rng.uniform(0.5, 2, 3)
    y = shape(x, *truth) + noise * rng.normal(size=samples)
    units, start = 10.0 ** rng.integers(-6, 7, 3), truth * np.exp(rng.normal(size=3))
    low = 0.8 * start if bounded else np.full(3, -np.inf)
    with warnings.catch_warnings(action="ignore", category=lpem.ConvergenceWarning):
        result = nls(
            lambda x, p: shape(x, *(values(p) / units)), x, y,
            dict(zip("akc", start * units, strict=True)),
            bounds={n: (b, None) for n, b in zip("akc", low * units, strict=True) if bounded},
        )  # fmt: skip
    theta = values(result.params) / units
    assert np.isfinite([*theta, result.cost]).all()
    assert not np.isnan(values(result.stderr)).any()
    if result.converged:
        with np.errstate(all="ignore"):
            further = least_squares(
                lambda t: shape(x, *t) - y,
                np.maximum(theta, low),
                bounds=(low, np.inf),
                max_nfev=20,
            )
        assert 2 * further.cost / samples >= result.cost * (1 - 1e-6) - 1e-20
