"""The default fit of the process-noise benchmark, for the calls beside the documented one.

    LPEM_DATA=folder python bench/process_noise_grid.py [--every 1] [--first 0] [--no-scores]

Times are in units of B, the time of the NumPy fit in `baselines/mean.py` from a good start, which
is measured again before each call. The paper's scores for one experiment are 0.0116 and 0.0171.
"""

import argparse
import itertools
import os
import time
import warnings

import numpy as np
from baselines.process_noise import numpy_fit

import lpem
from lpem import TF, Noise, Saturation, Sigmoid, Spline, WienerHammerstein

CURVES = {
    "Sigmoid": Sigmoid(),
    "Saturation": Saturation(),
    **{f"Spline {knots}": Spline.free(knots) for knots in (8, 11, 15)},
}
NOISES = {
    "white": Noise(),
    "AR(1)": Noise.free(nd=1),
    "AR(3)": Noise.free(nd=3),
    "ARMA(2, 4)": Noise.free(2, 4),
    "auto": "auto",
}
PERIOD = 4096


def ragged(signals, periodic):
    """Whole periods if they must be; else every experiment loses some of each end."""
    if periodic:
        return [x[: PERIOD * (1 + i % 2)] for i, x in enumerate(signals)]
    return [x[37 * i : len(x) - 411 * i] for i, x in enumerate(signals)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1, help="run only every so many calls")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--no-scores", action="store_true", help="leave the test records alone")
    options = parser.parse_args()
    benchmark = lpem.datasets.wh_process_noise(os.environ["LPEM_DATA"])
    calls = itertools.product(CURVES, NOISES, (3, 4), ("periodic", None), ("whole", "ragged"))
    print("| f | w | order | initial | experiments | B | converged | sweep | multisine |")
    print("|---|---|--:|---|---|--:|---|--:|--:|")
    for f, w, order, initial, lengths in list(calls)[options.first :: options.every]:
        record = benchmark.estimation
        if lengths == "ragged":
            record = [ragged(signals, initial) for signals in record]
        G = TF.free(order + 1, order)
        begun = time.perf_counter()
        numpy_fit(benchmark.estimation)
        between = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            result = lpem.fit(
                WienerHammerstein(G, CURVES[f], G, w=NOISES[w]), *record, initial=initial
            )
        spent, scores = (time.perf_counter() - between) / (between - begun), [np.nan] * 2
        if not options.no_scores:
            tests = (benchmark.test[name] for name in ("sweep", "multisine"))
            scores = [
                result.compare(*test, process_noise=False, initial="periodic").rmse
                for test in tests
            ]
        print(
            f"| {f} | {w} | {order} | {initial or 'left out'} | {lengths} | {spent:.1f} | "
            f"{'yes' if result.converged else 'no'} | {scores[0]:.4f} | {scores[1]:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
