import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpem.solve.differences import jacobian

T = np.linspace(0, 3, 40)


def relative_error(got, want):
    return np.abs(got - want).max() / np.abs(want).max()


@settings(derandomize=True, deadline=None)
@given(
    st.integers(-12, 12),
    st.integers(-12, 12),
    st.sampled_from([0.0, 1e-200, 1e-17, 1e-9, -1e-3, 1.0]),
)
def test_accuracy_does_not_depend_on_units_or_on_nearness_to_zero(gain, rate, value):
    units = np.array([10.0**gain, 10.0**rate])
    x = np.array([2.0, value]) * units
    got = jacobian(lambda x: 1 + x[0] / units[0] * np.exp(-x[1] / units[1] * T), x)
    assert relative_error(got[:, 0] * units[0], np.exp(-value * T)) < 1e-8
    assert relative_error(got[:, 1] * units[1], -2 * T * np.exp(-value * T)) < 1e-8


@pytest.mark.parametrize("centre", [1e3, 1e6, 1.7e9])
def test_a_narrow_peak_far_from_the_origin(centre):
    t = centre + T
    got = jacobian(lambda x: np.exp(-((t - x[0]) ** 2)), np.array([centre + 1]))
    z = t - (centre + 1)
    assert relative_error(got[:, 0], 2 * z * np.exp(-z * z)) < 1e-8


def test_bounds_are_never_crossed():
    def fn(x):
        assert 0 <= x[0] <= 1
        return np.exp(x[0] * T)

    for x in (0.0, 1.0):
        got = jacobian(fn, np.array([x]), np.zeros(1), np.ones(1))
        assert relative_error(got[:, 0], T * np.exp(x * T)) < 1e-8


def test_the_edge_of_the_domain_gives_a_one_sided_difference():
    got = jacobian(lambda x: np.exp(x[0] * T) + 0 * np.sqrt(1 - x[0]), np.ones(1))
    assert relative_error(got[:, 0], T * np.exp(T)) < 1e-8


def test_a_function_in_single_precision():
    got = jacobian(lambda x: np.exp(-x[0] * T).astype(np.float32), np.ones(1))
    assert relative_error(got[:, 0], -T * np.exp(-T)) < 1e-3


def test_an_idle_parameter_has_a_zero_column():
    assert not jacobian(lambda x: x[0] * T, np.array([1.0, 0.0, 5.0]))[:, 1:].any()
