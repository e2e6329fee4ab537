"""A physical model of the cascaded tanks benchmark, overflow included.

    python examples/cascaded_tanks.py FOLDER

FOLDER holds dataBenchmark.mat or .csv, by M. Schoukens, P. Mattsson, T. Wigren and J.-P. Noël
(nonlinearbenchmark.org). A pump fills the upper tank, which drains into the lower one, whose level
is measured. The pump's offset and the sensor's curvature were chosen by cross-validation on the
estimation record.
"""

import sys

import numpy as np

import lpem
from lpem import Param

FULL = 10.0  # the level at which a tank overflows, in the sensor's volts


def f(x, u, p):
    """One sample of Torricelli's law. Part of what the upper tank spills lands in the lower."""
    outflow = np.sqrt(np.maximum(x, 0))
    upper = x[0] - p["k1"] * outflow[0] + p["pump"] * (u[0] - p["u0"])
    spilt = np.maximum(upper - FULL, 0)
    lower = x[1] + p["k2"] * outflow[0] - p["k3"] * outflow[1] + p["caught"] * spilt
    return [upper - spilt, np.minimum(lower, FULL)]


def g(x, u, p):
    """A sensor that is right for an empty and a full tank, and bends between them."""
    level = np.minimum(x[1], FULL)
    return level + p["bend"] * level * (1 - level / FULL)


def tanks():
    rates = [Param(name, 0.2, bounds=(0, None)) for name in ("k1", "k2", "k3", "pump")]
    others = [Param("caught", 0.5, bounds=(0, None)), Param("u0", 0.0), Param("bend", 0.0)]
    Q = [Param("q1", 1e-3), Param("q2", 1e-3)]
    return lpem.StateSpace(f, g, Q, Param("r", 1e-3), params=rates + others)


def main(folder):
    benchmark = lpem.datasets.cascaded_tanks(folder)
    result = lpem.fit(tanks(), *benchmark.estimation)
    print(result.summary())
    # The benchmark's rule: the first 50 outputs may set the levels, and are not scored.
    score = result.compare(*benchmark.test["test"], estimate_on=benchmark.skip, skip=benchmark.skip)
    print(f"test RMSE {score.rmse:.3f}")
    return score.rmse


if __name__ == "__main__":
    main(sys.argv[1])
