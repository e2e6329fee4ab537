"""Times every feature at three lengths of record, and prints a Markdown table in milliseconds.

    OPENBLAS_NUM_THREADS=1 ./run python bench/timing.py [WORD ...]

With words, only the rows whose names hold one are run. Each cell is the least CPU time of a few
calls; a call that takes over a second runs once. A cell is left out, as "-", where ten times the
cell before it would exceed --limit seconds. "!" marks a fit that did not converge.
"""

import argparse
import contextlib
import importlib
import io
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from scipy import signal

import lpem
from lpem import TF, Noise, Polynomial, Saturation, Sigmoid, Wiener, WienerHammerstein
from lpem.cli import main

LENGTHS = (500, 81_920, 819_200)
G1, G2 = TF([0.3, 0.2, 0.1], [1, -1.1, 0.5]), TF([0.5, -0.2, 0.1], [1, -0.6, 0.2])
HIGH = TF(*signal.cheby1(6, 1, 0.4))
W, V, FREE = Noise(0.05, TF([1], [1, -0.6])), Noise(0.002), TF.free(3, 2)
CURVE, AR = Sigmoid(2, 2, 0.1), Noise.free(nd=1)
SPLINE = lpem.Spline(np.linspace(-2, 2, 8), np.tanh(np.linspace(-2, 2, 8)))
ARMA = Noise(0.05, TF([1, 0.4], [1, -1.2, 0.5]))


def own(x, a):
    return np.arctan(a * x)


def wiener(f, free_f, G=G1, free_G=FREE):
    return Wiener(G, f, w=W, v=V), Wiener(free_G, free_f, w=AR)


LINE = Polynomial([0, 1])
#: name → (the system, the model that is fitted to it)
CASES = {
    "Wiener-Hammerstein": (
        WienerHammerstein(G1, CURVE, G2, w=W, v=V),
        WienerHammerstein(FREE, Sigmoid(), FREE, w=AR),
    ),
    "Wiener, cubic": wiener(Polynomial([0, 1, 0.3, -0.1]), Polynomial.free(3)),
    "Wiener, saturation": wiener(Saturation(-0.6, 0.8), Saturation()),
    "Wiener, dead zone": wiener(lpem.DeadZone(-0.3, 0.4), lpem.DeadZone()),
    "Wiener, spline": wiener(SPLINE, lpem.Spline.free(8)),
    "Wiener, own function": wiener(lpem.Function(own, a=2), lpem.Function(own, a=2)),
    "Wiener, steep sigmoid": wiener(Sigmoid(2, 30, 0), Sigmoid()),
    "Wiener, pole at 0.999": wiener(CURVE, Sigmoid(), TF([0.03], [1, -0.999]), TF.free(1, 1)),
    "Wiener, order 6": wiener(CURVE, Sigmoid(), HIGH, TF.free(7, 6)),
    "Wiener, 2 outputs": (
        Wiener([[G1], [G2]], CURVE, w=Noise([[0.05, 0.02], [0.02, 0.05]]), v=V),
        Wiener([[FREE], [FREE]], Sigmoid(), w=Noise.free(correlated=True)),
    ),
    "Hammerstein": (lpem.Hammerstein(CURVE, G1, v=V), lpem.Hammerstein(Sigmoid(), FREE)),
    "Hammerstein-Wiener": (
        lpem.HammersteinWiener(Saturation(-1, 1.2), G1, CURVE, w=W, v=V),
        lpem.HammersteinWiener(Saturation(), FREE, Sigmoid(), w=AR),
    ),
    "ARX": (lpem.Hammerstein(LINE, G1, v=Noise(0.05, TF([1], G1.den))), lpem.arx(2, 3, 0)),
    "OE": (lpem.Hammerstein(LINE, G1, v=V), lpem.oe(3, 2, 0)),
    "Box-Jenkins": (lpem.Hammerstein(LINE, G1, v=ARMA), lpem.bj(3, 1, 2, 2, 0)),
}
TRUTH, MODEL = CASES["Wiener-Hammerstein"]


@cache
def record(n, name="Wiener-Hammerstein", initial="zero"):
    u = np.random.default_rng(1).standard_normal(n)
    return u, CASES[name][0].simulate(u, rng=1, initial=initial)


@cache
def fitted(n):
    return lpem.fit(MODEL, *record(n))


def fresh(n):
    """The result without what it has worked out on demand."""
    return lpem.Result.of(fitted(n)._fitted("timing"))


def fitting(name="Wiener-Hammerstein", change=lambda u, y: (u, y), **options):
    def row(n):
        data = change(*record(n, name, options.get("initial", "zero")))
        return lambda: lpem.fit(CASES[name][1], *data, **options)

    return row


def calling(call):
    return lambda n: (lambda u, y: lambda: call(u, y))(*record(n))


def after_fit(call):
    return lambda n: (fitted(n), lambda: call(fresh(n), *record(n)))[1]


def with_file(call):
    def row(n):
        path = Path(FOLDER.name) / f"{n}.csv"
        if not path.exists():
            np.savetxt(path, np.column_stack(record(n)), "%.7g", ",", header="u,y", comments="")
        return lambda: call(str(path))

    return row


def command(path):
    with contextlib.redirect_stdout(io.StringIO()):
        main(["fit", path, "--u", "u", "--y", "y", "--model", "wh", "--order", "2", "2"])


def gaps(u, y):
    return u, np.where(np.random.default_rng(2).random(len(y)) < 0.3, np.nan, y)


def pieces(u, y):
    return np.array_split(u, len(u) // 250), np.array_split(y, len(y) // 250)


def numpy_mean(u, _):
    z, weights = np.polynomial.hermite_e.hermegauss(16)
    x = signal.lfilter(G1.num, G1.den, u)[:, None] + np.sqrt(0.05 / 0.64) * z
    return signal.lfilter(G2.num, G2.den, CURVE(x) @ weights / weights.sum())


def numpy_simulation(u, _):
    w, v = np.random.default_rng(0).standard_normal((2, len(u)))
    x = signal.lfilter(G1.num, G1.den, u) + signal.lfilter([0.05**0.5], W.H.den, w)
    return signal.lfilter(G2.num, G2.den, CURVE(x)) + 0.002**0.5 * v


FOLDER = tempfile.TemporaryDirectory()
ROWS = {
    "baseline: one `lfilter` pass": calling(lambda u, y: signal.lfilter(G1.num, G1.den, u)),
    "baseline: mean in NumPy, 16 nodes": calling(numpy_mean),
    "baseline: simulation in NumPy": calling(numpy_simulation),
    "`mean`": calling(lambda u, y: TRUTH.mean(u)),
    "`simulate`": calling(lambda u, y: TRUTH.simulate(u, rng=0)),
    "`innovations`": calling(TRUTH.innovations),
    "`predict`, 10 steps": calling(lambda u, y: TRUTH.predict(u, y, 10)),
    "`predict`, unknown start": calling(lambda u, y: TRUTH.predict(u, y, initial="estimate")),
    "`forecast`": calling(lambda u, y: TRUTH.forecast(u, y, u[:100])),
    **{f"`fit`: {name}": fitting(name) for name in CASES},
    **{f"`fit`: {m}": fitting(method=m) for m in ("oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem")},
    **{f'`fit`: `initial="{mode}"`': fitting(initial=mode) for mode in ("zero", "periodic")},
    "`fit`: 30 % gaps": fitting(change=gaps),
    "`fit`: experiments of 250 samples": fitting(change=pieces),
    "`stderr`": after_fit(lambda result, u, y: result.stderr),
    "`diagnose`": after_fit(lambda result, u, y: result.diagnose()),
    "`compare`": after_fit(lambda result, u, y: result.compare(u, y)),
    "`plot`, drawn": after_fit(lambda result, u, y: result.plot().canvas.draw()),
    "`read`, CSV": with_file(lambda path: lpem.read(path, u="u", y="y")),
    "`lpem fit`": with_file(command),
}


def cell(call):
    """(seconds, what the call returned)."""
    best, spent = np.inf, 0.0
    for _ in range(20):
        begin = time.process_time()
        value = call()
        took = time.process_time() - begin
        best, spent = min(best, took), spent + took
        if spent > 0.25:
            break
    return best, value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--limit", type=float, default=np.inf)
    arguments = parser.parse_args()
    matplotlib.use("Agg")
    importlib.import_module("pandas")  # not within the first cell that reads a file
    warnings.simplefilter("ignore")
    print("| ms | " + " | ".join(f"N = {n:,}" for n in LENGTHS) + " |\n|---|--:|--:|--:|")
    for name, row in ROWS.items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        cells, seconds = [], 0.0
        for n in LENGTHS:
            if n == LENGTHS[-1] and 10 * seconds > arguments.limit:
                cells.append("-")
                continue
            seconds, value = cell(row(n))
            ms = float(f"{1e3 * seconds:.2g}")
            cells.append(f"{ms:,g}" + "!" * (not getattr(value, "converged", True)))
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
