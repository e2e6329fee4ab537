"""Linear approximations that need no start values: FIR fits, their poles, and ARMA noise.

Everything here works on one long record from `joined`, where NaN in y marks a row to skip.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg
from scipy.linalg.lapack import dposv

from lpem._core.filtering import filtered
from lpem._core.poles import settling_time
from lpem.signals import Array, Data, Experiment

_ROWS_AT_ONCE = 4096


def joined(data: Data, initial: str, lead: int) -> Experiment:
    """All experiments end to end, each after `lead` samples of its likely past, with no y."""
    us, ys = [], []
    for experiment in data:
        u, y = experiment.u, experiment.y
        if initial == "periodic":
            past = u.take(np.arange(-lead, 0), axis=0, mode="wrap")
        elif initial == "zero":
            past = np.zeros((lead, data.nu))
        else:  # the past is unknown, so the outputs that depend on it most are skipped
            past = np.tile(u[: max(lead, 1)].mean(axis=0), (lead, 1))
            y = y.copy()
            y[: skipped(len(y), lead)] = np.nan
        us += [past, u]
        ys += [np.full((lead, data.ny), np.nan), y]
    return Experiment(np.concatenate(us), np.concatenate(ys))


def skipped(samples: int, lead: int) -> int:
    """How many outputs `joined` skips at the start of an experiment whose past is unknown."""
    return min(lead // 2, samples // 8)


def lagged(x: Array, count: int, delay: int = 0) -> Array:
    """A view whose entry [t, ..., k] is x[t − delay − k, ...], and zero before the record."""
    padded = np.concatenate([np.zeros((delay + count - 1, *x.shape[1:])), x])
    return sliding_window_view(padded, count, axis=0)[: len(x), ..., ::-1]


def regress(columns: Array, y: Array) -> Array:
    """Least-squares coefficients over the rows without NaN, safe when columns are dependent."""
    rows = ~np.isnan(y + columns.sum(axis=1))
    if not rows.all():
        columns, y = columns[rows], y[rows]
    return solve_normal(columns.T @ columns, columns.T @ y)


def solve_normal(gram: Array, moment: Array) -> Array:
    """Solve normal equations with a ridge just above rounding, relative to each column."""
    ridged = gram.copy()
    ridged.reshape(-1)[:: len(gram) + 1] += 1e-12 * gram.diagonal() + 1e-300
    if len(gram):
        _, solution, indefinite = dposv(ridged, moment)
        if not indefinite:
            return np.asarray(solution)
    return np.asarray(np.linalg.solve(ridged, moment), dtype=float)


def impulse_response(u: Array, y: Array, taps: int) -> Array:
    """The FIR filters (taps, nu) from `u` (N, nu) to `y` (N,), fitted along with a constant.

    A prior that decays along the taps settles what the input does not excite. Its rate is the
    one of a few with the highest marginal likelihood.
    """
    seen = ~np.isnan(y)
    count, nu = int(seen.sum()), u.shape[1]
    if count < 2 or not np.ptp(y[seen]):
        return np.zeros((taps, nu))
    u_size, y_size = np.where(np.ptp(u, axis=0) > 0, u.std(axis=0), np.inf), y[seen].std()
    u, y = (u - u.mean(axis=0)) / u_size, np.where(seen, y - y[seen].mean(), 0.0) / y_size
    gram, moment = _normal_equations(u, y, seen, taps)

    def posterior(rate: float, noise: float) -> tuple[float, Array, float]:
        spread = np.tile(np.sqrt(1 - rate * rate) * rate ** np.arange(taps), nu)
        scaled = gram * np.outer(spread, spread / noise) + np.eye(len(gram))
        factor = linalg.cho_factor(scaled, check_finite=False)
        h = spread * linalg.cho_solve(factor, spread * moment / noise, check_finite=False)
        left = count - h @ moment
        return left / noise + 2 * np.log(np.diag(factor[0])).sum(), h, left

    left = posterior(np.exp(-1 / taps), 1e-3)[2]
    noise = min(max(left / max(count - taps * nu, count / 4), 1e-7), 1.0)
    fits = [posterior(np.exp(-decays / taps), noise) for decays in (1, 4, 10, 25)]
    return min(fits, key=lambda fit: fit[0])[1].reshape(nu, taps).T * y_size / u_size


def _normal_equations(u: Array, y: Array, seen: Any, taps: int) -> tuple[Array, Array]:
    """ΦᵀΦ and Φᵀy of the centred lags of u over the rows `seen`, without forming Φ."""
    nu, size = u.shape[1], fft.next_fast_len(len(u) + taps, real=True)
    spectra = fft.rfft(np.vstack([u.T, y, seen]), size)
    # correlation[i, j, k] = Σ u_i[t − k] signal_j[t]
    correlation = np.array([fft.irfft(one.conj() * spectra, size) for one in spectra[:nu]])
    lags = np.subtract.outer(np.arange(taps), np.arange(taps))
    gram = correlation[:, :nu, lags].transpose(0, 2, 1, 3).reshape(nu * taps, nu * taps)
    # That Toeplitz matrix sums over all time, so take out the rows that are not observed.
    rows = lagged(np.vstack([u, np.zeros((taps, nu))]), taps)
    unseen = np.flatnonzero(np.concatenate([~seen, np.ones(taps, bool)]))
    for first in range(0, len(unseen), _ROWS_AT_ONCE):
        part = rows[unseen[first : first + _ROWS_AT_ONCE]].reshape(-1, nu * taps)
        gram -= part.T @ part
    sums = correlation[:, nu + 1, :taps].ravel()
    return gram - np.outer(sums, sums / seen.sum()), correlation[:, nu, :taps].ravel()


def hankel_denominators(h: Array, orders: Iterable[int]) -> list[Array]:
    """A stable denominator of each order for the impulse responses `h`, (taps,) or (taps, k).

    The leading singular vectors of the Hankel matrix span the observability matrix, whose shift
    has the poles as eigenvalues. Poles that too few taps cannot give are zero.
    """
    h = h.reshape(len(h), -1)
    rows = (len(h) + 2) // 2 if len(h) else 0
    basis = np.zeros((0, 0))
    if rows > 1:
        hankel = sliding_window_view(h, rows, axis=0).reshape(-1, rows).T
        basis = np.linalg.svd(hankel, full_matrices=False)[0][:, : rows - 1]
    denominators = []
    for order in orders:
        leading, den = basis[:, :order], np.eye(1, order + 1)[0]
        if leading.size:
            shift = np.linalg.lstsq(leading[:-1], leading[1:], rcond=None)[0]
            den[: len(shift) + 1] = np.poly(shift).real
        denominators.append(stabilised(den))
    return denominators


def stabilised(polynomial: Array, radius: float = 0.9995) -> Array:
    """A monic `polynomial` with its roots reflected into the unit circle, within `radius`."""
    if settling_time(polynomial / radius ** np.arange(len(polynomial))) >= 0:
        return polynomial
    roots = np.roots(polynomial)
    size = np.abs(roots)
    outside = size > radius
    if not outside.any():
        return polynomial
    roots[outside] *= np.minimum(1 / size[outside], radius) / size[outside]
    return np.asarray(np.poly(roots).real, dtype=float)


def numerators(
    u: Array, y: Array, dens: Sequence[Array], counts: Sequence[int], delays: Sequence[int]
) -> list[Array]:
    """The numerators, `counts` long after `delays`, that best give `y` from the columns of u."""
    parts = [
        lagged(filtered([1.0], den, x), count, delay)
        for x, den, count, delay in zip(u.T, dens, counts, delays, strict=True)
    ]
    solution = regress(np.hstack([*parts, np.ones((len(y), 1))]), y)
    return np.split(solution, np.cumsum(counts))[:-1]


def iterated_denominator(u: Array, y: Array, den: Array, count: int, delay: int) -> Array:
    """`den` after a few Steiglitz-McBride steps, which find poles too slow for an FIR fit.

    `u` and `y` are single channels, and the numerator has `count` coefficients after `delay`.
    """
    seen, order = ~np.isnan(y), len(den) - 1
    if not order or not seen.any():
        return den
    time = np.arange(len(y))
    signals = np.column_stack([u, np.interp(time, time[seen], y[seen]), np.ones(len(y))])
    for _ in range(6):
        x, z, level = filtered([1.0], den, signals).T
        columns = np.hstack([-lagged(z, order, 1), lagged(x, count, delay), level[:, None]])
        den = stabilised(np.append(1.0, regress(columns[seen], z[seen])[:order]))
    return den


def arma(e: Array, nc: int, nd: int) -> tuple[Array, Array, float]:
    """Monic, stable C and D and the variance of ε in e = C/D ε, by Hannan-Rissanen."""
    seen = ~np.isnan(e)
    filled = np.where(seen, e, 0.0)
    c, d = np.ones(1), np.ones(1)
    if nc + nd:
        columns = [-lagged(filled, nd, 1)] if nd else []
        if nc:
            past = lagged(filled, max(1, min(4 * (nc + nd) + 10, int(seen.sum()) // 5)), 1)
            columns.append(lagged(np.where(seen, filled - past @ regress(past, e), 0.0), nc, 1))
        whole = lagged(seen.astype(float), max(nc, nd) + 1).all(axis=1)
        target = np.where(whole, e, np.nan) if whole.sum() > 5 * (nc + nd) else e
        solution = regress(np.hstack(columns), target)
        d, c = (
            stabilised(np.append(d, solution[:nd])),
            stabilised(np.append(c, solution[nd:]), 0.99),
        )
    innovations = filtered(d, c, filled)[seen]
    return c, d, float(innovations @ innovations) / max(len(innovations), 1)
