"""Coverage of 95 % intervals, accuracy of "auto", and levels of the residual tests.

python bench/interval_coverage.py [--records 2000] [--samples 2000] [--case NAME] [--workers 2]
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from coverage_cases import CASES, WRONG_MODELS

import lpem
from lpem.tables import Table

TESTS = ("whiteness", "input", "gradient", "variance", "feedback", "forgetting")


def one_record(name, samples, seed):
    """For each method the errors and whether each interval covers; and the tests that fail."""
    warnings.simplefilter("ignore", lpem.ConvergenceWarning)
    case = CASES[name]
    u, y = case.record(seed, samples)
    truth, errors, covered = case.model.theta(), [], []
    for method in case.methods:
        result = case.fit(u, y, method)
        low, high = np.transpose(list(result.conf_int().values()))
        errors.append(np.array(list(result.params.values())) - truth)
        covered.append((low <= truth) & (truth <= high))
    return errors, covered, result.diagnose().failed


def one_wrong_model(name, samples, seed):
    warnings.simplefilter("ignore", lpem.ConvergenceWarning)
    case = WRONG_MODELS[name]
    return case.fit(*case.record(seed, samples)).diagnose().failed


def accuracy(name, errors, covered):
    """Each parameter's mean squared error is divided by the least among the plain estimators."""
    methods, mse = CASES[name].methods, np.mean(np.square(errors), axis=0)
    ratios, coverage = mse / mse[:-1].min(axis=0), 100 * np.mean(covered, axis=0)
    rows = [
        (method, *(f"{x:.1f}" for x in (c.min(), c.mean(), c.max())), *_ratios(r))
        for method, c, r in zip(methods, coverage, ratios, strict=True)
    ]
    header = ("method", "least %", "mean %", "most %", "MSE / best, mean", "worst")
    return Table([f"{name}: {len(errors)} records, over {mse.shape[1]} parameters"], header, rows)


def _ratios(ratios):
    return f"{ratios.mean():.2f}", f"{ratios.max():.2f}"


def rejections(name, failed):
    return (name, *(f"{100 * np.mean([t in f for f in failed]):.1f}" for t in TESTS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--case", action="append", choices=[*CASES, *WRONG_MODELS])
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    rows = []
    with ProcessPoolExecutor(args.workers) as pool:
        for name in args.case or [*CASES, *WRONG_MODELS]:
            if name in CASES:
                job = partial(one_record, name, args.samples)
                outcomes = pool.map(job, range(args.records), chunksize=10)
                errors, covered, failed = zip(*outcomes, strict=True)
                print(accuracy(name, errors, covered).text(), end="\n\n", flush=True)
            else:  # power needs fewer records than a level
                job = partial(one_wrong_model, name, args.samples)
                failed = list(pool.map(job, range(min(args.records, 100))))
            rows.append(rejections(name, failed))
    print(Table(["Rejections in % at level 5 %"], ("case", *TESTS), rows).text())


if __name__ == "__main__":
    main()
