"""Whole `StateSpace` fits of the paper's §8.1 model, against one pass of a particle filter."""

import numpy as np
import paper_model as paper
import pytest
from timed import cases

import lpem


def compiled():
    pytest.importorskip("numba")
    return cases.compiled()


MODELS = {"python": paper.state_space, "compiled": compiled}


@pytest.mark.benchmark(group="StateSpace, N = 1000")
@pytest.mark.parametrize("initial", ["zero", "estimate"])
@pytest.mark.parametrize("method", ["auto", "oe-wqpem"])
@pytest.mark.parametrize("callbacks", MODELS)
def test_whole_fit(benchmark, callbacks, method, initial):
    arguments = MODELS[callbacks](), *paper.record(1000)
    options = {"method": method, "initial": initial}
    assert benchmark.pedantic(lpem.fit, arguments, options, rounds=3, warmup_rounds=1).converged


@pytest.mark.benchmark(group="StateSpace, N = 1000")
def test_one_bootstrap_pass_of_particles(benchmark):
    particles = pytest.importorskip("particles")
    from particles import distributions, state_space_models

    u, y = paper.record(1000)

    class Model(state_space_models.StateSpaceModel):
        def PX0(self):
            return distributions.Normal(scale=1e-9)

        def PX(self, t, xp):
            return distributions.Normal(loc=0.7 * xp + u[t - 1])

        def PY(self, t, xp, x):
            return distributions.Normal(loc=x**2, scale=np.sqrt(0.1))

    def one_pass():
        particles.SMC(fk=state_space_models.Bootstrap(ssm=Model(), data=y), N=1000).run()

    benchmark.pedantic(one_pass, rounds=3, warmup_rounds=1)


@pytest.mark.benchmark(group="StateSpace, growth with N")
@pytest.mark.parametrize("samples", [8192, 81920])
@pytest.mark.parametrize("callbacks", MODELS)
def test_long_record(benchmark, callbacks, samples):
    arguments = MODELS[callbacks](), *paper.record(samples)
    assert benchmark.pedantic(lpem.fit, arguments, {"method": "oe-wqpem"}, rounds=1).converged
