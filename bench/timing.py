"""Times every feature beside a peer or baseline, and prints a Markdown table.

    ./run --group bench python bench/timing.py [WORD ...] [--lengths N ...] [--limit SECONDS]

With words, only the rows whose name or section holds one are run. The group adds the optional
peers; a row whose peer is missing has no ratio.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
from timed import fits, uses

SECTIONS = uses.SECTIONS | fits.SECTIONS
LENGTHS = 500, 81_920, 819_200
LEGEND = """\
A cell is lpem's CPU time in ms and, in brackets, that time over the baseline's: below 1, lpem is
faster. Each is the least of up to 20 calls with one BLAS thread; a slow call runs once. A model's
methods are timed on its first use, before it has kept any tables. "passes" is lpem's time at
N = {middle:,} over that of one second-order `lfilter`.

| mark | meaning |
|---|---|
| † | the baseline has an easier job: it is given a start near the truth, or leaves out the noise \
model, the start state or what its name says |
| ! | the fit did not converge |
| ≠ | the answers differ by more than the row allows, as at two local minima; stderr has both |
| left out, (–) | lpem, or the baseline, would take over {limit:g} s; `--limit inf` runs them |
| dense | Σ is N × N on both sides, so only N = 500 is timed |

Rows that name no model use a second-order Wiener-Hammerstein model with a sigmoid and AR(1) process
noise. lpem's fits have default options and no start values, unless the row says otherwise.
"MINPACK, mean" is OE-QPEM with an exact Jacobian and a table of the smoothed curve, from rest and
from values 10 % off the truth. A "same start" row gives lpem those too, and only the mean's
parameters to fit. The square law is the paper's first example, whose one parameter Brent's
method finds between 0.2 and 0.95.
"""


def rounded(value):
    return f"{float(f'{value:.2g}'):,.10g}"


def compared(row, n, limit):
    """(the cell's text, lpem's seconds, their ratio to the baseline's)."""
    ours = row.ours.cell(n, limit)
    if ours.seconds is None:
        return ours.mark, None, None
    text, theirs = rounded(1e3 * ours.seconds) + ours.mark, row.baseline.cell(n, limit)
    if theirs.seconds is None:
        return f"{text} ({theirs.mark.replace('left out', '–')})", ours.seconds, None
    ratio = ours.seconds / theirs.seconds
    text += f" ({rounded(ratio)})"
    if row.tolerance is not None:
        gap = np.linalg.norm(ours.answer - theirs.answer) / np.linalg.norm(theirs.answer)
        if not gap <= (row.tolerance(n) if callable(row.tolerance) else row.tolerance):
            print(f"{row.name}, N = {n}: {ours.answer} against {theirs.answer}", file=sys.stderr)
            text += " ≠"
    return text, ours.seconds, ratio


def worst(title, ratios):
    """The five worst rows among (ratio, N, name), each at its worst N."""
    rows = {name: (ratio, n, name) for ratio, n, name in sorted(ratios)}
    if rows:
        print(f"\n{title}:\n")
    for place, (ratio, n, name) in enumerate(sorted(rows.values(), reverse=True)[:5], 1):
        print(f"{place}. {name}: {rounded(ratio)} at N = {n:,}")


def table(words, lengths, limit):
    middle = min(lengths, key=lambda n: abs(np.log(n / LENGTHS[1])))
    one_pass = uses.PASS.cell(middle, limit).seconds
    print(LEGEND.format(middle=middle, limit=limit))
    print("| job | baseline | " + " | ".join(f"N = {n:,}" for n in lengths) + " | passes |")
    print("|---|---|" + "--:|" * (len(lengths) + 1))
    ratios, steep = {False: [], True: []}, []
    for section, rows in SECTIONS.items():
        rows = [r for r in rows if not words or any(w in r.name or w in section for w in words)]
        if rows:
            print(f"| **{section}** |" + " |" * (len(lengths) + 2))
        for row in rows:
            texts, times, found = zip(*(compared(row, n, limit) for n in lengths), strict=True)
            seconds = times[lengths.index(middle)]
            passes = rounded(seconds / one_pass) if seconds else ""
            cells = row.name, row.baseline.name + " †" * row.easier, *texts, passes
            print("| " + " | ".join(cells) + " |", flush=True)
            pairs = zip(found, lengths, strict=True)
            ratios[row.easier] += [(ratio, n, row.name) for ratio, n in pairs if ratio]
            for n, m, before, after in zip(lengths, lengths[1:], times, times[1:], strict=False):
                # Leaving the cache alone can cost half as much again.
                if before and after and after / before > 1.5 * m / n:
                    steep.append(f"{row.name} ({after / before:.0f} times from {n:,} to {m:,})")
    worst("The worst ratios on the same job", ratios[False])
    worst("The same on long records", [entry for entry in ratios[False] if entry[1] > LENGTHS[0]])
    worst("The worst ratios to an easier job (†)", ratios[True])
    print(f"\nRows that grow over 1.5 times as fast as N: {'; '.join(steep) or 'none'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, metavar="N")
    parser.add_argument("--limit", type=float, default=10, metavar="SECONDS", help="for one call")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    # pysib prints its progress from C, so the table moves to a descriptor of its own.
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    table(arguments.words, sorted(arguments.lengths), arguments.limit)
