"""Coverage of 95 % intervals for default fits of a `StateSpace` and a `Simulator`.

    python bench/general_coverage.py [--records 100] [--samples 300]

Both are a first-order state behind a curved sensor, with all four parameters free.
"""

import argparse
import warnings

import numpy as np
from scipy.signal import lfilter

import lpem
from lpem import Param

TRUTH = {"a": 0.7, "b": 1.0, "q": 0.2, "r": 0.05}
A, B, Q, R = (Param(name, 0.7 * value) for name, value in TRUTH.items())


def f(x, u, p):
    return p["a"] * x + p["b"] * u


def g(x, u, p):
    return x + 0.2 * x * x


def laplace(u, p, rng, size):
    w = rng.laplace(0, np.sqrt(p["q"] / 2), (size, len(u)))
    x = lfilter([0, 1], [1, -p["a"]], p["b"] * u + w)
    return g(x, u, p) + rng.normal(0, np.sqrt(p["r"]), x.shape)


MODELS = {
    "StateSpace": lpem.StateSpace(f, g, Q, R, params=[A, B]),
    "Simulator": lpem.Simulator(laplace, [A, B, Q, R], realisations=1024),
}


def study(name, records, samples):
    model, covered, failures, methods = MODELS[name], [], 0, set()
    for seed in range(records):
        rng = np.random.default_rng(seed)
        u = rng.standard_normal(samples)
        result = lpem.fit(model, u, model.with_params(TRUTH).simulate(u, rng=rng), progress=False)
        covered.append([low <= TRUTH[k] <= high for k, (low, high) in result.conf_int().items()])
        failures += not result.converged
        methods.add(result.method)
    shares = (f"{k} {share:.0%}" for k, share in zip(TRUTH, np.mean(covered, axis=0), strict=True))
    print(f"{name}: {', '.join(shares)}; {failures} unconverged; {sorted(methods)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--records", type=int, default=100)
    parser.add_argument("--samples", type=int, default=300)
    options = parser.parse_args()
    warnings.simplefilter("ignore", lpem.ConvergenceWarning)  # they are counted
    for name in options.models:
        study(name, options.records, options.samples)
