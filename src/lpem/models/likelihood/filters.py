"""Filters for x[t+1] = f(x, t) + w and y[t] = g(x, t) + v, where f and g are Python functions.

A scalar state is filtered by quadrature, and a longer one by particles that a linearisation of g
guides toward the observation. α is as in `lpem._core.particles`: the log density of a particle's
path in each lane, less that in lane 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lpem.data.signals import Array
from lpem.errors import Infeasible
from lpem.models.likelihood.hidden import DISCOUNT, RUNS, Degenerate
from lpem.models.likelihood.nodes import nodes

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
#: The share of particles drawn without the guide, for where the linearisation misleads.
_UNGUIDED = 0.15
_LINEARISATIONS = 3
_MAX_PAIRS = 4_000_000


class Lane(NamedTuple):
    """One experiment at one θ. The functions take the sample and states (nx, M)."""

    step: Callable[[int, Array], Array]
    observe: Callable[[int, Array], Array]
    x0: Array
    P0: Array
    Q: Array
    R: Array


class Shock(NamedTuple):
    """A noise of rank k in each lane: it equals `root` ε, and ε equals `whiten` times it."""

    root: Array  # (L, nx, k)
    whiten: Array  # (L, k, nx)
    log_scale: Array  # (L,): the log density is this less ‖ε‖²/2

    @classmethod
    def of(cls, covariances: Sequence[Array] | Array) -> Shock:
        """The rank, and the k coordinates that the density is over, are those of lane 0."""
        C = np.array(covariances)
        unit = np.sqrt(np.diag(C[0]))
        unit = np.where(unit > 0, unit, np.inf)
        values, axes = np.linalg.eigh(C[0] / unit / unit[:, None])
        full = values[0] > 1e-10
        U = np.eye(len(unit)) if full else axes[:, values > 1e-10] / unit[:, None]
        try:
            factor = np.linalg.cholesky(U.T @ C @ U)
        except np.linalg.LinAlgError:
            raise Infeasible("a noise covariance is not positive definite") from None
        whiten = np.linalg.inv(factor) @ U.T
        log_scale = -np.sum(np.log(factor.diagonal(0, 1, 2)) + _LOG_ROOT_TWO_PI, axis=1)
        return cls(C @ whiten.transpose(0, 2, 1), whiten, log_scale)

    @property
    def rank(self) -> int:
        return self.root.shape[2]


class Outputs(NamedTuple):
    """y with zeros where it is missing, and the noise v on what each sample has."""

    y: Array  # (N, ny)
    whiten: Array  # (N, L, ny, ny): lower triangles, zero for missing channels
    log_scale: Array  # (N, L)

    @classmethod
    def of(cls, y: Array, covariances: Sequence[Array] | Array) -> Outputs:
        seen, R = ~np.isnan(y), np.array(covariances)
        patterns, which = (seen[:1], np.zeros(len(y), int))
        if not seen.all():
            patterns, which = np.unique(seen, axis=0, return_inverse=True)
        whiten, log_scale = np.zeros((len(patterns), *R.shape)), np.zeros((len(patterns), len(R)))
        for i, channels in enumerate(map(np.flatnonzero, patterns)):
            if len(channels):
                v = Shock.of(R[:, channels[:, None], channels])
                if v.rank < len(channels):
                    raise Degenerate("R is singular, so no particle can match y")
                whiten[i][:, channels[:, None], channels], log_scale[i] = v.whiten, v.log_scale
        return cls(np.where(seen, y, 0.0), whiten[which.ravel()], log_scale[which.ravel()])

    def errors(self, t: int, predicted: Array, lane: int = 0) -> Array:
        """The whitened y[t] − `predicted`."""
        return self.whiten[t, lane] @ (self.y[t, :, None] - predicted)

    def log_density(self, t: int, lanes: Sequence[Lane], states: Sequence[Array] | Array) -> Array:
        """log p(y[t] | x), (L, M), for each lane's states (nx, M)."""
        predicted = np.array([lane.observe(t, x) for lane, x in zip(lanes, states, strict=True)])
        e = self.whiten[t] @ (self.y[t, :, None] - predicted)
        return self.log_scale[t, :, None] - np.einsum("lcm,lcm->lm", e, e) / 2


def quadrature_filter(lanes: Sequence[Lane], y: Array) -> Array:
    """`Hidden.filter` for a scalar state whose Q is positive."""
    outputs = Outputs.of(y, [lane.R for lane in lanes])
    w, shock = Shock.of([lane.Q for lane in lanes]), Shock.of([lane.P0 for lane in lanes])
    means, log_weights = np.array([lane.x0 for lane in lanes]), np.zeros(1)
    alpha, terms = np.zeros((len(lanes), 1)), np.empty((len(y), len(lanes)))
    for t in range(len(y)):

        def curve(x: Array, t: int = t) -> Array:
            # Far from y the density is nil, and arcsinh spends few nodes there.
            errors = outputs.errors(t, lanes[0].observe(t, x[None]))
            ahead = w.whiten[0] @ lanes[0].step(t, x[None])
            return np.vstack([6 * np.arcsinh(errors / 6), ahead])

        if not shock.rank:
            states = means[:, None]
            joint = outputs.log_density(t, lanes, states)
            terms[t], alpha = joint[:, 0], np.zeros_like(alpha)
            terms[t, 1:] -= joint[0, 0]
        else:
            deviation = abs(shock.root[0, 0, 0])
            for reach in (8 * deviation, 32 * deviation):
                low, high = means[0].min() - reach, means[0].max() + reach
                x, rule = nodes(curve, low, high, np.empty(0), deviation, 6)
                if len(x) * len(log_weights) > _MAX_PAIRS:
                    raise Degenerate(f"the state at sample {t} needs too many quadrature nodes")
                pairs = log_weights[:, None] - ((x - means[0, :, None]) / deviation) ** 2 / 2
                errors = outputs.errors(t, lanes[0].observe(t, x[None]))
                pairs += rule - np.sum(errors**2, axis=0) / 2
                top = pairs.max()
                kept = pairs.max(axis=0) > top - 20
                if not (kept[0] or kept[-1]):
                    break
            else:
                raise Degenerate(f"y[{t}] needs w beyond 32 standard deviations")
            x, pairs = x[kept], np.exp(pairs[:, kept] - top)
            weights, total = pairs.sum(axis=0), pairs.sum()
            states = np.tile(x, (len(lanes), 1, 1))
            joint = alpha[..., None] - (shock.whiten * (x - means[..., None])) ** 2 / 2
            alpha = np.einsum("lij,ij->lj", joint - joint[0], pairs) / weights
            alone = outputs.log_density(t, lanes, states) + shock.log_scale[:, None]
            alpha += alone - alone[0]
            terms[t] = alpha @ weights / total
            alpha -= terms[t, :, None]
            terms[t, 0] = top + math.log(total) + shock.log_scale[0] + outputs.log_scale[t, 0]
            log_weights = np.log(weights / total)
        means = np.array([lane.step(t, x)[0] for lane, x in zip(lanes, states, strict=True)])
        shock = w
    return terms[None]


def particle_filter(lanes: Sequence[Lane], y: Array, count: int, rng: np.random.Generator) -> Array:
    """`Hidden.filter` for any state. All runs advance together, as groups of `count` columns.

    Lanes share the part of each state that the noise moves, and follow their own f in the rest.
    """
    outputs = Outputs.of(y, [lane.R for lane in lanes])
    w, shock = Shock.of([lane.Q for lane in lanes]), Shock.of([lane.P0 for lane in lanes])
    means = np.repeat(np.array([lane.x0 for lane in lanes])[..., None], RUNS * count, axis=2)
    alpha, terms = np.zeros((len(lanes), RUNS, count)), np.empty((RUNS, len(y), len(lanes)))
    positions = np.arange(RUNS * count).reshape(RUNS, count) / count
    for t in range(len(y)):
        noise, log_weights = _guided(lanes[0], outputs, t, means[0], shock.root[0], rng)
        noises = shock.whiten @ (means[0] - means + shock.root[0] @ noise)
        states = means + shock.root @ noises
        joint = outputs.log_density(t, lanes, states)
        log_weights = (log_weights + joint[0]).reshape(RUNS, count)
        joint += shock.log_scale[:, None] - np.einsum("lkm,lkm->lm", noises, noises) / 2
        alpha += (joint - joint[0]).reshape(alpha.shape)
        top = log_weights.max(axis=1, keepdims=True)
        weights = np.exp(log_weights - top)
        totals = weights.sum(axis=1, keepdims=True)
        weights /= totals
        terms[:, t] = np.einsum("lrm,rm->rl", alpha, weights)
        alpha -= terms[:, t].T[..., None]
        terms[:, t, :1] = top + np.log(totals / count)
        # Systematic resampling; each run's weights add up to 1, so one search serves them all.
        targets = positions + rng.uniform(1e-6, 1 - 1e-6, (RUNS, 1)) / count
        parents = np.searchsorted(np.cumsum(weights), targets.ravel()).clip(max=RUNS * count - 1)
        alpha = DISCOUNT * alpha.reshape(len(lanes), -1).take(parents, axis=1).reshape(alpha.shape)
        states = states.take(parents, axis=2)
        means = np.array([lane.step(t, x) for lane, x in zip(lanes, states, strict=True)])
        shock = w
    return terms


def _guided(
    lane: Lane, outputs: Outputs, t: int, means: Array, root: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Draw ε for x = mean + root ε given y[t]; return it with log(prior / proposal)."""
    k, count = root.shape[1], means.shape[1]
    noise = rng.standard_normal((k, count))
    if not k or not outputs.whiten[t, 0].any():
        return noise, np.zeros(count)
    centre, width = np.zeros((k, count)), np.ones((k, count))
    axes = math.sqrt(3) * np.hstack([np.zeros((len(root), 1)), root, -root])[..., None]
    for _ in range(_LINEARISATIONS):
        # Three points on each axis of the posterior so far give errors ≈ rest − J ε, and the
        # variance `left` of what that leaves out.
        points = (means + root @ centre)[:, None] + axes * np.vstack([width[:1], width, width])
        e = outputs.errors(t, lane.observe(t, points.reshape(len(means), -1)))
        e = e.reshape(-1, 2 * k + 1, count)
        up, down = e[:, 1 : k + 1], e[:, k + 1 :]
        J, bend = (down - up) / (2 * math.sqrt(3) * width), (up + down - 2 * e[:, :1]) / 3
        rest = e[:, 0] + np.sum(bend / 2 + J * centre, axis=1)
        left = 1 + np.sum(bend**2, axis=1) / 2
        if len(e) == 1:
            var = left + np.sum(J**2, axis=1)
            inverse, log_det = 1 / var[None], np.log(var[0])
        else:
            var = np.einsum("ckm,dkm->mcd", J, J) + left.T[..., None] * np.eye(len(e))
            inverse, log_det = np.linalg.inv(var).T, np.linalg.slogdet(var)[1]
        gain = np.einsum("cdm,dkm->ckm", inverse, J)
        centre = np.einsum("ckm,cm->km", gain, rest)
        width = np.sqrt(np.maximum(1 - np.einsum("ckm,ckm->km", gain, J), 1e-12))
        if left.max() < 1.1:
            break
    # A draw from the prior, moved by the Kalman gain on its own error, is one from the posterior.
    drawn = np.einsum("ckm,km->cm", J, noise) + np.sqrt(left) * rng.standard_normal(left.shape)
    noise += (centre - np.einsum("ckm,cm->km", gain, drawn)) * (rng.random(count) > _UNGUIDED)
    errors = rest - np.einsum("ckm,km->cm", J, noise)
    deviance = np.einsum("cm,cdm,dm->m", rest, inverse, rest) + log_det
    guide = (deviance - np.sum(errors**2 / left + np.log(left), axis=0)) / 2
    return noise, -np.log(_UNGUIDED + (1 - _UNGUIDED) * np.exp(np.minimum(guide, 700)))
