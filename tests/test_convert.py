import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal

from lpem import TF

U = np.random.default_rng(0).standard_normal(60)
SYSTEMS = {
    "more zeros than poles": ([1, 2, 3, 4], [1, -0.5]),
    "more poles than zeros": ([2], [1, -1.2, 0.5]),
    "no poles": ([1, -2, 0.5], [1]),
    "a delay": ([0, 0, 0, 0, 0, 1, 0.3], [1, -0.5]),
    "a gain": ([3], [1]),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_scipy_system_has_the_same_response(name):
    system = TF(*SYSTEMS[name]).to_scipy(0.25)
    assert system.dt == 0.25
    assert_allclose(signal.dlsim(system, U)[1][:, 0], signal.lfilter(*SYSTEMS[name], U), atol=1e-12)


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_control_system_has_the_same_response(name):
    control = pytest.importorskip("control")
    system = TF(*SYSTEMS[name], dt=0.25).to_control()
    assert system.dt == 0.25
    y = control.forced_response(system, U=U).outputs
    assert_allclose(y, signal.lfilter(*SYSTEMS[name], U), atol=1e-12)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 5), st.integers(0, 5), st.integers(0, 5), st.sampled_from([1e-20, 1, 1e9]))
def test_a_round_trip_keeps_coefficients_delay_and_sample_time(nb, na, nk, gain):
    pytest.importorskip("control")
    G = TF([0] * nk + list(gain * U[:nb]), [1, *U[10 : 10 + na]], dt=0.5)
    for back in (TF.from_scipy(G.to_scipy()), TF.from_control(G.to_control())):
        assert (back.delay, back.dt) == (nk, 0.5)
        assert_allclose(back.num, G.num)
        assert_allclose(back.den, G.den)


def test_every_form_of_a_system_is_taken():
    control = pytest.importorskip("control")
    G, omega = TF([0, 0, 1, 0.4], [1, -1.2, 0.5]), np.linspace(0, 3, 9)
    system = G.to_scipy(2)
    forms = [system.to_ss(), system.to_zpk(), (system.num, system.den, 2)]
    for back in [*map(TF.from_scipy, forms), TF.from_control(control.ss(G.to_control(2)))]:
        assert back.dt == 2
        assert_allclose(back.frequency_response(omega), G.frequency_response(omega), rtol=1e-9)
    assert TF.from_scipy(G.to_scipy()).dt is None


def test_what_a_tf_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="continuous time"):
        TF.from_scipy(signal.lti([1], [1, 1]))
    with pytest.raises(ValueError, match="not causal"):
        TF.from_scipy(signal.dlti([1, 2, 3], [1, 0.5]))
    with pytest.raises(ValueError, match="2 outputs and 2 inputs"):
        TF.from_scipy(signal.dlti(*[np.eye(2)] * 4))
    with pytest.raises(ValueError, match="no value yet for b0"):
        TF.free(1, 1).to_scipy()
    with pytest.raises(ValueError, match="dt is -1"):
        TF([1]).to_scipy(-1)


@pytest.mark.parametrize("gain", [1e-15, 1, 1e12])
@pytest.mark.parametrize("delay", [0, 1, 3, 12])
def test_a_state_space_system_in_any_basis_keeps_its_delay_and_gain(delay, gain):
    G = TF([0] * delay + [1, 0.4], [1, -1.2, 0.5])
    system = G.to_scipy(1).to_ss()
    T = np.linalg.qr(np.random.default_rng(0).normal(size=system.A.shape))[0]
    back = TF.from_scipy(
        (T @ system.A @ T.T, T @ system.B, gain * system.C @ T.T, gain * system.D, 1)
    )
    omega = np.linspace(0, 3, 9)
    assert back.delay == delay
    assert_allclose(back.frequency_response(omega), gain * G.frequency_response(omega), rtol=1e-6)
