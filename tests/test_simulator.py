import numpy as np
import paper_model as paper
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from lpem import Param, Simulator
from lpem.data.signals import as_data

U = np.random.default_rng(0).normal(size=60)


def test_the_moments_of_the_papers_model_are_its_closed_forms():
    u, y = paper.record(200)
    (e, var), (exact_e, exact_var) = (
        model.innovations(u, y) for model in (paper.simulator(), paper.moments())
    )
    assert_allclose(var, exact_var, rtol=0.25)
    assert np.std((e - exact_e) / np.sqrt(var)) < 0.1


def test_chunks_add_up_to_the_moments_of_all_realisations(monkeypatch):
    monkeypatch.setattr("lpem.models.general.simulator._CHUNK", 1000)
    chunks = []

    def fn(u, p, rng, size):
        chunks.append(rng.exponential(size=(size, len(u), 2)).cumsum(axis=1))
        return chunks[-1]

    sigma = Simulator(fn, realisations=500, band=1).covariance(U)
    expected = np.cov(np.vstack(chunks).reshape(500, -1).T)
    assert max(map(len, chunks)) <= 16
    for k in range(4):
        assert_allclose(sigma.diagonal(k) / sigma[0, 0], expected.diagonal(k) / expected[0, 0])


def test_the_covariance_is_definite_with_fewer_realisations_than_samples():
    sigma = paper.simulator(realisations=32).covariance(paper.record(300)[0])
    assert np.linalg.eigvalsh(sigma)[0] > 0


def test_a_threshold_has_the_slope_of_its_probability():
    def fn(u, p, rng, size):
        return p["a"] * u + rng.standard_normal((size, len(u))) > 0

    model = Simulator(fn, [Param("a", 1.0)])
    mean = model.at(model.theta(), "zero", np.eye(1)).mean(as_data(U).experiments[0])
    assert_allclose(mean.value[:, 0], norm.cdf(U), atol=0.03)
    assert_allclose(mean.lanes[:, 0, 0], U * norm.pdf(U), atol=0.06)


def test_the_scale_of_additive_noise_is_not_taken_for_part_of_the_mean():
    def fn(u, p, rng, size):
        return p["a"] * u + p["s"] * rng.laplace(size=(size, len(u)))

    model = Simulator(fn, [Param("a", 1.0), Param("s", 1.0)])
    assert model.with_noise_only(as_data(U, U), "zero").roles.noise_only.tolist() == [False, True]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda u, p, rng, size: rng.random((len(u), size)), r"fn returned shape \(60, "),
        (lambda u, p, rng, size: u, r"fn returned shape \(60,\)"),
        (lambda u, p, rng, size: np.ones((size, 1)) * np.log(8.5 - u), "NaN at sample 9"),
        (lambda u, p, rng, size: np.ones((size, 1)) * 1e10**u, "sample 8: .* diverges"),
    ],
)
def test_a_faulty_function_is_named(fn, message):
    with pytest.raises(ValueError, match=message):
        Simulator(fn).mean(np.arange(60))


def test_noise_cannot_be_switched_off():
    with pytest.raises(ValueError, match="noise is False"):
        paper.simulator().simulate(U, noise=False)
