"""Accuracy and coverage of one-step ML and of its start, with every parameter free.

    python bench/ml_coverage.py --records 400

Each system has a second-order filter and a saturation, and each fit begins without start values.
"""

import argparse
import time
import warnings

import numpy as np

import lpem
from lpem import TF, Noise, Saturation, Wiener, WienerHammerstein

G = TF.free(2, 2, nk=1)
FILTER = {"b1": 1.0, "b2": 0.5, "a1": -1.2, "a2": 0.5}
REST = {"f.low": -2.0, "f.high": 3.0, "v.var": 0.05}
SYSTEMS = {
    "white": (
        Wiener(G, Saturation(), w=Noise(), offset=0),
        {f"G.{k}": v for k, v in FILTER.items()} | REST | {"w.var": 1.0},
    ),
    "coloured": (
        Wiener(G, Saturation(), w=Noise.free(nd=2), offset=0),
        {f"G.{k}": v for k, v in FILTER.items()} | REST | {"w.var": 0.5, "w.d1": -1.0, "w.d2": 0.4},
    ),
    "filtered": (
        WienerHammerstein(G, Saturation(), TF([1], [1, None]), w=Noise(), offset=0),
        {f"G1.{k}": v for k, v in FILTER.items()} | REST | {"w.var": 1.0, "G2.a1": -0.6},
    ),
}


def study(name, records, samples):
    model, truth = SYSTEMS[name]
    system, rows, seconds, failures = model.with_params(truth), {}, {}, {}
    for index in range(records):
        rng = np.random.default_rng(index)
        u = rng.standard_normal(samples + 100)
        u, y = u[100:], system.simulate(u, rng=rng)[100:]
        for method in "auto", "one-step-ml":
            begun = time.process_time()
            result = lpem.fit(model, u, y, method=method, progress=False)
            seconds[method] = seconds.get(method, 0) + time.process_time() - begun
            failures[method] = failures.get(method, 0) + (not result.converged)
            rows.setdefault(method, []).append([result.params[k] - v for k, v in truth.items()])
        intervals = result.conf_int()
        rows.setdefault("covered", []).append(
            [intervals[k][0] <= v <= intervals[k][1] for k, v in truth.items()]
        )
    start, ml = (np.mean(np.square(rows[method]), axis=0) for method in seconds)
    print(f"\n{name}: {records} records of {samples} samples")
    for method, total in seconds.items():
        print(f"{method}: {1e3 * total / records:.0f} ms a fit, {failures[method]} unconverged")
    print("parameter  MSE, auto  one-step ML   ratio  95 % intervals cover")
    for key, a, b, share in zip(truth, start, ml, np.mean(rows["covered"], axis=0), strict=True):
        print(f"{key:<9}{a:>11.2e}{b:>13.2e}{b / a:>8.2f}{share:>10.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--records", type=int, default=100)
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", lpem.ConvergenceWarning)  # the table counts them
    for name in options.systems:
        study(name, options.records, options.samples)
