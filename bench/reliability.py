"""How often a fit from no start values reaches the cost of the true model.

    python bench/reliability.py [--count 40] [--seed 0] [--structures wiener wh] [--curves abs]

Each system has random stable filters of orders 1 to 3, process noise, and one of the curves below.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import lpem
from lpem import TF, DeadZone, Function, Noise, Polynomial, Saturation, Sigmoid, Spline

STRUCTURES = ("wiener", "hammerstein", "wh", "hw")
CURVES = ("sigmoid", "cubic", "saturation", "deadzone", "spline", "function")
EVEN_CURVES = ("square", "quadratic", "abs")


class Problem(NamedTuple):
    truth: object
    model: object
    u: np.ndarray
    y: np.ndarray


def random_filter(rng, x):
    """A stable TF that gives `x` unit standard deviation, and the free TF of its orders."""
    order, delay = int(rng.integers(1, 4)), int(rng.integers(0, 2))
    poles = rng.uniform(-0.6, 0.92, order).astype(complex)
    if order > 1 and rng.random() < 0.6:
        pole = rng.uniform(0.4, 0.92) * np.exp(1j * rng.uniform(0.1, 2.5))
        poles[:2] = pole, pole.conjugate()
    count = order + 1 - delay
    num, den = np.append(np.zeros(delay), rng.standard_normal(count)), np.poly(poles).real
    return TF(num / lfilter(num, den, x).std(), den), TF.free(count, order, delay)


def arctangent(x, a, b):
    return a * np.arctan(b * x)


def random_curve(rng, kind):
    """A nonlinearity that bends within ±2, and the free block of its family."""
    low, high = -rng.uniform(0.3, 1.3), rng.uniform(0.3, 1.3)
    if kind == "sigmoid":
        return Sigmoid(rng.uniform(1, 4), rng.uniform(1, 5), rng.uniform(-0.5, 0.5)), Sigmoid()
    if kind == "cubic":
        return Polynomial([0, 1, *rng.uniform(-1, 1, 2) * [0.6, 0.25]]), Polynomial.free(3)
    if kind == "quadratic":
        return Polynomial([0, rng.uniform(-0.2, 0.2), 1]), Polynomial.free(2)
    if kind == "saturation":
        return Saturation(low, high), Saturation()
    if kind == "deadzone":
        return DeadZone(0.7 * low, 0.7 * high), DeadZone()
    if kind == "spline":
        knots = np.linspace(-3, 3, 5)
        return Spline(knots, np.cumsum(rng.uniform(0.1, 2, 5)) - 3), Spline.free(12)
    if kind == "function":
        return Function(arctangent, a=high, b=-3 * low), Function(arctangent, a=None, b=None)
    return (Polynomial([0, 0, 1]) if kind == "square" else Function(np.abs),) * 2


def random_problem(structure, kind, seed, samples=4000):
    """A system with its input, white or coloured, and one noisy output."""
    rng = np.random.default_rng([seed, STRUCTURES.index(structure)])
    u = rng.standard_normal(samples) if rng.random() < 0.7 else rng.uniform(-1, 1, samples)
    u = lfilter([1], [1, -rng.choice([0, 0, 0.5, 0.8])], u)
    u /= u.std()
    curve, w = random_curve(rng, kind), (Noise(rng.uniform(0.1, 0.5) ** 2), Noise())
    if structure == "hammerstein":
        build, blocks, w = lpem.Hammerstein, [curve, random_filter(rng, curve[0](u))], None
    elif structure == "hw":
        first = random_curve(rng, rng.choice(CURVES))
        build, blocks = lpem.HammersteinWiener, [first, random_filter(rng, first[0](u)), curve]
    else:
        build, blocks = lpem.Wiener, [random_filter(rng, u), curve]
        if structure == "wh":
            build, blocks = lpem.WienerHammerstein, [*blocks, random_filter(rng, u)]
    true_blocks, free_blocks = zip(*blocks, strict=True)
    true_w, free_w = ({}, {}) if w is None else ({"w": one} for one in w)
    spread = build(*true_blocks, **true_w, v=None, offset=0).mean(u).std()
    v = Noise((spread * rng.uniform(0.03, 0.3)) ** 2)
    truth = build(*true_blocks, **true_w, v=v, offset=0)
    return Problem(truth, build(*free_blocks, **free_w), u, truth.simulate(u, rng=seed))


def cost_ratio(problem, **options):
    """The cost of the fit over that of the true model; at most 1 is a success."""
    truth, model, u, y = problem
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = lpem.fit(model, u, y, method="oe-qpem", **options)
    return result.cost / np.nanmean((y - truth.mean(u)) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=40, help="systems of each structure")
    parser.add_argument("--seed", type=int, default=0, help="the first system's seed")
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--initial", default="estimate")
    parser.add_argument("--structures", nargs="+", default=STRUCTURES, choices=STRUCTURES)
    parser.add_argument("--curves", nargs="+", default=CURVES, choices=CURVES + EVEN_CURVES)
    args = parser.parse_args()
    for structure in args.structures:
        began, missed = time.process_time(), []
        for seed in range(args.seed, args.seed + args.count):
            kind = args.curves[seed % len(args.curves)]
            problem = random_problem(structure, kind, seed, args.samples)
            if (ratio := cost_ratio(problem, initial=args.initial)) > 1:
                missed.append(f"{seed} ({kind}, {ratio:.4f})")
        seconds = (time.process_time() - began) / args.count
        print(f"{structure}: {args.count - len(missed)} of {args.count}, {seconds:.2f} s each")
        if missed:
            print("  missed, with the cost ratio:", ", ".join(missed), flush=True)


if __name__ == "__main__":
    main()
