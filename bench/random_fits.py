"""Fits of random models to random records, each checked for the faults that no fit may have.

    python bench/random_fits.py [--count 100] [--seed 0]

A seed draws the structure, nonlinearities, noises, channel counts, method, start, units, operating
point, gaps, experiments and length. One record in four is ill-posed in one of the ways below.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from reliability import CURVES, EVEN_CURVES, random_curve, random_filter
from scipy.optimize import least_squares
from scipy.signal import lfilter

import lpem
from lpem import TF, Noise, Polynomial

BLOCK = ("wiener", "hammerstein", "wh", "hw")
LINEAR = ("arx", "armax", "oe", "bj")
METHODS = ("auto", "auto", "oe-qpem", "oe-wqpem", "ol-qpem", "ol-wqpem")
ILLS = ("short", "one sine", "binary u", "unrelated y", "outlier", "quantised y", "no noise")


class Case(NamedTuple):
    words: str
    model: object
    u: list
    y: list
    method: str
    initial: str
    truth: object
    #: The system's mean, where the record is a plain draw from a system that the model holds.
    mean: list | None


def random_noise(rng, size):
    """White, AR or ARMA noise of about that size, and the free noise of its orders."""
    nc, nd = [(0, 0), (0, 0), (0, 1), (1, 1)][rng.integers(4)]
    H = TF([1, *rng.uniform(-0.6, 0.6, nc)], [1, *rng.uniform(-0.85, 0.5, nd)])
    return Noise(size**2, H), Noise.free(nc, nd)


def filters(rng, rows, x):
    pairs = [[random_filter(rng, one) for one in x.T] for _ in range(rows)]
    return [[[pair[k] for pair in row] for row in pairs] for k in range(2)]


def curves(rng, count, kinds, words):
    chosen = rng.choice(kinds, count).tolist()
    words += chosen
    return [list(side) for side in zip(*(random_curve(rng, k) for k in chosen), strict=True)]


def random_models(rng, structure, u, ny, words):
    """The system and the model to fit."""
    nu = u.shape[1]
    v = [random_noise(rng, rng.uniform(0.03, 0.3)) for _ in range(ny)]
    true, free = ({"v": list(side)} for side in zip(*v, strict=True))
    if structure in LINEAR:
        G, lines = filters(rng, ny, u)[0], [Polynomial([0, 1])] * nu
        orders = rng.integers(1, 4, {"arx": 2, "armax": 3, "oe": 2, "bj": 4}[structure]).tolist()
        words.append(str(orders))
        return lpem.Hammerstein(lines, G, **true), getattr(lpem, structure)(*orders, nk=0)
    kinds = CURVES + CURVES + EVEN_CURVES
    if structure == "hammerstein":
        build, blocks = lpem.Hammerstein, [curves(rng, nu, kinds, words), filters(rng, ny, u)]
    else:
        nx = 1 if structure == "wh" else ny
        w = [random_noise(rng, rng.uniform(0.1, 0.4)) for _ in range(nx)]
        true["w"], free["w"] = (list(side) for side in zip(*w, strict=True))
        if rng.random() < 0.3:
            true["w"], free["w"] = None, None if rng.random() < 0.6 else free["w"]
        build, blocks = lpem.Wiener, [filters(rng, nx, u), curves(rng, nx, kinds, words)]
        if structure == "wh":
            build, blocks = lpem.WienerHammerstein, [*blocks, filters(rng, ny, u[:, :1])]
        elif structure == "hw":
            build, blocks = lpem.HammersteinWiener, [curves(rng, nu, CURVES, words), *blocks]
    true_blocks, free_blocks = zip(*blocks, strict=True)
    return build(*true_blocks, **true), build(*free_blocks, **free)


def random_case(seed):
    rng = np.random.default_rng([seed, 77])
    structure = str(rng.choice(BLOCK + BLOCK + LINEAR))
    method = str(rng.choice(METHODS))
    initial = str(rng.choice(["estimate", "estimate", "zero", "periodic"]))
    nu, ny = 1 + (rng.random(2) < 0.12)
    ill = str(rng.choice(ILLS)) if rng.random() < 0.25 else ""
    samples = int(rng.integers(8, 60) if ill == "short" else rng.choice([200, 500, 1200]))
    words = [structure, method, initial, f"{nu} x {ny}", f"N = {samples}", ill]
    u = lfilter([1], [1, -rng.choice([0, 0.7])], rng.standard_normal((samples + 50, nu)), axis=0)
    u /= u.std(axis=0)
    truth, model = random_models(rng, structure, u, ny, words)
    if ill == "one sine":
        u = np.sin(np.outer(np.arange(len(u)), rng.uniform(0.1, 2, nu)))
    elif ill == "binary u":
        u = np.sign(u)
    cuts = np.unique(rng.integers(1, samples, rng.choice([0, 0, 0, 1, 4])))
    lead = 50 * (initial == "estimate")  # so that each experiment starts mid-run
    us = [u[50 + a - lead : 50 + b] for a, b in zip([0, *cuts], [*cuts, samples], strict=True)]
    start = "periodic" if initial == "periodic" else "zero"
    ys = truth.simulate(us, rng=seed, noise=ill != "no noise", initial=start)
    us, ys, means = ([x[lead:] for x in xs] for xs in (us, ys, truth.mean(us, initial=start)))
    if ill == "unrelated y":
        ys = [rng.standard_normal(y.shape) for y in ys]
    elif ill == "outlier":
        ys[0][len(ys[0]) // 2] += 100
    elif ill == "quantised y":
        ys = [np.round(y) for y in ys]
    if gaps := rng.choice([0, 0, 0, 0.1, 0.5]):
        ys = [np.where(rng.random(y.shape) < gaps, np.nan, y) for y in ys]
    ku, ky, du, dy = 1.0, 1.0, 0.0, 0.0
    if rng.random() < 0.3:
        ku, ky = 10 ** rng.uniform(-6, 6, 2)
    if rng.random() < 0.2:
        du, dy = 50.0 * (initial != "zero"), 1000.0
    words += [f"{len(us)} experiments", f"gaps {gaps}", f"u {ku:.0e} (+{du}), y {ky:.0e} (+{dy})"]
    us, (ys, means) = (
        [ku * (x + du) for x in us],
        ([ky * (x + dy) for x in xs] for xs in (ys, means)),
    )
    words = ", ".join(filter(None, words))
    links = truth.links  # a fixed curve or an arctangent cannot follow every unit and level
    rigid = any(
        isinstance(f, lpem.Function | lpem.Saturation | lpem.DeadZone)
        or f.values.tolist() == [0, 0, 1]
        for f in links.f0 + links.f
    )
    held = not (ill or structure in LINEAR or (rigid and (du or ku != 1)))
    return Case(words, model, us, ys, method, initial, truth, means if held else None)


def fit(case):
    """The result, or None if the data are refused with a reason."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", lpem.ConvergenceWarning)
        try:
            return lpem.fit(case.model, case.u, case.y, method=case.method, initial=case.initial)
        except ValueError as error:
            if any(cause in str(error) for cause in ("has only", "takes only", "is constant")):
                return None
            raise


def gain_of_polishing(case, result):
    """What SciPy still gains from the result, in noise variances beyond one for each start state.

    `Problem` has no prior on the states, so each may gain that much.
    """
    weight = result.estimate.main.loss.weight
    options = {"method": result.method, "weight": weight and weight.model}
    ys = [y.copy() for y in case.y]
    for y, outliers in zip(ys, result.outliers, strict=True):
        y[outliers] = np.nan
    problem = lpem.Problem(result.model, case.u, ys, initial=case.initial, **options)
    with np.errstate(all="ignore"):
        found = least_squares(
            problem.residuals, problem.start, problem.jacobian, problem.bounds,
            x_scale="jac", max_nfev=12,
        )  # fmt: skip
    before, samples = problem.value(problem.start), sum(np.isfinite(y).sum() for y in case.y)
    spread = np.nanstd(np.concatenate(case.y), axis=0).max()
    unit = 1.0 if result.method == "ol-wqpem" else before / samples
    unit += (1e-7 * spread) ** 2 * result.method.endswith("-qpem")
    states = sum(name.startswith("state") for name in problem.names)
    return (before - problem.value(found.x)) / unit - states


def error_ratio(case, result):
    """The mean squared error of the fitted mean over that of the true one, in the worst output."""
    means = np.concatenate(case.y) - np.concatenate(case.mean)
    errors = result.compare(case.u, case.y, initial=case.initial).rmse
    return np.max(errors**2 / np.nanmean(means**2, axis=0))


def faults(case, result):
    """What is wrong with `result`, in words."""
    found = []
    if not np.isfinite([result.cost, *result.params.values()]).all():
        found.append("a value is not finite")
    if np.isnan(list(result.stderr.values())).any():
        found.append("a standard error is NaN")
    lost = [np.isfinite(e) != np.isfinite(y) for e, y in zip(result.residuals, case.y, strict=True)]
    for own, outliers in zip(lost, result.outliers, strict=True):
        own[:5] = own[outliers] = False  # a fit may set these aside
    if any(own.any() for own in lost):
        found.append("a residual is not finite")
    if not np.isfinite(np.concatenate(result.model.mean(case.u))).all():
        found.append("the mean is not finite")
    result.summary()
    # A mixture minimises no one criterion, nor do several outputs that were fitted apart.
    one = result.method == case.method or ("+" not in result.method and case.y[0].ndim == 1)
    if result.converged and one and "no noise" not in case.words:
        allowed = 10 + len(result.params) if "flat valley" in result.message else 5
        allowed += 3 * result.model.roles.hidden.sum()  # which `Problem` frees, to fit noise
        if (gain := gain_of_polishing(case, result)) > allowed:
            found.append(f"it claims convergence, but SciPy gains {gain:.3g} noise variances")
    if case.mean is not None and (ratio := error_ratio(case, result)) > 1.3:
        found.append(f"its mean's squared error is {ratio:.3g} times the system's")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first case's seed")
    args = parser.parse_args()
    for seed in range(args.seed, args.seed + args.count):
        case, began = random_case(seed), time.process_time()
        try:
            result = fit(case)
            seconds = time.process_time() - began
            found = faults(case, result) if result else []
            found += [result.message] if result and not result.converged else []
            found += [f"it took {seconds:.0f} s"] * (seconds > 3)
        except Exception as error:
            found = [repr(error)]
        if found:
            print(f"{seed}: {case.words}\n   ", "; ".join(found), flush=True)


if __name__ == "__main__":
    main()
