"""The covariance Q of a sum of scores, Σ r(t) J(t).

The errors r are taken to be stationary, with the spectrum that all of them show. That holds also
where a few samples carry the information, as in a step test: the fit zeroes the sum of their
scores, so the scores alone would say too little. Each sample's own square, and then sums over ever
longer blocks, correct it as far as they differ from it beyond chance. They catch a variance that
follows the input, and errors that are uncorrelated but not independent.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lpem._core.linear.burg import autoregression, innovations
from lpem._core.linear.filtering import add_filtered
from lpem.data.signals import Array

_LAGS = 12  # of the errors' autoregression
_BLOCK = 4  # terms in a block, and blocks in one of the next length
_FEWEST, _MOST = 16, 4096  # blocks of one length
_FEW = 4  # series whose pairs are taken one by one
_ROBUST = 100  # the most scores whose covariance the samples can tell without a model
#: How many times its expected square a difference must have to count. Most records understate the
#: variance of heavy-tailed scores, so one that widens an interval counts sooner, if it rests on
#: this many blocks for each score.
_CHANCE, _WIDENS, _AMPLE = 2.5, 0.3, 64

#: Some samples of one error: the first score that it enters, and [r J] in rows.
Series = tuple[int, Array]


class ScoreCovariance(NamedTuple):
    Q: Array
    #: The degrees of freedom of a χ² that is as uncertain as Q.
    dof: float
    #: The sum of J Jᵀ over each error's own scores.
    gram: Array


def score_covariance(
    chunks: Iterable[Sequence[Series]],
    size: int,
    samples: int,
    coloured: bool = True,
    intervals: bool = False,
) -> ScoreCovariance:
    """Q of `size` scores, from the series chunk by chunk. Unless `coloured`, each is white.

    For `intervals`, too small a Q is the worse error; for a test, too large a one costs its power.
    """
    pooled, gram = np.zeros((2, size, size))
    white, blocks = np.zeros(size), None
    whiteners: list[Array] = []
    for chunk in chunks:
        whiteners = whiteners or [autoregression(x[0], _LAGS * coloured)[0] for _, x in chunk]
        spans = [slice(first, first + len(rows) - 1) for first, rows in chunk]
        e, J = zip(*map(_whitened, chunk, whiteners), strict=True)
        counts = [int(np.count_nonzero(one)) or 1 for one in e]
        errors = np.array(e) / np.sqrt(counts)[:, None]
        cov, apart = errors @ errors.T, len(chunk) > _FEW and sum(map(len, J)) <= size
        for i, (span, (_, rows)) in enumerate(zip(spans, chunk, strict=True)):
            own = rows @ rows.T
            gram[span, span] += own[1:, 1:]
            white[span] += own.diagonal()[1:] * own[0, 0] / counts[i]
            for j, other in enumerate(() if apart else spans):
                products = own[1:, 1:] if i == j and len(whiteners[i]) == 1 else J[i] @ J[j].T
                pooled[span, other] += products * cov[i, j]
        if apart:  # each series has scores of its own, so one product serves all the pairs
            owners, slopes = np.repeat(range(len(J)), list(map(len, J))), np.concatenate(J)
            pooled[np.ix_(*[np.r_[tuple(spans)]] * 2)] += slopes @ slopes.T * cov[owners][:, owners]
        if 0 < size <= _ROBUST:
            blocks = blocks or _Blocks(pooled.diagonal(), max(_BLOCK, samples // _MOST))
            blocks.add(spans, e, J, counts)
    Q, uncertain = (pooled, 0.0) if blocks is None else blocks.corrected(pooled, intervals)
    if order := max(map(len, whiteners), default=1) - 1:
        # The spectrum is itself an estimate, and the fit has taken some of it away: both by a share
        # that grows with the errors' correlation time, as the scores feel it.
        share = float(np.max(pooled.diagonal() / (white + 1e-300), initial=1.0)) / samples
        Q, uncertain = Q * (1 + min(2 * size * share, 1.0)), uncertain + 4 * order * share
    return ScoreCovariance(Q, 2 / (uncertain + 2 / samples), gram)


def _whitened(series: Series, a: Array) -> tuple[Array, Array]:
    """The innovations e = A r, and J filtered backwards by 1/A, which leaves Σ r J as it is."""
    rows = series[1]
    if len(a) == 1:
        return rows[0], rows[1:]
    J = np.zeros(rows[1:].shape)
    for x, out in zip(rows[1:, ::-1], J[:, ::-1], strict=True):
        add_filtered(a[:1], a, x, out)
    return innovations(a, rows[0]), J


class _Blocks:
    """What the terms e(t) J(t) say by themselves, in units that give each score the variance 1."""

    def __init__(self, variances: Array, length: int) -> None:
        self.scale, self.length = 1 / np.sqrt(np.where(variances > 0, variances, np.inf)), length
        #: The sum of each term's own square, and the squared norm by which chance moves it.
        self.own, self.chance = np.zeros((len(variances),) * 2), 0.0
        #: Over each of the shortest blocks: the sum of the terms, and of their squared norms.
        self.sums: list[Array] = []
        self.powers: list[Array] = []

    def add(
        self, spans: Sequence[slice], e: Sequence[Array], J: Sequence[Array], counts: Sequence[int]
    ) -> None:
        terms, energy = np.zeros((len(self.scale), len(e[0]))), np.zeros(len(e[0]))
        for span, error, slopes, count in zip(spans, e, J, counts, strict=True):
            slopes, squares = slopes * self.scale[span, None], error * error
            variance = squares.sum() / count
            wobble = max(squares.dot(squares) / count - variance**2, 2 * variance**2) ** 0.5
            energy += wobble * np.einsum("it,it->t", slopes, slopes)
            slopes *= error
            terms[span] += slopes
        self.own += terms @ terms.T
        self.chance += energy.dot(energy)
        self.sums.append(_in_blocks(terms, self.length))
        self.powers.append(_in_blocks(np.einsum("it,it->t", terms, terms), self.length))

    def corrected(self, pooled: Array, intervals: bool) -> tuple[Array, float]:
        """`pooled` with the corrections, and the relative variance that they add to it."""
        units = self.scale * self.scale[:, None]
        Q, size = pooled * units, len(pooled)
        uncertain, changed = 0.0, False
        if share := _beyond_chance(self.own - Q, self.chance, intervals):
            uncertain += 2 * share**2 * self.chance / Q.trace() ** 2
            Q, changed = positive_part(Q + share * (self.own - Q)), True
        sums, power, finer = np.hstack(self.sums), np.concatenate(self.powers), self.own
        enough = max(_AMPLE * size, sums.shape[1] // _BLOCK)  # so only the two shortest lengths
        while sums.shape[1] >= _FEWEST:
            coarser, chance = sums @ sums.T, power.dot(power) * (1 - 1 / _BLOCK) * (1 + 1 / size)
            ample = intervals and sums.shape[1] >= enough
            if share := _beyond_chance(coarser - finer, chance, ample):
                # In long blocks the fit's own zero sum shows as a loss, so only gains count there.
                more = share * (coarser - finer)
                Q = positive_part(Q + more) if finer is self.own else Q + positive_part(more)
                uncertain, changed = uncertain + 2 * share**2 * chance / Q.trace() ** 2, True
            power, finer = _in_blocks(np.einsum("it,it->t", sums, sums), _BLOCK), coarser
            sums = _in_blocks(sums, _BLOCK)
        return np.divide(Q, units, out=pooled.copy(), where=changed & (units > 0)), uncertain


def _in_blocks(x: Array, length: int) -> Array:
    """Sums over the last axis, `length` entries at a time. A last few are left out."""
    whole = x.shape[-1] // length
    return x[..., : whole * length].reshape(*x.shape[:-1], whole, length) @ np.ones(length)


def _beyond_chance(difference: Array, chance: float, eager: bool) -> float:
    """The share of a `difference` that its expected squared norm by `chance` does not explain."""
    seen = float(np.vdot(difference, difference))
    least = chance * (_WIDENS if eager and difference.trace() > 0 else _CHANCE)
    return 1 - (least / seen) ** 2 if seen > least else 0.0


def positive_part(matrix: Array) -> Array:
    """The nearest positive semidefinite matrix."""
    values, axes = np.linalg.eigh(matrix)
    return np.asarray(axes * np.maximum(values, 0.0) @ axes.T)
