"""Reliability, accuracy, coverage and time of default fits, on random systems and records.

    python bench/scoreboard.py [--count 1000] [--seed 0] [--save new.json] [--beside old.json]

It calls only the public interface, so any release can run it. `--beside` prints a saved run of the
same seeds next to each figure.

| column | meaning |
|---|---|
| good | fits whose RMS error on the record is within 10 % of the true system's |
| false | fits that are not good and claim convergence |
| converged | fits that claim it |
| excess | median of Σ(ŷ − the true system's ŷ)², in noise variances; about the parameter count |
| covered | 95 % intervals that hold the true value, among converged fits |
| ms | median time of the fit with its standard errors |
"""

import argparse
import json
import signal
import time
import warnings
from pathlib import Path

import numpy as np
from board.records import draw

import lpem


def scored(seed, limit):
    """The outcome of one fit. A fit that raises, or takes over `limit` seconds, is not good."""
    record = draw(seed)
    row = {"seed": seed, "classes": record.classes, "ratio": np.inf, "converged": False}
    signal.alarm(limit)
    try:
        with warnings.catch_warnings(action="ignore"):
            begun = time.process_time()
            result = lpem.fit(record.model, record.u, record.y)
            spans = result.conf_int()
            row["seconds"] = time.process_time() - begun
            steps = 1 if "closed loop" in record.classes else None
            y_hat = result.compare(record.u, record.y, steps=steps).y_hat
    except Exception as error:
        return row | {"message": f"{type(error).__name__}: {error}"}
    finally:
        signal.alarm(0)
    y, y_hat, best = (signal[5:] for signal in (record.y, y_hat, record.best))
    noise = np.mean((y - best) ** 2)
    return row | {
        "ratio": float(np.sqrt(np.mean((y - y_hat) ** 2) / noise)),
        "converged": result.converged,
        "message": result.message,
        "excess": float(np.sum((y_hat - best) ** 2) / noise),
        "covered": np.mean([spans[k][0] <= x <= spans[k][1] for k, x in record.truth.items()]),
    }


def figures(rows):
    good, converged = np.array([[row["ratio"] < 1.1, row["converged"]] for row in rows]).T
    ended = [row for row in rows if row["converged"]] or [{}]
    return [
        100 * good.mean(),
        100 * (converged & ~good).mean(),
        100 * converged.mean(),
        np.median([row.get("excess", np.inf) for row in rows]),
        100 * np.mean([row.get("covered", np.nan) for row in ended]),
        1e3 * np.median([row.get("seconds", np.inf) for row in rows]),
    ]


def report(*runs):
    print("| class | fits | good % | false % | converged % | excess | covered % | ms |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in ["all", *sorted({name for row in runs[0] for name in row["classes"]})]:
        chosen = [[row for row in run if name in ["all", *row["classes"]]] for run in runs]
        cells = zip(*map(figures, chosen), strict=True)
        texts = (f"{new:.1f}" + "".join(f" ({x:.1f})" for x in old) for new, *old in cells)
        print(f"| {name} | {len(chosen[0])} | {' | '.join(texts)} |")


def late(*_):
    raise TimeoutError("no answer in time")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int, default=30, help="seconds for one fit")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--beside", type=Path)
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, late)
    seeds, rows = range(options.seed, options.seed + options.count), []
    for seed in seeds:
        rows.append(row := scored(seed, options.limit))
        if not (row["ratio"] < 1.1 and row["converged"]):
            print(f"{seed}: {row['ratio']:.3g}, {', '.join(row['classes'])}: {row['message']}")
    if options.save:
        options.save.write_text(json.dumps(rows))
    others = [json.loads(options.beside.read_text())] if options.beside else []
    report(rows, *([row for row in run if row["seed"] in seeds] for run in others))


if __name__ == "__main__":
    main()
