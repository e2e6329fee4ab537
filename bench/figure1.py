"""The paper's Figure 1: the mean squared error of each estimator on its first example.

    python bench/figure1.py                  # five estimators, 1000 records for each length
    python bench/figure1.py --ml             # also one-step ML, and CPF-SAEM on 30 of the records

The system is x[t+1] = θ x[t] + u[t] + w[t], y[t] = x[t]² + v[t], with θ = 0.7, white u and w of
variance 1, and v of variance 0.1. Every fit starts from θ = 0.5 and searches (0.2, 0.95).
The exit status is 1 if an error differs from its reference value by more than chance allows.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import lpem

THETA = 0.7
G = lpem.TF([0, 1], [1, -lpem.Param("theta", 0.5, bounds=(0.2, 0.95))])
MODEL = lpem.Wiener(
    G, lpem.Polynomial([0, 0, 1]), w=lpem.Noise(1.0, G, initial="zero"), v=lpem.Noise(0.1), offset=0
)
TRUTH = MODEL.with_params(theta=THETA)
ESTIMATORS = {
    "OE-QPEM": {"method": "oe-qpem"},
    "OL-QPEM": {"method": "ol-qpem"},
    "OL-WQPEM": {"method": "ol-wqpem"},
    "OE-WQPEM": {"method": "oe-wqpem"},
    "true weight": {"method": "oe-wqpem", "weight": TRUTH},
    "one-step ML": {"method": "one-step-ml"},
    "CPF-SAEM": {"method": "cpf-saem"},
}
# From a separate implementation in C and NumPy, on 1000 other records or more; in the order above.
REFERENCE = {
    500: [1.79e-3, 1.07e-3, 1.22e-3, 9.04e-4, 9.21e-4, 6.61e-4],
    1000: [8.18e-4, 5.19e-4, 5.98e-4, 3.90e-4, 3.89e-4, 2.97e-4],
    2000: [3.99e-4, 2.43e-4, 2.82e-4, 1.93e-4, 1.90e-4, 1.52e-4],
}
REFERENCE_ERROR = 0.05
# OE-WQPEM's mean squared error less that of maximum likelihood, in the paper's section 8.1.
PAPER_GAP = {500: 1.3e-4, 1000: 8.8e-5}


def record(samples, index):
    rng = np.random.default_rng([samples, index])
    u = rng.standard_normal(samples)
    return u, TRUTH.simulate(u, rng=rng)


def study(samples, counts):
    """For each estimator: its squared errors, its seconds a fit, and its unconverged fits."""
    records = [record(samples, index) for index in range(max(counts.values()))]
    found = {}
    for name, count in counts.items():
        errors, failures, begun = np.empty(count), 0, time.process_time()
        for i, (u, y) in enumerate(records[:count]):
            result = lpem.fit(
                MODEL, u, y, initial="zero", rng=i, progress=False, **ESTIMATORS[name]
            )
            errors[i] = (result.params["theta"] - THETA) ** 2
            failures += not result.converged
        found[name] = errors, (time.process_time() - begun) / count, failures
    return found


def mean(values):
    """The mean and its standard error."""
    return values.mean(), values.std(ddof=1) / np.sqrt(len(values))


def level(found, name):
    """An estimator's mean squared error, with its standard error.

    CPF-SAEM runs on few records. It gets one-step ML's error on all of them, plus the mean
    difference of the two on the records that they share, which is far less noisy than its own mean.
    """
    errors = found[name][0]
    if name != "CPF-SAEM":
        return mean(errors)
    one_step = found["one-step ML"][0]
    (base, spread), (gap, noise) = mean(one_step), mean(errors - one_step[: len(errors)])
    return base + gap, np.hypot(spread, noise)


def report(samples, found):
    """Print the rows for one length, and say whether they agree with the reference."""
    references, agree = dict(zip(ESTIMATORS, REFERENCE.get(samples, []), strict=False)), True
    for name, (errors, seconds, failures) in found.items():
        mse, error = level(found, name)
        row = (
            f"{samples:>5}  {name:<12}{len(errors):>8}{mse:>10.2e} ±{error / mse:>4.0%}"
            f"{1e3 * seconds:>10.1f}{failures:>13}"
        )
        if reference := references.get(name):
            close = abs(mse - reference) <= 3 * np.hypot(error, REFERENCE_ERROR * reference)
            row += f"{reference:>11.2e}  {'agrees' if close else 'DIFFERS'}"
            agree &= close
        print(row)
    if "one-step ML" in found:
        one_step = found["one-step ML"][0]
        gap, error = mean(found["OE-WQPEM"][0] - one_step)
        paper = f" (the paper: {PAPER_GAP[samples]:.1e})" if samples in PAPER_GAP else ""
        print(f"       OE-WQPEM less one-step ML: {gap:.1e} ± {error:.0e}{paper}")
    if "CPF-SAEM" in found:
        saem = found["CPF-SAEM"][0]
        ratio = one_step[: len(saem)].mean() / saem.mean()
        error = mean(one_step[: len(saem)] - ratio * saem)[1] / saem.mean()
        speed = found["CPF-SAEM"][1] / found["one-step ML"][1]
        print(
            f"       one-step ML over CPF-SAEM, on the same {len(saem)} records: "
            f"{ratio:.2f} ± {error:.2f} of the error in 1/{speed:.0f} of the time"
        )
    print(flush=True)
    return agree


def plot(studies, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5), layout="constrained")
    ax, lengths = figure.add_subplot(xscale="log", yscale="log"), list(studies)
    styles = ["o-", "^-", "v-", "s-", "x:", "D-", "*--"]
    for (name, (errors, _, _)), style in zip(studies[lengths[0]].items(), styles, strict=False):
        mse, error = np.transpose([level(found, name) for found in studies.values()])
        label = "OE-WQPEM, true weight" if name == "true weight" else name
        paired = ", paired with one-step ML" if name == "CPF-SAEM" else ""
        label += f" ({len(errors)} records{paired})"
        ax.errorbar(lengths, mse, error, fmt=style, lw=1.2, ms=5, label=label)
    ax.set_xticks(lengths, map(str, lengths))
    ax.set_xticks([], minor=True)
    ax.set(xlabel="samples N", ylabel="mean squared error of θ, ± one standard error")
    ax.grid(which="both", alpha=0.25)
    ax.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lengths", type=int, nargs="+", default=[100, 200, 500, 1000, 2000])
    parser.add_argument("--records", type=int, default=1000)
    parser.add_argument("--ml", action="store_true", help="add the two likelihood methods")
    parser.add_argument("--saem-records", type=int, default=30, help="0 leaves CPF-SAEM out")
    parser.add_argument("--plot", type=Path, default=Path("figure1.png"))
    options = parser.parse_args()
    if options.records < 2:
        parser.error("--records must be at least 2")
    counts = dict.fromkeys(list(ESTIMATORS)[: 6 if options.ml else 5], options.records)
    if options.ml and options.saem_records > 1:
        counts["CPF-SAEM"] = min(options.saem_records, options.records)
    warnings.simplefilter("ignore", lpem.ConvergenceWarning)  # the table counts them
    print("    N  estimator    records       MSE        ms a fit  unconverged  reference")
    studies, agree = {}, True
    for samples in options.lengths:
        studies[samples] = study(samples, counts)
        agree &= report(samples, studies[samples])
    plot(studies, options.plot)
    print(f"The plot is in {options.plot}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
