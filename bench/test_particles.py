"""One conditional pass beside the `particles` package, and the likelihood methods' own times.

All on the first example of the paper, with 1000 samples.
"""

import numpy as np
import pytest
from figure1 import MODEL, THETA, TRUTH, record

import lpem
from lpem._core.particles.filters import conditional_chain
from lpem.data.signals import as_data

U, Y = record(1000, 0)
PARTICLES = 20


@pytest.mark.benchmark(group="one conditional pass, 20 particles")
def test_pass_lpem(benchmark):
    """With ancestor sampling, and with its random draws."""
    rng = np.random.default_rng(0)
    system = TRUTH.hidden("zero").systems.at(TRUTH.theta()[:, None], as_data(U, Y).experiments[0])
    table = np.linspace(-20, 20, 8192) ** 2
    fixed = system.hidden, system.output, system.m.ravel(), system.r.ravel(), table, -20, 20

    def one_pass(reference):
        return conditional_chain(*fixed, reference, PARTICLES, int(rng.integers(2**63)))

    path = benchmark(one_pass, one_pass(None))
    assert np.corrcoef(path**2, Y)[0, 1] > 0.8


@pytest.mark.benchmark(group="one conditional pass, 20 particles")
@pytest.mark.parametrize("backward", [True, False], ids=["backward sampling", "plain"])
def test_pass_particles(benchmark, backward):
    """Backward sampling is the peer's equivalent of ancestor sampling; a plain pass has neither."""
    particles = pytest.importorskip("particles")
    from particles import distributions, mcmc, state_space_models

    class Squared(state_space_models.StateSpaceModel):
        def PX0(self):
            return distributions.Dirac(loc=0.0)

        def PX(self, t, xp):
            return distributions.Normal(loc=THETA * xp + U[t - 1])

        def PY(self, t, xp, x):
            return distributions.Normal(loc=x**2, scale=0.1**0.5)

    model = state_space_models.Bootstrap(ssm=Squared(), data=Y)
    first = particles.SMC(fk=model, N=PARTICLES, store_history=True)
    first.run()

    def one_pass(reference):
        conditional = mcmc.CSMC(fk=model, N=PARTICLES, xstar=reference)
        conditional.run()
        history = conditional.hist
        return history.backward_sampling_ON2(1) if backward else history.extract_one_trajectory()

    reference = one_pass(first.hist.extract_one_trajectory())  # also compiles its resampler
    path = np.ravel(benchmark(one_pass, reference))
    assert np.corrcoef(path**2, Y)[0, 1] > 0.8


@pytest.mark.benchmark(group="a whole fit")
@pytest.mark.parametrize("initial", ["zero", "estimate"])
@pytest.mark.parametrize("method", ["oe-wqpem", "one-step-ml", "cpf-saem"])
def test_fit(benchmark, method, initial):
    options = {"method": method, "initial": initial}
    result = benchmark.pedantic(lpem.fit, (MODEL, U, Y), options, rounds=3, warmup_rounds=1)
    assert result.params["theta"] == pytest.approx(THETA, abs=0.07)


@pytest.mark.benchmark(group="the likelihood")
def test_log_likelihood(benchmark):
    assert benchmark(TRUTH.log_likelihood, U, Y).error == 0
