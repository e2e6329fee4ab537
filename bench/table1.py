"""The paper's Table 1 on the Wiener-Hammerstein benchmark with process noise, beside ours.

LPEM_DATA=folder python bench/table1.py [--subsets 5] [--figure figure3.png]
"""

import argparse
import os
import sys
import time

import numpy as np

import lpem
from lpem import TF, Noise, Sigmoid, WienerHammerstein
from lpem.tables import Table

RECORDS = ("sweep", "multisine")
#: Abdalmoaty and Hjalmarsson's RMSE on those records.
PAPER = {
    "BLA": (0.0281, 0.0339),
    "BLA + nonlinearity": (0.0127, 0.0261),
    "OE-QPEM, experiment 7": (0.0116, 0.0171),
    "OE-QPEM": (0.0091, 0.0148),
}
MODEL = WienerHammerstein(TF.free(4, 3), Sigmoid(), TF.free(4, 3), w=Noise.free(nd=3))
PAPERS_MODEL = WienerHammerstein(TF.free(4, 3), Sigmoid(x0=0), TF.free(4, 3), w=Noise(), offset=0)


def fit(model, us, ys, method="auto"):
    return lpem.fit(model, us, ys, method=method, initial="periodic")


def with_nonlinearity(us, ys):
    """The paper's start: the BLA split between G1 and G2, with only f and w then fitted."""
    problem = lpem.Problem(PAPERS_MODEL, us[0], ys[0], initial="periodic")
    start = problem.model(problem.start)
    G1, G2 = (TF(G.num, G.den) for G in (start.G1, start.G2))
    return fit(WienerHammerstein(G1, start.f, G2, w=Noise(), offset=0), us[0], ys[0], "oe-qpem")


def compared(result, records):
    return result.compare(*records, process_noise=False, initial="periodic")


def row(name, run, tests):
    began = time.process_time()
    result = run()
    seconds = time.process_time() - began
    scores = [compared(result, tests[record]).rmse for record in RECORDS]
    print(f"{name}: {scores[0]:.4f}, {scores[1]:.4f} in {seconds:.1f} s", file=sys.stderr)
    theirs = [f"{x:.4f}" for x in PAPER[name]] if name in PAPER else ["", ""]
    state = "" if result.converged else "not converged"
    return result, (name, *(f"{x:.4f}" for x in scores), *theirs, f"{seconds:.1f}", state)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subsets", type=int, default=5, choices=range(6))
    parser.add_argument("--figure", help="where to save the paper's Figure 3")
    args = parser.parse_args()
    if "LPEM_DATA" not in os.environ:
        parser.error("set LPEM_DATA to the folder of benchmark records")
    benchmark = lpem.datasets.wh_process_noise(os.environ["LPEM_DATA"])
    (us, ys), tests = benchmark.estimation, benchmark.test
    runs = {
        "BLA": lambda: lpem.bla(us, ys, 7, 6, initial="periodic"),
        "BLA + nonlinearity": lambda: with_nonlinearity(us, ys),
        "OE-QPEM, experiment 7": lambda: fit(PAPERS_MODEL, us[6], ys[6], "oe-qpem"),
        "OE-QPEM": lambda: fit(PAPERS_MODEL, us, ys, "oe-qpem"),
        "auto": lambda: fit(MODEL, us, ys),
    }
    for i in range(args.subsets):
        kept = [[x for j, x in enumerate(xs) if j // 2 != i] for xs in (us, ys)]
        runs[f"auto without {2 * i + 1}, {2 * i + 2}"] = lambda kept=kept: fit(MODEL, *kept)
    results, rows = zip(*(row(name, run, tests) for name, run in runs.items()), strict=True)
    notes = ["The OE-QPEM cost is flat in the variance of w, on which its scores depend."]
    if args.subsets:
        scores = np.array([one[1:3] for one in rows[-args.subsets :]], dtype=float)
        for record, column in zip(RECORDS, scores.T, strict=True):
            notes.append(f"auto on eight experiments, {record}: {column.min()} to {column.max()}")
    header = ("", *RECORDS, *(f"paper, {record}" for record in RECORDS), "CPU s", "")
    print(Table(["RMSE of the noise-free simulation"], header, rows, notes).text())
    if args.figure:
        both = [[tests[record][i] for record in RECORDS] for i in range(2)]
        compared(results[list(runs).index("auto")], both).plot().savefig(args.figure)


if __name__ == "__main__":
    main()
