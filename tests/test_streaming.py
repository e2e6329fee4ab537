import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lpem
from lpem import TF, Noise, Polynomial, Sigmoid, Wiener, WienerHammerstein

G, H = TF([0, 0.5], [1, -0.5]), TF([1], [1, -0.9, 0.3])
MODELS = [
    Wiener(G, Polynomial([0, 0, 1]), w=Noise(1.0, G, "zero"), v=Noise(0.1)),
    WienerHammerstein(G, Sigmoid(2, 4, 0), G, w=Noise(0.3, H), v=Noise(0.01, H)),
    Wiener([[G], [H]], Sigmoid(2, 1, 0), w=Noise([[0.2, 0.1], [0.1, 0.3]], H), v=Noise(0.1)),
    lpem.Hammerstein(Sigmoid(2, 1, 0), G, v=Noise(0.1, TF([1, 0.5]))),
]


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.sampled_from(MODELS), st.lists(st.integers(1, 299), max_size=12, unique=True))
def test_any_chunks_give_the_batch_result(model, cuts):
    rng = np.random.default_rng(0)
    u = rng.standard_normal(300)
    y = model.simulate(u, rng=0)
    y[rng.random(y.shape) < 0.1] = np.nan
    predictor, parts = lpem.Predictor(model), []
    for piece in np.split(np.arange(300), sorted(cuts)):
        predictor.peek(u[:7])
        parts.append(predictor.update(u[piece], y[piece]))
    mean, var = (np.concatenate(part) for part in zip(*parts, strict=True))
    assert_allclose(mean, model.predict(u, y), atol=1e-11)
    assert_allclose(var, model.innovations(u, y)[1], atol=1e-11)


@pytest.mark.parametrize("model", MODELS)
def test_single_samples_and_a_look_ahead_match_the_forecast(model):
    u = np.random.default_rng(1).standard_normal(40)
    y = model.simulate(u, rng=0)
    predictor = lpem.Predictor(model)
    means = [predictor.update(u[t], y[t])[0] for t in range(30)]
    assert_allclose(means, model.predict(u, y)[:30], atol=1e-11)
    for found, wanted in zip(
        predictor.peek(u[30:]), model.forecast(u[:30], y[:30], u[30:]), strict=True
    ):
        assert_allclose(found, wanted, atol=1e-11)


def test_an_unknown_start_is_inferred_as_on_the_record_so_far():
    model, u = MODELS[1], np.random.default_rng(2).standard_normal(1100)
    u, y = u[100:], model.simulate(u, rng=0)[100:]
    predictor = lpem.Predictor(model, initial="estimate")
    for first in range(0, 1000, 200):
        end = first + 200
        batch = model.predict(u[:end], y[:end], initial="estimate")
        assert_allclose(predictor.update(u[first:end], y[first:end])[0], batch[first:], atol=1e-9)


def test_memory_does_not_grow_with_the_record():
    predictor, chunk = lpem.Predictor(MODELS[0]), np.ones(1000)
    predictor.update(chunk, chunk)
    tracemalloc.start()
    for _ in range(200):
        predictor.update(chunk, chunk)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100_000


def test_bad_pieces_are_refused_and_leave_the_predictor_as_it_was():
    predictor = lpem.Predictor(MODELS[0])
    predictor.update([1.0, 2.0], [0.0, 1.0])
    before = predictor.peek(1.0)
    with pytest.raises(ValueError, match="u has 2 samples but y has 1"):
        predictor.update([1.0, 2.0], [1.0])
    with pytest.raises(ValueError, match=r"u\[0\] is nan"):
        predictor.update(np.nan, 1.0)
    assert predictor.peek(1.0) == before


@pytest.mark.parametrize("f", [Polynomial([0, 1]), Sigmoid(2, 1, 0)])
def test_a_slow_start_is_followed_without_going_over_the_record_each_time(f, monkeypatch):
    model = Wiener(TF([0.05], [1, -0.999]), f, w=Noise(0.01), v=Noise(0.01))
    u = np.random.default_rng(3).standard_normal(5000)
    u, y = u[2000:], model.simulate(u, rng=0)[2000:]
    predictor, replayed = lpem.Predictor(model, initial="estimate"), []
    replay = predictor._begin
    monkeypatch.setattr(predictor, "_begin", lambda *given: replayed.append(1) or replay(*given))
    predictor.update(u[:250], y[:250])
    mean, var = np.transpose(
        [predictor.update(*pair) for pair in zip(u[250:], y[250:], strict=True)]
    )
    e, wanted = (part[250:] for part in model.innovations(u, y, initial="estimate"))
    assert np.abs((y[250:] - mean - e) / np.sqrt(wanted)).max() < 0.1
    assert_allclose(var, wanted, rtol=0.02)
    assert len(replayed) < 60
